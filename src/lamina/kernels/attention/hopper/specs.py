"""Launches of the two main kernels: their views of memory, and how their work is divided."""

import math
from typing import Any, NamedTuple

from lamina.common.attention_problem import (
    AttentionProblem,
    Sizes,
    dropout_gain,
    dropout_threshold,
    lse_shape,
    row_strides,
)
from lamina.kernels.attention.hopper.backward import hopper_attention_backward
from lamina.kernels.attention.hopper.division import NEVER, divide, is_triangular
from lamina.kernels.attention.hopper.forms import BackwardForm, Form, backward_forms, forward_form
from lamina.kernels.attention.hopper.forward import hopper_attention_forward
from lamina.kernels.attention.hopper.memory import ragged_map, table_map
from lamina.kernels.attention.hopper.plan import TILE, plan_spec, token_steps
from lamina.kernels.attention.hopper.schedule import Walk
from lamina.kernels.spec import Buffer, KernelSpec, TensorMap, cached_spec, ceil_div, round_up

Strides = tuple[int, ...]

# How much of L2 a section of lanes may fill.
_RESIDENT_KEY_BYTES = 8 << 20
_RESIDENT_QUERY_BYTES = 16 << 20
# Three warpgroups start with equal shares of the registers, and then trade them.
OPTIONS = {"num_warps": 4, "maxnreg": 168, "enable_fp_fusion": True}


class Launches(NamedTuple):
    """A main kernel and, if lengths are on the device, the kernel that plans its work."""

    plan: KernelSpec | None
    main: KernelSpec


class Bias(NamedTuple):
    """A bias whose keys are adjacent, and whose other strides are multiples of 8."""

    shape: tuple[int, ...]
    strides: Strides
    dtype: str

    @property
    def bytes(self) -> int:
        """Of an element."""
        return 4 if self.dtype == "float32" else 2

    def view(self, q_rows: int, box: tuple[int, int]) -> TensorMap:
        """A single row is repeated for every query."""
        batch, heads, rows, keys = self.shape
        strides = [
            step if n > 1 else 8 for n, step in zip(self.shape[:2], self.strides, strict=False)
        ]
        strides += [self.strides[2] if rows > 1 else 0, 1]
        return table_map(
            [batch, heads, rows if rows > 1 else q_rows, keys], strides, box, 8 * self.bytes
        )


class Layouts(NamedTuple):
    """How a call's inputs lie in memory."""

    q: Strides
    k: Strides
    v: Strides
    bias: Bias | None = None
    slope_rows: int = 1


class _View(NamedTuple):
    """The fields of ``heads.Heads``."""

    map: TensorMap
    batch_step: int
    head_step: int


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

    def _strides(self, strides: Strides | None) -> tuple[int, int, int]:
        if strides is not None:
            return row_strides(self.layout, strides)
        batch, row = token_steps(self.layout, self.batch, self.rows).values()
        return batch * self.heads * self.size, row * self.heads * self.size, self.size

    def view(self, box_rows: int, strides: Strides | None = None) -> TensorMap:
        """Heads lie side by side along the columns. Without ``strides`` it is contiguous."""
        batch_stride, row_stride, head_stride = self._strides(strides)
        columns = (self.heads - 1) * head_stride + self.size
        return ragged_map((self.batch, columns), (batch_stride, row_stride), (box_rows, self.size))

    def planes(self, box: tuple[int, int], strides: Strides | None = None) -> _View:
        """Each head of each batch is a plane. Without ``strides`` it is contiguous."""
        batch_stride, row_stride, head_stride = self._strides(strides)
        batch_stride, head_stride = batch_stride * (self.batch > 1), head_stride * (self.heads > 1)
        unit = math.gcd(batch_stride, head_stride) if strides else self.size
        batch_step, head_step = batch_stride // (unit or 1), head_stride // (unit or 1)
        count = (self.batch - 1) * batch_step + (self.heads - 1) * head_step + 1
        return _View(ragged_map((count, self.size), (unit, row_stride), box), batch_step, head_step)


def sides(problem: AttentionProblem, sizes: Sizes) -> tuple[_Side, _Side]:
    """The shapes of q and k."""
    batch = 1 if problem.q_format == "thd" else sizes.batch
    queries = _Side(problem.q_format, batch, sizes.q_rows, problem.heads, problem.qk_size)
    return queries, queries._replace(rows=sizes.kv_rows, heads=problem.kv_heads)


def _reach(problem: AttentionProblem, sizes: Sizes) -> tuple[int, int]:
    """The window's two bounds, with a distance that no key has in place of "unbounded"."""
    far = sizes.q_rows + sizes.kv_rows
    left, right = (far if n < 0 else min(n, far) for n in (problem.left, problem.right))
    return left, right


def _feature_scalars(problem: AttentionProblem, layouts: Layouts, form: Form) -> dict[str, Any]:
    limit = max(256 * dropout_threshold(problem.dropout) - 1, 0)
    return {
        "scale": (problem.softcap or problem.scale) * (1.0 if form.natural else math.log2(math.e)),
        "squeeze": problem.scale / problem.softcap if problem.softcap else None,
        "slope_step": problem.heads if layouts.slope_rows > 1 else 0,
        "limit": limit - (limit >> 31 << 32),  # as an int32
        "gain": dropout_gain(problem.dropout),
        "FORM": form,
    }


def _launches(
    kernel: Any,
    problem: AttentionProblem,
    walk: Walk,
    processors: int,
    views: dict[str, _View],
    maps: dict[str, TensorMap],
    outputs: tuple[Buffer | None, ...],
    scalars: dict[str, Any],
    tile: int = TILE.value,
) -> Launches:
    scalars = scalars | walk._asdict()
    for name, view in views.items():
        scalars |= {f"{name}_batch": view.batch_step, f"{name}_head": view.head_step}
    maps = maps | {name: view.map for name, view in views.items()}
    tiles = walk.sequences * walk.lanes * ceil_div(walk.own_rows, tile)
    main = KernelSpec(kernel, (min(processors, tiles), 1, 1), outputs, scalars, OPTIONS, maps)
    if not problem.padded:
        return Launches(None, main)
    rows = (walk.own_rows, walk.other_rows)
    return Launches(plan_spec(walk.sequences, *rows, walk.lanes, walk.pair_above, tile), main)


def forward_walk(problem: AttentionProblem, sizes: Sizes) -> Walk:
    """Tiles of queries, whose lanes are query heads."""
    left, right = _reach(problem, sizes)
    return Walk(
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


@cached_spec
def forward_specs(
    problem: AttentionProblem, sizes: Sizes, layouts: Layouts, processors: int
) -> Launches:
    """The main kernel gives ``out``, ``lse``, the correction if there is a bias, and its counter.

    It takes q, k, v, the bias, the slopes, the seed, the sinks and the plan.
    """
    (queries, keys), bias = sides(problem, sizes), layouts.bias
    form = forward_form(problem, bias.bytes if bias else 0)
    values, results = (side._replace(size=problem.v_size) for side in (keys, queries))
    views = {
        "q": queries.planes((TILE.value, form.qk_box), layouts.q),
        "k": keys.planes((form.block, form.qk_box), layouts.k),
        "v": values.planes((form.block, form.v_box), layouts.v),
    }
    out = results.planes((64, form.v_box))
    maps = {"out": out.map}
    if bias:
        maps["bias"] = bias.view(sizes.q_rows, (TILE.value, form.block))
    lse, counter = Buffer(lse_shape(problem, sizes), "float32"), Buffer((1,), "int32", zeroed=True)
    correction = lse._replace(zeroed=problem.padded) if bias else None
    outputs = (results.buffer(problem.dtype), lse, correction, counter)
    scalars = _feature_scalars(problem, layouts, form) | {"out_batch": out.batch_step}
    kernel, walk = hopper_attention_forward, forward_walk(problem, sizes)
    return _launches(kernel, problem, walk, processors, views, maps, outputs, scalars)


def backward_walk(problem: AttentionProblem, sizes: Sizes, processors: int) -> Walk:
    """Tiles of keys, whose lanes are key heads or parts of their groups."""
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
    problem: AttentionProblem, sizes: Sizes, layouts: Layouts, processors: int
) -> tuple[Launches, ...]:
    """One launch for all gradients, or one for dQ and one for dK and dV.

    A main kernel takes q, k, v, ``dout``, the bias, the slopes, the seed, ``lse``, the row sums,
    the plan, the counters and the sums for dQ. It gives dK and dV, in which each key head may be
    several heads to be added, and the gradient of the bias. The one for dQ alone takes k, q,
    ``dout`` and v, and gives dQ in dK's place.
    """
    forms = backward_forms(problem, layouts.bias.bytes if layouts.bias else 0)
    return tuple(_backward(problem, sizes, layouts, processors, form) for form in forms)


def _backward(
    problem: AttentionProblem, sizes: Sizes, layouts: Layouts, processors: int, form: BackwardForm
) -> Launches:
    queries, keys = sides(problem, sizes)
    strides: tuple[Strides | None, ...]
    if form.swapped:
        walk, own, other = forward_walk(problem, sizes), queries, keys
        strides = (layouts.k, layouts.q, None, layouts.v)
    else:
        walk, own, other = backward_walk(problem, sizes, processors), keys, queries
        strides = (layouts.q, layouts.k, layouts.v, None)
    views = {
        "q": other.planes((form.block, form.qk_box), strides[0]),
        "k": own.planes((form.rows, form.qk_box), strides[1]),
        "v": own._replace(size=problem.v_size).planes((form.rows, form.v_box), strides[2]),
        "dout": other._replace(size=problem.v_size).planes((form.block, form.v_box), strides[3]),
    }
    dk = own._replace(heads=walk.lanes)
    dv = dk._replace(size=problem.v_size)
    maps, dbias = {}, None
    if form.fused:
        planes, size = queries.batch * problem.heads, problem.qk_size
        maps["dq"] = ragged_map((planes, size), (sizes.q_rows * size, size), (64, 32), bits=32)
        maps["dk"], maps["dv"] = dk.planes((64, form.qk_box)).map, dv.planes((64, form.v_box)).map
    if layouts.bias:
        maps["bias"] = layouts.bias.view(sizes.q_rows, (form.block, TILE.value))
        if problem.needs_bias_grad:
            sums = _bias_sums(problem, sizes, layouts.bias)
            maps["dbias"] = sums.view(sizes.q_rows, (form.block, 64))
            dbias = Buffer(sums.shape, sums.dtype, zeroed=True)
    outputs = (
        dk.buffer(problem.dtype),
        dv.buffer(problem.dtype) if form.dkv else None,
        dbias,
    )
    steps = token_steps(own.layout, own.batch, own.rows)
    scalars = _feature_scalars(problem, layouts, form) | {
        "grad_batch": steps["batch_step"] * walk.lanes * (own.batch > 1),
        "grad_row": steps["row_step"] * walk.lanes,
        "qk_vectors": dk.size // 8,
        "v_vectors": dv.size // 8,
        "dk_gain": problem.scale * dropout_gain(problem.dropout),
        "members": problem.heads // walk.lanes,
        "triangular": int(is_triangular(problem, sizes) and not form.swapped),
    }
    kernel = hopper_attention_backward
    return _launches(kernel, problem, walk, processors, views, maps, outputs, scalars, form.rows)


def _bias_sums(problem: AttentionProblem, sizes: Sizes, bias: Bias) -> Bias:
    """What the bias's gradient is added to: float32, unless each element gets a single term."""
    batch, heads, rows, keys = bias.shape
    keys = round_up(keys, 8)
    whole = (batch, heads) == (sizes.batch, problem.heads) and rows > 1
    strides = (heads * rows * keys, rows * keys, keys, 1)
    return Bias((batch, heads, rows, keys), strides, bias.dtype if whole else "float32")
