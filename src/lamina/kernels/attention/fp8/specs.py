"""Launches of the two main kernels."""

from typing import Any

from lamina.common.attention_problem import AttentionProblem, Sizes
from lamina.kernels.attention.fp8.backward import fp8_attention_backward
from lamina.kernels.attention.fp8.casts import STEP_ELEMENTS
from lamina.kernels.attention.fp8.forward import fp8_attention_forward
from lamina.kernels.attention.fp8.operands import matrix_map, vector_map
from lamina.kernels.attention.fp8.units import BLOCK, Tokens
from lamina.kernels.attention.hopper.division import is_triangular
from lamina.kernels.attention.hopper.plan import plan_spec, token_steps
from lamina.kernels.attention.hopper.schedule import Walk
from lamina.kernels.attention.hopper.specs import (
    OPTIONS,
    Launches,
    backward_walk,
    forward_walk,
    sides,
)
from lamina.kernels.spec import Buffer, KernelSpec, TensorMap, cached_spec, ceil_div

_RUN_ROWS = 1280
"""A sum of so many terms loses 2.5% if all are alike, and next to nothing if their signs vary."""


def tokens_of(problem: AttentionProblem, sizes: Sizes) -> tuple[Tokens, Tokens]:
    """The shapes of q and k."""
    heads, group = problem.heads, problem.heads // problem.kv_heads
    queries = Tokens(problem.q_format, sizes.batch, sizes.q_rows, heads, group, problem.qk_size)
    return queries, queries._replace(rows=sizes.kv_rows, heads=problem.kv_heads, group=1)


def _plain(tokens: Tokens, rows: int) -> TensorMap:
    return matrix_map(tokens.places * tokens.size, tokens.size, (rows, tokens.size))


def _transposed(tokens: Tokens, chunk: int) -> TensorMap:
    return matrix_map(tokens.places * tokens.size, chunk, (tokens.size, chunk))


def _launches(
    kernel: Any,
    problem: AttentionProblem,
    sizes: Sizes,
    walk: Walk,
    processors: int,
    maps: dict[str, TensorMap],
    outputs: tuple[Buffer, ...],
    **more: float,
) -> Launches:
    queries, keys = tokens_of(problem, sizes)
    places = {"q_places": queries.places // queries.heads, "kv_places": keys.places // keys.heads}
    scalars = {**places, **walk._asdict(), **more}
    tiles = walk.sequences * walk.lanes * ceil_div(walk.own_rows, BLOCK.value)
    main = KernelSpec(kernel, (min(processors, tiles), 1, 1), outputs, scalars, OPTIONS, maps)
    if not problem.padded:
        return Launches(None, main)
    rows = (walk.own_rows, walk.other_rows)
    return Launches(
        plan_spec(walk.sequences, *rows, walk.lanes, walk.pair_above, BLOCK.value), main
    )


@cached_spec
def forward_specs(problem: AttentionProblem, sizes: Sizes, processors: int) -> Launches:
    """The main kernel takes the copies, the records, the starts, the plan, the counter and ``lse``.

    It adds to ``lse``, and gives ``out``.
    """
    (queries, keys), out = tokens_of(problem, sizes), sides(problem, sizes)[0]
    maps = {
        "q": _plain(queries, BLOCK.value),
        "q_steps": vector_map(queries.places, 64),
        "k": _plain(keys, BLOCK.value),
        "k_steps": vector_map(keys.places, BLOCK.value),
        "v": _transposed(keys, BLOCK.value),
        "out": out.view(64),
    }
    walk, outputs = forward_walk(problem, sizes), (out.buffer(problem.dtype),)
    return _launches(fp8_attention_forward, problem, sizes, walk, processors, maps, outputs)


@cached_spec
def backward_specs(problem: AttentionProblem, sizes: Sizes, processors: int) -> Launches:
    """The main kernel gives dK and dV, in which each key head may be several heads to be added.

    Its third output is scratch memory. It takes the copies, the records, the starts, the plan, the
    counter and the sums for dQ.
    """
    (queries, keys), size = tokens_of(problem, sizes), problem.qk_size
    walk, rows = backward_walk(problem, sizes, processors), STEP_ELEMENTS.value // size
    maps = {
        **dict.fromkeys(("q", "dout"), _plain(queries, rows)),
        **dict.fromkeys(("q_transposed", "dout_transposed"), _transposed(queries, rows)),
        **dict.fromkeys(("q_steps", "lse", "delta"), vector_map(queries.places, rows)),
        **dict.fromkeys(("k", "v"), _plain(keys, BLOCK.value)),
        "k_steps": vector_map(keys.places, 64),
        "k_transposed": _transposed(keys, 64),
        "dq": matrix_map(queries.places * size, size, (64, 64), bits=16),
    }
    lanes = sides(problem, sizes)[1]._replace(heads=walk.lanes)
    more = {
        "run": _RUN_ROWS // rows,
        "scale": problem.scale,
        "members": problem.heads // walk.lanes,
        "triangular": int(is_triangular(problem, sizes)),
        **token_steps(lanes.layout, lanes.batch, lanes.rows),
    }
    gradient, parked = (
        lanes.buffer(problem.dtype),
        Buffer((processors, 2 * BLOCK.value, size), "float32"),
    )
    kernel, outputs = fp8_attention_backward, (gradient, gradient, parked)
    return _launches(kernel, problem, sizes, walk, processors, maps, outputs, **more)
