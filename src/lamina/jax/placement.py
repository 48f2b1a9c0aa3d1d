"""Run a function on each device's shard, so that XLA never gathers the operands of a kernel."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array
from jax._src import core as tracing
from jax._src import mesh as mesh_contexts
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as Spec

from lamina.jax.bridge import varying_like
from lamina.jax.sharding import OVERLAP, SEQUENCE_PARALLEL, global_mesh_resource

Axes = tuple[str, ...]


class Exchange(NamedTuple):
    """How attention's queries meet the keys of other shards of their sequence."""

    ring: bool = False
    """Whether the keys go round a ring. Otherwise they are gathered."""
    paired: bool = False
    """Whether each shard holds an early chunk and a late one."""
    same_spans: bool = False
    """Whether queries and keys are known to be the same tokens."""
    masked: bool = False
    """Whether there may be too many sequences to give the kernels their spans."""


class Placement(NamedTuple):
    """A mesh, and its axes that split the batch, the heads or features, and the sequence.

    Specs come in pytrees shaped like their arrays. A spec may stand where the array is ``None``.
    """

    mesh: Any = None
    data: Axes = ()
    tensor: Axes = ()
    context: Axes = ()
    exchange: Exchange = Exchange()
    sequence: Axes = ()
    """The tensor axes, if they also split the sequence outside the GEMMs."""
    overlap: bool = False
    """Whether the GEMMs' collectives along those axes are to be rings."""

    @classmethod
    def around(cls, x: Array) -> "Placement":
        """The placement in force for ``x``, whose first axes are the batch and the sequence."""
        resource, mesh = global_mesh_resource(), mesh_around(x)
        if mesh is None:
            return cls()

        def axes(*fields: str) -> Axes:
            named = {getattr(resource, field): field for field in fields}
            for name, field in named.items():
                if name is not None and name not in mesh.axis_names:
                    raise ValueError(f"{field} is {name!r}; the mesh's axes are {mesh.axis_names}")
            free = (name for name in named if name is not None and name not in taken_axes(mesh))
            return tuple(name for name in free if mesh.shape[name] > 1)

        data, tensor = axes("dp_resource", "fsdp_resource"), axes("tp_resource", "tpsp_resource")
        place = cls(mesh, data, tuple(name for name in tensor if name not in data))
        if x.shape[0] % place.size(data):
            place = place._replace(data=())
        context = tuple(name for name in axes("cp_resource") if name not in data + tensor)
        if x.shape[1] % place.size(context) == 0:
            place = place._replace(context=context)
        experts = tuple(name for name in axes("ep_resource") if name not in data + tensor + context)
        wider = place.data + experts  # as moe splits the batch
        shown = set(experts) & set(mesh.explicit_axes)  # a result must keep the input's type
        if x.shape[0] % place.size(wider) == 0 and shown <= set(axes_along(x, 0)):
            place = place._replace(data=wider)
        even = x.size and x.shape[1] % place.size(place.context + place.tensor) == 0
        if SEQUENCE_PARALLEL.value and even:
            place = place._replace(sequence=place.tensor)
        place = place._replace(overlap=OVERLAP.value)
        return place if place.axes or AxisType.Explicit in mesh.axis_types else cls()

    @property
    def axes(self) -> Axes:
        """All the axes along which shards differ."""
        return self.tokens + self.tensor

    @property
    def tokens(self) -> Axes:
        """The axes along which shards hold other tokens."""
        return self.data + self.context

    @property
    def private(self) -> Spec:
        """The spec of what :func:`save` returns."""
        return Spec(self.axes)

    def size(self, axes: Axes) -> int:
        """The number of shards along ``axes``."""
        return math.prod(self.mesh.shape[name] for name in axes)

    def admit(self, arrays: Any, specs: Any) -> Any:
        """Give ``arrays`` the types that their gradients will have. This is differentiable."""
        arrays = varying_like(arrays, arrays)  # inside the caller's own shard_map

        def retype(spec: Spec, x: Array) -> Array:
            if self.mesh is None or AxisType.Explicit not in self.mesh.axis_types:
                return x
            return jax.sharding.reshard(x, NamedSharding(self.mesh, self._explicit(spec)))

        return jax.tree.map(lambda s, x: jax.tree.map(lambda y: retype(s, y), x), specs, arrays)

    def on_shards(self, function: Callable[..., Any], takes: Any, gives: Any) -> Callable[..., Any]:
        """``function``, applied to each device's part of its arguments. Do not differentiate it."""
        if self.mesh is None:
            return function
        mapped = self.shard_map(function, takes, gives, check_vma=False)
        # Unchecked results lose the axes of the caller's own shard_map.
        return lambda *arrays: varying_like(mapped(*arrays), arrays)

    def shard_map(self, function: Callable[..., Any], takes: Any, gives: Any, **more: Any) -> Any:
        """``jax.shard_map`` over the mesh's axes that are not manual yet."""
        names = set(self.mesh.axis_names) - set(self.mesh.manual_axes)
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=takes, out_specs=gives, axis_names=names, **more
        )

    def _explicit(self, spec: Spec) -> Spec:
        wanted = self.mesh.explicit_axes
        entries = ((entry,) if isinstance(entry, str) else entry or () for entry in spec)
        return Spec(*(tuple(name for name in entry if name in wanted) for entry in entries))


def save(saved: Any) -> Any:
    """What one shard's forward pass saves, as its slice of arrays with a row for each shard."""
    return jax.tree.map(lambda x: x[None], saved)


def restore(saved: Any) -> Any:
    """The inverse of :func:`save`."""
    return jax.tree.map(lambda x: x[0], saved)


def total(x: Any, axes: Axes) -> Any:
    """The sum over the shards along ``axes``."""
    return jax.lax.psum(x, axes) if axes else x


def gathered(x: Array, axes: Axes) -> Array:
    """``x [batch, rows, ...]`` with the rows of all the shards along ``axes``."""
    return jax.lax.all_gather(x, axes, axis=1, tiled=True) if axes else x


def scattered(x: Array, batch: int, axes: Axes) -> Array:
    """This shard's part of the sum along ``axes``, for ``x [batch * rows, ...]``."""
    x = x.reshape(batch, len(x) // batch, *x.shape[1:])
    return jax.lax.collapse(jax.lax.psum_scatter(x, axes, scatter_dimension=1, tiled=True), 0, 2)


def own_part(x: Array, batch: int, axes: Axes) -> Array:
    """This shard's part of ``x [batch * rows, ...]``, of which all along ``axes`` have a copy."""
    parts = x.reshape(batch, jax.lax.axis_size(axes), -1, *x.shape[1:])
    part = jax.lax.dynamic_index_in_dim(parts, jax.lax.axis_index(axes), 1, keepdims=False)
    return jax.lax.collapse(part, 0, 2)


def largest(x: Array, axes: Axes) -> Array:
    """The maximum over the shards along ``axes``."""
    return jax.lax.pmax(x, axes) if axes else x


def mesh_around(x: Array) -> Any:
    """The mesh in force, or else that of ``x``; ``None`` without either."""
    meshes = [jax.sharding.get_abstract_mesh(), jax.typeof(x).sharding.mesh]
    if hasattr(mesh_contexts, "thread_resources"):  # the deprecated "with mesh:" has no public API
        meshes.insert(1, mesh_contexts.thread_resources.env.physical_mesh)
    return next((mesh for mesh in meshes if not mesh.empty), None)


def taken_axes(mesh: Any) -> Axes:
    """Those of the caller's ``shard_map``, and each ``spmd_axis_name`` of the caller's ``vmap``."""
    return *mesh.manual_axes, *tracing.get_axis_env().spmd_axis_names  # which has no public API


def axes_along(x: Array, axis: int) -> Axes:
    """The explicit mesh axes that split that axis of ``x``."""
    entry = (*jax.typeof(x).sharding.spec, *[None] * x.ndim)[axis]
    return (entry,) if isinstance(entry, str) else entry or ()


def keeping_sharding(function: Any, x: Array, *more: Any, like: Array | None = None) -> Array:
    """``function(x, *more)``, which an explicit sharding cannot follow.

    The result is split as ``like`` is, by default as ``x``.
    """
    shardings = [jax.typeof(array).sharding for array in (x, *more)]
    unplaced = shardings[0].mesh.empty  # JAX tells that from replicated
    splits = (s for s in shardings if any(s.spec) or (unplaced and s.mesh.explicit_axes))
    if (split := next(splits, None)) is not None:
        sharding = split.update(spec=jax.typeof(x if like is None else like).sharding.spec)
        axes = split.mesh.explicit_axes  # those of the caller's shard_map stay manual
        function = jax.sharding.auto_axes(function, axes=axes, out_sharding=sharding)
        if split.mesh.manual_axes:  # which cannot keep arrays of other axis types for backward
            function = jax.checkpoint(function)
    result: Array = function(x, *more)
    return result
