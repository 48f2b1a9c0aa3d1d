"""The choice of the next tokens, on the device and with nothing that a CUDA graph cannot hold."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lamina.pytorch.attention.kv_cache.buffers import staged
from lamina.pytorch.hf.schedule import Request


class Sampling(NamedTuple):
    """The arguments of :func:`choose`."""

    temperature: float
    top_p: float
    top_k: int


class Rules(NamedTuple):
    """How a call chooses its tokens."""

    sampling: Sampling
    penalty: float
    least: int
    """The first tokens of an answer, among which there are no ``stops``."""
    stops: Collection[int]
    suppressed: Collection[int]


class Chooser:
    """Applies the rules to up to ``rows`` sequences at a time.

    If the rules look back, each running sequence has a slot with its answer, copies of its first
    token, and its prompt. The last slot serves the rows that hold no sequence.
    """

    def __init__(
        self, rules: Rules, requests: Mapping[int, Request], rows: int, device: torch.device
    ) -> None:
        self.rules, self.requests, self.device = rules, requests, device
        self.is_plain = rules.penalty == 1 and not (rules.least or rules.suppressed)
        if self.is_plain:
            return
        length = max(len(prompt) + new for prompt, new in requests.values())
        self._tokens = torch.zeros(rows + 1, length, dtype=torch.int64, device=device)
        self._chosen = self._tokens.new_zeros(rows + 1)
        self._rows = self._tokens.new_zeros(rows)
        self._slots: dict[int, int] = {}
        self._banned: Tensor | None = None

    def arrange(self, names: Sequence[int], running: Collection[int]) -> None:
        """Name the next logits' leading rows, and forget all that are not ``running``."""
        if self.is_plain:
            return
        slots = self._slots = {n: slot for n, slot in self._slots.items() if n in running}
        spare = len(self._rows)
        free = set(range(spare)).difference(slots.values())
        for name in (name for name in names if name not in slots):
            slots[name], prompt = free.pop(), self.requests[name].prompt
            tokens = [prompt[0]] * (self._tokens.shape[1] - len(prompt)) + prompt
            self._tokens[slots[name]].copy_(staged(tokens, self.device), non_blocking=True)
            self._chosen[slots[name]].zero_()
        rows = [slots[name] for name in names] + [spare] * (spare - len(names))
        self._rows.copy_(staged(rows, self.device), non_blocking=True)

    def __call__(self, logits: Tensor) -> Tensor:
        """One token for each row of ``logits``. The first call cannot be captured."""
        if self.is_plain:
            return choose(logits, *self.rules.sampling)
        sampling, penalty, least, stops, suppressed = self.rules
        scores, slots = logits.to(self.device, torch.float32, copy=True), self._rows[: len(logits)]
        seen, chosen = self._tokens[slots], self._chosen[slots][:, None]
        if self._banned is None:
            every = torch.arange(scores.shape[1])
            lists = [torch.isin(every, every.new_tensor([*ids])) for ids in (stops, suppressed)]
            self._banned = torch.stack(lists).to(self.device)
        if penalty != 1:
            found = scores.gather(1, seen)
            scores.scatter_(1, seen, torch.where(found < 0, found * penalty, found / penalty))
        scores.masked_fill_(self._banned[0] & (chosen < least) | self._banned[1], -math.inf)
        tokens = choose(scores, *sampling)
        seen.scatter_(1, chosen.clamp(max=seen.shape[1] - 1), tokens[:, None])
        self._tokens[slots], self._chosen[slots] = seen, chosen[:, 0] + 1
        return tokens

    def for_batch(self, logits: Tensor, names: Sequence[int]) -> Tensor:
        """The tokens of a batch that holds all running sequences."""
        self.arrange(names, set(names))
        return self(logits)


def choose(logits: Tensor, temperature: float, top_p: float, top_k: int = 0) -> Tensor:
    """One token for each row of ``logits``; the likeliest if ``temperature`` is 0."""
    if temperature == 0:
        return _argmax(logits)[:, 0]
    shifted = logits.float() - logits.amax(-1, keepdim=True)  # a low temperature cannot overflow
    if 0 < top_k < logits.shape[1]:
        shifted.masked_fill_(shifted < shifted.topk(top_k).values[:, -1:], -math.inf)
    weights, order = (shifted / max(temperature, 1e-30)).softmax(-1), None
    if top_p < 1:
        weights, order = weights.sort(descending=True)
        # A token stays if the likelier ones fall short of top_p, so the first always does.
        weights[:, 1:].masked_fill_(weights.cumsum(-1)[:, :-1] >= top_p, 0)
    # The first of independent exponential clocks rings with a chance proportional to its rate.
    waits = torch.empty_like(weights).exponential_().clamp_(min=torch.finfo(weights.dtype).tiny)
    chosen = _argmax(weights / waits)
    return (chosen if order is None else order.gather(1, chosen))[:, 0]


def _argmax(values: Tensor) -> Tensor:
    """``[rows, 1]``, in two stages: PyTorch gives a whole row to one processor of a GPU."""
    parts = values.unflatten(1, (math.gcd(values.shape[1], 128), -1))
    tops, places = parts.max(2)
    part = tops.argmax(1, keepdim=True)
    return places.gather(1, part).add_(part, alpha=parts.shape[2])
