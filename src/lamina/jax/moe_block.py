"""What ``moe`` runs on each device, and how its arrays are split over a mesh."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as Spec

from lamina.common.precision import Precision
from lamina.jax.ep import ep_combine, ep_dispatch
from lamina.jax.flax.activations import activate
from lamina.jax.functional.grouped import grouped_linear
from lamina.jax.permutation import token_combine, token_dispatch
from lamina.jax.placement import Placement, mesh_around, restore, save, taken_axes, total
from lamina.jax.primitives.reference import widen
from lamina.jax.router import (
    fused_compute_score_for_moe_aux_loss,
    fused_moe_aux_loss,
    fused_topk_with_score_function,
)
from lamina.jax.sharding import global_mesh_resource


class Arrays(NamedTuple):
    """Those of a call; or their specs."""

    x: Any
    """``[batch, rows, hidden]``."""
    gate: Any
    wi: Any
    wo: Any
    wi_bias: Any
    wo_bias: Any
    expert_bias: Any


class Plan(NamedTuple):
    """A call's options. Its ``place`` cuts the batch by ``data``, and the rows by ``context``."""

    place: Placement
    experts_axis: str | None
    gemms: tuple[tuple[Precision, Any], ...]
    """Each one's precision, and the names of its casts."""
    router: tuple[int, bool, int | None, int | None, float | None, str]
    """The arguments from ``topk`` to ``score_function``."""
    activation: str
    aux_loss_coeff: float
    weighs_early: bool
    capacity: int | None

    @property
    def specs(self) -> Arrays:
        """How the arrays are split."""
        own, whole = Spec(self.experts_axis), Spec()
        return Arrays(Spec(self.place.data, self.place.context), whole, own, own, own, whole, whole)

    @property
    def result_specs(self) -> tuple[Spec, Spec]:
        """Those of the output, and of the shards' shares of the loss."""
        return self.specs.x, self.place.private


def placement(x: Array) -> tuple[Placement, str | None]:
    """The axes of the resource that can share the tokens evenly, and that of the experts."""
    resource, mesh = global_mesh_resource(), mesh_around(x)
    if mesh is None:
        return Placement(), None
    names = {
        f: getattr(resource, f"{f}_resource") for f in ("dp", "fsdp", "ep", "cp", "tp", "tpsp")
    }
    place = Placement(mesh)
    for field, name in names.items():
        if name is not None and name not in mesh.axis_names:
            raise ValueError(f"{field}_resource is {name!r}; the mesh's axes are {mesh.axis_names}")
        if name is None or name in (*taken_axes(mesh), *place.axes) or mesh.shape[name] == 1:
            continue
        data, context = (*place.data, name), (*place.context, name)
        cuts_batch, cuts_rows = (
            n % place.size(a) == 0 for n, a in zip(x.shape[:2], (data, context), strict=True)
        )
        if cuts_batch and (field in ("dp", "fsdp", "ep") or not cuts_rows):
            place = place._replace(data=data)
        elif cuts_rows:
            place = place._replace(context=context)
        elif name == names["ep"]:
            raise ValueError(
                f"x has {len(x)} x {x.shape[1]} tokens; with the mesh {dict(mesh.shape)}, neither "
                f"number can be divided among the devices of ep_resource, {name!r}"
            )
    if not (place.axes or AxisType.Explicit in mesh.axis_types):
        return Placement(), None
    return place, names["ep"] if names["ep"] in place.axes else None


def most_rows(experts: int, topk: int, tokens: int, devices: int) -> int:
    """The rows that a device needs for the worst routing, if each has so many tokens."""
    _check_shares(experts, devices)
    return devices * tokens * min(topk, experts // devices)


def _check_shares(experts: int, devices: int) -> None:
    if experts % devices:
        raise ValueError(f"there are {experts} experts, which {devices} devices cannot share")


@partial(jax.jit, static_argnums=0)
def block(plan: Plan, arrays: Arrays) -> tuple[Array, Array | None, Array]:
    """The output, the load-balancing loss if it is wanted, and the rows that each device needed."""
    place = plan.place
    if place.mesh is None:
        (y, losses), needed = _block(plan, arrays)
    else:
        _check_shares(len(arrays.wi), place.mesh.shape.get(plan.experts_axis, 1))
        (y, losses), needed = _sharded(plan, place.admit(arrays, plan.specs))
        if AxisType.Explicit in place.mesh.axis_types:
            spec = jax.typeof(arrays.x).sharding.spec  # whose mesh is empty if x was never placed
            y = jax.sharding.reshard(y, jax.typeof(y).sharding.update(spec=spec))
    return y, None if losses is None else losses.sum(), needed


# JAX's own gradient of a shard_map fails to lower inside one that is manual along other axes.
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sharded(plan: Plan, arrays: Arrays) -> Any:
    gives = plan.result_specs, plan.place.private
    return plan.place.on_shards(partial(_block, plan), (plan.specs,), gives)(arrays)


@jax.tree_util.register_static
class _Field(int):
    """Stands for that field of the arrays. Saved from a shard, a weight would stay gathered."""


def _forward(plan: Plan, arrays: Arrays) -> Any:
    def forward(arrays: Arrays) -> Any:
        arrays = _untyped(arrays)
        results, backward, needed = jax.vjp(partial(_block, plan), arrays, has_aux=True)
        fields = {id(x): _Field(n) for n, x in enumerate(arrays)}
        saved = jax.tree.map(lambda x: fields.get(id(x), jnp.asarray(x)), backward)
        return (results, needed), save(saved)

    gives = (plan.result_specs, plan.place.private), plan.place.private
    outputs, saved = plan.place.on_shards(forward, (plan.specs,), gives)(arrays)
    return outputs, (arrays, saved)


def _backward(plan: Plan, residuals: Any, grads: Any) -> tuple[Arrays]:
    place = plan.place

    def backward(arrays: Arrays, saved: Any, grads: Any) -> Arrays:
        arrays, grads = _untyped((arrays, grads))
        (found,) = jax.tree.map(
            lambda x: arrays[x] if isinstance(x, _Field) else x,
            restore(saved),
            is_leaf=lambda x: isinstance(x, _Field),
        )(grads)
        # Each array's gradient adds up over the shards that have the same part of it.
        copies = ([a for a in place.axes if a not in spec] for spec in plan.specs[1:])
        return Arrays(found.x, *map(total, found[1:], map(tuple, copies)))

    takes = plan.specs, place.private, plan.result_specs
    return (place.on_shards(backward, takes, plan.specs)(*residuals, grads[0]),)


_sharded.defvjp(_forward, _backward)


def _untyped(arrays: Any) -> Any:
    """Without the varying axes of the caller's ``shard_map``, as all results on a shard are."""
    return restore(save(arrays))


def _block(plan: Plan, arrays: Arrays) -> tuple[tuple[Array, Array | None], Array]:
    """One device's tokens, and its experts."""
    x, axis, early = jax.lax.collapse(arrays.x, 0, 2), plan.experts_axis, plan.weighs_early
    wide = jnp.result_type(x, arrays.gate, jnp.float32)
    logits = jnp.matmul(x, arrays.gate, preferred_element_type=wide)
    probs, mask = fused_topk_with_score_function(logits, *plan.router, arrays.expert_bias)
    devices = 1 if axis is None else jax.lax.axis_size(axis)
    room = most_rows(mask.shape[1], plan.router[0], len(x), devices)
    sent = x, mask, min(room, plan.capacity or room), probs if early else None
    if axis is None:
        rows, weights, places, _, sizes = token_dispatch(*sent)
    else:
        rows, weights, places, sizes = ep_dispatch(*sent, axis)
    (first, first_names), (second, second_names) = plan.gemms
    rows = grouped_linear(first, rows, arrays.wi, arrays.wi_bias, sizes, True, first_names)
    rows = _activated(plan.activation, rows, weights)
    rows = grouped_linear(second, rows, arrays.wo, None, sizes, True, second_names)
    returned = rows, places, None if early else probs
    y = token_combine(*returned) if axis is None else ep_combine(*returned, axis)
    if arrays.wo_bias is not None:
        y = (y + jnp.matmul(probs, arrays.wo_bias, precision="highest")).astype(x.dtype)
    loss = _balance(plan, logits)[None] if plan.aux_loss_coeff else None
    return (y.reshape(arrays.x.shape), loss), sizes.sum(keepdims=True)


@partial(jax.checkpoint, static_argnums=0)  # or backward would keep float32 copies of the rows
def _activated(name: str, rows: Array, weights: Array | None) -> Array:
    halves = widen(rows).reshape(len(rows), 2, rows.shape[1] // 2)
    values = activate((name, "linear"), None, halves)
    return (values if weights is None else values * weights[:, None]).astype(rows.dtype)


def _balance(plan: Plan, logits: Array) -> Array:
    """This device's share of the load-balancing loss of all tokens."""
    topk, axes = plan.router[0], plan.place.axes
    tokens = max(len(logits) * plan.place.size(axes), 1)
    mask, scores = fused_compute_score_for_moe_aux_loss(logits, topk, plan.router[-1])
    counts, options = total(mask.sum(0), axes), (logits.shape[1], topk, plan.aux_loss_coeff)
    return fused_moe_aux_loss(scores, counts, tokens, *options)
