"""Rows that are computed only inside the cast of the experts' GEMM that they go to.

A permutation or an activation cannot know who will read its result. So it writes the result until
one of that kind has gone straight to such a cast. Later ones get their values when anything else
asks for them, and are ordinary tensors from then on.
"""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lamina.pytorch.matmul.grouped import Rows
from lamina.pytorch.moe.deferred import materialize, stream_of
from lamina.pytorch.runtime.autocast_state import current_region, uses_fp8
from lamina.pytorch.runtime.operator import is_traced

_CAST: set[tuple[Any, ...]] = set()
"""The kinds of results that have gone straight to a cast."""
_FACTS = "shape", "ndim", "dtype", "device", "is_cuda", "is_meta", "requires_grad"
_NEED_NO_VALUES = {getattr(Tensor, name).__get__ for name in _FACTS}
_NEED_NO_VALUES |= {Tensor.dim, Tensor.size, Tensor.get_device, Tensor.new_empty}


class _Pending(Tensor):
    """Until it is filled, its memory is one NaN."""

    rows: Rows
    stamps: list[Any]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        tree_map_only(cls, _fill, (args, kwargs))
        return func(*args, **kwargs or {})


@torch.compiler.disable
def _fill(tensor: Any) -> None:
    if type(tensor) is Tensor:  # it is among the arguments twice
        return
    with torch.inference_mode(False), torch.no_grad():
        values = materialize(rows_for_cast(tensor), tensor.dtype)
        tensor.__class__ = Tensor
        del tensor.rows, tensor.stamps
        tensor.data = values


def _sources(rows: Rows) -> list[Tensor]:
    return [t for t in (rows.x, rows.weights) if t is not None]


def _stamp(tensor: Tensor) -> tuple[int, ...]:
    return tensor._version, tensor.data_ptr(), stream_of(tensor)


def produce(rows: Rows, run: Callable[[bool], Tensor]) -> Tensor:
    """``run(waits)``, which gives ``rows``; or if it ``waits``, a :func:`placeholder` for them."""
    x = rows.x
    if is_traced(x) or type(x) is not Tensor or not uses_fp8(current_region().key):
        return run(False)
    sources, kind = _sources(rows), (x.shape[1], x.dtype, x.device, rows.slots, rows.activation)
    if torch.is_inference_mode_enabled() or any(map(Tensor.is_inference, sources)):
        return run(False)
    y: Any = run(waits := kind in _CAST)
    if waits:
        y.__class__, y.rows, y.stamps = _Pending, rows, [*map(_stamp, sources)]
    elif y.grad_fn is not None:
        y.grad_fn.made_from = kind, [(weakref.ref(t), _stamp(t)) for t in sources]
    return y


def placeholder(like: Tensor, *shape: int) -> Tensor:
    """What an operator returns for a result that waits."""
    return _nan(like.dtype, like.device).expand(shape).data


@cache
def _nan(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), torch.nan, dtype=dtype, device=device)


def rows_for_cast(x: Tensor) -> Rows:
    """The input of a grouped GEMM, as its cast takes it."""
    if isinstance(x, _Pending):
        if [*map(_stamp, _sources(x.rows))] != x.stamps:
            raise RuntimeError(
                "the input of a permutation or an activation was modified or freed, or the stream "
                "changed, before the result was read; clone the result at once to allow that"
            )
        return x.rows
    kind, sources = getattr(x.grad_fn, "made_from", (None, ()))
    if kind and all((t := source()) is None or _stamp(t) == stamp for source, stamp in sources):
        _CAST.add(kind)
    return Rows(x)
