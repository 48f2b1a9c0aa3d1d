"""Arrays of any rank, in the shapes that the linear path takes."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from lamina.jax.checks import check_float
from lamina.jax.flax.axes import Names, tensor_axis
from lamina.jax.functional.linear_plan import Stage
from lamina.jax.placement import Placement, mesh_around

Extents = int | Sequence[int]


def regrouped(x: Array, *shape: int) -> Array:
    """A reshape, in steps that keep the sharding of an explicitly sharded array."""
    return x.squeeze().reshape([extent for extent in shape if extent != 1]).reshape(shape)


def checked(name: str, value: Any, shape: Sequence[int | None]) -> Array:
    """``value``, which must be floats of that shape. ``None`` stands for any extent."""
    x = check_float(name, value)
    if x.ndim != len(shape) or any(n not in (None, m) for n, m in zip(shape, x.shape, strict=True)):
        wanted = ", ".join("any" if n is None else str(n) for n in shape)
        raise ValueError(f"{name} has shape {list(x.shape)}; it must be [{wanted}]")
    return x


class Rows:
    """An input as ``[batch, rows, features]``, and the way back for results.

    ``names`` constrain its sharding, and ``hint`` is for the input of its GEMM.
    """

    def __init__(
        self,
        inputs: Any,
        axis: Extents,
        swap: bool,
        names: Names | None = None,
        hint: Names | None = None,
    ) -> None:
        x = check_float("inputs", inputs)
        x = nn.with_logical_constraint(x, tuple(names)) if names else x
        axes = tuple(axis) if isinstance(axis, Sequence) else (axis,)
        if not all(isinstance(n, Integral) and -x.ndim <= n < x.ndim for n in axes):
            raise ValueError(f"axis is {axis!r}; inputs has only {x.ndim} dimensions")
        if len({n % x.ndim for n in axes}) < len(axes):
            raise ValueError(f"axis is {axis!r}; it may name each dimension only once")
        self.axes, self.last = tuple(map(int, axes)), tuple(range(-len(axes), 0))
        self.swap = swap and x.ndim - len(axes) > 1
        self._take(x)
        self.place = Placement.around(self.x)
        if self.follows(hint):
            self._take(self.hinted(x, hint))

    def _take(self, x: Array) -> None:
        x, rank = jnp.moveaxis(x, self.axes, self.last), x.ndim - len(self.axes)
        x = x.swapaxes(0, 1) if self.swap else x
        self.tokens, self.features = x.shape[:rank], x.shape[rank:]
        rows = math.prod(self.tokens[:1]), math.prod(self.tokens[1:])
        # A reshape of an explicitly sharded array can join or cut only one run of axes.
        self.x = regrouped(regrouped(x, *rows, *self.features), *rows, math.prod(self.features))

    def follows(self, hint: Names | None) -> bool:
        """Whether these logical names place an array. A ``MeshResource`` goes before them."""
        free = self.place.mesh is None and mesh_around(self.x) is not None
        return bool(hint and free and any(nn.logical_to_mesh_axes(tuple(hint)) or ()))

    def hinted(self, x: Array, hint: Names | None) -> Array:
        """``x``, placed by those names if they count."""
        return nn.with_logical_constraint(x, tuple(hint or ())) if self.follows(hint) else x

    def output(self, y: Array, features: tuple[int, ...]) -> Array:
        """``y`` with the input's tokens and these features."""
        y = regrouped(regrouped(y, *y.shape[:2], *features), *self.tokens, *features)
        return y.swapaxes(0, 1) if self.swap else y

    def like_input(self, x: Array | None) -> Any:
        """``x`` in the input's shape."""
        return x if x is None else jnp.moveaxis(self.output(x, self.features), self.last, self.axes)

    def stage(
        self, kernel: Array, bias: Array | None, names: Names, may_split_rows: bool
    ) -> tuple[Stage, str]:
        """The stage of a kernel whose first axes are the features, and how ``names`` split it."""
        inputs, shape = len(self.features), kernel.shape
        cut, split, parts = tensor_axis(names, shape, self.place), "", 1
        if cut is not None and cut >= inputs:
            split, parts = "column", math.prod(shape[inputs:cut])
        elif cut == 0 and may_split_rows:
            split = "row"
        kernel = regrouped(kernel, self.x.shape[2], parts, math.prod(shape[inputs:]) // parts)
        return Stage(kernel, None if bias is None else bias.reshape(parts, -1)), split
