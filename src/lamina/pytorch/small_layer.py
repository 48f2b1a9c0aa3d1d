"""The short way through a ``TransformerLayer``, for small inputs and plain self-attention."""

from typing import Any

import torch
from torch import Tensor

from lamina.pytorch.attention.arguments import Arguments
from lamina.pytorch.attention.dot_product import DotProductAttention
from lamina.pytorch.attention.multi_head import Call, MultiheadAttention, rope_tables
from lamina.pytorch.attention.rope import angles_for, check_table
from lamina.pytorch.module.fusion import can_fuse
from lamina.pytorch.module.layernorm_linear import LayerNormLinear
from lamina.pytorch.module.layernorm_mlp import LayerNormMLP
from lamina.pytorch.module.linear import Linear
from lamina.pytorch.runtime.inputs import autocast_dtype
from lamina.pytorch.runtime.operator import is_traced
from lamina.pytorch.whole_layer import Layer, whole_layer

LARGEST = 2**23
"""The most elements of an input. Larger ones keep the GPU busy, and want memory freed early."""
_ATTEND = DotProductAttention.forward


def run_small(attention: Any, mlp: Any, x: Tensor, call: Call) -> Tensor | None:
    """Both blocks and their residuals as one operator; ``None``, with nothing done, if need be."""
    if is_traced(x) or x.is_meta or x.dim() != 3 or not 0 < x.numel() <= LARGEST:
        return None
    if torch.is_grad_enabled() and not x.requires_grad:
        return None
    if torch._C._autograd._top_saved_tensors_default_hooks(False):
        return None  # a checkpoint's recompute must save the same tensors, even if a hook has gone
    if not (children := _plain_children(attention, mlp)):
        return None
    core, qkv, proj = children
    dtype = autocast_dtype(x)
    x = x if dtype is None else x.to(dtype)
    problem = core._dense_problem(x, Arguments(**call.core))
    if problem is None or (tables := _angles(attention, x, call)) is None:
        return None
    first = call.is_first_microbatch
    chains, parameters, local, *_ = zip(
        qkv._plan(x, first),
        proj._plan(x, first, add_residual=True),
        mlp._plan(x, first, add_input=True),
        strict=True,
    )
    layer = Layer(*chains, attention._packed_problem(), problem)
    seed = core._seed(x) if problem.dropout else None
    inputs = (x.contiguous(), *parameters[0], *parameters[1], *parameters[2], *tables, None, seed)
    return whole_layer.run(layer, inputs, local)[0]


def _plain_children(attention: Any, mlp: Any) -> tuple[Any, Any, Any] | None:
    """The core, the QKV projection and ``proj``, unless one needs a call of its own."""
    if not can_fuse(attention, MultiheadAttention):
        return None
    if attention.q_norm is not None or attention.qkv_format == "thd":
        return None
    core, qkv, proj = map(attention._modules.get, ("core_attention", "layernorm_qkv", "proj"))
    for module, cls in ((qkv, LayerNormLinear), (proj, Linear), (mlp, LayerNormMLP)):
        if not can_fuse(module, cls) or not module._is_plain():
            return None
    if qkv.checkpoint or proj.checkpoint or qkv.return_layernorm_output:
        return None
    if not can_fuse(core, DotProductAttention) or type(core).forward is not _ATTEND:
        return None
    size = attention.hidden_size_per_attention_head
    heads = core.num_attention_heads, core.num_gqa_groups, *core.head_sizes
    return (core, qkv, proj) if heads == (attention._heads, attention._groups, size, size) else None


def _angles(attention: Any, x: Tensor, call: Call) -> tuple[Tensor | None, Tensor | None] | None:
    """The queries' table, and the keys' if it is another. ``None`` if either is being learned."""
    if call.rotary_pos_emb is None:
        return None, None
    q, k = rope_tables(call.rotary_pos_emb)
    size, length = attention.hidden_size_per_attention_head, x.shape[attention.qkv_format == "bshd"]
    for table in (q,) if q is k else (q, k):
        check_table(table, size, x.device, length)
        if table.requires_grad:
            return None
    return angles_for(q, x), None if q is k else angles_for(k, x)
