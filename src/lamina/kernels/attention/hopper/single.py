"""Warpgroups that each give one gradient, for heads too wide to hold two.

One launch gives dQ. In another, both warpgroups have the same 64 keys: the first finds P and dV,
and the second dS and dK. That is seven products where one launch would take five, but nothing is
added up in memory.
"""

from typing import NamedTuple

from lamina.kernels.attention.hopper.features import Features
from lamina.kernels.attention.hopper.heads import (
    await_sums,
    pieces,
    resident,
    start_scores,
    start_sums,
    zeros_like,
)
from lamina.kernels.attention.hopper.memory import (
    Ring,
    accumulator_layout,
    as_operand,
    await_turn,
    end_turn,
)
from lamina.kernels.attention.hopper.schedule import Tile, await_tile, read_tile
from lamina.kernels.attention.hopper.shim import (
    Value,
    constexpr_function,
    gl,
    jit,
    mbarrier,
    warpgroup_mma_wait,
)
from lamina.kernels.attention.hopper.steps import (
    Shared,
    Step,
    await_scores,
    by_query,
    kept,
    probabilities,
    score_gradients,
)


class Target(NamedTuple):
    """A contiguous gradient, which is written from registers since shared memory is full."""

    pointer: Value
    batch_step: Value
    row_step: Value
    """In heads."""
    vectors: Value
    """The head size, in runs of 8."""
    gain: Value


@constexpr_function
def _store_layout(columns: int) -> object:
    """An accumulator's, after one exchange that lets four threads fill a sector of memory."""
    runs = [[0, 1 << bit] for bit in range(4, columns.bit_length() - 1)]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    registers = [[0, 1], [0, 2], [8, 0], *runs]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns])


@jit
def _write(target: Target, tile: Tile, sums: Value, GROUP: gl.constexpr) -> None:
    for i in gl.static_range(len(sums)):
        values = (sums[i] * target.gain).to(target.pointer.dtype.element_ty)
        values = gl.convert_layout(values, _store_layout(values.shape[1]))
        rows = gl.arange(0, 64, gl.SliceLayout(1, values.type.layout))[:, None]
        rows += tile.own_row + GROUP * 64
        columns = gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))[None, :]
        columns += i * sums[0].shape[1]
        head = tile.batch.to(gl.int64) * target.batch_step + tile.lane
        head += (tile.own_end + rows).to(gl.int64) * target.row_step
        at = target.pointer + head * target.vectors * 8 + columns
        gl.store(at, values, (rows < 0) & (columns < target.vectors * 8))


@jit
def _hold(ring: Ring, WIDTH: gl.constexpr, FORM: gl.constexpr) -> Value:
    """A tile's first pieces in registers, which spares shared memory their reads at every step."""
    layout: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(FORM.block), 2)
    first = resident(ring, WIDTH)[: FORM.held // ring.tiles.shape[2]]
    return [piece.load(layout) for piece in first]


@jit
def _dq_step(
    shared: Shared,
    features: Features,
    sums: Value,
    step: Step,
    FORM: gl.constexpr,
    GROUP: gl.constexpr,
) -> Value:
    _, ds = score_gradients(shared, features, step, FORM, GROUP)
    ds = as_operand(ds.to(shared.q.tiles.dtype), FORM.qk_box)
    sums = await_sums(start_sums(ds, pieces(shared.q, step.turn, FORM.qk), sums), ds)
    end_turn(shared.q.free, step.turn)
    return sums


@jit
def _dv_step(
    shared: Shared, features: Features, held: Value, sums: Value, step: Step, FORM: gl.constexpr
) -> Value:
    """P goes to the other warpgroup, which read this slot before it freed this stage of Q."""
    turn = step.turn
    k = held + resident(shared.k, FORM.qk)[len(held) :]
    await_turn(shared.q.full, turn)
    scoring = start_scores(k, pieces(shared.q, turn, FORM.qk))
    scores = await_scores(shared, features, scoring, step, 0, FORM, 0)
    p = probabilities(shared, features, scores, turn, FORM, 0)
    weights = as_operand(kept(shared, features, p, turn, 0).to(shared.ds.dtype), FORM.v_box)
    if features.squeeze is not None:
        p *= gl.maximum(1.0 - scores * scores, 0.0)
    shared.ds.index(turn & 1).store(p.to(shared.ds.dtype))
    await_turn(shared.dout.full, turn)
    summing = start_sums(weights, pieces(shared.dout, turn, FORM.v), sums)
    end_turn(shared.ds_full, turn)
    mbarrier.arrive(shared.q.free.index(turn & 1))
    sums = await_sums(summing, weights)
    end_turn(shared.dout.free, turn)
    return sums


@jit
def _dk_step(
    shared: Shared, features: Features, held: Value, sums: Value, step: Step, FORM: gl.constexpr
) -> Value:
    turn = step.turn
    v = held + resident(shared.v, FORM.v)[len(held) :]
    await_turn(shared.dout.full, turn)
    weighing = start_scores(v, pieces(shared.dout, turn, FORM.v))
    await_turn(shared.q.full, turn)
    dp = warpgroup_mma_wait(0, deps=[weighing])
    end_turn(shared.dout.free, turn)
    ds = kept(shared, features, dp, turn, 0) - by_query(shared.delta, turn, dp, FORM, 0)
    await_turn(shared.ds_full, turn)
    ds *= shared.ds.index(turn & 1).load(ds.type.layout).to(gl.float32)
    ds = as_operand(ds.to(shared.ds.dtype), FORM.qk_box)
    sums = await_sums(start_sums(ds, pieces(shared.q, turn, FORM.qk), sums), ds)
    end_turn(shared.q.free, turn)
    return sums


@jit
def differentiate_one(
    shared: Shared,
    features: Features,
    target: Target,
    members: gl.tensor,
    FORM: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """A warpgroup's whole work."""
    number, turn = 0, 0
    while await_tile(shared.board, number).blocks > 0:
        steps = read_tile(shared.board, number).blocks * members
        gl.assume(steps > 0)
        await_turn(shared.k.full, number)
        await_turn(shared.v.full, number)
        if FORM.dkv and GROUP == 0:
            held = _hold(shared.k, FORM.qk, FORM)
            sums = zeros_like(pieces(shared.dout, turn, FORM.v))
        else:
            held = _hold(shared.v, FORM.v, FORM)
            sums = zeros_like(pieces(shared.q, turn, FORM.qk))
        for _ in range(steps):
            if FORM.swapped:
                sums = _dq_step(shared, features, sums, Step(number, turn), FORM, GROUP)
            elif GROUP == 0:
                sums = _dv_step(shared, features, held, sums, Step(number, turn), FORM)
            else:
                sums = _dk_step(shared, features, held, sums, Step(number, turn), FORM)
            turn += 1
        end_turn(shared.k.free, number)
        end_turn(shared.v.free, number)
        _write(target, read_tile(shared.board, number), sums, GROUP if FORM.swapped else 0)
        number += 1
