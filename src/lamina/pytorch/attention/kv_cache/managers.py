"""The storage of a KV cache, and the book of which sequence owns which part of it."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina.common.append_problem import AppendProblem
from lamina.kernels.spec import ceil_div
from lamina.pytorch.attention.kv_cache.append import AppendInputs, append
from lamina.pytorch.attention.kv_cache.buffers import is_capturing, lasting_zeros, staged
from lamina.pytorch.runtime.device import resolve

Step = Mapping[Any, int]
"""The number of new tokens of each sequence, in the order of the batch."""


class Books(NamedTuple):
    """Each sequence's length and pages. A step replaces these mappings, and never edits them."""

    sequences: OrderedDict[Any, int]
    owned: dict[Hashable, list[int]]


class KVCacheManager:
    """The base of ``InferenceParams(custom_cache_manager=...)``.

    A manager is built with the keywords of the built-in one that it replaces. A paged one also has
    a ``page_table``.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.cache: dict[int, tuple[Tensor, Tensor]] = {}
        self.sequences: OrderedDict[Any, int] = OrderedDict()

    def reset(self) -> None:
        """Forget every sequence, and keep the buffers."""
        self.sequences = OrderedDict()

    def allocate_memory(self, layer_number: int) -> None:
        """Put a layer's keys and values in ``cache``."""
        raise NotImplementedError(f"{type(self).__name__} must define allocate_memory")

    def pre_step(self, step_dict: Step) -> OrderedDict[Any, int]:
        """Make room for a step, and return each sequence's length after it."""
        self.sequences = lengths_after(self.sequences, step_dict)
        return self.sequences

    def step(
        self,
        layer_number: int,
        new_k: Tensor,
        new_v: Tensor,
        cu_new_seqlens: Tensor,
        cu_cached_seqlens: Tensor,
        qkv_format: str,
    ) -> tuple[Tensor, Tensor]:
        """Store new tokens. Return the pages, or if unpaged ``[b, s, g, d]`` in batch order."""
        raise NotImplementedError(f"{type(self).__name__} must define step")

    def _books(self) -> Books:
        return Books(self.sequences, {})

    def _restore(self, books: Books) -> None:
        self.sequences = books.sequences

    def _overwritten(self, before: Books) -> set[Any]:
        """The sequences of ``before`` whose storage may have gone to others since."""
        return before.sequences.keys() - self.sequences.keys()


def lengths_after(sequences: Mapping[Any, int], step_dict: Step) -> OrderedDict[Any, int]:
    """The sequences of ``step_dict``, grown by its counts."""
    return OrderedDict([(name, sequences.get(name, 0) + new) for name, new in step_dict.items()])


class PagedKVCacheManager(KVCacheManager):
    """One pool of pages for all sequences. Each has a row of ``page_table``, in batch order."""

    def __init__(
        self,
        total_num_pages: int,
        page_size: int,
        num_heads: int,
        head_dim_k: int,
        dtype: torch.dtype,
        max_batch_size: int,
        max_seqlen: int,
        head_dim_v: int | None = None,
    ) -> None:
        super().__init__()
        self.total_num_pages, self.page_size = total_num_pages, page_size
        self.num_heads, self.dtype = num_heads, dtype
        self.head_dim_k, self.head_dim_v = head_dim_k, head_dim_v or head_dim_k
        self.max_batch_size, self.max_seqlen = max_batch_size, max_seqlen
        table = max_batch_size, ceil_div(max_seqlen, page_size)
        self.page_table = lasting_zeros(table, torch.int32, resolve(None))
        self._owned: dict[Hashable, list[int]] = {}  # in the order of the table's rows
        self._sent = self._owned  # what the table holds
        self._free = list(reversed(range(total_num_pages)))

    def reset(self) -> None:
        """Forget every sequence and free its pages. The buffers stay, uncleared."""
        super().reset()
        self.page_table.zero_()
        self._owned, self._sent, self._free = {}, {}, list(reversed(range(self.total_num_pages)))

    def _books(self) -> Books:
        return Books(self.sequences, self._owned)

    def _restore(self, books: Books) -> None:
        if books.owned is not self._owned:
            used = set().union(*books.owned.values())
            self._free = [n for n in reversed(range(self.total_num_pages)) if n not in used]
        self.sequences, self._owned = books
        self._patch_table()

    def _overwritten(self, before: Books) -> set[Any]:
        used = set().union(*self._owned.values())
        return {n for n in super()._overwritten(before) if used.intersection(before.owned[n])}

    def allocate_memory(self, layer_number: int) -> None:
        """Put zeroed ``[pages, page_size, g, d]`` keys and values in ``cache``, if absent."""
        if layer_number not in self.cache:
            shape = self.total_num_pages, self.page_size, self.num_heads
            self.cache[layer_number] = (
                lasting_zeros((*shape, self.head_dim_k), self.dtype, self.page_table.device),
                lasting_zeros((*shape, self.head_dim_v), self.dtype, self.page_table.device),
            )

    def pre_step(self, step_dict: Step) -> OrderedDict[Any, int]:
        """Free the pages of absent sequences and hand out new ones, or raise and change nothing."""
        lengths, size = lengths_after(self.sequences, step_dict), self.page_size
        needs = [-(-length // size) for length in lengths.values()]
        if sum(needs) > self.total_num_pages:
            raise ValueError(
                f"step_dict needs {sum(needs)} pages of {size} tokens, which exceeds "
                f"total_num_pages={self.total_num_pages} by {sum(needs) - self.total_num_pages}"
            )
        before, self._owned, self.sequences = self._owned, {}, lengths
        # These go last, so that their sequences can come back if the step fails.
        freed = [page for name in before if name not in lengths for page in reversed(before[name])]
        for name, need in zip(lengths, needs, strict=True):
            pages = before.get(name, [])
            if need > len(pages):
                pages = pages + [(self._free or freed).pop() for _ in range(need - len(pages))]
            self._owned[name] = pages
        self._free += freed
        self._patch_table()
        return lengths

    def _patch_table(self) -> None:
        """Send only the entries that change. A row that stays as it was is the same list."""
        places: list[int] = []
        values: list[int] = []
        width, device = self.page_table.shape[1], self.page_table.device
        unused: list[int] = []
        rows = zip_longest(self._sent.values(), self._owned.values(), fillvalue=unused)
        for row, (old, new) in enumerate(rows):
            if old is not new:
                kept = len(old) if new[: len(old)] == old else 0
                places += range(row * width + kept, row * width + max(len(old), len(new)))
                values += new[kept:] + [0] * (len(old) - len(new))
        if places:
            patch = staged((places, values), device).to(device, non_blocking=True)
            self.page_table.view(-1)[patch[0]] = patch[1]
        self._sent = self._owned

    def step(
        self,
        layer_number: int,
        new_k: Tensor,
        new_v: Tensor,
        cu_new_seqlens: Tensor,
        cu_cached_seqlens: Tensor,
        qkv_format: str,
    ) -> tuple[Tensor, Tensor]:
        """Store new tokens, and return the layer's pages."""
        caches, offsets = self.cache[layer_number], (cu_new_seqlens, cu_cached_seqlens)
        inputs = AppendInputs(new_k.detach(), new_v.detach(), *caches, self.page_table, *offsets)
        append(AppendProblem(qkv_format), inputs)
        return caches


class NonPagedKVCacheManager(PagedKVCacheManager):
    """``[max_batch_size, max_seqlen, g, d]``: one page a sequence, kept until it leaves."""

    def __init__(
        self,
        max_batch_size: int,
        max_seqlen: int,
        num_heads: int,
        head_dim_k: int,
        dtype: torch.dtype,
        head_dim_v: int | None = None,
    ) -> None:
        limits = max_batch_size, max_seqlen
        super().__init__(*limits, num_heads, head_dim_k, dtype, *limits, head_dim_v)

    def step(
        self,
        layer_number: int,
        new_k: Tensor,
        new_v: Tensor,
        cu_new_seqlens: Tensor,
        cu_cached_seqlens: Tensor,
        qkv_format: str,
    ) -> tuple[Tensor, Tensor]:
        """Store new tokens, and return the cache in the batch's order: a copy if that differs."""
        offsets = cu_new_seqlens, cu_cached_seqlens
        k, v = super().step(layer_number, new_k, new_v, *offsets, qkv_format)
        rows = enumerate(self._owned.values())
        if not is_capturing(k) and all(pages in ([], [row]) for row, pages in rows):
            return k, v
        return k[self.page_table[:, 0]], v[self.page_table[:, 0]]
