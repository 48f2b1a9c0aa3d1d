"""Lamina's implementation of transformers' ``ExpertsInterface``, on a module's own parameters."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations import moe

from lamina.common.prologue import Activation, activation_of
from lamina.pytorch.hf.override import is_sharded
from lamina.pytorch.linear.plan import NO_ACTIVATION
from lamina.pytorch.moe.combine import combine
from lamina.pytorch.moe.gate import Gate, gate_operator
from lamina.pytorch.moe.maps import origins_of, places_of_ids, traceable
from lamina.pytorch.moe.operator import Inputs, Options, grouped_linear, suits_kernels
from lamina.pytorch.moe.routing import pick
from lamina.pytorch.runtime.autocast_state import current_region, uses_fp8
from lamina.pytorch.runtime.checkpoints import watch_checkpoints
from lamina.pytorch.runtime.inputs import FLOATS, autocast_dtype
from lamina.pytorch.runtime.operator import is_traced

NAME = "lamina"
_GATES = {
    "SiLU": "swiglu",
    "SiLUActivation": "swiglu",
    "GELUTanh": "geglu",
    "NewGELUActivation": "geglu",
    "ReLU": "reglu",
}


def register() -> str:
    """Register the implementation, and return its name for ``set_experts_implementation``."""
    moe.ExpertsInterface.register(NAME, experts_forward)
    return NAME


def declines(experts: nn.Module) -> str:
    """Why transformers' own code must run this module; empty if Lamina can."""
    if not hasattr(experts, "is_transposed"):
        return "it does not use transformers' ExpertsInterface"
    return _obstacle(experts, _weights(experts))


def experts_forward(module: Any, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The weighted sum of each token's experts, for ``x [tokens, hidden]``."""
    up, down = weights = _weights(module)
    if _obstacle(module, weights) or hasattr(up, "device_mesh"):
        return moe.grouped_mm_experts_forward(module, x, top_k_index, top_k_weights)
    if not torch.compiler.is_compiling():
        watch_checkpoints()
    key, forced = current_region().key, autocast_dtype(x)
    dtype = up.dtype if forced is None or up.dtype is torch.float64 else forced
    experts, count, flipped = up.shape[0], top_k_index.numel(), bool(module.is_transposed)
    grouped = all(suits_kernels(w, count, w.shape, dtype, key) for w in weights)
    native = x.is_cuda and dtype is up.dtype is torch.bfloat16 and not uses_fp8(key)
    if native and not grouped and down.shape[1] % 8 == down.shape[2] % 8 == 0:
        # PyTorch has a grouped GEMM for GPUs that Lamina's is not written for.
        return moe.grouped_mm_experts_forward(module, x, top_k_index, top_k_weights)
    traced, gate = is_traced(x), _gate(module)
    recast = traced or is_sharded(module)

    def project(head: Inputs, weight: Tensor, activation: Activation = NO_ACTIVATION) -> Tensor:
        """Each tensor is scaled by its own amax, so there is no state under any recipe."""
        features = weight.shape[2 - flipped], weight.shape[1 + flipped]
        types = dtype, head.x.dtype, weight.dtype
        options = Options(key, *types, experts, *features, not grouped, True, flipped, recast)
        options = options._replace(keeps_input=head.shares is None, activation=activation)
        return grouped_linear(options._replace(fills=gate is None, traced=traced), head, [weight])

    # A choice outside the experts belongs to another rank. Its row is never computed, and is
    # zero for the module's own activation, whose parameters' gradients sum over all rows.
    places, ids = places_of_ids(top_k_index, count, experts)
    origins = traceable(origins_of, x)(places, count)
    numbers = torch.arange(experts + 1, dtype=ids.dtype, device=ids.device)
    counts = torch.searchsorted(ids, numbers).diff()
    by_row = pick(top_k_weights.to(torch.promote_types(dtype, torch.float32)), places, origins)
    bias = getattr(module, f"{_first(module)}_bias").to(dtype) if module.has_bias else None
    rows = project(Inputs(x, counts, places, origins, bias), up)
    if gate is None:
        activation = module._apply_gate if module.has_gate else module.act_fn
        rows = project(Inputs((activation(rows) * by_row[:, None]).to(dtype), counts), down)
    elif grouped and uses_fp8(key) and not gate.interleave:
        rows = project(Inputs(rows, counts, shares=by_row), down, gate.activation)
    else:
        rows = project(Inputs(gate_operator(gate, rows, by_row)[0], counts), down)
    y = combine(rows, places, None, x.dtype)
    if not module.has_bias:
        return y
    # The rows carry their weights already, so the biases take theirs in one small product.
    shares = top_k_weights.new_zeros(x.shape[0], up.shape[0] + 1)
    columns = top_k_index.long().where(places >= 0, up.shape[0])
    shares = shares.scatter_add(1, columns, top_k_weights)[:, :-1]
    return y + F.linear(shares.to(dtype), module.down_proj_bias.to(dtype).t()).to(y.dtype)


def _first(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def _weights(module: Any) -> tuple[Any, Any]:
    return getattr(module, _first(module), None), getattr(module, "down_proj", None)


def _obstacle(module: Any, weights: tuple[Any, Any]) -> str:
    if getattr(module, "has_post_expert_norm", False):
        return "it has a norm after each expert"
    if not all(isinstance(w, Tensor) and w.dim() == 3 and w.dtype in FLOATS for w in weights):
        return "its weights are not 3-D tensors of 16 bits or more"
    if any(hasattr(w, "__tensor_flatten__") and not hasattr(w, "device_mesh") for w in weights):
        return "its weights are quantized"
    return ""


def _gate(module: Any) -> Gate | None:
    """The fused form of the module's activation, if there is one."""
    function = getattr(module._apply_gate, "__func__", None) if module.has_gate else None
    if function is moe._default_apply_gate:
        name = _GATES.get(type(module.act_fn).__name__)
        return Gate(activation_of(name, None), 0) if name else None
    if getattr(function, "__module__", "") == "transformers.models.gpt_oss.modeling_gpt_oss":
        numbers = {"limit": module.limit, "alpha": module.alpha}
        return Gate(activation_of("clamped_swiglu", numbers), 1)
    return None
