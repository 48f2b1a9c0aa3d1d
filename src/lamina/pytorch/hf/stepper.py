"""Runs a schedule's steps on the device: prompts eagerly, and decoding from CUDA graphs."""

import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lamina.kernels.spec import power_of_two
from lamina.pytorch.attention.inference import InferenceParams, Rotation
from lamina.pytorch.attention.kv_cache.cached import Cache
from lamina.pytorch.attention.kv_cache.managers import staged
from lamina.pytorch.hf.attention import PASS, Rope
from lamina.pytorch.hf.batch import rope_angles, rope_follows_length
from lamina.pytorch.hf.schedule import Step
from lamina.pytorch.hf.skinny import Skinny
from lamina.pytorch.runtime.device import runs_kernels


class CachedPass:
    """A :class:`~lamina.pytorch.hf.attention.Pass` whose cache rotates what it appends.

    Tokens are packed into one row, ``[1, t]``, or one to a sequence, ``[b, 1]``.
    """

    def __init__(self, decoder: Any, params: InferenceParams, length: int) -> None:
        rotary, config, self.params, self.packed = decoder.rotary_emb, decoder.config, params, True
        frequencies = rotary.original_inv_freq if rope_follows_length(rotary) else rotary.inv_freq
        angles = rope_angles(torch.arange(length, device=frequencies.device), frequencies)
        self._caches = Cache(params), Cache(params, Rotation(angles, angles, False))
        self._rope = Rope(None, angles.shape[1], rotary.attention_scaling)
        self._windows = decoder._lamina.windows(config)
        layers = decoder.layers[: config.num_hidden_layers]
        kinds = [""] * len(layers) if "" in self._windows else config.layer_types
        self.layers = [
            (layer, {"attention_mask": kind}) for layer, kind in zip(layers, kinds, strict=False)
        ]

    def rope(self, kind: str) -> Rope:
        """No angles."""
        return self._rope

    def store(self, cache: Any, k: Tensor, v: Tensor, index: int) -> None:
        """The layers get none of transformers' caches."""
        raise NotImplementedError

    def attend(self, core: Any, qkv: tuple[Tensor, ...], kind: str, rotates: bool) -> Tensor:
        """Append to the cache, and attend to all that it holds."""
        context = core(
            *([t[0] for t in qkv] if self.packed else qkv),
            qkv_format="thd" if self.packed else "bshd",
            attn_mask_type="padding_causal",
            window_size=(self._windows[kind], 0),
            inference_params=self._caches[rotates],
        )
        return context[None] if self.packed else context


class Stepper:
    """Chosen tokens stay on the device to feed the next step, so the host can run ahead."""

    def __init__(self, model: Any, current: CachedPass, choose: Callable[[Tensor], Tensor]) -> None:
        self.model, self.current, self.choose = model, current, choose
        self.params, self.device = current.params, model.device
        self.tokens = torch.zeros(self.params.max_batch_size, dtype=torch.int64, device=self.device)
        self.skinny = Skinny(model)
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

    def _layers(self, tokens: Tensor, packed: bool) -> Tensor:
        self.current.packed = packed
        x = self.model.model.embed_tokens(tokens[None] if packed else tokens[:, None])
        skinny = not packed and len(tokens) <= self.skinny.most_rows
        for layer, keywords in self.current.layers:
            keywords = keywords | {PASS: self.current}
            x = self.skinny.layer(layer, x, keywords) if skinny else layer(x, **keywords)
        return x.flatten(0, 1)

    def _prefill(self, tokens: Tensor, rows: int) -> None:
        self._choose(self._layers(tokens, True)[self.params.cu_seqlens_q[1 : rows + 1] - 1])

    def _decode(self, rows: int) -> None:
        """Rows beyond the running sequences hold old tokens, and touch no cache."""
        self._choose(self._layers(self.tokens[:rows], False))

    def _choose(self, x: Tensor) -> None:
        if len(x) <= self.skinny.most_rows:
            logits = self.skinny.logits(x)
        else:
            logits = self.model.lm_head(self.model.model.norm(x))
        self.tokens[: len(x)] = self.choose(logits)

    def _replay(self, rows: int) -> None:
        """The first step of each size is eager and loads its kernels; the second is captured."""
        graphable = self.tokens.is_cuda and runs_kernels(self.model.model.embed_tokens.weight)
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


@lru_cache(maxsize=32)
def _capture_stream(device: torch.device, thread: int) -> torch.cuda.Stream:
    """Reused, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
