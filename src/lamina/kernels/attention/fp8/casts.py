"""The passes that write the 8-bit copies, and the one that decodes dQ.

FP8 products want both factors contiguous along the sum, so some copies are transposed: in chunks of
tokens, each ``[size, chunk]``. Within each 16, tokens are in the order in which a warpgroup's
registers hold the other factor. ptxas corrupts a transposed copy that shares its conversion with
another (see ``quantize.emit``), so a factor ``one`` keeps them apart.
"""

import math

import triton
import triton.language as tl

from lamina.common.attention_problem import row_strides
from lamina.kernels.attention.fp8.integers import in_steps, key_steps, rotate, step_for
from lamina.kernels.attention.fp8.units import (
    BLOCK,
    CENTRE,
    DOUT,
    K_BALANCE,
    LEAST_UNIT,
    Q_BALANCE,
    RECORD,
    ROWS,
    TOP,
    VARYING,
    K,
    Part,
    Q,
    Tokens,
    V,
    by_channel,
    centred,
    find_part,
    in_lse,
    load_part,
    moved,
)
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec

DS_GAIN = tl.constexpr(0.5)
"""Keeps dS within E5M2. It is at most half the product of two norms, each at most ``TOP``."""
DQ_GAIN = tl.constexpr(2.0**-10)
"""Keeps the sums for dQ within float16."""
STEP_ELEMENTS = tl.constexpr(8192)
"""How much of Q one step of backward takes."""
_E4M3 = "float8_e4m3fn"
_LOG2_E = tl.constexpr(math.log2(math.e))
_LOG2_TOP = tl.constexpr(math.log2(TOP.value))


@triton.jit
def _at(part: Part, SIZE: tl.constexpr) -> tl.tensor:
    return part.place * SIZE + (tl.arange(0, ROWS)[:, None] * SIZE + tl.arange(0, SIZE)[None, :])


@triton.jit
def _store_transposed(
    copy: tl.tensor, x: tl.tensor, part: Part, CHUNK: tl.constexpr, BY_ROWS: tl.constexpr = False
) -> None:
    """The other factor has these tokens as an accumulator's columns, or else as its rows."""
    SIZE: tl.constexpr = x.shape[1]
    x = x.to(copy.dtype.element_ty)
    if BY_ROWS:
        x = x.reshape(ROWS // 16, 2, 8, SIZE).permute(3, 0, 2, 1)
    else:
        x = x.reshape(ROWS // 16, 2, 4, 2, SIZE).permute(4, 0, 2, 1, 3)
    copy += part.place // CHUNK * (CHUNK * SIZE) + part.place % CHUNK // ROWS * ROWS
    at = tl.arange(0, SIZE)[:, None] * CHUNK + tl.arange(0, ROWS)[None, :]
    tl.store(copy + at, x.reshape(SIZE, ROWS))


@triton.jit
def _unit(records: tl.tensor, part: Part, WHICH: tl.constexpr) -> tl.tensor:
    return tl.load(records + part.owner * RECORD + WHICH)


@triton.jit
def _reversed() -> tl.tensor:
    """This program's number from the end, where the pass before left its input in L2."""
    return tl.num_programs(0) - 1 - tl.program_id(0)


@triton.jit(do_not_specialize=VARYING)
def _cast_queries(
    q: tl.tensor,
    records: tl.tensor,
    cu: tl.tensor,
    starts: tl.tensor,
    rotated: tl.tensor,
    steps: tl.tensor,
    lse: tl.tensor,
    transposed: tl.tensor,
    shifts: tl.tensor,
    strides: tl.tuple,
    scale: tl.tensor,
    mantissa: tl.tensor,
    power: tl.tensor,
    sequences: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    part = find_part(_reversed(), cu, starts, sequences, rows, blocks, heads, group)
    if part.live:
        i = tl.arange(0, ROWS)
        x = load_part(q, strides, part, SIZE)
        gain, balance = 1 / _unit(records, part, Q), by_channel(records, part, Q_BALANCE, SIZE)
        shift = tl.sum(x * by_channel(records, part, CENTRE, SIZE), 1) * scale
        if lse is not None:
            tl.store(lse + in_lse(part, heads, rows), shift, i < part.count)
        if transposed is not None:
            tl.store(shifts + part.place + i, shift)
            _store_transposed(transposed, x * gain, part, STEP_ELEMENTS // SIZE)
        mixed = rotate(x * (gain * balance))
        step = step_for(tl.max(tl.abs(mixed), 1) * mantissa, 1)
        tl.store(rotated + _at(part, SIZE), in_steps(mixed, step / mantissa))
        step *= _unit(records, part, Q) * _unit(records, part, K) * power
        # Zero would spoil the -inf of a hidden score.
        tl.store(steps + part.place + i, tl.where(step < LEAST_UNIT, LEAST_UNIT, step))


def _integers(tokens: Tokens) -> tuple[Buffer, Buffer]:
    """A rotated copy and its steps."""
    return Buffer((tokens.places, tokens.size), "int8"), Buffer((tokens.places,), "float32")


@cached_spec
def queries_spec(
    queries: Tokens, strides: tuple[int, ...], scale: float, forward: bool, backward: bool
) -> KernelSpec:
    """Takes q, the records and the offsets, and gives the rotated copy and its steps.

    Those include both units and the scale, so they give scores in base 2.
    What centring the keys takes from each row's scores follows for ``forward``, laid out like
    ``lse``. For ``backward``, a transposed copy follows, and the same numbers laid out like a copy.
    """
    copy = Buffer((queries.places, queries.size), _E4M3)
    later = (copy, Buffer(copy.shape[:1], "float32")) if backward else (None, None)
    outputs = *_integers(queries), queries.lse if forward else None, *later
    mantissa, exponent = math.frexp(scale * _LOG2_E.value)
    numbers = {"scale": scale, "mantissa": mantissa, "power": 2.0**exponent}
    return queries.launch(
        _cast_queries, outputs, strides=row_strides(queries.layout, strides), **numbers
    )


@triton.jit
def _write_keys(
    k: tl.tensor,
    strides: tl.tuple,
    records: tl.tensor,
    halves: tl.tuple,
    rotated: tl.tensor,
    steps: tl.tensor,
    transposed: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    mixed: tl.tuple = ()
    for half in tl.static_range(2):
        part = halves[half]
        x = centred(load_part(k, strides, part, SIZE), records, part)
        x *= 1 / _unit(records, part, K)
        if transposed is not None:
            _store_transposed(transposed, x, part, 64, True)
        mixed += (rotate(x * by_channel(records, part, K_BALANCE, SIZE)),)
    found = key_steps(tl.max(tl.abs(mixed[0]), 1), tl.max(tl.abs(mixed[1]), 1))
    for half in tl.static_range(2):
        tl.store(rotated + _at(halves[half], SIZE), in_steps(mixed[half], found[half]))
        tl.store(steps + halves[half].place + tl.arange(0, ROWS), found[half])


@triton.jit(do_not_specialize=VARYING)
def _cast_keys(
    k: tl.tensor,
    v: tl.tensor,
    records: tl.tensor,
    cu: tl.tensor,
    starts: tl.tensor,
    rotated: tl.tensor,
    steps: tl.tensor,
    v_transposed: tl.tensor,
    values: tl.tensor,
    transposed: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    one: tl.tensor,
    sequences: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    part = find_part(_reversed(), cu, starts, sequences, rows, blocks, heads, group)
    if part.live:
        # Of a block's two programs, one takes its keys and the other its values.
        if part.place % BLOCK == 0:
            halves = part, moved(part, ROWS)
            _write_keys(k, k_strides, records, halves, rotated, steps, transposed, SIZE)
        else:
            for half in tl.static_range(2):
                own = moved(part, -half * ROWS)
                x = load_part(v, v_strides, own, SIZE) * (1 / _unit(records, own, V))
                if v_transposed is not None:
                    _store_transposed(v_transposed, x * one, own, BLOCK)
                if values is not None:
                    tl.store(values + _at(own, SIZE), x.to(values.dtype.element_ty))


@cached_spec
def keys_spec(
    keys: Tokens,
    k_strides: tuple[int, ...],
    v_strides: tuple[int, ...],
    forward: bool,
    backward: bool,
) -> KernelSpec:
    """Takes k, v, the records and the offsets.

    It gives rotated keys and their steps; for ``forward``, transposed values; and for ``backward``,
    values and transposed keys.
    """
    copy = Buffer((keys.places, keys.size), _E4M3)
    return keys.launch(
        _cast_keys,
        (*_integers(keys), *(copy if wanted else None for wanted in (forward, backward, backward))),
        one=1.0,
        k_strides=row_strides(keys.layout, k_strides),
        v_strides=row_strides(keys.layout, v_strides),
    )


@triton.jit(do_not_specialize=VARYING)
def _cast_gradient(
    dout: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    shifts: tl.tensor,
    records: tl.tensor,
    cu: tl.tensor,
    starts: tl.tensor,
    plain: tl.tensor,
    transposed: tl.tensor,
    delta: tl.tensor,
    subtrahends: tl.tensor,
    sums: tl.tensor,
    strides: tl.tuple,
    one: tl.tensor,
    sequences: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    part = find_part(_reversed(), cu, starts, sequences, rows, blocks, heads, group)
    if part.live:
        x, y = load_part(dout, strides, part, SIZE), load_part(out, strides, part, SIZE)
        i = tl.arange(0, ROWS)
        logs = tl.load(lse + in_lse(part, heads, rows), i < part.count, -float("inf"))
        shift, gain = tl.load(shifts + part.place + i), 1 / _unit(records, part, DOUT)
        tl.store(sums + _at(part, SIZE), 0.0)
        # The rounding of a huge one could overflow the probabilities, so it errs high.
        error = (tl.abs(logs) + tl.abs(shift)) / 2**21
        less = (logs - shift + tl.where(error > 1, error, 0.0)) * _LOG2_E - _LOG2_TOP
        tl.store(subtrahends + part.place + i, tl.where(logs == -float("inf"), float("inf"), less))
        encoded = (x * gain).to(plain.dtype.element_ty)
        tl.store(plain + _at(part, SIZE), encoded)
        # From the rounded gradient, so that it cancels dP where one key has all the weight.
        total = tl.sum(encoded.to(tl.float32) * y, 1) * (DS_GAIN / TOP) / _unit(records, part, V)
        tl.store(delta + part.place + i, total)
        _store_transposed(transposed, x * (gain * one), part, STEP_ELEMENTS // SIZE)


@cached_spec
def gradient_spec(queries: Tokens, strides: tuple[int, ...]) -> KernelSpec:
    """Takes ``dout``, ``out``, ``lse``, the queries' shifts, the records and the offsets.

    It gives both copies, the row sums, what to take from the scores to leave ``log2(TOP * P)``, and
    zeros to add dQ to.
    """
    copy, by_row = (
        Buffer((queries.places, queries.size), _E4M3),
        Buffer((queries.places,), "float32"),
    )
    outputs = copy, copy, by_row, by_row, Buffer(copy.shape, "float16")
    return queries.launch(
        _cast_gradient, outputs, strides=row_strides(queries.layout, strides), one=1.0
    )


@triton.jit
def _dq_gain(record: tl.tensor, scale: tl.tensor) -> tl.tensor:
    gain = scale / (DS_GAIN * DQ_GAIN) * tl.load(record + K) * tl.load(record + V)
    return gain * tl.load(record + DOUT)


@triton.jit
def _dq_gains(records: tl.tensor, gains: tl.tensor, scale: tl.tensor) -> None:
    owner = tl.program_id(0).to(tl.int64)
    tl.store(gains + owner, _dq_gain(records + owner * RECORD, scale))


@cached_spec
def gains_spec(owners: int, scale: float) -> KernelSpec:
    """Takes the records, and gives for each the factor that turns the sums into dQ."""
    outputs = (Buffer((owners,), "float32"),)
    return KernelSpec(_dq_gains, (owners, 1, 1), outputs, {"scale": scale}, {"num_warps": 1})


@triton.jit(do_not_specialize=VARYING)
def _decode_dq(
    sums: tl.tensor,
    records: tl.tensor,
    cu: tl.tensor,
    starts: tl.tensor,
    dq: tl.tensor,
    strides: tl.tuple,
    scale: tl.tensor,
    sequences: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    part = find_part(_reversed(), cu, starts, sequences, rows, blocks, heads, group)
    if part.live:
        gain = _dq_gain(records + part.owner * RECORD, scale)
        x = tl.load(sums + _at(part, SIZE)).to(tl.float32) * gain
        i = tl.arange(0, ROWS)[:, None]
        dq += part.batch * strides[0] + part.head * SIZE
        at = (part.row + i).to(tl.int64) * strides[1] + tl.arange(0, SIZE)[None, :]
        tl.store(dq + at, x.to(dq.dtype.element_ty), i < part.count)


@cached_spec
def dq_spec(queries: Tokens, dq: Buffer, strides: tuple[int, ...], scale: float) -> KernelSpec:
    """Takes the sums that backward left, the records and the offsets. Padding is left unwritten."""
    steps = row_strides(queries.layout, strides)
    return queries.launch(_decode_dq, (dq,), strides=steps, scale=scale)
