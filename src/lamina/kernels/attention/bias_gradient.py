"""The gradient of an attention bias, summed in a fixed order over whatever it is broadcast to."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lamina.kernels.attention import arguments, scores, tiles
from lamina.kernels.attention.arguments import Call, Shape, Switches, counts, seal
from lamina.kernels.attention.backward import load_statistics
from lamina.kernels.attention.configs import Config
from lamina.kernels.attention.forward import SMALL_INPUTS
from lamina.kernels.attention.scores import Place
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, ceil_div

_TILE = tl.constexpr(32)


class Extents(NamedTuple):
    """The output's shape. Where an extent is 1, each program sums over that axis."""

    batch: Any
    heads: Any
    rows: Any
    keys: Any


@triton.jit(do_not_specialize_on_alignment=SMALL_INPUTS)
def attention_dbias(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    cu_q: tl.tensor,
    cu_kv: tl.tensor,
    starts_q: tl.tensor,
    starts_kv: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    slopes: tl.tensor,
    seed: tl.tensor,
    dout: tl.tensor,
    shifts: tl.tensor,
    deltas: tl.tensor,
    dbias: tl.tensor,
    sealed_shape: tl.tensor,
    strides: tl.tensor,
    settings: tl.tensor,
    factors: tl.tensor,
    sealed_extents: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    shape, offsets = Shape(*counts(sealed_shape)), (cu_q, cu_kv, starts_q, starts_kv)
    extents, extras = Extents(*counts(sealed_extents)), (bias, mask, slopes, seed, settings)
    is_pre_scale = Switches(*counts(settings[0])).pre_bias != 0
    across, down = tl.cdiv(extents.keys, _TILE), tl.cdiv(extents.rows, _TILE)
    key, first_query = tl.program_id(0) % across * _TILE, tl.program_id(0) // across % down * _TILE
    lane = tl.program_id(0) // (across * down)
    batches, heads = shape.batch // extents.batch, shape.heads // extents.heads

    total = tl.zeros((_TILE, _TILE), tl.float32)
    for turn in range(batches * heads):
        sequence = tiles.find_sequence(offsets, lane // extents.heads + turn // heads, shape)
        head = lane % extents.heads + turn % heads
        q_rows, k_rows, v_rows, dout_rows = tiles.head_rows(
            (q, k, v, dout), strides, sequence, head, shape, True
        )
        low, high = tiles.visible_queries(sequence, key, shape, _TILE, _TILE)
        if extents.rows > 1:
            high = tl.where(low < first_query + _TILE, tl.minimum(high, first_query + 1), 0)
            low = first_query
        for query in range(low, high, _TILE):
            place = Place(sequence, head, query, key)
            shift, delta = load_statistics(shifts, deltas, place, shape, _TILE)
            logits = tiles.streamed_products(q_rows, query, k_rows, key, _TILE, _TILE, CHUNK)
            grads = tiles.streamed_products(dout_rows, query, v_rows, key, _TILE, _TILE, CHUNK)
            statistics = (shift[:, None], delta[:, None])
            _, score_grads, product_grads = scores.score_gradients(
                logits, grads, statistics, place, shape, extras, factors, True, False
            )
            total += tl.where(is_pre_scale, product_grads * factors.scale, score_grads)

    if extents.rows == 1:
        total = tl.broadcast_to(tl.sum(total, 0)[None, :], (_TILE, _TILE))
    queries, keys = first_query + tl.arange(0, _TILE)[:, None], key + tl.arange(0, _TILE)[None, :]
    pointers = dbias + (lane.to(tl.int64) * extents.rows + queries) * extents.keys + keys
    tl.store(pointers, total, (queries < extents.rows) & (keys < extents.keys))


@cached_spec
def dbias_spec(call: Call, config: Config, dtype: str) -> KernelSpec:
    """Output: the gradient of a bias of type ``dtype``.

    A bias with one row would leave too few programs, so its gradient is float32
    ``[b, h, 1, s_kv]``, for the caller to sum.
    """
    problem, extents = call.problem, Extents(*call.bias_shape)
    if extents.rows == 1:
        extents, dtype = extents._replace(batch=call.sizes.batch, heads=problem.heads), "float32"
    tile_count = ceil_div(extents.rows, _TILE.value) * ceil_div(extents.keys, _TILE.value)
    return KernelSpec(
        attention_dbias,
        (extents.batch * extents.heads * tile_count, 1, 1),
        (Buffer(tuple(extents), dtype),),
        {
            **arguments.shared_scalars(call, config.chunk > 0),
            "sealed_extents": seal(extents),
            "CHUNK": 16 if problem.dtype == "float32" else 64,
        },
        {"num_warps": 4, "num_stages": 1, "enable_fp_fusion": True},
    )
