"""The general back end: plain Triton kernels that take every problem, on Ampere and later."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from lamina.common.attention_problem import AttentionProblem, Sizes
from lamina.kernels.attention.arguments import VECTOR, Call
from lamina.kernels.attention.backward import dkv_spec, dq_spec
from lamina.kernels.attention.bias_gradient import dbias_spec
from lamina.kernels.attention.configs import Config, choose_config, choose_decoding
from lamina.kernels.attention.decode import decode_specs
from lamina.kernels.attention.forward import forward_spec
from lamina.kernels.spec import round_up
from lamina.pytorch.primitives.backends.protocol import Attended, AttentionInputs, Gradients
from lamina.pytorch.runtime.device import DTYPE_NAMES, capabilities
from lamina.pytorch.runtime.launch import launch

FEATURES = frozenset(
    {
        *("thd", "paged", "padding", "window", "bottom_right", "mask", "bias", "alibi", "sinks"),
        *("softcap", "dropout", "max_logit", "deterministic", "unequal_head_sizes"),
        "nonpositive_scale",
    }
)
_VECTOR: int = VECTOR.value


def unavailable(device: torch.device) -> str:
    """Nothing is needed beyond Triton itself."""
    return ""


def declines(problem: AttentionProblem, sizes: Sizes, device: torch.device) -> list[str]:
    """Only float64 is out of reach."""
    if problem.dtype in ("float16", "bfloat16", "float32"):
        return []
    return [f"it computes in float16, bfloat16 or float32, not {problem.dtype}"]


def forward(problem: AttentionProblem, inputs: AttentionInputs) -> Attended:
    """Attend."""
    call, config, pointers = _prepare(problem, inputs)
    sinks = _absent(inputs.q.device, torch.float32) if inputs.sinks is None else inputs.sinks
    if problem.decode_tokens:
        facts = capabilities(inputs.q.device)
        if decoding := choose_decoding(problem, facts.capability, facts.processors):
            (q, k, v, cu_q, cu_kv), slopes = pointers[:5], pointers[9]
            pieces, join = decode_specs(call, decoding)
            out, lse, partials = launch(
                pieces, q, k, v, cu_q, cu_kv, sinks, slopes, inputs.page_table
            )
            launch(join, partials, cu_q, cu_kv, sinks, out, lse)
            return Attended(_narrowed(out, problem.v_size), lse)
    out, lse, row_max = launch(forward_spec(call, config), *pointers, sinks, inputs.page_table)
    max_logit = None
    if problem.max_logit:
        max_logit = row_max.amax(1 if problem.q_format == "thd" else (0, 2))
    return Attended(_narrowed(out, problem.v_size), lse, max_logit)


def backward(
    problem: AttentionProblem, inputs: AttentionInputs, out: Tensor, lse: Tensor, dout: Tensor
) -> Gradients:
    """The gradients, with the same bits on every run."""
    call, config, pointers = _prepare(problem, inputs)
    pointers.append(_vectorised(dout))
    dq, *statistics = launch(dq_spec(call, config), *pointers, _vectorised(out), lse)
    apart = config.tilings.apart
    dk, dv = launch(dkv_spec(call, config, (True, not apart)), *pointers, *statistics)
    if apart:
        _, dv = launch(dkv_spec(call, config, (False, True)), *pointers, *statistics)
    dbias, bias = None, inputs.bias
    if problem.needs_bias_grad and bias is not None:
        (dbias,) = launch(dbias_spec(call, DTYPE_NAMES[bias.dtype]), *pointers, *statistics)
        dbias = dbias.sum_to_size(bias.shape).to(bias.dtype)
    qk_size, v_size = problem.qk_size, problem.v_size
    return Gradients(_narrowed(dq, qk_size), _narrowed(dk, qk_size), _narrowed(dv, v_size), dbias)


def _prepare(
    problem: AttentionProblem, inputs: AttentionInputs
) -> tuple[Call, Config, list[Tensor | None]]:
    """The call, how it is compiled, and the pointers that every kernel starts with."""
    q, k, v, bias, mask, slopes = *inputs[:4], inputs.mask, inputs.slopes
    sizes, device = inputs.sizes(problem), q.device
    q, k, v = _vectorised(q), _vectorised(k), _vectorised(v)
    if problem.qk_size % _VECTOR or problem.v_size % _VECTOR:
        problem = problem._replace(qk_size=q.shape[-1], v_size=v.shape[-1])
    call = Call(problem, sizes, q.stride(), k.stride(), v.stride())
    if bias is not None:
        call = call._replace(bias_shape=tuple(bias.shape), bias_strides=bias.stride())
    if mask is not None:
        call, mask = call._replace(mask_strides=mask.stride()), mask.view(torch.uint8)
    if slopes is not None:
        call = call._replace(slope_rows=slopes.shape[0])
    if inputs.page_table is not None:
        call = call._replace(pages=k.shape[0], page_size=k.shape[1])
    config = choose_config(call, capabilities(device).capability)

    no_offsets = _absent(device, torch.int32)
    offsets = (inputs.cu_q, inputs.cu_kv, inputs.starts_q, inputs.starts_kv)
    pointers: list[Tensor | None] = [q, k, v, *(no_offsets if t is None else t for t in offsets)]
    extras = (bias, mask, slopes, inputs.seed)
    for tensor, dtype in zip(
        extras, (q.dtype, torch.uint8, torch.float32, torch.int64), strict=True
    ):
        pointers.append(_absent(device, dtype) if tensor is None else tensor)
    return call, config, pointers


@cache
def _absent(device: torch.device, dtype: torch.dtype) -> Tensor:
    """A null pointer that is never read. ``None`` would make Triton compile another binary."""
    return torch.empty(0, dtype=dtype, device=device)


def _vectorised(tensor: Tensor) -> Tensor:
    """``tensor``, or if the kernels cannot read it in whole vectors, a copy padded with zeros."""
    size = tensor.shape[-1]
    if size % _VECTOR:
        return pad(tensor, (0, round_up(size, _VECTOR) - size)).contiguous()
    if tensor.dtype is torch.float32 and any(step % _VECTOR for step in tensor.stride()[:-1]):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def _narrowed(tensor: Tensor, size: int) -> Tensor:
    if tensor.shape[-1] == size:
        return tensor
    return tensor[..., :size].clone(memory_format=torch.contiguous_format)
