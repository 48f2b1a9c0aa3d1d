"""What changes in a ``DotProductAttention`` call when it has a KV cache."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from lamina.common.attention_problem import AttentionProblem
from lamina.pytorch.attention import arguments
from lamina.pytorch.attention.arguments import Arguments
from lamina.pytorch.attention.backends.protocol import AttentionInputs
from lamina.pytorch.attention.inference import InferenceParams, Rotation
from lamina.pytorch.attention.kv_cache.append import refuse_backward
from lamina.pytorch.attention.kv_cache.buffers import is_capturing
from lamina.pytorch.attention.kv_cache.descriptions import check_descriptions
from lamina.pytorch.attention.kv_cache.progress import Watch
from lamina.pytorch.attention.operator import attention
from lamina.pytorch.runtime.operator import Tensors


class Cache(NamedTuple):
    """``inference_params``, with any RoPE that ``MultiheadAttention`` leaves to the append."""

    params: InferenceParams
    rotation: Rotation | None = None


def find_cache(inference_params: Any, attention_type: str) -> Cache | None:
    """The cache that a module uses. Cross attention uses none."""
    if inference_params is None or isinstance(inference_params, Cache):
        return inference_params
    if not isinstance(inference_params, InferenceParams):
        raise TypeError(
            f"inference_params is a {type(inference_params).__name__}; "
            "it must be a lamina.pytorch.InferenceParams"
        )
    return Cache(inference_params) if attention_type == "self" else None


def watch(inference_params: Any, layer_number: int | None) -> AbstractContextManager[None]:
    """Goes around a module's whole call, so that the step does not count if the call raises.

    ``layer_number`` is that of the self-attention within the module, if there is any.
    """
    params = inference_params.params if isinstance(inference_params, Cache) else inference_params
    if torch.compiler.is_compiling() or not isinstance(params, InferenceParams):
        return nullcontext()
    return Watch(params._progress, layer_number)


def aligned_mask_type(mask_type: str, layout: str) -> str:
    """New tokens come after the cached ones, so a causal mask is aligned at the bottom right."""
    if "padding" not in mask_type and (layout != "thd" or mask_type == "arbitrary"):
        raise ValueError(
            f"attn_mask_type is {mask_type!r}; with inference_params it must be a padding type, "
            "such as 'padding_causal'"
        )
    return "padding_causal_bottom_right" if "causal" in mask_type else "padding"


def check_step(cache: Cache, module: Any, given: Arguments, qkv: Any, layout: str) -> None:
    """Check a call against its cache, whose lengths are the ones that attention uses."""
    q, k, v = qkv
    if given.pad_between_seqs:
        raise ValueError("pad_between_seqs is True; with inference_params it must be False or None")
    if q.shape[:-2] != k.shape[:-2]:
        raise ValueError(
            f"key_layer has shape {list(k.shape)}; with inference_params it must hold only the "
            f"new tokens, like query_layer, whose shape is {list(q.shape)}"
        )
    params = cache.params
    params._check(k, v, (k.dtype, v.dtype), layout)
    params._check_writer(module)
    check_descriptions(params, given, q, layout)
    batch = params.max_batch_size if layout == "thd" else q.shape[layout.index("b")]
    arguments.check_bias(given, q, (batch, q.shape[-2]))


def attend(
    cache: Cache, module: Any, problem: AttentionProblem, inputs: AttentionInputs
) -> Tensors:
    """Append the new keys and values, and attend to all that are cached."""
    if torch.is_grad_enabled():
        with torch.no_grad():
            out, max_logit = attend(cache, module, problem, inputs)
        sources = [t for t in inputs if t is not None and t.requires_grad]
        return refuse_backward(out, *sources) if sources else out, max_logit
    params, layout = cache.params, problem.q_format
    if params.max_window is not None and not 0 <= problem.left <= params.max_window:
        raise ValueError(
            f"window_size[0] is {problem.left}; with max_window={params.max_window} in "
            f"inference_params it must be from 0 to {params.max_window}"
        )
    centered = module.layer_number in getattr(params.cache_manager, "centers", ())
    if centered and (problem.softcap or problem.sinks or problem.max_logit):
        raise ValueError(
            f"center_keys shifts the scores of layer {module.layer_number}, which therefore takes "
            "no softcap, no return_max_logit, and no softmax_type but 'vanilla'"
        )
    q, k, v, table, scales = params._append(module, *inputs[:3], layout, cache.rotation)
    cu_q, cu_kv = params.cu_seqlens_q, params.cu_seqlens_kv
    if layout == "thd" and not (is_capturing(q) or problem.bias or problem.alibi):
        rows = params._progress.busy_rows + 1  # each idle sequence would cost a tile a head
        cu_q, cu_kv = cu_q[:rows], cu_kv[:rows]
    starts = cu_q if layout == "thd" else None
    paged = inputs._replace(
        q=q, k=k, v=v, cu_q=cu_q, cu_kv=cu_kv, starts_q=starts, page_table=table, kv_scales=scales
    )
    return attention(problem._replace(decode_tokens=params._decode_tokens(q, layout)), paged)
