"""Launches of the two main kernels: their views of memory, and how their work is divided."""

import math
from typing import Any, NamedTuple

from lamina.common.attention_problem import AttentionProblem, Sizes, lse_shape, row_strides
from lamina.kernels.attention.hopper.backward import KEYS, hopper_attention_backward
from lamina.kernels.attention.hopper.forward import hopper_attention_forward
from lamina.kernels.attention.hopper.memory import ragged_map
from lamina.kernels.attention.hopper.plan import plan_spec, token_steps
from lamina.kernels.attention.hopper.schedule import Walk
from lamina.kernels.spec import Buffer, KernelSpec, TensorMap, cached_spec, ceil_div

Strides = tuple[int, ...]
TUNE: dict[str, Any] = {}

MOST_ROWS = 2**28
"""Sums of a few row numbers must fit in 32 bits."""
MOST_COLUMNS = 2**31 - 1
"""The furthest that a token's last head may end from the start of its first."""
_RESIDENT_BYTES = 16 * 2**20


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


def _scalars(problem: AttentionProblem, walk: Walk, strides: tuple[Strides, ...]) -> dict[str, Any]:
    heads = {f"{name}_head": steps[-2] for name, steps in zip("qkv", strides, strict=True)}
    return {**heads, **walk._asdict(), "scale": problem.scale * math.log2(math.e)}


def _launches(problem: AttentionProblem, walk: Walk, tile_rows: int, main: KernelSpec) -> Launches:
    if not problem.padded:
        return Launches(None, main)
    rows = (walk.own_rows, walk.other_rows)
    return Launches(plan_spec(walk.sequences, *rows, walk.lanes, tile_rows << walk.paired), main)


def _grid(walk: Walk, tile_rows: int, processors: int) -> tuple[int, int, int]:
    most_units = walk.sequences * walk.lanes * ceil_div(walk.own_rows, tile_rows << walk.paired)
    return min(processors, most_units), 1, 1


def _options(warpgroups: int) -> dict[str, Any]:
    registers = 512 // (warpgroups + 1) // 8 * 8
    return {"num_warps": 4, "maxnreg": registers, "enable_fp_fusion": True}


@cached_spec
def forward_specs(
    problem: AttentionProblem, sizes: Sizes, strides: tuple[Strides, ...], processors: int
) -> Launches:
    """The main kernel takes q, k, v and the plan, and gives ``out``, ``lse`` and its counter."""
    queries, keys = _sides(problem, sizes)
    groups = TUNE.get("groups", 2)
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
        paired=0,
        resident=TUNE.get("fwd_resident", _RESIDENT_BYTES) // (4 * problem.qk_size),
    )
    maps = {
        "q": queries.view(64, strides[0]),
        "k": keys.view(128, strides[1]),
        "v": keys.view(128, strides[2]),
        "out": queries.view(64),
    }
    lse, counter = Buffer(lse_shape(problem, sizes), "float32"), Buffer((1,), "int32", zeroed=True)
    constants = {
        "GROUPS": groups,
        "STAGES": 256 // problem.qk_size,
        "BATON": TUNE.get("baton", True),
    }
    main = KernelSpec(
        hopper_attention_forward,
        _grid(walk, 64 * groups, processors),
        (queries.buffer(problem.dtype), lse, counter),
        _scalars(problem, walk, strides) | constants,
        _options(groups),
        maps,
    )
    return _launches(problem, walk, 64 * groups, main)


def _backward_walk(problem: AttentionProblem, sizes: Sizes, processors: int) -> Walk:
    left, right = _reach(problem, sizes)
    share = min(TUNE.get("share", 1), problem.heads // problem.kv_heads)
    return Walk(
        sequences=sizes.batch,
        own_rows=sizes.kv_rows,
        other_rows=sizes.q_rows,
        lanes=problem.kv_heads * share,
        share=share,
        behind=right,
        ahead=left,
        bottom_right=int(problem.bottom_right),
        paired=TUNE.get("paired", int(problem.right >= 0 and problem.left < 0)),
        resident=TUNE.get("bwd_resident", 0)
        // (8 * problem.heads // problem.kv_heads * problem.qk_size),
    )


@cached_spec
def backward_specs(
    problem: AttentionProblem, sizes: Sizes, strides: tuple[Strides, ...], processors: int
) -> Launches:
    """The main kernel takes q, k, v, ``dout``, ``lse``, the row sums, the plan, the counter and the
    sums for dQ. It gives dK and dV, in which each key head may be several heads to be added up.
    """
    queries, keys = _sides(problem, sizes)
    walk = _backward_walk(problem, sizes, processors)
    lanes, size = keys._replace(heads=walk.lanes), problem.qk_size
    step_rows = 8192 // size
    planes = (queries.batch * problem.heads, size)
    maps = {
        "q": queries.view(step_rows, strides[0]),
        "k": keys.view(KEYS.value, strides[1]),
        "v": keys.view(KEYS.value, strides[2]),
        "dout": queries.view(step_rows),
        "dq": ragged_map(planes, (sizes.q_rows * size, size), (64, 64), bits=32),
        "dk": lanes.view(64),
        "dv": lanes.view(64),
    }
    main = KernelSpec(
        hopper_attention_backward,
        _grid(walk, KEYS.value, processors),
        (lanes.buffer(problem.dtype),) * 2,
        _scalars(problem, walk, strides)
        | {"members": problem.heads // walk.lanes, "PIN": TUNE.get("pin", 0)},
        _options(2),
        maps,
    )
    return _launches(problem, walk, KEYS.value, main)
