"""What ``DotProductAttention`` accepts under context parallelism, and which method runs it."""

from typing import Any, NamedTuple

from torch import Tensor

from lamina.common.attention_masks import Window
from lamina.common.attention_problem import AttentionProblem
from lamina.common.errors import check_choice, refuse_unbuilt
from lamina.planning.context_schedule import METHODS
from lamina.pytorch.attention import arguments
from lamina.pytorch.attention.arguments import Arguments, Checked
from lamina.pytorch.attention.backends.protocol import AttentionInputs
from lamina.pytorch.attention.context_parallel.heads import attend_by_heads
from lamina.pytorch.attention.context_parallel.ring import attend_across, whole_like
from lamina.pytorch.comm.collectives import Group


class Context(NamedTuple):
    """Several ranks that share each sequence."""

    group: Group
    method: str

    @classmethod
    def of(cls, process_group: Any, method: str, kv_heads: int) -> "Context | None":
        """``None`` unless ``group`` has several ranks. ``kv_heads`` is this rank's count."""
        if process_group is None:
            return None
        refuse_unbuilt(**{'cp_comm_type="a2a+p2p"': method == "a2a+p2p"})
        check_choice("cp_comm_type", method, METHODS)
        group = Group.of("cp_group", process_group)
        if method == "a2a" and kv_heads % group.size:
            raise ValueError(
                f"num_gqa_groups leaves a rank {kv_heads} key heads; cp_comm_type 'a2a' needs a "
                f"multiple of the {group.size} ranks of cp_group, and 'p2p' takes any number"
            )
        return cls(group, method) if group.size > 1 else None

    def read(
        self,
        given: Arguments,
        qkv: tuple[Tensor, Tensor, Tensor],
        layout: str,
        mask: tuple[str, Window],
        self_attention: bool,
    ) -> Checked:
        """As :func:`arguments.read_rest`, for this rank's tokens."""
        (q, k, v), (mask_type, window), axis = qkv, mask, int(layout == "bshd")
        bias_type = given.core_attention_bias_type
        biased = bias_type in ("pre_scale_bias", "post_scale_bias")
        square = self_attention and q.shape[axis] == k.shape[axis]
        lacking = {
            "inference_params": given.inference_params is not None,
            "attn_mask_type 'arbitrary'": mask_type == "arbitrary",
            "core_attention_bias_type 'alibi'": bias_type == "alibi",
            "core_attention_bias with qkv_format 'thd'": biased and layout == "thd",
            "core_attention_bias with cp_comm_type 'a2a'": biased and self.method == "a2a",
            "a causal mask or window_size in cross-attention": window[1] >= 0 and not square,
            "window_size with cp_comm_type 'p2p'": window[0] >= 0 and self.method == "p2p",
        }
        for name, asked in lacking.items():
            if asked:
                raise NotImplementedError(f"context parallelism does not support {name}")
        if "padding" in mask_type and (given.cu_seqlens_q is None or given.cu_seqlens_kv is None):
            raise ValueError(
                f"attn_mask_type is {mask_type!r}; under context parallelism it needs "
                "cu_seqlens_q and cu_seqlens_kv of the whole sequences, not an attention_mask"
            )
        for name, tensor in (("query_layer", q), ("key_layer", k)):
            if layout != "thd" and tensor.shape[axis] % 2:
                raise ValueError(
                    f"{name} has {tensor.shape[axis]} tokens; under context parallelism a rank "
                    "holds two equal chunks (see pad_sequences and shard_sequences)"
                )
        whole = (q, whole_like(k, axis, self.group.size), v)
        checked = arguments.read_rest(given, whole, layout, mask_type, self_attention)
        return checked._replace(qkv=qkv)

    def attend(
        self, problem: AttentionProblem, inputs: AttentionInputs
    ) -> tuple[Tensor, Tensor | None]:
        """This rank's rows of the output, and the top scores of all ranks."""
        problem = problem._replace(bottom_right=False)  # any diagonal is that of a square
        if self.method == "a2a":
            return attend_by_heads(problem, inputs, self.group)
        return attend_across(problem, inputs, self.group, self.method == "p2p")
