"""Sequences on one of transformers' caches, padded on the left, which rows can join and leave."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import cache_utils

from lamina.pytorch.hf.attention import CACHE

_KNOWN_LAYERS = "DynamicLayer", "LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer"


def can_join(model: Any) -> bool:
    """Whether all that its cache holds is known: keys and values, and states of a fixed size."""
    known = [getattr(cache_utils, name) for name in _KNOWN_LAYERS]
    layers = cache_utils.DynamicCache(config=model.config).layers
    return model._supports_default_dynamic_cache() and all(type(x) in known for x in layers)


def padded(rows: list[list[int]], device: torch.device) -> Tensor:
    """With zeros on the left, to the length of the longest."""
    longest = max(map(len, rows))
    return torch.tensor([[0] * (longest - len(row)) + row for row in rows], device=device)


class PaddedRows:
    """``logits`` are those for each row's next token. The model must take padding."""

    logits: Tensor

    def __init__(self, model: Any, prompts: list[list[int]], device: torch.device) -> None:
        self.model, self.cache = model, cache_utils.DynamicCache(config=model.config)
        self._keywords = inspect.signature(type(model).forward).parameters
        self.mask = padded([[1] * len(prompt) for prompt in prompts], device)
        self._run(padded(prompts, device), self.mask)

    def advance(self, tokens: Tensor) -> None:
        """Give each row one more token."""
        self.mask = F.pad(self.mask, (0, 1), value=1)
        # Without attention, a model would multiply its one token by the whole mask.
        self._run(tokens.to(self.mask.device)[:, None], self.mask if self._attending() else None)

    def keep(self, rows: list[int]) -> "PaddedRows":
        """Drop the other rows, and the padding that no row needs any more."""
        chosen: Any = torch.tensor(rows, device=self.mask.device)
        self.cache.reorder_cache(chosen)
        self.mask, self.logits = self.mask[chosen], self.logits[rows]
        self._resize(int(self.mask.sum(1).max()))
        return self

    def join(self, other: "PaddedRows") -> "PaddedRows":
        """Add the rows of ``other`` after these."""
        length = max(self.mask.shape[1], other.mask.shape[1])
        self._resize(length)
        other._resize(length)
        self.mask = torch.cat([self.mask, other.mask])
        self.logits = torch.cat([self.logits, other.logits])
        for ours, theirs in zip(self._attending(), other._attending(), strict=True):
            ours.keys = torch.cat([ours.keys, theirs.keys])
            ours.values = torch.cat([ours.values, theirs.values])
        for ours, theirs in zip(self.cache.layers, other.cache.layers, strict=True):
            for name in ("conv_states", "recurrent_states"):
                for index, state in (states := getattr(ours, name, {})).items():
                    if state is not None:
                        states[index] = torch.cat([state, getattr(theirs, name)[index]])
        return self

    def _attending(self) -> list[Any]:
        return [layer for layer in self.cache.layers if getattr(layer, "keys", None) is not None]

    def _resize(self, length: int) -> None:
        if more := length - self.mask.shape[1]:
            self.mask = F.pad(self.mask, (more, 0))
            for layer in self._attending():
                layer.keys = F.pad(layer.keys, (0, 0, more, 0))
                layer.values = F.pad(layer.values, (0, 0, more, 0))
            for layer in self.cache.layers:
                if hasattr(layer, "cumulative_length_linear"):
                    layer.cumulative_length_linear.fill_(length)

    def _run(self, ids: Tensor, mask: Tensor | None) -> None:
        positions = (self.mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp(min=0)
        given = {"position_ids": positions, "logits_to_keep": 1}
        given = {name: value for name, value in given.items() if name in self._keywords}
        given[CACHE if CACHE in self._keywords else "cache_params"] = self.cache
        output = self.model(ids, attention_mask=mask, use_cache=True, return_dict=True, **given)
        self.logits = output.logits[:, -1].to(torch.float32, copy=True)
