"""``InferenceParams``: a KV cache, and the lengths of the step at hand."""

from collections import OrderedDict
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina.common.append_problem import AppendProblem
from lamina.common.attention_problem import QKV_FORMATS
from lamina.common.errors import check_choice, check_count, check_range
from lamina.kernels.spec import ceil_div
from lamina.pytorch.attention.kv_cache.append import AppendInputs, append
from lamina.pytorch.attention.kv_cache.buffers import lasting_zeros, staged
from lamina.pytorch.attention.kv_cache.history import History
from lamina.pytorch.attention.kv_cache.managers import (
    KVCacheManager,
    NonPagedKVCacheManager,
    PagedKVCacheManager,
    Step,
)
from lamina.pytorch.attention.kv_cache.progress import BY_ADDRESS, Progress, note_store
from lamina.pytorch.attention.rope import token_positions
from lamina.pytorch.runtime.device import resolve
from lamina.pytorch.runtime.inputs import FLOATS, check_tensor

__all__ = ["InferenceParams", "KVCacheManager", "NonPagedKVCacheManager", "PagedKVCacheManager"]

_MOST_DECODED = 16


class Rotation(NamedTuple):
    """RoPE that is still to be applied to a step's queries and keys."""

    q_angles: Tensor
    k_angles: Tensor
    interleaved: bool


class InferenceParams:
    """The keys and values of running sequences, for every layer of a model.

    Call :meth:`pre_step` before each pass through the model, and give the layers this object as
    ``inference_params``. All its tensors keep their addresses, so one CUDA graph serves every step
    whose input has the same shape. ``num_heads_kv``, ``head_dim_k`` and ``dtype`` are required.
    ``qkv_format`` and ``max_ctx_len`` have no effect. See ``docs/inference.md``.

    :param max_batch_size: The most sequences in a step.
    :param max_sequence_length: The most tokens in a sequence.
    :param head_dim_v: By default ``head_dim_k``.
    :param is_paged: Keep all sequences in one pool of pages, of ``page_size`` tokens each.
    :param total_num_pages: The size of that pool; by default the worst case.
    :param custom_cache_manager: The class of the storage, in place of the built-in one.
    :param cache_dtype: ``torch.float8_e4m3fn`` stores keys and values in FP8, with a scale for each
        head of each token. The layers still compute in ``dtype``.
    :param max_window: The most earlier keys that any layer's ``window_size`` sees. Pages behind
        them are freed.
    :ivar cu_seqlens_q: Running totals of this step's new tokens.
    :ivar cu_seqlens_kv: Running totals of all tokens.
    :ivar cache_manager: The storage. Its ``cache`` holds each layer's keys and values, and its
        ``page_table`` each sequence's pages.
    """

    def __init__(
        self,
        max_batch_size: int,
        max_sequence_length: int,
        num_heads_kv: int | None = None,
        head_dim_k: int | None = None,
        dtype: torch.dtype | None = None,
        head_dim_v: int | None = None,
        is_paged: bool = False,
        total_num_pages: int | None = None,
        page_size: int | None = None,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
        custom_cache_manager: type[KVCacheManager] | None = None,
        *,
        cache_dtype: torch.dtype | None = None,
        max_window: int | None = None,
    ) -> None:
        self.max_batch_size = _count("max_batch_size", max_batch_size)
        self.max_sequence_length = _count("max_sequence_length", max_sequence_length)
        self.num_heads_kv = _count("num_heads_kv", num_heads_kv)
        self.head_dim_k = _count("head_dim_k", head_dim_k)
        self.head_dim_v = _count("head_dim_v", head_dim_k if head_dim_v is None else head_dim_v)
        self.max_ctx_len = None if max_ctx_len is None else _count("max_ctx_len", max_ctx_len)
        if dtype not in FLOATS:
            raise TypeError(f"dtype is {dtype!r}; it must be one of {FLOATS}; FP8 is a cache_dtype")
        self.cache_dtype = dtype if cache_dtype is None else cache_dtype
        check_choice("cache_dtype", self.cache_dtype, (dtype, torch.float8_e4m3fn))
        if self.cache_dtype != dtype and (self.head_dim_k % 16 or self.head_dim_v % 16):
            raise ValueError(
                f"head_dim_k and head_dim_v are {self.head_dim_k} and {self.head_dim_v}; "
                "with an FP8 cache_dtype they must be multiples of 16"
            )
        self.max_window = None if max_window is None else _count("max_window", max_window, 0)
        if max_window is not None and not is_paged:
            raise ValueError(f"max_window is {max_window}; it frees pages, so it needs is_paged")
        check_choice("qkv_format", qkv_format, QKV_FORMATS)
        self.dtype, self.is_paged, self.qkv_format = dtype, bool(is_paged), qkv_format
        self.cache_manager: Any = self._manager(custom_cache_manager, total_num_pages, page_size)
        # Unless a manager stores tokens in its own way, the layers write straight to its pages.
        built_in = PagedKVCacheManager.step, NonPagedKVCacheManager.step
        self._writes_pages = type(self.cache_manager).step in built_in
        self._progress = Progress(self.cache_manager)
        self._history, self._batch = History(self._progress), 0
        self._hold_lengths(resolve(None))

    def _manager(self, custom: Any, pages: int | None, page_size: int | None) -> KVCacheManager:
        if not (
            custom is None or (isinstance(custom, type) and issubclass(custom, KVCacheManager))
        ):
            raise TypeError(
                f"custom_cache_manager is {custom!r}; it must be a subclass of KVCacheManager"
            )
        sizes: dict[str, Any] = {
            "max_batch_size": self.max_batch_size,
            "max_seqlen": self.max_sequence_length,
            "num_heads": self.num_heads_kv,
            "head_dim_k": self.head_dim_k,
            "head_dim_v": self.head_dim_v,
            "dtype": self.dtype,
        }
        if self.cache_dtype != self.dtype:
            sizes["cache_dtype"] = self.cache_dtype
        if self.max_window is not None:
            sizes["max_window"] = self.max_window
        if not self.is_paged:
            return (custom or NonPagedKVCacheManager)(**sizes)
        self.page_size = sizes["page_size"] = _count("page_size", page_size)
        if pages is None:
            pages = self.max_batch_size * ceil_div(self.max_sequence_length, self.page_size)
        self.total_num_pages = sizes["total_num_pages"] = _count("total_num_pages", pages)
        return (custom or PagedKVCacheManager)(**sizes)

    def _hold_lengths(self, device: torch.device) -> None:
        """The three vectors share one tensor, so that one copy updates them."""
        batch = self.max_batch_size
        self._lengths = lasting_zeros((3 * batch + 2,), torch.int32, device)
        self.cu_seqlens_q, self.cu_seqlens_kv, self._cached = self._lengths.split(batch + 1)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)  # pickle gives each view a storage of its own
        views = self._lengths.split(self.max_batch_size + 1)
        self.cu_seqlens_q, self.cu_seqlens_kv, self._cached = views

    def __repr__(self) -> str:
        names = ["max_batch_size", "max_sequence_length", "num_heads_kv", "head_dim_k"]
        names += ["head_dim_v", "dtype", "is_paged"]
        names += ["total_num_pages", "page_size"] * self.is_paged
        return f"InferenceParams({', '.join(f'{name}={getattr(self, name)}' for name in names)})"

    def reset(self) -> None:
        """Forget every sequence. The buffers stay where they are, and are not cleared."""
        self.cache_manager.reset()
        self._progress.reset()
        self._history, self._batch = History(self._progress), 0
        self._lengths.zero_()

    @property
    def sequences(self) -> OrderedDict[Any, int]:
        """Each id's length, this step included unless it has raised or been cancelled."""
        return self._history.sequences

    def cancel_step(self) -> None:
        """Discard the step, after a failure outside the layers: between them, or in sampling."""
        self._progress.failed = True

    def allocate_memory(self, layer_number: int) -> None:
        """Allocate a layer's cache now, and not at its first use."""
        self.cache_manager.allocate_memory(layer_number)

    def center_keys(self, layer_number: int, centers: Tensor) -> None:
        """Have an FP8 cache round a layer's keys only after it has taken ``centers`` from them.

        These are ``[num_heads_kv, head_dim_k]``, such as the mean of some keys after RoPE. The
        softmax cancels them. Call this before the layer's storage is allocated.
        """
        if self.cache_dtype == self.dtype or not self._writes_pages:
            raise ValueError("center_keys needs an FP8 cache_dtype, and a built-in manager's step")
        check_tensor("centers", centers, (self.num_heads_kv, self.head_dim_k), integers=False)
        if layer_number in self.cache_manager.cache:
            raise RuntimeError(f"layer {layer_number} is allocated; call center_keys before that")
        self.cache_manager.centers[layer_number] = centers.detach().clone()

    def pre_step(self, step_dict: Step) -> None:
        """Start a step, in which each sequence of ``step_dict`` grows by its count.

        The batch follows the mapping's order, and a sequence that is absent is finished, unless
        it is kept. A step that exceeds a limit raises ``ValueError`` and changes nothing. If a
        layer raised in the last step, or that step was cancelled, this one takes its place.
        """
        if self._lengths.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "pre_step cannot be captured in a CUDA graph; call it before each replay"
            )
        step = _read_counts(step_dict)
        if len(step) > self.max_batch_size:
            raise ValueError(
                f"step_dict has {len(step)} sequences, which exceeds "
                f"max_batch_size={self.max_batch_size} by {len(step) - self.max_batch_size}"
            )
        self._history.start_step(step, self.max_sequence_length, self._upload)
        BY_ADDRESS[self.cu_seqlens_q.data_ptr()] = self._progress

    def _upload(self, step: Step, lengths: list[int]) -> None:
        """This copy comes last, since kernels read the page table early once it is over."""
        idle = [0] * (self.max_batch_size - len(step))
        new, totals = [*step.values(), *idle], [*lengths, *idle]
        cached = [total - count for total, count in zip(totals, new, strict=True)]
        values = [0, *accumulate(new), 0, *accumulate(totals), *cached]
        self._lengths.copy_(staged(values, self._lengths.device), non_blocking=True)
        self._batch = len(step)

    def fork(self, source: Any, target: Any, length: int | None = None) -> None:
        """Start ``target`` with the first ``length`` tokens of ``source``; by default with all.

        The two share pages, and one that writes to a shared page gets a copy. This ends the step
        at hand. Name ``target`` in the next, or :meth:`keep` it.
        """
        known = self._end_step("fork", source)
        length = known if length is None else _count("length", length, 0)
        check_range("length", length, 0, known)
        if isinstance(target, Tensor) or target in self.sequences:
            raise ValueError(f"target is {target!r}; it must be an id that no sequence has")
        self._history.share(source, target, length)

    def rollback(self, name: Any, tokens: int) -> None:
        """Discard the last ``tokens`` of a sequence. This ends the step at hand."""
        known = self._end_step("rollback", name)
        check_range("tokens", _count("tokens", tokens, 0), 0, known)
        self._history.share(name, name, known - int(tokens))

    def keep(self, name: Any) -> None:
        """Let a sequence outlive steps that do not name it, so that it can be forked or go on."""
        self._check_shares("keep", name)
        self.cache_manager._kept |= {name}

    def release(self, name: Any) -> None:
        """Undo :meth:`keep`: the next step that does not name the sequence finishes it."""
        if name not in self.cache_manager._kept:
            raise ValueError(f"sequence {name!r} is not kept")
        self.cache_manager._kept -= {name}

    def _check_shares(self, method: str, name: Any) -> None:
        if type(self.cache_manager).pre_step is not PagedKVCacheManager.pre_step or (
            not self._writes_pages
        ):
            raise NotImplementedError(
                f"{method} needs the pre_step and step of a built-in cache manager"
            )
        if name not in self.sequences:
            raise ValueError(f"there is no sequence {name!r}")

    def _end_step(self, method: str, name: Any) -> int:
        """The length of ``name``, once it is known whether the step counts."""
        self._check_shares(method, name)
        self._history.end_step(name)
        self._check_shares(method, name)
        return self.sequences[name]

    def get_seqlens_pre_step(self) -> Tensor:
        """Int32 ``[max_batch_size]``: each sequence's tokens from before this step."""
        return self._cached

    def step(
        self, layer_number: int, new_k: Tensor, new_v: Tensor, qkv_format: str
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, int, str]:
        """Append a layer's new tokens, for attention that the caller computes.

        Returns the cached keys and values, ``cu_seqlens_q``, ``cu_seqlens_kv``,
        ``max_sequence_length`` and the name of the two layouts.
        """
        check_choice("qkv_format", qkv_format, QKV_FORMATS)
        self._check(new_k, new_v, (new_k.dtype, new_v.dtype), qkv_format)
        self._open(layer_number, new_k, qkv_format)
        offsets = self.cu_seqlens_q, self.cu_seqlens_kv
        k, v = self.cache_manager.step(layer_number, new_k, new_v, *offsets, qkv_format)
        layouts = "bshd" if qkv_format == "bshd" else f"{qkv_format}_2bshd"
        return k, v, *offsets, self.max_sequence_length, layouts

    def convert_paged_to_nonpaged(self, layer_number: int) -> tuple[Tensor, Tensor]:
        """Copies of a layer's keys and values for the running batch.

        Each is ``[b, max_sequence_length, heads, head size]``, padded with zeros.
        """
        check_choice("layer_number", layer_number, self.cache_manager.cache)
        batch, length = self._batch, self.max_sequence_length
        table, lengths = self.cache_manager.page_table[:batch], self.cu_seqlens_kv.diff()[:batch]
        padding = (torch.arange(length, device=table.device) >= lengths[:, None])[..., None, None]
        k, v = (t.flatten(1, 2)[:, :length] for t in self.cache_manager._read(layer_number, table))
        return k.masked_fill(padding, 0), v.masked_fill(padding, 0)

    # What follows serves the attention modules. Under torch.compile they leave out whatever
    # depends on the step, since each new value would cause a compilation.

    def _check(self, k: Tensor, v: Tensor, dtypes: tuple[torch.dtype, ...], layout: str) -> None:
        """Raise unless these new keys and values, as ``dtypes``, suit the cache and the step."""
        sides = ("keys", k, dtypes[0], self.head_dim_k), ("values", v, dtypes[1], self.head_dim_v)
        for name, new, dtype, size in sides:
            if dtype != self.dtype:
                raise TypeError(f"the {name} are {dtype}; inference_params has dtype {self.dtype}")
            wanted = (*k.shape[: len(layout) - 2], self.num_heads_kv, size)
            if new.shape != wanted:
                raise ValueError(
                    f"the {name} have shape {list(new.shape)}; in format {layout!r}, num_heads_kv "
                    f"and head_dim_{name[0]} of inference_params ask for {list(wanted)}"
                )
        if k.device != self._lengths.device and (
            self.cache_manager.cache or not self._writes_pages
        ):
            raise ValueError(
                f"the keys are on {k.device}, inference_params on {self._lengths.device}"
            )
        if layout != "thd" and k.shape[layout.index("b")] > self.max_batch_size:
            raise ValueError(
                f"the keys have shape {list(k.shape)} in format {layout!r}, "
                f"whose batch exceeds max_batch_size={self.max_batch_size}"
            )
        if not torch.compiler.is_compiling():
            self._progress.check_room(k.shape, layout)

    def _check_writer(self, writer: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if self._progress.writers.get(writer.layer_number, writer) is not writer:
            raise ValueError(
                f"two modules with layer_number={writer.layer_number} write to inference_params "
                "in one step; give each layer its own layer_number"
            )

    def _longest(self) -> int:
        """The positions that a RoPE table needs, as far as that is known."""
        step = None if torch.compiler.is_compiling() else self._progress.step
        return 0 if step is None else step.longest

    def _positions(self, heads: Tensor, layout: str) -> Tensor:
        """Each new token's position, flat. Padding, which may lie beyond a RoPE table, gets 0."""
        cu_q, cached = self.cu_seqlens_q.to(heads.device), self._cached.to(heads.device)
        if layout == "thd":
            return token_positions(heads, layout, cached, cu_q)  # type: ignore[return-value]
        batch, length = heads.shape[layout.index("b")], heads.shape[layout.index("s")]
        index = torch.arange(length, device=heads.device)
        positions = (cached[:batch, None] + index).where(index < cu_q.diff()[:batch, None], 0)
        return (positions if layout == "bshd" else positions.T).flatten()

    def _decode_tokens(self, q: Tensor, layout: str) -> int:
        """See ``AttentionProblem.decode_tokens``."""
        if layout != "thd":
            most = q.shape[layout.index("s")]
        elif torch.compiler.is_compiling() or self._progress.step is None:
            most = 1 if q.shape[0] <= self.max_batch_size else 0
        else:
            most = self._progress.step.most_new
        # A loop, so that a symbolic size gives a plain number. Each costs the compiler a graph.
        bounds = (
            (1, _MOST_DECODED) if torch.compiler.is_compiling() else (1, 2, 4, 8, _MOST_DECODED)
        )
        return next((tokens for tokens in bounds if 0 < most <= tokens), 0)

    def _open(self, layer_number: int, k: Tensor, layout: str) -> None:
        """Precedes every append, which otherwise would not count. The first settles the device."""
        device = k.device
        if device != self._lengths.device:
            lengths, table = self._lengths, self.cache_manager.page_table
            self._hold_lengths(device)
            self._lengths.copy_(lengths)
            moved = lasting_zeros(table.shape, table.dtype, device)
            self.cache_manager.page_table = moved.copy_(table)
        if layer_number not in self.cache_manager.cache:
            self.allocate_memory(layer_number)
        note_store(self._progress, layer_number, k, layout, self.cu_seqlens_q)

    def _append(
        self, writer: Any, q: Tensor, k: Tensor, v: Tensor, layout: str, rotation: Rotation | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
        """Store a module's new tokens. Returns its queries, its pages, their table and scales."""
        layer, manager = writer.layer_number, self.cache_manager
        self._open(layer, k, layout)
        if not torch.compiler.is_compiling():
            self._progress.writers[layer] = writer
        offsets = self.cu_seqlens_q, self.cu_seqlens_kv
        if not self._writes_pages:
            rows = torch.arange(self.max_batch_size, dtype=torch.int32, device=k.device)
            k, v = manager.step(layer, k, v, *offsets, layout)
            return q, k, v, manager.page_table if self.is_paged else rows[:, None], None
        (k_cache, v_cache), scales = manager.cache[layer], manager.scales.get(layer)
        inputs = AppendInputs(k, v, k_cache, v_cache, manager.page_table, *offsets)
        inputs = inputs._replace(scales=scales, centers=manager.centers.get(layer))
        if rotation is not None:
            inputs = inputs._replace(q=q, q_angles=rotation.q_angles, k_angles=rotation.k_angles)
        rotated = append(
            AppendProblem(layout, rotation is not None and rotation.interleaved), inputs
        )
        return q if rotated is None else rotated, k_cache, v_cache, manager.page_table, scales


def _count(name: str, value: Any, least: int = 1) -> int:
    check_count(name, value, least=least)
    return int(value)


def _read_counts(step_dict: Any) -> dict[Any, int]:
    if not isinstance(step_dict, Mapping):
        raise TypeError(
            f"step_dict is a {type(step_dict).__name__}; it must map sequence ids to new tokens"
        )
    step = dict(step_dict)
    for name, count in step_dict.items():
        if isinstance(name, Tensor):  # these hash by identity, so each step would start anew
            raise TypeError(f"step_dict has the tensor {name} as an id; use plain integers")
        if type(count) is not int or count < 0:
            step[name] = _count(f"step_dict[{name!r}]", count, 0)
    return step
