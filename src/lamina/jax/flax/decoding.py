"""``decode=True``: the collection ``cache``, and what a step's queries see of it."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from lamina.common.attention_masks import fit_window
from lamina.jax.sequence_descriptor import SequenceDescriptor


def cached(module: nn.Module, key: Array, value: Array, append: bool) -> list[Array]:
    """All keys and values so far. The first call only makes room for as many as it has."""
    index = module.variable("cache", "cache_index", jnp.zeros, (), jnp.int32)
    results = []
    for name, new in (("cached_key", key), ("cached_value", value)):
        store = module.variable("cache", name, jnp.zeros_like, new)
        (batch, capacity, *heads), rows = store.value.shape, new.shape[1]
        if new.shape != (batch, rows, *heads) or rows > capacity:
            raise ValueError(
                f"this step's keys have shape {list(new.shape)}; they must fit in {name}, "
                f"whose shape is {list(store.value.shape)}"
            )
        if append and new.dtype != store.value.dtype:
            raise TypeError(
                f"this step's keys are {new.dtype}; they must be {store.value.dtype}, like "
                f"the input from which {name} was made"
            )
        if append:
            store.value = jax.lax.dynamic_update_slice_in_dim(store.value, new, index.value, 1)
        results.append(store.value if append else new)
    if append:
        index.value = index.value + key.shape[1]  # += would change a caller's NumPy array
    return results


def decoding_view(
    first: Array, queries: tuple[int, ...], capacity: int, window: Any, mask: Any, bias: Any
) -> tuple[Any, Any]:
    """The lengths or mask, and the bias, of ``[batch, rows]`` queries that start at ``first``."""
    batch, rows = queries

    def own_rows(name: str, x: Array) -> Array:
        shape = jnp.shape(x)
        if len(shape) != 4 or shape[2] not in (1, rows, capacity) or shape[3] not in (1, capacity):
            raise ValueError(
                f"{name} has shape {list(shape)}; with decode it must be [b, h, s_q, {capacity}], "
                f"where s_q is 1, this step's {rows} or the cache's {capacity}"
            )
        return x if x.shape[2] in (1, rows) else jax.lax.dynamic_slice_in_dim(x, first, rows, 2)

    if isinstance(mask, SequenceDescriptor):
        raise TypeError("mask is a SequenceDescriptor; with decode it must be an array or None")
    if mask is None:
        lengths = jnp.full(batch, rows), jnp.full(batch, jnp.minimum(first + rows, capacity))
        mask = SequenceDescriptor.from_seqlens(lengths)
    else:
        # The diagonal follows the cache's index, whichever keys the mask hides.
        back = first + jnp.arange(rows)[:, None] - jnp.arange(capacity)
        left, _ = fit_window("causal", window)
        mask = (
            (own_rows("mask", mask) != 0)
            | (back < 0)
            | (back > (left if 0 <= left < capacity else capacity))
        )
    return mask, None if bias is None else own_rows("bias", bias)
