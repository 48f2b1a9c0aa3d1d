"""What all forms of the backward kernel do in a step: from products to the scores' gradients.

Scores are transposed, so their rows are keys, except in a ``swapped`` form. There the rings named
``k`` and ``v`` hold Q and dO, and those named ``q`` and ``dout`` hold K and V.
"""

from typing import NamedTuple

from lamina.kernels.attention.hopper.features import (
    LOG2_E,
    Features,
    add_alibi,
    add_bias,
    cap,
    drop,
    load_slope,
)
from lamina.kernels.attention.hopper.heads import own_half, pieces, resident, start_scores
from lamina.kernels.attention.hopper.memory import Ring, await_turn, end_turn, read_note, stage
from lamina.kernels.attention.hopper.schedule import Board, hide_after, hide_before, read_tile
from lamina.kernels.attention.hopper.shim import Value, gl, jit, warpgroup_mma_wait

# Notes on each step. They outlive the step's buffers, since dQ lags, so they have more slots.
LOW, HIGH, OWN_LEFT, PLANE, END, ROW, HEAD = map(gl.constexpr, range(7))
NOTES = gl.constexpr(7)


class Shared(NamedTuple):
    """Shared memory. What a form does not use is ``None``."""

    board: Board
    k: Ring
    v: Ring
    q: Ring
    dout: Ring
    lse: Value
    delta: Value
    notes: Value
    bias: Value
    own_factors: Value
    other_factors: Value
    """Dropout's. Like ``lse`` and ``delta``, they come and go with a stage of ``q``."""
    ds: Value
    """In a form without dQ, it holds P."""
    ds_full: Value
    outbox: Value


class Step(NamedTuple):
    """A program's count of its tiles, and of its steps in all of them."""

    number: Value
    turn: Value


@jit
def notes_of(turn: gl.tensor) -> gl.tensor:
    """The index of a step's first note."""
    return (turn & 3) * NOTES


@jit
def note(shared: Shared, turn: gl.tensor, FIELD: gl.constexpr) -> gl.tensor:
    """One of a step's notes."""
    return read_note(shared.notes, notes_of(turn) + FIELD)


@jit
def start_scoring(
    shared: Shared, turn: gl.tensor, FORM: gl.constexpr, GROUP: gl.constexpr
) -> Value:
    """Start K Q^T."""
    k, q = own_half(resident(shared.k, FORM.qk), GROUP), pieces(shared.q, turn, FORM.qk)
    await_turn(shared.q.full, turn)
    return start_scores(k, q)


@jit
def start_weighing(
    shared: Shared, turn: gl.tensor, FORM: gl.constexpr, GROUP: gl.constexpr
) -> Value:
    """Start V dO^T."""
    v, dout = own_half(resident(shared.v, FORM.v), GROUP), pieces(shared.dout, turn, FORM.v)
    await_turn(shared.dout.full, turn)
    return start_scores(v, dout)


@jit
def await_scores(
    shared: Shared,
    features: Features,
    scoring: Value,
    step: Step,
    PENDING: gl.constexpr,
    FORM: gl.constexpr,
    GROUP: gl.constexpr,
) -> gl.tensor:
    """The scores, with -inf where hidden. Unless they are ``natural``, they lack their scale."""
    low = note(shared, step.turn, LOW) + GROUP * 64
    high = note(shared, step.turn, HIGH) + GROUP * 64
    own_left = note(shared, step.turn, OWN_LEFT) - GROUP * 64
    if features.slopes is not None:
        tile = read_tile(shared.board, step.number)
        slope = load_slope(features, tile, note(shared, step.turn, HEAD))
    scores = warpgroup_mma_wait(PENDING, deps=[scoring])
    if features.squeeze is not None:
        scores = cap(scores, features)
    elif features.slopes is not None:
        scores = add_alibi(scores, slope, low, features)
    elif features.bias is not None:
        await_turn(shared.bias.full, step.turn)
        bias = stage(shared.bias, step.turn).slice(GROUP * 64, 64, 1).permute((1, 0))
        scores = add_bias(scores, bias.load(scores.type.layout), features, FORM)
        end_turn(shared.bias.free, step.turn)
    rows = gl.arange(0, 64, gl.SliceLayout(1, scores.type.layout))
    if (low + 63 > 0) | (own_left < 64):
        scores = hide_before(scores, gl.where(rows < own_left, low + rows, FORM.block))
    if FORM.swapped or features.bias is not None:
        last = -1 - note(shared, step.turn, ROW)
        if gl.minimum(high, last) < FORM.block - 1:
            scores = hide_after(scores, gl.minimum(high + rows, last))
    elif high < FORM.block - 1:  # padded queries have finite scores and an infinite lse
        scores = hide_after(scores, high + rows)
    return scores


@jit
def by_query(
    words: Value, turn: gl.tensor, like: gl.tensor, FORM: gl.constexpr, GROUP: gl.constexpr
) -> gl.tensor:
    """A step's ``lse`` or ``delta``, ready to be broadcast over ``like``."""
    words = words.index(turn & 1)
    if FORM.swapped:
        values = words.slice(GROUP * 64, 64).load(gl.SliceLayout(1, like.type.layout))[:, None]
    else:
        values = words.load(gl.SliceLayout(0, like.type.layout))[None, :]
    return values


@jit
def probabilities(
    shared: Shared,
    features: Features,
    scores: gl.tensor,
    turn: gl.tensor,
    FORM: gl.constexpr,
    GROUP: gl.constexpr,
) -> gl.tensor:
    """Those before dropout."""
    lse = by_query(shared.lse, turn, scores, FORM, GROUP)
    return gl.exp2((scores - lse) * LOG2_E if FORM.natural else scores * features.scale - lse)


@jit
def kept(
    shared: Shared, features: Features, p: gl.tensor, turn: gl.tensor, GROUP: gl.constexpr
) -> gl.tensor:
    """``p`` after dropout, if there is any, but without its gain."""
    if features.seed is not None:
        own, other = shared.own_factors.index(turn & 1), shared.other_factors.index(turn & 1)
        p = drop(p, own, other, features, GROUP)
    return p


@jit
def score_gradients(
    shared: Shared, features: Features, step: Step, FORM: gl.constexpr, GROUP: gl.constexpr
) -> Value:
    """The probabilities after dropout, and the gradient of the scaled products.

    Both lack dropout's gain, which ``delta`` has been divided by.
    """
    turn = step.turn
    scoring = start_scoring(shared, turn, FORM, GROUP)
    weighing = start_weighing(shared, turn, FORM, GROUP)
    scores = await_scores(shared, features, scoring, step, shared.v.tiles.shape[0], FORM, GROUP)
    if features.squeeze is None:
        p = probabilities(shared, features, scores, turn, FORM, GROUP)
        dp, p = warpgroup_mma_wait(0, deps=[weighing, p])
    else:  # registers cannot hold the tanh, the probabilities and their gradient at once
        dp, scores = warpgroup_mma_wait(0, deps=[weighing, scores])
    if FORM.swapped:
        end_turn(shared.dout.free, turn)
    if features.squeeze is not None:
        p = probabilities(shared, features, scores, turn, FORM, GROUP)
    delta = by_query(shared.delta, turn, p, FORM, GROUP)
    weights = kept(shared, features, p, turn, GROUP)
    ds = p * (dp - delta) if features.seed is None else weights * dp - p * delta
    if features.squeeze is not None:
        ds *= gl.maximum(1.0 - scores * scores, 0.0)
    return weights, ds
