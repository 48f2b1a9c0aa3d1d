"""From what attention's backward leaves to the QKV projection's gradient in a Usage, in one pass.

A program takes one head of a tile's rows, as the two halves that RoPE pairs up. It finishes dQ,
rotates back, and goes through the head's RMSNorm.
"""

from dataclasses import replace

import triton
import triton.language as tl

from lamina.common.formats import Usage
from lamina.common.prologue import Norm
from lamina.common.rope_problem import RopeProblem
from lamina.kernels.quantize.emit import VARYING, column_sums, emit, is_needless, producer_spec
from lamina.kernels.rope import pair_turns, position_of
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, ceil_div


@triton.jit(
    do_not_specialize=["inner", "table_rows", "entries"],
    do_not_specialize_on_alignment=["positions"],
)
def _turns_back(
    angles: tl.tensor,
    positions: tl.tensor,
    turns: tl.tensor,
    inner: tl.tensor,
    table_rows: tl.tensor,
    entries: tl.tensor,
    OFFSETS: tl.constexpr,
    SIZE: tl.constexpr,
    SEQUENCE_FIRST: tl.constexpr,
) -> None:
    place = tl.program_id(0) // inner if SEQUENCE_FIRST else tl.program_id(0) % inner
    token = tl.program_id(0).to(tl.int64)
    position = position_of(token, place.to(tl.int64), positions, entries, OFFSETS)
    matrix = pair_turns(angles, position, table_rows, SIZE, SIZE // 2, False, True)
    turns += token * (2 * SIZE) + tl.arange(0, SIZE // 2)[None, :]
    for entry in tl.static_range(4):
        tl.store(turns + entry * (SIZE // 2), matrix[entry].to(turns.dtype.element_ty))


@cached_spec
def turns_spec(
    problem: RopeProblem, tokens: tuple[int, int], table: tuple[int, int], entries: int, dtype: str
) -> KernelSpec:
    """Takes the angles and the positions, and gives each token's inverse rotations."""
    (outer, inner), (table_rows, size) = tokens, table
    scalars = {"inner": inner, "table_rows": table_rows, "entries": entries, "OFFSETS": entries > 0}
    scalars |= {"SIZE": size, "SEQUENCE_FIRST": problem.sequence_first}
    outputs = (Buffer((outer * inner, 4, size // 2), dtype),)
    return KernelSpec(_turns_back, (outer * inner, 1, 1), outputs, scalars, {"num_warps": 1})


@triton.jit
def _half(
    rows: tl.tensor, real: tl.tensor, HALF: tl.constexpr, SHUFFLED: tl.constexpr = False
) -> tl.tensor:
    """``HALF`` numbers from each of a column of pointers."""
    if SHUFFLED:
        pairs = tl.arange(0, HALF // 2)
        at = rows + tl.max_contiguous(tl.multiple_of(pairs // 4 * 8 + pairs % 4, 4), 4)[None, :]
        even, odd = tl.load(at, real, 0.0), tl.load(at + 4, real, 0.0)
        values = tl.join(even, odd).reshape(rows.shape[0], HALF)
    else:
        values = tl.load(rows + tl.arange(0, HALF)[None, :], real, 0.0)
    return values


@triton.jit
def _tile(x: tl.tensor, y: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    """The first or the second 128 columns of a head."""
    if x.shape[1] == 64:
        tile = tl.join(x, y).permute(0, 2, 1).reshape(x.shape[0], 128)
    else:
        tile = y if WHICH else x
    return tile


@triton.jit
def _through_norm(
    dx: tl.tensor, dy: tl.tensor, given: tl.tuple, real: tl.tensor, norm: tl.tuple
) -> tl.tuple:
    """The gradient of the norm's input. The tile's share of gamma's is stored."""
    inputs, gamma, shares, is_tile = given
    eps, gamma_offset = norm
    HALF: tl.constexpr = dx.shape[1]
    x, y = inputs[0].to(tl.float32), inputs[1].to(tl.float32)
    inverse = tl.rsqrt(tl.sum(x * x + y * y, 1)[:, None] / (2 * HALF) + eps)
    inverse = tl.where(real, inverse, 0.0)
    x, y = x * inverse, y * inverse
    for which in tl.static_range(HALF // 64):
        share = column_sums(_tile(dx * x, dy * y, which))
        tl.store(shares + which * 128 + tl.arange(0, 128)[None, :], share, is_tile)
    gamma += tl.arange(0, HALF)[None, :]
    dx *= tl.load(gamma).to(tl.float32) + gamma_offset
    dy *= tl.load(gamma + HALF).to(tl.float32) + gamma_offset
    along = tl.sum(dx * x + dy * y, 1)[:, None] / (2 * HALF)
    return (dx - x * along) * inverse, (dy - y * along) * inverse


@triton.jit(do_not_specialize=[*VARYING, "inner", "outer_gains", "inner_gains"])
def pack_heads(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    gains: tl.tensor,
    turns: tl.tensor,
    source: tl.tensor,
    q_gamma: tl.tensor,
    k_gamma: tl.tensor,
    shares: tl.tensor,
    scales: tl.tensor,
    measured: tl.tensor,
    amax: tl.tensor,
    plain: tl.tensor,
    rowwise: tl.tensor,
    row_scale: tl.tensor,
    columnwise: tl.tensor,
    column_scale: tl.tensor,
    sums: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    padded_rows: tl.tensor,
    padded_width: tl.tensor,
    slot: tl.tensor,
    top: tl.tensor,
    one: tl.tensor,
    inner: tl.tensor,
    strides: tl.tuple,
    outer_gains: tl.tensor,
    inner_gains: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    gamma_offset: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
    GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Each group has ``QUERIES`` heads of q, and then ``KEYS`` of k and as many of v."""
    if is_needless(scales, slot, rowwise, columnwise):
        return
    pointers = (scales, measured, amax, plain, rowwise, row_scale, columnwise, column_scale, sums)
    numbers = (num_rows, width, padded_rows, padded_width, slot, top, one)
    HALF: tl.constexpr = SIZE // 2
    GROUP: tl.constexpr = QUERIES + 2 * KEYS
    SHUFFLED: tl.constexpr = q.dtype.element_ty != k.dtype.element_ty and gains is None
    for step in range(TILES):
        number = tl.program_id(0) * TILES + step
        first, head = number // (GROUPS * GROUP) * ROWS, number % (GROUPS * GROUP)
        group, member = head // GROUP, head % GROUP
        rows = first + tl.arange(0, ROWS)[:, None]
        real, tokens = rows < num_rows, rows.to(tl.int64)
        # These loads come before any branch, so that they are under way beside the gradient's.
        rotated = real & (member < QUERIES + KEYS)
        if source is not None:
            at_head = source + (tokens * (GROUPS * GROUP) + head) * SIZE
            inputs = _half(at_head, rotated, HALF), _half(at_head + HALF, rotated, HALF)
        if turns is not None:
            matrix = turns + tokens * (4 * HALF)
            a, b = _half(matrix, rotated, HALF), _half(matrix + HALF, rotated, HALF)
            c, d = _half(matrix + SIZE, rotated, HALF), _half(matrix + 3 * HALF, rotated, HALF)
        if member < QUERIES:
            own, major, minor = group * QUERIES + member, rows // inner, rows % inner
            queries = q + own.to(tl.int64) * strides[2] + major.to(tl.int64) * strides[0]
            queries += minor.to(tl.int64) * strides[1]
            x, y = _half(queries, real, HALF, SHUFFLED), _half(queries + HALF, real, HALF, SHUFFLED)
            x, y = x.to(tl.float32), y.to(tl.float32)
            if gains is not None:
                at = major * outer_gains + minor * inner_gains + own // (QUERIES // KEYS)
                gain = tl.load(gains + at, real, 0.0)
                x, y = x * gain, y * gain
            elif SHUFFLED:
                x, y = x * scale, y * scale
        else:
            others = k if member < QUERIES + KEYS else v
            others += ((tokens * GROUPS + group) * KEYS + (member - QUERIES) % KEYS) * SIZE
            x, y = _half(others, real, HALF), _half(others + HALF, real, HALF)
            x, y = x.to(tl.float32), y.to(tl.float32)
        if turns is not None:
            if member < QUERIES + KEYS:
                x, y = x * a + y * b, x * c + y * d
                if source is not None:
                    gamma = q_gamma if member < QUERIES else k_gamma
                    of_norm = inputs, gamma, shares + number.to(tl.int64) * SIZE, first < num_rows
                    x, y = _through_norm(x, y, of_norm, real, (eps, gamma_offset))
        for which in tl.static_range(SIZE // 128):
            tile = number * (SIZE // 128) + which
            emit(_tile(x, y, which), tile, 0, width, pointers, numbers, BLOCK_ROWS, POWER_OF_TWO)


@cached_spec
def pack_spec(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    gain_strides: tuple[int, ...],
    kv_heads: int,
    packing: tuple[int, float, Norm],
    usage: Usage,
    slot: int,
) -> KernelSpec:
    """``shape`` and ``strides`` are q's, whose heads are 128 or 256 wide. See ``fused.pack``."""
    (outer, inner, heads, size), (groups, scale, norm) = shape, packing
    scalars = {
        "inner": inner,
        "strides": strides[:3],
        "outer_gains": gain_strides[0],
        "inner_gains": gain_strides[1],
        "scale": scale,
        "eps": norm.eps,
        "gamma_offset": norm.gamma_offset,
        "GROUPS": groups,
        "QUERIES": heads // groups,
        "KEYS": kv_heads // groups,
        "SIZE": size,
    }
    width = (heads + 2 * kv_heads) * size
    spec = producer_spec(pack_heads, outer * inner, width, usage, slot, scalars, repeats=True)
    grid = (ceil_div(spec.grid[0], size // 128), 1, 1)
    return replace(spec, grid=grid, options={**spec.options, "maxnreg": 128})  # two programs fit
