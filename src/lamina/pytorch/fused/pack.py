"""The gradients of q, k and v on their way to the projection's GEMMs, without a packed copy."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina import kernels
from lamina.common.prologue import NO_NORM, Norm
from lamina.pytorch.quantization.quantizer import Quantizer, plain
from lamina.pytorch.quantization.storage import QuantizedStorage
from lamina.pytorch.runtime.device import widen
from lamina.pytorch.runtime.dispatch import kernel_for

WHOLE_HEADS = (128, 256)
"""The head sizes with which ``Parts`` may hold more than three contiguous gradients."""
SHARE_ROWS = 64
"""The fewest tokens that give one share of the gammas' gradients."""


class Packing(NamedTuple):
    """The numbers that go with ``Parts``."""

    groups: int = 0
    """Each has its queries, keys and values side by side in the projection."""
    scale: float = 1.0
    norm: Norm = NO_NORM


class Parts(NamedTuple):
    """What the projection's gradient follows from. The first three are ``[n, m, heads, size]``."""

    q: Tensor
    """With any strides. In a wider type than k's, it is ``Sums`` that lack the packing's scale."""
    k: Tensor
    v: Tensor
    gains: Tensor | None = None
    """``[n, m, key heads]``: factors that q still lacks."""
    turns: Tensor | None = None
    """``[tokens, 4, size / 2]``: the matrices that undo RoPE on q and k."""
    source: Tensor | None = None
    """The projection, if q and k went through an RMSNorm before RoPE."""
    q_gamma: Any = None
    k_gamma: Any = None
    shares: Any = None
    """Zeros ``[tokens / SHARE_ROWS, width]``, whose columns ``pack`` makes add up to the gradient
    of gamma in each head."""

    @property
    def shape(self) -> tuple[int, int]:
        """That of the projection's gradient, as a matrix."""
        outer, inner, heads, size = self.q.shape
        return outer * inner, (heads + 2 * self.k.shape[2]) * size


def _on_values(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self._values(), name)(*args, **kwargs)


class _Later(Tensor):
    """A tensor that is computed when it is first read."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    # These reach no operator, and would find no memory.
    contiguous, data_ptr, numpy = map(_on_values, ("contiguous", "data_ptr", "numpy"))
    tolist, untyped_storage = map(_on_values, ("tolist", "untyped_storage"))
    __deepcopy__, __dlpack__ = map(_on_values, ("__deepcopy__", "__dlpack__"))
    __reduce_ex__ = _on_values("__reduce_ex__")

    compute: Callable[[], Tensor]
    whole: Tensor | None = None
    """Once it is computed, only this counts: a hook may have changed it."""

    def __new__(cls, shape: tuple[int, ...], like: Tensor, compute: Callable[[], Tensor]) -> Any:
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        self.compute = compute
        return self

    def _values(self) -> Tensor:
        if self.whole is None:
            self.whole = self.compute().to(self.dtype).view(self.shape)
        return self.whole

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*_read(args), **{name: _read(x) for name, x in (kwargs or {}).items()})


def _read(x: Any) -> Any:
    """An operator's argument with values for each ``_Later``. A tree map would be far slower."""
    if isinstance(x, list | tuple):
        return [*map(_read, x)]
    return x._values() if isinstance(x, _Later) else x


class Unpacked(_Later):
    """A projection's gradient that is still in parts."""

    parts: Parts
    packing: Packing
    taken = False
    """Set by a reader that packs the parts itself."""

    def __new__(cls, tokens: tuple[int, ...], parts: Parts, packing: Packing) -> Any:
        """``tokens`` are its leading sizes."""

        def packed() -> Tensor:
            return pack(parts.q, parts[1:], packing, plain(parts.k.dtype)).plain

        self = super().__new__(cls, (*tokens, parts.shape[1]), parts.k, packed)
        self.parts, self.packing = parts, packing
        return self

    def gamma_grad(self, side: int, gamma: Tensor) -> Tensor:
        """That of the queries' norm (0) or the keys' (1). It costs a pass if it is read first."""

        def added() -> Tensor:
            if not self.taken:
                self._values()
            return _sides(self.parts.shares, self.parts, self.packing)[side].sum((0, 1, 2))

        return _Later(gamma.shape, gamma, added)


def _sides(packed: Tensor, parts: Parts, packing: Packing) -> tuple[Tensor, ...]:
    """The columns of q, k and v, each as ``[rows, groups, heads, size]``."""
    counts = [part.shape[2] // packing.groups for part in parts[:3]]
    return packed.view(-1, packing.groups, sum(counts), parts.q.shape[3]).split(counts, 2)


def _pack(q: Tensor, rest: Any, packing: Packing, quantizer: Quantizer) -> QuantizedStorage:
    """Write the projection's gradient to ``quantizer``. q and the ``rest`` make up ``Parts``."""
    parts, (groups, scale, norm) = Parts(q, *rest), packing
    if parts.gains is not None:
        q = q * parts.gains.repeat_interleave(q.shape[2] // parts.k.shape[2], 2)[..., None]
    elif q.dtype is not parts.k.dtype:
        q = q.unflatten(3, (-1, 2, 4)).mT.flatten(3) * scale
    grads = [widen(t).flatten(0, 1).unflatten(1, (groups, -1)) for t in (q, parts.k, parts.v)]
    for side, gamma in enumerate((parts.q_gamma, parts.k_gamma)):
        if parts.turns is not None:
            (x, y), (a, b, c, d) = grads[side].chunk(2, 3), parts.turns[:, None, None].unbind(3)
            grads[side] = torch.cat([x * a + y * b, x * c + y * d], 3)
        if parts.source is not None:
            x = widen(_sides(parts.source, parts, packing)[side])
            inverse = (x.square().mean(3, True) + norm.eps).rsqrt()
            x, grad = x * inverse, grads[side] * (widen(gamma) + norm.gamma_offset)
            _sides(parts.shares, parts, packing)[side][:1] = (grads[side] * x).sum(0)
            grads[side] = (grad - x * (grad * x).mean(3, True)) * inverse
    return quantizer.reference(torch.cat(grads, 2).flatten(1))


@kernel_for(_pack)
def pack(q: Tensor, rest: Any, packing: Packing, quantizer: Quantizer) -> QuantizedStorage:
    (k, v, gains, *_), (outer, inner, heads, size) = rest, q.shape
    if size not in WHOLE_HEADS:
        sizes = outer * inner, heads * size, k.shape[2] * size, packing.groups
        return quantizer.launch(partial(kernels.pack.pack_spec, *sizes), (q, k, v))
    layout = tuple(q.shape), q.stride(), (0, 0) if gains is None else gains.stride(), k.shape[2]
    return quantizer.launch(partial(kernels.pack_heads.pack_spec, *layout, packing), (q, *rest))
