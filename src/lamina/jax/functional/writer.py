"""Write a matrix in a format: find its scale, and run its producer or a cast after that."""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from lamina.common.formats import QuantFormat, Usage
from lamina.common.precision import Precision
from lamina.jax.functional.scaling import KERNEL
from lamina.jax.placement import Axes, largest
from lamina.jax.primitives import reference
from lamina.jax.primitives.dispatch import compute, microscale
from lamina.jax.primitives.storage import QuantizedStorage, Quantizer


class Writer(NamedTuple):
    """Writes the matrices of one GEMM, whose slots are those of its delayed ``scales``."""

    dtype: str
    axes: Axes = ()
    """The mesh axes whose shards share a scale."""
    scales: Array | None = None
    undelayed: tuple[str, ...] = ()
    """As in :class:`~lamina.common.precision.Precision`."""

    def usage(self, fmt: QuantFormat | None, rowwise: bool, columnwise: bool) -> Usage:
        """Those forms in ``fmt``, or high precision without one."""
        return Usage(self.dtype) if fmt is None else Usage(None, fmt, rowwise, columnwise)

    def delays(self, slot: int) -> bool:
        """Whether that slot's amax goes into a history."""
        return self.scales is not None and Precision._fields[slot] not in self.undelayed

    def delayed_scale(self, slot: int) -> Array | None:
        """That slot's, if it has one. A weight has none: it can change between any two steps."""
        if self.scales is None or not self.delays(slot) or slot == KERNEL:
            return None
        return self.scales[slot : slot + 1]

    def write(
        self, slot: int, usage: Usage, producer: Any, option: Any, *arrays: Any, amax: Any = None
    ) -> QuantizedStorage:
        """Run ``producer``. ``amax`` is its matrix's, if an earlier kernel found it."""
        scale, fmt = self.delayed_scale(slot), usage.format
        if fmt is not None and not fmt.emitted:
            first = Quantizer(Usage(self.dtype, sums=usage.sums))
            return self.encoded(usage, compute(producer, (option, first), (None, None), *arrays))
        if fmt is not None and not fmt.blocked:
            if amax is None:  # this kernel returns at once if the delayed scale is known
                first = Quantizer(Usage(seldom=scale is not None), True)
                amax = compute(producer, (option, first), (scale, None), *arrays).amax
            amax = largest(amax, self.axes)
        quantizer = Quantizer(usage, measure=scale is not None)
        stored: QuantizedStorage = compute(producer, (option, quantizer), (scale, amax), *arrays)
        return stored if quantizer.measure else stored._replace(amax=amax)

    def cast(self, slot: int, usage: Usage, x: Array) -> QuantizedStorage:
        """Write ``x`` itself."""
        if usage.format is not None and usage.format.emitted:
            return self.write(slot, usage, reference.cast, self.dtype, x)
        sums = x.sum(0, dtype=usage.sums) if usage.sums else None  # XLA fuses it with others
        return self.encoded(usage, QuantizedStorage(x.astype(self.dtype), sums=sums))

    def cast_kernel(self, fmt: QuantFormat | None, both: bool, kernel: Array) -> QuantizedStorage:
        """Write a kernel ``[in, out]`` for the forward GEMM; with ``both``, for backward too."""
        if fmt is None or not (fmt.rotated or fmt.row_scaled):
            return self.cast(KERNEL, self.usage(fmt, both, True), kernel)
        # These formats treat their two forms differently, and are defined for ``[out, in]``.
        flipped = self.cast(KERNEL, self.usage(fmt, True, both), kernel.T)
        return QuantizedStorage(None, flipped.columnwise, flipped.rowwise)

    def encoded(self, usage: Usage, stored: QuantizedStorage) -> QuantizedStorage:
        """``stored`` with the forms that no producer writes, from its plain copy."""
        if usage.format is None:
            return stored
        bare = Usage(None, usage.format, usage.rowwise, usage.columnwise)
        share, amax = partial(largest, axes=self.axes), None
        if usage.format.microscaled:
            forms = microscale(bare, stored.plain, share)
        else:  # no kernel has a floor under amax
            x = jax.lax.optimization_barrier(stored.plain)  # keeps its rounding to its own type
            if not usage.format.blocked:
                amax = share(abs(x).max(initial=0).astype(jnp.float32)[None])
            forms = reference.cast(self.dtype, Quantizer(bare), (None, amax), x)[1:3]
        return QuantizedStorage(stored.plain, *forms, stored.sums, amax)


def named(stored: QuantizedStorage, name: str | None) -> QuantizedStorage:
    """``stored``, whose quantized forms the policies of ``jax.checkpoint`` know by ``name``."""
    if name is None:
        return stored
    rowwise, columnwise, amax = marked((stored.rowwise, stored.columnwise, stored.amax), name)
    return stored._replace(rowwise=rowwise, columnwise=columnwise, amax=amax)


def marked(arrays: Any, *names: str) -> Any:
    """A pytree, whose arrays the policies of ``jax.checkpoint`` know by each of ``names``."""

    def mark(x: Array) -> Array:
        # JAX rounds each float that it saves to an IEEE format, and E4M3 is not one.
        bits = x if x.dtype.itemsize > 1 else x.view(jnp.uint8)
        bits = jnp.asarray(reduce(checkpoint_name, names, bits))
        return bits if x.dtype.itemsize > 1 else bits.view(x.dtype)

    return jax.tree.map(mark, arrays)
