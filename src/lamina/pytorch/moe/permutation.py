"""Sorting tokens by expert, and back.

Rows are grouped by ascending expert, in token order within each. A ``row_id_map`` is only for
handing to :func:`moe_unpermute`. A copy that is not routed, or that a row limit drops, adds nothing
to its token and gets no gradient. Values are checked on a CPU, and on a GPU under ``NVTE_DEBUG``.
"""

from typing import Any, cast

import torch
from torch import Tensor

from lamina.common.errors import check_choice, check_count
from lamina.pytorch.comm.collectives import may_inspect
from lamina.pytorch.moe import maps
from lamina.pytorch.moe.combine import combine
from lamina.pytorch.moe.maps import traceable
from lamina.pytorch.moe.padding import Splits, read_splits
from lamina.pytorch.moe.routing import pick, reorder, spread
from lamina.pytorch.runtime.inputs import check_tensor
from lamina.pytorch.runtime.operator import is_traced

__all__ = [
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
]


def moe_permute(
    inp: Tensor,
    routing_map: Tensor,
    num_out_tokens: int = -1,
    max_token_num: int = -1,
    map_type: str = "mask",
) -> tuple[Tensor, Tensor]:
    """Copy ``inp [tokens, width]`` into ``num_out_tokens`` rows; also return the ``row_id_map``.

    A ``"mask"`` is ``[tokens, experts]`` of 0 and 1, and an ``"index"`` map ``[tokens, top_k]`` of
    expert ids. In both, -1 marks a slot that goes nowhere. Too few rows drop the last ones, and
    spare rows are zero. A count of -1 keeps all: a mask's are counted, which waits for a GPU, and
    ids get a row for each slot, as they do for 0. ``max_token_num`` is a hint, and is ignored.
    """
    check_choice("map_type", map_type, ("mask", "index"))
    _check_routing(inp, routing_map)
    build = _map_of_mask if map_type == "mask" else _map_of_ids
    row_map, rows = build(routing_map, num_out_tokens)
    return spread(inp, row_map, traceable(maps.origins_of, inp)(row_map, rows)), row_map


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """As :func:`moe_permute` with a mask: the rows, their entries of ``probs``, and the map."""
    _check_routing(inp, routing_map)
    return _with_probs(inp, probs, *_map_of_mask(routing_map, num_out_tokens))


def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Splits, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """As :func:`moe_permute_with_probs`, with each expert's rows padded to a multiple by zeros.

    Also returns the padding before each expert (``None`` if there is none) and the padded counts.
    An expert's tokens beyond its entry of ``tokens_per_expert`` are dropped. That decides the
    result's size, so a tensor on a GPU makes the host wait.
    """
    _check_routing(inp, routing_map)
    check_count("align_size", align_size)
    counts = read_splits(tokens_per_expert, routing_map.shape[1], name="tokens_per_expert")
    pads = [-count % align_size for count in counts]
    sizes, added = torch.tensor([counts, pads]).to(inp.device, non_blocking=inp.is_cuda)
    chosen, offsets = _chosen(routing_map), added.cumsum(0) - added
    ranks = chosen.t().cumsum(1).t() - 1
    places = ranks + (sizes.cumsum(0) - sizes + offsets)
    row_map = places.where(chosen & (ranks < sizes), -1).int()
    results = _with_probs(inp, probs, row_map, sum(counts) + sum(pads))
    return *results, offsets if any(pads) else None, sizes + added


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Any = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """Sum each token's rows of ``inp``, times ``merging_probs`` (once ``probs``) if given.

    The probabilities have the shape of the routing map. ``row_id_map`` knows the number of tokens
    and any padding, so ``restore_shape`` and ``pad_offsets`` may be left out.
    """
    check_choice("map_type", map_type, ("mask", "index"))
    if probs is not None and merging_probs is not None:
        raise ValueError("probs is the old name of merging_probs; pass only one of them")
    check_tensor("inp", inp, (None, None))
    check_tensor("row_id_map", row_id_map, (None, None), inp.device, integers=True)
    shape = (row_id_map.shape[0], inp.shape[1])
    if restore_shape is not None and tuple(restore_shape) != shape:
        raise ValueError(f"restore_shape is {tuple(restore_shape)}; the result is {shape}")
    if _checks(row_id_map) and (row_id_map >= inp.shape[0]).any():
        needed = int(row_id_map.max()) + 1
        raise ValueError(f"inp has {inp.shape[0]} rows; row_id_map needs {needed}")
    weights = merging_probs if probs is None else probs
    if weights is not None:
        check_tensor("merging_probs", weights, row_id_map.shape, inp.device)
    return combine(inp, row_id_map, weights, inp.dtype)


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Cut the rows of ``inp`` into chunks; chunk ``n`` of the result is ``sorted_index[n]``."""
    return reorder(inp, *_chunk_maps(inp, split_sizes, sorted_index))


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """As :func:`moe_sort_chunks_by_index`, for ``probs [rows]`` too."""
    both = _chunk_maps(inp, split_sizes, sorted_index)
    check_tensor("probs", probs, inp.shape[:1], inp.device)
    return reorder(inp, *both), pick(probs, *both)


def _checks(values: Tensor) -> bool:
    return not is_traced(values) and may_inspect(values)


def _check_routing(inp: Tensor, routing_map: Tensor) -> None:
    check_tensor("inp", inp, (None, None))
    check_tensor("routing_map", routing_map, (inp.shape[0], None), inp.device, integers=None)
    check_count("the number of columns of routing_map", routing_map.shape[1])


def _row_count(num_out_tokens: Any) -> int:
    count: Any = num_out_tokens.item() if isinstance(num_out_tokens, Tensor) else num_out_tokens
    check_count("num_out_tokens", count, least=-1)
    return count


def _chosen(mask: Tensor) -> Tensor:
    if mask.dtype is torch.bool:
        return mask
    if _checks(mask) and (mask != mask.sign()).any():
        raise ValueError('routing_map must hold only 0, 1 and -1; for ids, pass map_type="index"')
    return mask > 0


def _map_of_mask(mask: Tensor, num_out_tokens: int) -> tuple[Tensor, int]:
    rows, chosen = _row_count(num_out_tokens), _chosen(mask)
    if rows < 0:
        rows = cast(int, chosen.sum().item())
    return traceable(maps.places_of_mask, mask)(chosen, rows), rows


def _map_of_ids(ids: Tensor, num_out_tokens: int) -> tuple[Tensor, int]:
    check_tensor("routing_map", ids, ids.shape, integers=True)
    rows = _row_count(num_out_tokens)
    rows = rows if rows > 0 else ids.numel()
    if _checks(ids) and (ids.long() < -1).any():
        raise ValueError(f"routing_map holds the expert id {int(ids.min())}; only -1 means none")
    return maps.places_of_ids(ids, rows)[0], rows


def _with_probs(
    inp: Tensor, probs: Tensor, row_map: Tensor, rows: int
) -> tuple[Tensor, Tensor, Tensor]:
    check_tensor("probs", probs, row_map.shape, inp.device)
    origins = traceable(maps.origins_of, inp)(row_map, rows)
    return spread(inp, row_map, origins), pick(probs, row_map, origins), row_map


def _chunk_maps(inp: Tensor, sizes: Tensor, order: Tensor) -> Any:
    """The places and origins of sorted chunks. Unchecked bad values make every row NaN."""
    check_tensor("inp", inp, (None, None))
    check_tensor("split_sizes", sizes, (None,), integers=True)
    check_tensor("sorted_index", order, sizes.shape, integers=True)
    rows, chunks = inp.shape[0], sizes.shape[0]
    check_count("the length of split_sizes", chunks)
    if _checks(sizes):
        read_splits(sizes, chunks, rows, name="split_sizes")
    if _checks(order) and sorted(order.tolist()) != list(range(chunks)):
        raise ValueError(
            f"sorted_index is {order.tolist()}; it must hold 0 to {chunks - 1}, once each"
        )
    sizes, order = (t.to(inp.device, non_blocking=inp.is_cuda) for t in (sizes, order))
    return traceable(maps.chunk_maps, inp)(sizes, order, rows, 1, rows)
