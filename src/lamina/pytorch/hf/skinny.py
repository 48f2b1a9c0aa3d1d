"""A decoding step through ``skinny_linear``: four launches a layer, beside attention's."""

from typing import Any

import torch
from torch import Tensor

from lamina.common.skinny_problem import MOST_ROWS, SkinnyProblem
from lamina.pytorch.hf.layer import DecoderLayer, Pass
from lamina.pytorch.matmul.skinny import skinny_linear
from lamina.pytorch.module.fusion import can_fuse
from lamina.pytorch.module.layernorm_linear import LayerNormLinear
from lamina.pytorch.module.layernorm_mlp import LayerNormMLP
from lamina.pytorch.module.linear import Linear
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.quantization.tensor import QuantizedTensor
from lamina.pytorch.runtime.autocast_state import current_region
from lamina.pytorch.runtime.device import capabilities, runs_kernels
from lamina.pytorch.runtime.inputs import autocast_dtype

_MOST_PLAIN_ROWS = 32
"""Beyond this, a 16-bit weight is left to cuBLASLt."""


def most_rows(model: Any) -> int:
    """The largest batch to run this way; 0 if the modules might compute anything else."""
    head, decoder = model.lm_head, model.model
    if not can_fuse(head, torch.nn.Linear) or not runs_kernels(head.weight):
        return 0
    if head.weight.itemsize != 2 or autocast_dtype(head.weight) or current_region().key:
        return 0
    parts: list[tuple[Any, type]] = [(decoder.norm, type(decoder.norm))]
    for layer in decoder.layers:
        attention = layer.self_attention
        parts += [(layer, DecoderLayer), (layer.layernorm_mlp, LayerNormMLP)]
        parts += [(attention.layernorm_qkv, LayerNormLinear), (attention.proj, Linear)]
    if not all(can_fuse(*part) for part in parts):
        return 0
    held = [weight for weight in decoder.parameters() if isinstance(weight, QuantizedTensor)]
    if not held:
        return _MOST_PLAIN_ROWS
    unreadable = capabilities(head.weight.device).no_fp8 or any(w._format.blocked for w in held)
    return 0 if unreadable else MOST_ROWS


def skinny_layer(layer: DecoderLayer, x: Tensor, current: Pass) -> Tensor:
    """What ``layer(x, current)`` gives for the matrix ``x``."""
    qkv: Any = layer.self_attention.layernorm_qkv
    proj: Any = layer.self_attention.proj
    mlp: Any = layer.layernorm_mlp
    projected = _linear(x, qkv.weight, qkv.bias, qkv.layer_norm_weight, qkv.eps)
    x = _linear(current.attend(layer, projected), proj.weight, proj.bias, addend=x)
    gate = mlp._activation.function
    hidden = _linear(x, mlp.fc1_weight, mlp.fc1_bias, mlp.layer_norm_weight, mlp.eps, gate)
    return _linear(hidden, mlp.fc2_weight, mlp.fc2_bias, addend=x)


def skinny_logits(model: Any, x: Tensor) -> Tensor:
    """The final norm and the output projection."""
    norm, head = model.model.norm, model.lm_head
    return _linear(x, head.weight, head.bias, norm.weight, norm.variance_epsilon)


def _linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gamma: Tensor | None = None,
    eps: float = 0.0,
    gate: str = "",
    addend: Tensor | None = None,
) -> Tensor:
    operand = Operand(weight)
    if isinstance(weight, QuantizedTensor):
        operand = weight._operand
    problem = SkinnyProblem(weight.shape[0] // (2 if gate else 1), eps, gate)
    bias = bias if bias is not None and bias.numel() else None
    return skinny_linear(x, problem, operand, gamma, bias, addend)
