"""Runs a schedule's steps on the device: prompts eagerly, and decoding from CUDA graphs."""

import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lamina.kernels.spec import power_of_two
from lamina.pytorch.attention.kv_cache.buffers import staged
from lamina.pytorch.hf.cached_pass import CachedPass
from lamina.pytorch.hf.caches import idle_bytes
from lamina.pytorch.hf.own_pass import OwnPass
from lamina.pytorch.hf.sampling import Chooser
from lamina.pytorch.hf.schedule import Step


class Stepper:
    """Chosen tokens stay on the device to feed the next step, so the host can run ahead."""

    def __init__(
        self,
        model: Any,
        current: CachedPass | OwnPass,
        choose: Chooser,
        graphable: bool,
    ) -> None:
        self.model, self.current, self.choose, self.graphable = model, current, choose, graphable
        self.device, batch = model.device, current.lengths.max_batch_size
        self.tokens = torch.zeros(batch, dtype=torch.int64, device=self.device)
        self._names: list[int] = []  # whose next token each entry of ``tokens`` is
        self._caches = list(dict.fromkeys(current.caches))
        self._graphs: dict[int, torch.cuda.CUDAGraph | None] = {}
        self._pool: Any = None

    def run(self, step: Step) -> Callable[[], list[int]]:
        """Start ``step``. The result waits for it, and gives each speaker's token."""
        for cache in self._caches:
            for fork in step.forks:
                cache.fork(*fork)
            cache.pre_step(step.counts)
        self.choose.arrange(step.speakers, step.counts)
        if step.prompt_tokens:
            self._arrange([name for name in self._names if name in step.counts])
            chosen = self._prefill(step)
        else:
            self._arrange(step.speakers)
            self._replay(min(power_of_two(len(step.speakers)), len(self.tokens)))
            chosen = self.tokens
        chosen = chosen.to("cpu", non_blocking=True, copy=True)
        copied = torch.cuda.current_stream().record_event() if self.tokens.is_cuda else None

        def result() -> list[int]:
            if copied is not None:
                copied.synchronize()
            return chosen.tolist()

        return result

    def _send(self, values: list[int]) -> Tensor:
        return staged(values, self.device).to(self.device, non_blocking=True).long()

    def _arrange(self, names: list[int]) -> None:
        if names != self._names[: len(names)]:
            rows = {name: row for row, name in enumerate(self._names)}
            self.tokens[: len(names)] = self.tokens[self._send([rows[name] for name in names])]
        self._names = list(names)

    def _prefill(self, step: Step) -> Tensor:
        count, held = len(step.speakers), len(self._names)
        last = self.current.lengths.cu_seqlens_q[1 : max(count, 1) + 1].long() - 1
        logits = self.current.logits(self.model, self._send(step.prompt_tokens)[None], True, last)[
            0
        ]
        self._names += step.speakers
        return self.tokens[held : held + count].copy_(self.choose(logits)[:count])

    def _decode(self, rows: int) -> None:
        """Rows beyond the running sequences hold old tokens, and touch no cache."""
        logits = self.current.logits(self.model, self.tokens[:rows, None], False, 0)
        self.tokens[:rows] = self.choose(logits[:, 0])

    def _replay(self, rows: int) -> None:
        """The first step of each size is eager and loads its kernels; the second is captured."""
        if not self.graphable or rows not in self._graphs:
            self._graphs[rows] = None
            self._decode(rows)
            return
        graph = self._graphs[rows] = self._graphs[rows] or self._capture(rows)
        graph.replay()

    def _capture(self, rows: int) -> torch.cuda.CUDAGraph:
        # torch.cuda.graph would wait for the GPU, collect garbage and empty the allocator's cache.
        # A capture can neither use nor free idle blocks, which include those of earlier calls'
        # graphs. It needs no more than the eager step before it has left idle.
        if torch.cuda.mem_get_info()[0] < idle_bytes():
            torch.cuda.empty_cache()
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
