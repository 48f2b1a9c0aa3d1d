"""Launches of the two main kernels: their views of memory, and how their work is divided."""

import math
from typing import Any, NamedTuple

from lamina.common.attention_problem import AttentionProblem, Sizes, lse_shape, row_strides
from lamina.kernels.attention.hopper.backward import hopper_attention_backward
from lamina.kernels.attention.hopper.division import NEVER, STEP_ELEMENTS, divide, is_triangular
from lamina.kernels.attention.hopper.forward import hopper_attention_forward
from lamina.kernels.attention.hopper.memory import ragged_map
from lamina.kernels.attention.hopper.plan import TILE, plan_spec, token_steps
from lamina.kernels.attention.hopper.schedule import Walk
from lamina.kernels.spec import Buffer, KernelSpec, TensorMap, cached_spec, ceil_div

Strides = tuple[int, ...]

# How much of L2 a section of lanes may fill.
_RESIDENT_KEY_BYTES = 8 << 20
_RESIDENT_QUERY_BYTES = 16 << 20
# Three warpgroups start with equal shares of the registers, and then trade them.
_OPTIONS = {"num_warps": 4, "maxnreg": 168, "enable_fp_fusion": True}


class Launches(NamedTuple):
    """A main kernel and, if lengths are on the device, the kernel that plans its work."""

    plan: KernelSpec | None
    main: KernelSpec


class _Side(NamedTuple):
    """The shape of one tensor."""

    layout: str
    batch: int
    rows: int
    heads: int
    size: int

    def buffer(self, dtype: str) -> Buffer:
        tokens = {"bshd": (self.batch, self.rows), "sbhd": (self.rows, self.batch)}
        return Buffer((*tokens.get(self.layout, (self.rows,)), self.heads, self.size), dtype)

    def view(self, box_rows: int, strides: Strides | None = None) -> TensorMap:
        """Heads lie side by side along the columns. Without ``strides`` it is contiguous."""
        if strides is None:
            steps = token_steps(self.layout, self.batch, self.rows).values()
            batch_stride, row_stride = (step * self.heads * self.size for step in steps)
            head_stride = self.size
        else:
            batch_stride, row_stride, head_stride = row_strides(self.layout, strides)
        columns = (self.heads - 1) * head_stride + self.size
        return ragged_map((self.batch, columns), (batch_stride, row_stride), (box_rows, self.size))


def _sides(problem: AttentionProblem, sizes: Sizes) -> tuple[_Side, _Side]:
    batch = 1 if problem.q_format == "thd" else sizes.batch
    queries = _Side(problem.q_format, batch, sizes.q_rows, problem.heads, problem.qk_size)
    return queries, queries._replace(rows=sizes.kv_rows, heads=problem.kv_heads)


def _reach(problem: AttentionProblem, sizes: Sizes) -> tuple[int, int]:
    """The window's two bounds, with a distance that no key has in place of "unbounded"."""
    far = sizes.q_rows + sizes.kv_rows
    left, right = (far if n < 0 else min(n, far) for n in (problem.left, problem.right))
    return left, right


def _launches(
    kernel: Any,
    problem: AttentionProblem,
    walk: Walk,
    strides: tuple[Strides, ...],
    processors: int,
    maps: dict[str, TensorMap],
    outputs: tuple[Buffer, ...],
    **more: int,
) -> Launches:
    heads = {f"{name}_head": steps[-2] for name, steps in zip("qkv", strides, strict=True)}
    scalars = {**heads, **walk._asdict(), **more, "scale": problem.scale * math.log2(math.e)}
    tiles = walk.sequences * walk.lanes * ceil_div(walk.own_rows, TILE.value)
    main = KernelSpec(kernel, (min(processors, tiles), 1, 1), outputs, scalars, _OPTIONS, maps)
    if not problem.padded:
        return Launches(None, main)
    rows = (walk.own_rows, walk.other_rows)
    return Launches(plan_spec(walk.sequences, *rows, walk.lanes, walk.pair_above), main)


@cached_spec
def forward_specs(
    problem: AttentionProblem, sizes: Sizes, strides: tuple[Strides, ...], processors: int
) -> Launches:
    """The main kernel takes q, k, v and the plan, and gives ``out``, ``lse`` and its counter."""
    queries, keys = _sides(problem, sizes)
    left, right = _reach(problem, sizes)
    walk = Walk(
        sequences=sizes.batch,
        own_rows=sizes.q_rows,
        other_rows=sizes.kv_rows,
        lanes=problem.heads,
        share=problem.heads // problem.kv_heads,
        behind=left,
        ahead=right,
        bottom_right=int(problem.bottom_right),
        pair_above=NEVER,
        resident=_RESIDENT_KEY_BYTES // (4 * problem.qk_size),
    )
    maps = {
        "q": queries.view(TILE.value, strides[0]),
        "k": keys.view(TILE.value, strides[1]),
        "v": keys.view(TILE.value, strides[2]),
        "out": queries.view(64),
    }
    lse, counter = Buffer(lse_shape(problem, sizes), "float32"), Buffer((1,), "int32", zeroed=True)
    outputs = (queries.buffer(problem.dtype), lse, counter)
    return _launches(hopper_attention_forward, problem, walk, strides, processors, maps, outputs)


def _backward_walk(problem: AttentionProblem, sizes: Sizes, processors: int) -> Walk:
    left, right = _reach(problem, sizes)
    share, pair_above = divide(problem, sizes, processors)
    row_bytes = 8 * problem.qk_size * problem.heads // problem.kv_heads  # of Q, dO and dQ
    # Sections serve only to start long tiles early. Where units are alike, lanes go one by one.
    uneven = is_triangular(problem, sizes) and pair_above > 0
    return Walk(
        sequences=sizes.batch,
        own_rows=sizes.kv_rows,
        other_rows=sizes.q_rows,
        lanes=problem.kv_heads * share,
        share=share,
        behind=right,
        ahead=left,
        bottom_right=int(problem.bottom_right),
        pair_above=pair_above,
        resident=_RESIDENT_QUERY_BYTES // row_bytes if uneven else 0,
    )


@cached_spec
def backward_specs(
    problem: AttentionProblem, sizes: Sizes, strides: tuple[Strides, ...], processors: int
) -> Launches:
    """The main kernel gives dK and dV, in which each key head may be several heads to be added.

    It takes q, k, v, ``dout``, ``lse``, the row sums, the plan, the counter and the sums for dQ.
    """
    queries, keys = _sides(problem, sizes)
    walk = _backward_walk(problem, sizes, processors)
    lanes, size = keys._replace(heads=walk.lanes), problem.qk_size
    planes = (queries.batch * problem.heads, size)
    maps = {
        "q": queries.view(STEP_ELEMENTS // size, strides[0]),
        "k": keys.view(TILE.value, strides[1]),
        "v": keys.view(TILE.value, strides[2]),
        "dout": queries.view(STEP_ELEMENTS // size),
        "dq": ragged_map(planes, (sizes.q_rows * size, size), (64, 64), bits=32),
        "dk": lanes.view(64),
        "dv": lanes.view(64),
    }
    outputs = (lanes.buffer(problem.dtype),) * 2
    more = {
        "members": problem.heads // walk.lanes,
        "triangular": int(is_triangular(problem, sizes)),
    }
    kernel = hopper_attention_backward
    return _launches(kernel, problem, walk, strides, processors, maps, outputs, **more)
