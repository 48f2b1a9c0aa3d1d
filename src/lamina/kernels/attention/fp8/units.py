"""Where a sequence lies in the FP8 copies, and the passes that fill in its records."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from lamina.common.attention_problem import FP8_RECORD, row_strides
from lamina.kernels.quantize.emit import EXPONENT, ONE, magnitude_bits
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, ceil_div

BLOCK = tl.constexpr(128)
ROWS = tl.constexpr(64)
"""Of one program of a pass."""
RECORD = tl.constexpr(FP8_RECORD)
Q, K, V, DOUT, CENTRE, Q_BALANCE, K_BALANCE = map(tl.constexpr, (0, 1, 2, 3, 128, 256, 384))
"""Where the record of a sequence's key head has its four units, and three numbers for each channel:
the keys' offset, a power of two that multiplies the queries, and its inverse for the keys."""
TOP = tl.constexpr(448.0)
LEAST_UNIT = tl.constexpr(2.0**-100)
VARYING = ["cu", "starts", "sequences", "rows", "blocks", "heads", "group"]
_NAN = tl.constexpr(0x7FC00000)


class Tokens(NamedTuple):
    """The shape of one tensor, in which ``group`` heads belong to one key head."""

    layout: str
    sequences: int
    rows: int
    heads: int
    group: int
    size: int

    @property
    def blocks(self) -> int:
        """Of one head of a copy. Even an empty sequence has one."""
        if self.layout == "thd":
            return self.rows // BLOCK.value + self.sequences
        return self.sequences * ceil_div(self.rows, BLOCK.value)

    @property
    def places(self) -> int:
        """The rows of a copy, over all heads."""
        return self.heads * self.blocks * BLOCK.value

    @property
    def lse(self) -> Buffer:
        """A number for each row of each head."""
        return Buffer((self.sequences, self.heads, self.rows)[self.layout == "thd" :], "float32")

    def launch(self, kernel: Any, outputs: tuple[Buffer | None, ...], **more: Any) -> KernelSpec:
        """A pass with a program for every ``ROWS`` rows of a copy."""
        scalars = {"sequences": self.sequences, "rows": self.rows, "blocks": self.blocks}
        scalars |= {"heads": self.heads, "group": self.group, "SIZE": self.size}
        return KernelSpec(kernel, (self.places // ROWS.value, 1, 1), outputs, scalars | more)


class Part(NamedTuple):
    """The rows of one program of a pass."""

    live: tl.tensor
    """Whether any sequence owns them."""
    batch: tl.tensor
    head: tl.tensor
    row: tl.tensor
    """The first one, in the caller's tensors."""
    count: tl.tensor
    """How many are tokens of the sequence."""
    place: tl.tensor
    """The first one, in a copy."""
    owner: tl.tensor
    """The number of the sequence's key head, among those of all sequences."""


@triton.jit
def _extent(cu: tl.tensor, starts: tl.tensor, n: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """The batch, first row and length of sequence ``n``, within ``rows`` whatever offsets say."""
    batch, start, length = n, n * 0, rows
    if cu is not None:
        length = tl.load(cu + n + 1).to(tl.int64) - tl.load(cu + n)
        length = tl.minimum(tl.maximum(length, 0), rows).to(tl.int32)
    if starts is not None:
        batch, start = n * 0, tl.minimum(tl.maximum(tl.load(starts + n), 0), rows - length)
    return batch, start, length


@triton.jit
def find_part(
    program: tl.tensor,
    cu: tl.tensor,
    starts: tl.tensor,
    sequences: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
) -> Part:
    """The rows of ``program``."""
    head, at = program % heads, program // heads * ROWS
    if starts is None:
        n = at // BLOCK // tl.cdiv(rows, BLOCK)
        batch, start, length = _extent(cu, starts, n, rows)
        first = n * tl.cdiv(rows, BLOCK)
    else:
        n, span = program * 0, sequences
        while span > 1:
            middle = n + span // 2
            n = tl.where(
                _extent(cu, starts, middle, rows)[1] // BLOCK + middle <= at // BLOCK, middle, n
            )
            span -= span // 2
        batch, start, length = _extent(cu, starts, n, rows)
        first = start // BLOCK + n
    own = at - first * BLOCK
    live = (own >= 0) & (own // BLOCK * BLOCK < tl.maximum(length, 1))
    place = (head * blocks * BLOCK + at).to(tl.int64)
    owner = ((n * heads + head) // group).to(tl.int64)
    return Part(live, batch.to(tl.int64), head, start + own, length - own, place, owner)


@triton.jit
def moved(part: Part, rows: tl.constexpr) -> Part:
    """The part so many rows further on, in the same block."""
    row, count, place = part.row + rows, part.count - rows, part.place + rows
    return Part(part.live, part.batch, part.head, row, count, place, part.owner)


@triton.jit
def load_part(x: tl.tensor, strides: tl.tuple, part: Part, SIZE: tl.constexpr) -> tl.tensor:
    """The part's rows in float32, with zeros after the sequence's end."""
    batch_stride, row_stride, head_stride = strides
    i = tl.arange(0, ROWS)[:, None]
    x += part.batch * batch_stride + part.head.to(tl.int64) * head_stride
    at = (part.row + i).to(tl.int64) * row_stride + tl.arange(0, SIZE)[None, :]
    return tl.load(x + at, i < part.count, 0.0).to(tl.float32)


@triton.jit
def in_lse(part: Part, heads: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The places of the part's rows in ``lse``."""
    return (part.batch * heads + part.head) * rows + part.row + tl.arange(0, ROWS)


@triton.jit
def by_channel(records: tl.tensor, part: Part, at: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The centre or a balance, as a row."""
    return tl.load(records + part.owner * RECORD + at + tl.arange(0, SIZE))[None, :]


@triton.jit
def centred(keys: tl.tensor, records: tl.tensor, part: Part) -> tl.tensor:
    """``keys`` less their offset. The padding stays zero."""
    keys -= by_channel(records, part, CENTRE, keys.shape[1])
    return tl.where(tl.arange(0, ROWS)[:, None] < part.count, keys, 0.0)


@triton.jit
def _sample(
    x: tl.tensor,
    strides: tl.tuple,
    offsets: tl.tuple,
    n: tl.tensor,
    head: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tuple:
    """Evenly spaced rows of sequence ``n``, and its length."""
    batch, start, length = _extent(offsets[0], offsets[1], n, offsets[2])
    row = start + tl.arange(0, BLOCK).to(tl.int64)[:, None] * length // BLOCK
    x += batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[2] + row * strides[1]
    return tl.load(x + tl.arange(0, SIZE)[None, :], length > 0, 0.0).to(tl.float32), length


@triton.jit
def _typical(sample: tl.tensor) -> tl.tensor:
    """Each channel's mean logarithm, read off the bits. Single outliers hardly move it."""
    sample = tl.abs(sample)
    bits = (sample + tl.sum(sample) / (sample.numel * 1024.0)).to(tl.int32, bitcast=True)
    return tl.sum(bits >> 15, 0) / (256.0 * BLOCK)


@triton.jit(
    do_not_specialize=[
        "cu_q",
        "starts_q",
        "cu_kv",
        "starts_kv",
        "q_rows",
        "kv_rows",
        "heads",
        "group",
    ]
)
def _survey(
    q: tl.tensor,
    k: tl.tensor,
    cu_q: tl.tensor,
    starts_q: tl.tensor,
    cu_kv: tl.tensor,
    starts_kv: tl.tensor,
    records: tl.tensor,
    counter: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    q_rows: tl.tensor,
    kv_rows: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    """Only clear differences count, so that ordinary input is neither centred nor balanced."""
    n, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    members = head * group + tl.arange(0, BLOCK)[:, None] % group
    queries, q_length = _sample(q, q_strides, (cu_q, starts_q, q_rows), n, members, SIZE)
    keys, kv_length = _sample(k, k_strides, (cu_kv, starts_kv, kv_rows), n, head, SIZE)
    mean, square = tl.sum(keys, 0) / BLOCK, tl.sum(keys * keys, 0) / BLOCK
    centre = tl.where(5 * mean * mean > square, mean, 0.0)
    lead = (_typical(keys - centre[None, :]) - _typical(queries)) / 2
    lead = tl.floor(lead - tl.sum(lead) / SIZE + 0.5)
    lead = tl.minimum(tl.maximum(lead.to(tl.int32), -2), 2)
    lead = tl.where(tl.minimum(q_length, kv_length) >= 64, lead << 23, 0)
    records += tl.program_id(0).to(tl.int64) * RECORD
    tl.store(records + tl.arange(0, 4), LEAST_UNIT)
    tl.store(records + CENTRE + tl.arange(0, SIZE), centre)
    tl.store(records + Q_BALANCE + tl.arange(0, SIZE), (lead + ONE).to(tl.float32, bitcast=True))
    tl.store(records + K_BALANCE + tl.arange(0, SIZE), (-lead + ONE).to(tl.float32, bitcast=True))
    if tl.program_id(0) == 0:
        tl.store(counter, 0)


@cached_spec
def survey_spec(
    queries: Tokens, keys: Tokens, q_strides: tuple[int, ...], k_strides: tuple[int, ...]
) -> KernelSpec:
    """Takes q, k and their offsets; gives records with units to be raised, and a zero counter."""
    owners = keys.sequences * keys.heads
    scalars = {
        "q_strides": row_strides(queries.layout, q_strides),
        "k_strides": row_strides(keys.layout, k_strides),
        "q_rows": queries.rows,
        "kv_rows": keys.rows,
        "heads": keys.heads,
        "group": queries.group,
        "SIZE": keys.size,
    }
    return KernelSpec(
        _survey, (owners, 1, 1), _records_and_counter(owners), scalars, {"num_warps": 8}
    )


@triton.jit
def _copy_records(kept: tl.tensor, records: tl.tensor, counter: tl.tensor) -> None:
    at = tl.program_id(0).to(tl.int64) * RECORD + tl.arange(0, RECORD)
    tl.store(records + at, tl.load(kept + at))
    if tl.program_id(0) == 0:
        tl.store(counter, 0)


@cached_spec
def copy_spec(owners: int) -> KernelSpec:
    """Takes forward's records; gives a copy that backward may change, and a zero counter."""
    return KernelSpec(_copy_records, (owners, 1, 1), _records_and_counter(owners), {})


def _records_and_counter(owners: int) -> tuple[Buffer, Buffer]:
    return Buffer((owners, FP8_RECORD), "float32"), Buffer((1,), "int32")


@triton.jit(do_not_specialize=[*VARYING, "which"])
def _raise_units(
    x: tl.tensor,
    records: tl.tensor,
    cu: tl.tensor,
    starts: tl.tensor,
    strides: tl.tuple,
    which: tl.tensor,
    sequences: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    """A norm bounds a row's elements after any rotation, and its products with other rows."""
    part = find_part(tl.program_id(0), cu, starts, sequences, rows, blocks, heads, group)
    if part.live:
        values = load_part(x, strides, part, SIZE)
        if which == K:
            values = centred(values, records, part)
        # The transposed copies are not balanced, so the largest value is a bound of its own.
        largest = tl.maximum(tl.max(tl.abs(values), 1), LEAST_UNIT)
        values *= (1 / largest)[:, None]  # squares might overflow
        if which < V:
            values *= by_channel(records, part, tl.where(which == Q, Q_BALANCE, K_BALANCE), SIZE)
        norms = tl.maximum(tl.sqrt(tl.sum(values * values, 1)), 1.0, tl.PropagateNan.ALL)
        bits = tl.max(magnitude_bits(norms * (largest / TOP)))
        bits = tl.where(bits < EXPONENT, (bits + 0x7FFFFF) & EXPONENT, _NAN)
        unit = records.to(tl.pointer_type(tl.int32)) + part.owner * RECORD + which
        tl.atomic_max(unit, bits, sem="relaxed")


@cached_spec
def raise_spec(tokens: Tokens, strides: tuple[int, ...], which: int) -> KernelSpec:
    """Takes a tensor, the records, and its offsets.

    The unit becomes NaN if a value is not finite.
    """
    return tokens.launch(_raise_units, (), strides=row_strides(tokens.layout, strides), which=which)
