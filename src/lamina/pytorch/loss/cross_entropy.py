"""The loss of a language model whose vocabulary may be split among ranks."""

from typing import Any

from torch import Tensor

from lamina.common.errors import check_count, check_range
from lamina.pytorch.comm.collectives import Group, may_inspect
from lamina.pytorch.loss.operator import Options, cross_entropy
from lamina.pytorch.runtime.inputs import check_tensor
from lamina.pytorch.runtime.operator import is_traced


def parallel_cross_entropy(
    inp: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: Any = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
) -> Tensor:
    """The float32 loss ``[a, b]`` of the logits ``inp [a, b, vocabulary / ranks]``.

    Rank ``k`` of ``dist_process_group`` holds the ``k``-th slice of the vocabulary; all hold the
    same ``target [a, b]``. A target of ``ignore_idx`` has zero loss and gradient. ``reduce_loss``
    gives the mean over the others. A target outside the vocabulary raises on a CPU, and gives NaN
    on a GPU. The host never waits, whatever ``is_cg_capturable`` says.
    """
    check_tensor("inp", inp, (None, None, None))
    check_tensor("target", target, inp.shape[:2], inp.device, integers=True)
    check_count("the last dimension of inp", inp.shape[2])
    check_range("label_smoothing", label_smoothing, 0, 1)
    check_count("ignore_idx", ignore_idx, least=-(2**63))
    group = Group("", 1, 0)
    if dist_process_group is not None:
        group = Group.of("dist_process_group", dist_process_group)
    ids, vocabulary = target.flatten().long(), inp.shape[2] * group.size
    if not is_traced(ids) and may_inspect(ids):
        bad = ids[((ids < 0) | (ids >= vocabulary)) & (ids != ignore_idx)]
        if len(bad):
            raise ValueError(
                f"target holds {int(bad[0])}; it must be from 0 to {vocabulary - 1}, "
                f"or ignore_idx, {ignore_idx}"
            )
    options = Options(float(label_smoothing), int(ignore_idx), *group)
    (loss,) = cross_entropy(options, inp.flatten(0, 1), ids)
    if reduce_loss:
        return loss.sum() / (ids != ignore_idx).sum().clamp(min=1)
    return loss.view(target.shape)
