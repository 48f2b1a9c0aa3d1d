"""Masks and offsets passed beside a KV cache, which must agree with its step."""

import torch
from torch import Tensor

from lamina.pytorch.attention.arguments import Arguments, mask_sides
from lamina.pytorch.attention.inference import InferenceParams
from lamina.pytorch.attention.kv_cache.buffers import is_capturing
from lamina.pytorch.comm.collectives import may_inspect
from lamina.pytorch.runtime.inputs import check_tensor
from lamina.pytorch.runtime.operator import is_traced

_OFFSETS = "cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded", "cu_seqlens_kv_padded"


def check_descriptions(params: InferenceParams, given: Arguments, q: Tensor, layout: str) -> None:
    """Raise unless they say what ``pre_step`` was told. On a GPU the device asserts it."""
    named = [(name, getattr(given, name)) for name in _OFFSETS]
    named += [("mask", mask) for mask in mask_sides(given.attention_mask)]
    for name, tensor in named:
        if tensor is None:
            continue
        key, checked = None, {}
        if not torch.compiler.is_compiling():  # one layer's check serves the rest of the step
            key = name, id(tensor), is_capturing(params.cu_seqlens_q)
            checked = params._progress.checked
        if key not in checked:
            if name == "mask":
                _check_mask(params, tensor, None if layout == "thd" else q.shape[layout.index("s")])
            else:
                _check_offsets(params, name, tensor)
            checked[key] = tensor


def _check_mask(params: InferenceParams, mask: Tensor, new_length: int | None) -> None:
    """A mask covers either the new tokens or all of them."""
    check_tensor("attention_mask", mask, (None, 1, 1, None), integers=None)
    rows = mask[: params.max_batch_size, 0, 0]
    totals = params.cu_seqlens_q if rows.shape[1] == new_length else params.cu_seqlens_kv
    lengths = totals.to(rows.device).diff()[: rows.shape[0], None]
    real = torch.arange(rows.shape[1], device=rows.device) < lengths
    _require(~(rows.bool() & real).any(), "attention_mask hides tokens of the step")


def _check_offsets(params: InferenceParams, name: str, offsets: Tensor) -> None:
    """A layer hands its queries' offsets on as its keys' too."""
    check_tensor(name, offsets, (None,), integers=True)
    own = [params.cu_seqlens_q, params.cu_seqlens_kv] if "kv" in name else [params.cu_seqlens_q]
    offsets = offsets[: params.max_batch_size + 1]
    same = torch.stack(own)[:, : offsets.shape[0]].to(offsets.device) == offsets
    _require(same.all(1).any(), f"{name} differs from the step's running totals")


def _require(holds: Tensor, fault: str) -> None:
    message = f"{fault}; with inference_params, give pre_step each sequence's real tokens"
    if is_traced(holds) or not may_inspect(holds):
        torch._assert_async(holds, message)
    elif not holds:
        raise ValueError(message)
