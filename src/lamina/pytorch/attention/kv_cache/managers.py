"""The storage of a KV cache, and the book of which sequence owns which part of it."""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina.common.append_problem import AppendProblem
from lamina.kernels.spec import ceil_div
from lamina.pytorch.attention.kv_cache.append import AppendInputs, append, decoded
from lamina.pytorch.attention.kv_cache.buffers import is_capturing, lasting_zeros, staged
from lamina.pytorch.attention.kv_cache.pool import Growth, Owned, Pool
from lamina.pytorch.runtime.device import capabilities, resolve

Step = Mapping[Any, int]
"""The number of new tokens of each sequence, in the order of the batch."""


class Books(NamedTuple):
    """Each sequence's length and pages. A step replaces these mappings, and never edits them."""

    sequences: OrderedDict[Any, int]
    owned: Owned


class KVCacheManager:
    """The base of ``InferenceParams(custom_cache_manager=...)``.

    A manager is built with the keywords of the built-in one that it replaces. A paged one also has
    a ``page_table``.
    """

    _kept: frozenset[Any] = frozenset()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.cache: dict[int, tuple[Tensor, Tensor]] = {}
        self.sequences: OrderedDict[Any, int] = OrderedDict()

    def reset(self) -> None:
        """Forget every sequence, and keep the buffers."""
        self.sequences, self._kept = OrderedDict(), frozenset()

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

    def _overwritten(self, before: Books, stored: bool) -> set[Any]:
        """The sequences of ``before`` whose storage may have gone to others since.

        ``stored`` says whether any layer may have appended.
        """
        return before.sequences.keys() - self.sequences.keys() if stored else set()

    def _slide(self) -> None:
        """Free what no later token can see."""

    def _read(self, layer_number: int, pages: Any = ...) -> tuple[Tensor, Tensor]:
        """A layer's keys and values, decoded: all pages, or those that ``pages`` picks."""
        k, v = self.cache[layer_number]
        return (k, v) if pages is ... else (k[pages], v[pages])


def lengths_after(
    sequences: Mapping[Any, int], step_dict: Step, kept: Collection[Any] = ()
) -> OrderedDict[Any, int]:
    """The sequences of ``step_dict``, grown by its counts; then the others that are ``kept``."""
    lengths = OrderedDict([(name, sequences.get(name, 0) + new) for name, new in step_dict.items()])
    if kept:
        lengths.update(
            [(n, size) for n, size in sequences.items() if n in kept and n not in lengths]
        )
    return lengths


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
        cache_dtype: torch.dtype | None = None,
        max_window: int | None = None,
    ) -> None:
        super().__init__()
        self.scales: dict[int, Tensor] = {}
        self.centers: dict[int, Tensor] = {}
        self.cache_dtype, self.max_window = cache_dtype or dtype, max_window
        self.total_num_pages, self.page_size = total_num_pages, page_size
        self.num_heads, self.dtype = num_heads, dtype
        self.head_dim_k, self.head_dim_v = head_dim_k, head_dim_v or head_dim_k
        self.max_batch_size, self.max_seqlen = max_batch_size, max_seqlen
        table = max_batch_size, ceil_div(max_seqlen, page_size)
        self.page_table = lasting_zeros(table, torch.int32, resolve(None))
        self._pool = Pool(total_num_pages, page_size)
        self._growth = Growth({}, set(), [])  # that of the step at hand
        self._owned: Owned = {}  # in the order of the table's rows
        self._sent = self._owned  # what the table holds

    def reset(self) -> None:
        """Forget every sequence and free its pages. The buffers stay, uncleared."""
        super().reset()
        self.page_table.zero_()
        self._owned, self._sent, self._growth = {}, {}, Growth({}, set(), [])
        self._pool.recount({}, {})

    def _books(self) -> Books:
        return Books(self.sequences, self._owned)

    def _restore(self, books: Books) -> None:
        if books.owned is not self._owned:
            self._pool.recount(*books)
        self.sequences, self._owned = books
        self._patch_table()

    def _overwritten(self, before: Books, stored: bool) -> set[Any]:
        written = self._growth.taken if stored else {page for _, page in self._growth.copies}
        return {name for name, pages in before.owned.items() if not written.isdisjoint(pages)}

    def _first_seen(self, length: int) -> int:
        """The first page that the token after ``length`` others can see."""
        return 0 if self.max_window is None else max(length - self.max_window, 0) // self.page_size

    def _slide(self) -> None:
        if self.max_window is None:
            return
        blank, changed = self._pool.blank, {}
        for name, pages in self._owned.items():
            first = self._first_seen(self.sequences[name])
            if first and pages[first - 1] != blank:
                self._pool.release(pages[pages.count(blank) : first])
                changed[name] = [blank] * first + pages[first:]
        if changed:
            self._owned = self._owned | changed

    def _share(self, source: Any, target: Any, length: int) -> None:
        """Make ``target``, which may be ``source`` itself, the first ``length`` tokens of that."""
        pages = self._owned[source][: ceil_div(length, self.page_size)]
        if self._pool.blank in pages[self._first_seen(length) :]:
            raise ValueError(
                f"sequence {source!r} cannot go on from {length} tokens: with "
                f"max_window={self.max_window}, keys that the next one sees have been freed"
            )
        self._pool.hold(pages)
        self._pool.release(self._owned.get(target, ()))
        self.sequences = OrderedDict([*self.sequences.items(), (target, length)])
        self._owned = self._owned | {target: pages}

    def allocate_memory(self, layer_number: int) -> None:
        """Put zeroed ``[pages, page_size, g, d]`` keys and values in ``cache``, if absent."""
        if layer_number in self.cache:
            return
        device, dtype = self.page_table.device, self.cache_dtype
        pages = self.total_num_pages + (self.max_window is not None)  # the pool's blank one
        sizes = self.head_dim_k, self.head_dim_v
        if dtype == self.dtype:
            shape = pages, self.page_size, self.num_heads
            k, v = [lasting_zeros((*shape, size), dtype, device) for size in sizes]
        else:
            if device.type == "cuda" and capabilities(device).capability < (8, 9):
                raise RuntimeError("an FP8 cache needs a GPU of compute capability 8.9 or later")
            # A token's head is so few bytes that memory is faster with a head's tokens together.
            shape = pages, self.num_heads, self.page_size
            k, v = [lasting_zeros((*shape, n), dtype, device).transpose(1, 2) for n in sizes]
            self.scales[layer_number] = lasting_zeros((*shape, 2), torch.bfloat16, device)
            if (given := self.centers.get(layer_number)) is not None:
                self.centers[layer_number] = lasting_zeros(
                    given.shape, torch.float32, device
                ).copy_(given)
        self.cache[layer_number] = k, v

    def pre_step(self, step_dict: Step) -> OrderedDict[Any, int]:
        """Free the pages of absent sequences and hand out new ones, or raise and change nothing."""
        lengths = lengths_after(self.sequences, step_dict, self._kept)
        self._growth = self._pool.grow(self._owned, self.sequences, lengths)
        self.sequences, self._owned = lengths, self._growth.owned
        self._kept = self._kept.intersection(lengths)
        if self._growth.copies:
            device = self.page_table.device
            pairs = staged(self._growth.copies, device).to(device, non_blocking=True)
            sources, targets = pairs.long().T.contiguous()
            for pages in (*chain(*self.cache.values()), *self.scales.values()):
                pages[targets] = pages[sources]
        self._patch_table()
        return lengths

    def _patch_table(self) -> None:
        """Send only the entries that change. A row that stays as it was is the same list."""
        places: list[int] = []
        values: list[int] = []
        width, device = self.page_table.shape[1], self.page_table.device
        unused: list[int] = []
        rows = zip_longest(self._sent.values(), self._owned.values(), fillvalue=unused)
        for row, (old, new) in enumerate(islice(rows, len(self.page_table))):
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
        """Store new tokens, and return the layer's pages: decoded copies if they are in FP8."""
        caches, offsets = self.cache[layer_number], (cu_new_seqlens, cu_cached_seqlens)
        inputs = AppendInputs(new_k.detach(), new_v.detach(), *caches, self.page_table, *offsets)
        scales, centers = self.scales.get(layer_number), self.centers.get(layer_number)
        append(AppendProblem(qkv_format), inputs._replace(scales=scales, centers=centers))
        return self._read(layer_number)

    def _read(self, layer_number: int, pages: Any = ...) -> tuple[Tensor, Tensor]:
        k, v = super()._read(layer_number, pages)
        if self.cache_dtype == self.dtype:
            return k, v
        k_scales, v_scales = self.scales[layer_number][pages].unbind(-1)
        centers = self.centers.get(layer_number)
        return decoded(k, k_scales, centers, self.dtype), decoded(v, v_scales, None, self.dtype)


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
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        limits = max_batch_size, max_seqlen
        super().__init__(*limits, num_heads, head_dim_k, dtype, *limits, head_dim_v, cache_dtype)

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
