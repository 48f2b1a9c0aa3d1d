"""``QuantizedTensor``: a weight that is stored in FP8, and looks like any other from outside."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves, tree_map_only

from lamina.common.formats import QuantFormat, Usage
from lamina.pytorch.quantization.cast import cast
from lamina.pytorch.quantization.master import Master
from lamina.pytorch.quantization.registry import dequantize, quantizer_for
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.runtime.device import DTYPES
from lamina.pytorch.runtime.operator import is_traced

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_COLLECTIVES = ("c10d::broadcast_", "c10d::allreduce_")
_OVERWRITES = ("copy_", "_foreach_copy_", "fill_", "zero_", "normal_", "uniform_")


class _Encoded(Tensor):
    """A tensor without values of its own. Operators run on a decoded copy."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    _weight: "QuantizedTensor"

    def _select(self, whole: Tensor) -> Tensor:
        """This tensor's part of the decoded ``_weight``."""
        return whole

    def tolist(self) -> Any:
        """The decoded values."""
        return self._decoded().tolist()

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
        if args and isinstance(args[0], QuantizedTensor):
            result = _keep_encoded(func, *args, **kwargs)
            if result is not None:
                return result
        if func.is_view and not is_traced(args[0]._weight._fp8):
            return _views(args[0], lambda tensor: func(tensor, *args[1:], **kwargs))
        return _run_decoded(func, args, kwargs)


class QuantizedTensor(_Encoded):
    """A matrix in one byte an element, as :func:`~lamina.pytorch.quantized_model_init` makes.

    It reports a high-precision ``dtype``, and any operator takes it. A change in place, to it or to
    a view of it, is quantized into the same memory. ``detach``, ``clone`` and a move to another
    device keep the form; every other result, a change of dtype included, is an ordinary tensor.

    When a weight that requires a gradient is first updated, it takes on a master copy in ``dtype``,
    so that small updates add up. From then on operators see that copy, and Lamina's layers and
    :meth:`dequantize` see its rounding to FP8.
    """

    _fp8: Tensor
    _scale: Tensor
    _format: QuantFormat
    _shared: Master

    def __new__(
        cls,
        fp8: Tensor,
        scale: Tensor,
        fmt: QuantFormat,
        shape: Any,
        dtype: torch.dtype,
        master: Master | None = None,
    ) -> "QuantizedTensor":
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=fp8.device)
        self._fp8, self._scale, self._format, self._shared = fp8, scale, fmt, master or Master()
        return self

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """The FP8 values as an ordinary tensor, through which a gradient reaches this one."""
        return _Dequantize.apply(self, dtype or self.dtype)

    def _exact(self) -> Tensor:
        """An ordinary copy of all that is known of the values."""
        return _decode(self, self.dtype) if self._master is None else self._master.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        shape, fmt = list(self.shape), self._format
        return f"QuantizedTensor({shape}, {self.dtype} in {fmt.dtype}, device={self.device})"

    @property
    def data(self) -> Tensor:
        """As for any tensor, except that an assignment copies the values."""
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise ValueError(
                f"data is {list(values.shape)}, {values.dtype} on {values.device}; it must be like "
                f"{self}. To move or convert a weight, call .to() on its module"
            )
        self.detach().copy_(values.detach())

    @property
    def _weight(self) -> "QuantizedTensor":  # type: ignore[override]
        return self

    @property
    def _operand(self) -> Operand:
        return Operand(self._fp8, self._scale, self._format.block)

    @property
    def _master(self) -> Tensor | None:
        return self._shared.values

    def _take_master(self) -> None:
        if self._master is None:
            with torch.inference_mode(False):
                self._shared.values = _decode(self, self.dtype)

    def _map(self, move: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Any:
        """A weight of its own, with ``move`` applied to each tensor inside this one."""
        master = Master(None if self._master is None else move(self._master).to(dtype))
        fp8, scale = move(self._fp8), move(self._scale)
        return QuantizedTensor(fp8, scale, self._format, self.shape, dtype, master)

    def __getstate__(self) -> dict[str, Any]:
        """The ``pickle`` module cannot read FP8 tensors back, so they travel as bytes."""
        return {**vars(self), "_fp8": self._fp8.view(torch.uint8)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _fp8=state["_fp8"].view(DTYPES[state["_format"].dtype]))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = ["_fp8", "_scale"] if self._master is None else ["_fp8", "_scale", "_master"]
        return names, (tuple(self._format), self.dtype, len(names))

    @staticmethod
    def __tensor_unflatten__(inner: Any, meta: Any, shape: Any, strides: Any) -> "QuantizedTensor":
        fmt, master = QuantFormat(*meta[0]), Master(inner.get("_master"))
        return QuantizedTensor(inner["_fp8"], inner["_scale"], fmt, shape, meta[1], master)


class _View(_Encoded):
    """A part of a quantized weight, so that ``weight[:8].zero_()`` reaches the weight."""

    def __new__(cls, weight: QuantizedTensor, select: Any, like: Tensor) -> "_View":
        layout = like.shape, like.stride(), like.storage_offset()
        self = Tensor._make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=weight.device)
        self._weight, self._select = weight, select  # type: ignore[method-assign]
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._decoded())


def quantize(values: Tensor, fmt: QuantFormat) -> QuantizedTensor:
    """The matrix ``values``, with scales taken from its own largest magnitudes."""
    run = cast.reference if is_traced(values) else cast
    operand: Any = run(values, values.dtype, quantizer_for(Usage(None, fmt, True))).rowwise
    return QuantizedTensor(operand.data, operand.scale, fmt, values.shape, values.dtype)


def _decode(weight: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    if weight._format.blocked:
        values = dequantize(weight._operand).to(dtype)
    else:  # every type holds FP8's values, and the product is taken in at least float32
        values = weight._fp8.to(dtype).mul_(weight._scale)
    if values.shape == weight.shape:
        return values
    return values[: weight.shape[0], : weight.shape[1]].clone(memory_format=torch.contiguous_format)


def _values(weight: QuantizedTensor) -> Tensor:
    """What operators run on: the master copy itself, or else a decoded one."""
    return _decode(weight, weight.dtype) if weight._master is None else weight._master


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: QuantizedTensor, dtype: torch.dtype) -> Tensor:
        if not torch.compiler.is_compiling():  # a gradient that went to main_grad stays None
            ctx.set_materialize_grads(False)
        return _decode(weight, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


def _keep_encoded(func: Any, weight: QuantizedTensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """The result of an operator that need not decode ``weight``; ``None`` for any other."""
    fp8, scale, dtype = weight._fp8, weight._scale, weight.dtype
    if func in (aten.detach.default, aten.alias.default):
        weight._shared.observe(weight)
        with torch.inference_mode(weight.is_inference()):
            return QuantizedTensor(fp8, scale, weight._format, weight.shape, dtype, weight._shared)
    if func is aten.clone.default:
        return weight._map(Tensor.clone, dtype)
    if func is aten._to_copy.default and kwargs.get("dtype") in (None, weight.dtype):
        device = kwargs.get("device") or weight.device
        return weight._map(lambda inner: inner.to(device, copy=True), dtype)
    if func is aten.copy_.default:
        _copy(weight, args[0])
        return weight
    if func in (aten.empty_like.default, aten.zeros_like.default):
        return func(scale.new_empty(weight.shape, dtype=weight.dtype), **kwargs)
    return None


def _prepare_write(weight: QuantizedTensor, overwrites: bool) -> None:
    if is_fake(weight._fp8):  # the compiler takes this error as its cue to run the operator eagerly
        raise NotImplementedError("a compiled graph cannot change a QuantizedTensor in place")
    if weight._shared.observe(weight).is_needed(overwrites):
        weight._take_master()


def _copy(weight: QuantizedTensor, source: Any) -> None:
    _prepare_write(weight, overwrites=True)
    alike = isinstance(source, QuantizedTensor) and source._format == weight._format
    if alike and source.shape == weight.shape and weight._master is None:
        return _store(weight, source)
    if isinstance(source, _Encoded):
        source = source._decoded()
    values = source.to(weight.device, weight.dtype).expand(weight.shape)
    if weight._master is not None:
        weight._master.copy_(values)
    _store(weight, quantize(values, weight._format))


def _store(weight: QuantizedTensor, source: QuantizedTensor) -> None:
    """Write into the memory that is there, whose address a CUDA graph may hold."""
    weight._shared.note_write()
    weight._fp8.copy_(source._fp8)
    weight._scale.copy_(source._scale)
    torch.autograd.graph.increment_version(weight._scale)  # below autograd, a copy does not


def _views(source: _Encoded, view: Callable[[Tensor], Any]) -> Any:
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
    originals: dict[int, Tensor] = {}

    def decoded(tensor: _Encoded) -> Tensor:
        weight = tensor._weight
        if id(weight._fp8) not in wholes:
            weight._shared.observe(weight).note_read()
            wholes[id(weight._fp8)] = _values(weight)
        part = tensor._select(wholes[id(weight._fp8)])
        originals[id(part)] = tensor
        return part

    written = [
        tensor._weight for tensor in _written(func, args, kwargs) if isinstance(tensor, _Encoded)
    ]
    communicates = bool(written) and func.namespace == "c10d"
    if communicates and func.name() not in _COLLECTIVES:  # waiting for these could deadlock
        raise NotImplementedError(
            f"{func.name()} cannot write to a QuantizedTensor; "
            "receive into an ordinary tensor, and then call copy_"
        )
    for weight in written:
        _prepare_write(weight, communicates or func._opname in _OVERWRITES)
    plain_args, plain_kwargs = tree_map_only(_Encoded, decoded, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    if communicates and result[-1] is not None:
        result[-1].wait()
    for weight in written:
        _store(weight, quantize(wholes[id(weight._fp8)], weight._format))
    return tree_map_only(Tensor, lambda t: originals.get(id(t), t), result) if written else result


def _written(func: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    if func.namespace == "c10d" and func.name().endswith("_"):  # their schemas do not say so
        yield from tree_leaves(args[0])
        return
    for position, argument in enumerate(func._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            given = args[position] if position < len(args) else kwargs.get(argument.name)
            yield from tree_leaves(given)
