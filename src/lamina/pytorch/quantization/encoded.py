"""Tensors without values of their own: how operators read and write a quantized tensor's."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves, tree_map_only

from lamina.pytorch.runtime.operator import is_traced

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_COLLECTIVES = ("c10d::broadcast_", "c10d::allreduce_")
_OVERWRITES = ("copy_", "_foreach_copy_", "fill_", "zero_", "normal_", "uniform_")


class Encoded(Tensor):
    """A tensor without values of its own. Operators run on a decoded copy."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    _weight: Any
    """The ``QuantizedTensor`` that this is, or is a part of."""

    def _select(self, whole: Tensor) -> Tensor:
        """This tensor's part of the decoded ``_weight``."""
        return whole

    def _keep_encoded(self, func: Any, *args: Any, **kwargs: Any) -> Tensor | None:
        """The result of an operator that need not decode this tensor; ``None`` for any other."""
        return None

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """The stored values as an ordinary tensor, through which a gradient reaches this one."""
        return _Dequantize.apply(self, dtype or self.dtype)

    def tolist(self) -> Any:
        """The decoded values."""
        return self._decoded().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """The decoded values, read-only, since a write could not reach this tensor."""
        array = self._decoded().clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def __format__(self, spec: str) -> str:
        return format(self._decoded(), spec) if self.dim() == 0 else super().__format__(spec)

    def share_memory_(self) -> Any:
        """Share the weight's bytes; this tensor's own storage has no memory behind it."""
        for name in self._weight.__tensor_flatten__()[0]:
            getattr(self._weight, name).share_memory_()
        return self

    def _decoded(self) -> Tensor:
        return self._select(_values(self._weight))

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.has_kernel_for_dispatch_key(_COMPOSITE):  # these arrive under inference_mode
            return func.decompose(*args, **kwargs)
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], Encoded):
            return _unchanged(func, *args, **kwargs)
        if args and isinstance(args[0], Encoded):
            result = args[0]._keep_encoded(func, *args[1:], **kwargs)
            if result is not None:
                return result
        if func.is_view and not is_traced(args[0]._weight._inner):
            return _views(args[0], lambda tensor: func(tensor, *args[1:], **kwargs))
        return _run_decoded(func, args, kwargs)


class _View(Encoded):
    """A part of a quantized weight, so that ``weight[:8].zero_()`` reaches the weight."""

    def __new__(cls, weight: Any, select: Any, like: Tensor) -> "_View":
        layout = like.shape, like.stride(), like.storage_offset()
        self = Tensor._make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=weight.device)
        self._weight, self._select = weight, select  # type: ignore[method-assign]
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._decoded())

    @property
    def data(self) -> Tensor:
        """It can be written in place, and cannot be replaced."""
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if not (isinstance(values, _View) and _place(values) == _place(self)):  # as after +=
            raise NotImplementedError(
                "the data of a view of a QuantizedTensor cannot be replaced; call copy_"
            )

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle or a copy is an ordinary tensor."""
        return self._decoded().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._decoded().clone()

    def quantize_(self, tensor: Tensor) -> Tensor:
        """Write ``tensor`` to this part of the weight."""
        return self.detach().copy_(tensor)


def _place(view: _View) -> tuple[Any, ...]:
    return id(view._weight._encoding), view.shape, view.stride(), view.storage_offset()


def plain_values(tensor: Tensor) -> Tensor:
    """``tensor`` outside autograd, decoded if it is quantized."""
    return tensor._decoded() if isinstance(tensor, Encoded) else tensor.detach()


def decode(weight: Any, dtype: torch.dtype) -> Tensor:
    values = weight._encoding.decode(dtype)
    return values if values.shape == weight.shape else values.view(weight.shape).detach()


def _values(weight: Any) -> Tensor:
    """What operators run on: the master copy itself, or else a decoded one."""
    return decode(weight, weight.dtype) if (master := weight._master) is None else master


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Encoded, dtype: torch.dtype) -> Tensor:
        if not torch.compiler.is_compiling():  # a gradient that went to main_grad stays None
            ctx.set_materialize_grads(False)
        return tensor._select(decode(tensor._weight, dtype)).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


def _unchanged(func: Any, tensor: Encoded, *args: Any, **kwargs: Any) -> Tensor:
    """For an operator that changes a layout in place, which the bytes cannot follow."""
    same_size = func is aten.resize_.default and tuple(args[0]) == tensor.shape
    if not (same_size or func is aten.detach_.default):
        raise NotImplementedError(
            f"{func._opname} would change the layout of a QuantizedTensor in place; "
            "use the operator that returns a new tensor, or dequantize() first"
        )
    return tensor


def prepare_write(target: Encoded, overwrites: bool) -> None:
    weight = target._weight
    if is_fake(weight._inner):  # the compiler takes this as its cue to run the operator eagerly
        raise NotImplementedError("a compiled graph cannot change a QuantizedTensor in place")
    if weight._shared.external and target.numel() < weight.numel():
        raise NotImplementedError(
            f"a write to a part of {weight} would change a scale that other bytes of the caller's "
            "buffer depend on; write all of it, or use quantize_master_weights. In Megatron-Core, "
            "fp8_param_gather with the precision-aware optimizer needs a recipe other than "
            "delayed scaling"
        )
    if weight._shared.observe(weight).is_needed(overwrites):
        weight._take_master()


def write(weight: Any, values: Tensor, quantizer: Any) -> None:
    weight._shared.note_write()
    weight._encoding.write(values, weight.dtype, quantizer)
    weight._note_bytes()


def _views(source: Encoded, view: Callable[[Tensor], Any]) -> Any:
    weight = source._weight
    weight._shared.observe(weight)

    def select(whole: Tensor) -> Any:
        return view(source._select(whole))

    with torch.inference_mode(source.is_inference()):
        shapes = select(torch.empty(weight.shape, dtype=weight.dtype, device="meta"))
        if isinstance(shapes, Tensor):
            return _View(weight, select, shapes)
        return [
            _View(weight, lambda whole, n=n: select(whole)[n], like)
            for n, like in enumerate(shapes)
        ]


def _run_decoded(func: Any, args: Any, kwargs: Any) -> Any:
    """Run ``func`` on master or decoded copies, and quantize again those that it wrote to."""
    wholes: dict[int, Tensor] = {}
    originals: dict[int, tuple[Tensor, Tensor]] = {}

    def decoded(tensor: Encoded) -> Tensor:
        weight = tensor._weight
        if id(weight._encoding) not in wholes:
            weight._shared.observe(weight).note_read()
            wholes[id(weight._encoding)] = _values(weight)
        part = tensor._select(wholes[id(weight._encoding)].view(weight.shape))
        originals[id(part)] = part, tensor
        return part

    written = [tensor for tensor in _written(func, args, kwargs) if isinstance(tensor, Encoded)]
    communicates = bool(written) and func.namespace == "c10d"
    if communicates and func.name() not in _COLLECTIVES:  # waiting for these could deadlock
        raise NotImplementedError(
            f"{func.name()} cannot write to a QuantizedTensor; "
            "receive into an ordinary tensor, and then call copy_"
        )
    for tensor in written:
        prepare_write(tensor, communicates or _overwrites(func, *args))
    plain_args, plain_kwargs = tree_map_only(Encoded, decoded, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    if communicates and result[-1] is not None:
        result[-1].wait()
    for weight in [tensor._weight for tensor in written]:
        write(weight, wholes[id(weight._encoding)], weight._encoding.quantizer)
    if not written:
        return result
    if any(part.shape != tensor.shape for part, tensor in originals.values()):
        raise NotImplementedError(f"{func._opname} cannot resize a QuantizedTensor given as out")
    return tree_map_only(Tensor, lambda t: originals[id(t)][1] if id(t) in originals else t, result)


def _overwrites(func: Any, *args: Any) -> bool:
    """Whether ``func`` leaves final values. ``trunc_normal_`` may draw from nearly -1 to 1, and
    then take ``erfinv_``, which would magnify their rounding."""
    if func is aten.uniform_.default and len(args) > 1 and -1 <= args[1] < -0.5:
        return False
    return func._opname in _OVERWRITES


def _written(func: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    if func.namespace == "c10d" and func.name().endswith("_"):  # their schemas do not say so
        yield from tree_leaves(args[0])
        return
    for position, argument in enumerate(func._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            given = args[position] if position < len(args) else kwargs.get(argument.name)
            yield from tree_leaves(given)
