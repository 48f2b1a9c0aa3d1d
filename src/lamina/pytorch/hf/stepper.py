"""Runs a schedule's steps on the device: prompts eagerly, and decoding from CUDA graphs."""

import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina.kernels.spec import power_of_two
from lamina.pytorch.attention.inference import InferenceParams, Rotation
from lamina.pytorch.attention.kv_cache.cached import Cache
from lamina.pytorch.attention.kv_cache.managers import staged
from lamina.pytorch.hf import skinny
from lamina.pytorch.hf.layer import DecoderLayer
from lamina.pytorch.hf.schedule import Step
from lamina.pytorch.runtime.device import runs_kernels


class _CachedPass(NamedTuple):
    """A matrix of tokens that are packed ("thd"), or one to a sequence ("bshd")."""

    cache: Cache
    layout: str

    def attend(self, layer: DecoderLayer, projected: Tensor) -> Tensor:
        qkv = layer.split(projected if self.layout == "thd" else projected[:, None])
        context = layer.self_attention.core_attention(
            *qkv,
            qkv_format=self.layout,
            attn_mask_type="padding_causal",
            inference_params=self.cache,
        )
        return context.flatten(0, -2)


class Stepper:
    """Chosen tokens stay on the device to feed the next step, so the host can run ahead."""

    def __init__(
        self,
        model: Any,
        params: InferenceParams,
        angles: Tensor,
        choose: Callable[[Tensor], Tensor],
    ) -> None:
        self.model, self.params, self.choose = model, params, choose
        self.cache, self.device = Cache(params, Rotation(angles, angles, False)), angles.device
        self.tokens = torch.zeros(params.max_batch_size, dtype=torch.int64, device=self.device)
        self.thin_rows = skinny.most_rows(model)
        self._graphs: dict[int, torch.cuda.CUDAGraph | None] = {}
        self._pool: Any = None

    def run(self, step: Step) -> Callable[[], list[int]]:
        """Start ``step``. The result waits for it, and gives each row's token."""
        self.params.pre_step(step.counts)
        continuing = len(step.earlier_rows)
        if step.earlier_rows != list(range(continuing)):
            self.tokens[:continuing] = self.tokens[self._send(step.earlier_rows)]
        if step.prompt_tokens:
            tokens = torch.cat([self.tokens[:continuing], self._send(step.prompt_tokens)])
            self._prefill(tokens, len(step.counts))
        else:
            self._replay(min(power_of_two(continuing), len(self.tokens)))
        chosen = self.tokens.to("cpu", non_blocking=True, copy=True)
        copied = torch.cuda.current_stream().record_event() if self.tokens.is_cuda else None

        def result() -> list[int]:
            if copied is not None:
                copied.synchronize()
            return chosen.tolist()

        return result

    def _send(self, values: list[int]) -> Tensor:
        return staged(values, self.device).to(self.device, non_blocking=True)

    def _layers(self, tokens: Tensor, layout: str, apply: Callable[..., Tensor]) -> Tensor:
        decoder, current = self.model.model, _CachedPass(self.cache, layout)
        x = decoder.embed_tokens(tokens)
        for layer in decoder.layers[: decoder.config.num_hidden_layers]:
            x = apply(layer, x, current)
        return x

    def _prefill(self, tokens: Tensor, rows: int) -> None:
        x = self._layers(tokens, "thd", _call)
        self._choose(x[self.params.cu_seqlens_q[1 : rows + 1] - 1])

    def _decode(self, rows: int) -> None:
        """Rows beyond the running sequences hold old tokens, and touch no cache."""
        apply = skinny.skinny_layer if rows <= self.thin_rows else _call
        self._choose(self._layers(self.tokens[:rows], "bshd", apply))

    def _choose(self, x: Tensor) -> None:
        if len(x) <= self.thin_rows:
            logits = skinny.skinny_logits(self.model, x)
        else:
            logits = self.model.lm_head(self.model.model.norm(x))
        self.tokens[: len(x)] = self.choose(logits)

    def _replay(self, rows: int) -> None:
        """The first step of each size is eager and loads its kernels; the second is captured."""
        graphable = self.tokens.is_cuda and runs_kernels(self.model.model.norm.weight)
        if not graphable or rows not in self._graphs:
            self._graphs[rows] = None
            self._decode(rows)
            return
        graph = self._graphs[rows] = self._graphs[rows] or self._capture(rows)
        graph.replay()

    def _capture(self, rows: int) -> torch.cuda.CUDAGraph:
        # torch.cuda.graph would wait for the GPU, collect garbage and empty the allocator's cache.
        graph = torch.cuda.CUDAGraph()
        main = torch.cuda.current_stream()
        side = _capture_stream(self.device, threading.get_ident())
        # capture_begin resets the random offset on the GPU, which a running replay has yet to read.
        side.wait_stream(main)
        with torch.cuda.stream(side):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                self._decode(rows)
            finally:
                graph.capture_end()
        main.wait_stream(side)
        self._pool = graph.pool()
        return graph


def _call(layer: DecoderLayer, x: Tensor, current: _CachedPass) -> Tensor:
    return layer(x, current)


@lru_cache(maxsize=32)
def _capture_stream(device: torch.device, thread: int) -> torch.cuda.Stream:
    """Reused, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
