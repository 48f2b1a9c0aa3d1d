"""One differentiable function, served two ways.

Eager calls go through a bare ``autograd.Function``, the cheapest wrapper there is. Under
``torch.compile``, fake tensors or a dispatch mode, the same two Python bodies become one opaque
operator each, so whatever they do (launch kernels, pick a back end, cache plans) is never traced.
Either way, a body whose call keeps coming is replayed from a list of its launches.
"""

import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from lamina.pytorch.runtime.dry_run import DRY_RUN, dry_run, wants_dry_run
from lamina.pytorch.runtime.replay import plainly, replayed

Tensors = Sequence[Any]
"""Tensors, with ``None`` for those that are absent."""

Forward = Callable[[Any, Tensors, Sequence[bool], Any], tuple[Tensors, Tensors]]
Backward = Callable[[Any, Tensors, Tensors, Sequence[bool], Any], Tensors]

LIBRARY = torch.library.Library("lamina", "FRAGMENT")
_SCHEMA_TYPES = {
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
    tuple[int, ...]: "SymInt[]",
}
# An operator may return neither None nor one of its arguments, so an empty tensor of this type
# stands in: its width is 0 for None, and otherwise 1 + the position of the tensor it stands for.
_MARKER = torch.int16
_ORDINARY = frozenset({type(None), torch.Tensor, torch.nn.Parameter})
_MOST_DRY_RUNS = 64
_seen: dict["Operator", set[tuple[Any, ...]]] = {}
"""The options and needs that have had their dry run."""
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_saved_tensors = vars(torch._C._FunctionBase)["saved_tensors"].__get__
_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
_in_jit_trace = getattr(torch._C, "_is_tracing", bool)  # PyTorch is removing its tracer


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether a tracer or a dispatch mode is watching, and must see registered operators."""
    return (
        torch.compiler.is_compiling()
        or isinstance(tensor, FakeTensor)
        or torch._C._len_torch_dispatch_stack() > 0
    )


def decoded(tensors: Tensors) -> Tensors:
    """``tensors``, with the values of those that are stored in a quantized format."""
    if _ORDINARY.issuperset(map(type, tensors)):
        return tensors
    return [t.dequantize() if hasattr(t, "_select") else t for t in tensors]


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register an opaque operator that has no gradient, and return it."""
    name = LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides,))
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"lamina::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.lamina, name).default


def bare_apply(function: Any) -> Callable[..., Any]:
    """``function.apply`` without its Python half, which only serves ``torch.func``, and is slow."""
    return super(torch.autograd.Function, function).apply


class NoOptions(typing.NamedTuple):
    """The options of an operator that has none."""


class Operator:
    """A forward and a backward body behind the eager and the traced wrapper.

    ``forward(options, inputs, needs, local)`` returns ``(outputs, saved)``, and
    ``backward(options, saved, output_grads, needs, local)`` returns one gradient per input.

    - ``options`` is a ``NamedTuple`` of bools, ints, floats, strings, dtypes, tuples of ints, and
      ``NamedTuple``s of those. Sizes that vary belong in the tensors' shapes. An operator that is
      never traced names no type for them.
    - ``needs`` says which inputs want a gradient. An unused output's gradient is ``None``.
    - ``local`` is any object that the caller hands to both bodies; it is ``None`` when traced.
    - A call without ``local`` may be replayed, so what a body launches and returns must follow from
      ``options``, ``needs`` and the tensors' layouts. ``replays=False`` says that it does not.
    - Whatever a body returns is ``None``, one of the tensors it was given, or shares memory with
      nothing else: never a view of an argument. Outputs are never inputs when traced.
    - The bodies also run on fake tensors, unless ``fakes`` replaces them for that. Real and fake
      results agree in shapes and strides, and in which of them are arguments.
    - The first call on a GPU with each ``options`` is preceded by a dry run of both bodies. A
      body whose kernels depend on the length says so through ``dry_run.by_length``.
    - ``torch.autocast`` is off inside the bodies. The first input is always present.

    A subclass extends :meth:`forward` and :meth:`backward` with what must happen at every call.
    """

    takes_quantized = False
    """Whether the caller has already dealt with quantized inputs."""
    plain_forms: typing.ClassVar[Mapping[str, Callable[..., Tensors]] | None] = None
    """During an export, what is traced in place of each operator."""

    def __init__(
        self,
        name: str,
        options: type | None,
        forward: Forward,
        backward: Backward,
        outputs: int = 1,
        fakes: tuple[Forward, Backward] | None = None,
        replays: bool = True,
    ) -> None:
        seen = _seen[self] = set()

        def both(options: Any, needs: Sequence[bool], inputs: Tensors) -> None:
            results, saved = forward(options, inputs, needs, None)
            if True in needs:
                grads = [None if t is None else t.new_empty(t.shape) for t in results]
                self.backward(self.in_place(options) or options, saved, grads, needs, None)

        def flat_forward(call: Any, inputs: Tensors) -> Tensors:
            options, needs, local = call
            is_new = len(seen) < _MOST_DRY_RUNS and (options, needs) not in seen
            if is_new and wants_dry_run(inputs[0]):
                seen.add((options, needs))
                dry_run(inputs[0].device, partial(both, options, needs), inputs)
            elif is_new and DRY_RUN.device:  # that of a whole layer serves as this operator's
                DRY_RUN.on_success.append(partial(seen.add, (options, needs)))
            results, saved = forward(options, inputs, needs, local)
            return *results, *saved

        def flat_backward(call: Any, tensors: Tensors) -> Tensors:
            return backward(call[0], tensors[outputs:], tensors[:outputs], *call[1:])

        self.name = name
        self._forward, self._backward = flat_forward, flat_backward
        self.options, self.outputs, self.replays = options, outputs, replays
        function: Any = type(name, (_Eager,), {})
        for attribute in ("saved_tensors", "_raw_saved_tensors"):
            setattr(function._backward_cls, attribute, _sharing(attribute))
        self._apply = bare_apply(function)
        if options is None:
            return
        self._nesting = _nesting(options)
        fake_forward, fake_backward = fakes or (self.forward, self.backward)
        kinds = _leaves(_nesting(options, types=True), self._nesting)
        tail = "".join(f", {_SCHEMA_TYPES[kind]} option{n}" for n, kind in enumerate(kinds))
        head = "Tensor[] tensors, bool[] present, bool[] needs"
        self.forward_op = define(
            f"{name}({head}{tail}) -> Tensor[]",
            self._opaque_forward(self.forward),
            self._opaque_forward(fake_forward),
        )
        self.backward_op = define(
            f"{name}_backward({head}{tail}) -> Tensor[]",
            self._opaque_backward(self.backward),
            self._opaque_backward(fake_backward),
        )
        torch.library.register_autograd(
            self.forward_op, self._traced_backward, setup_context=self._traced_setup, lib=LIBRARY
        )

    def __call__(self, options: Any, *inputs: Any, local: Any = None) -> Tensors:
        """Run the function and return its outputs."""
        needs = _needs(inputs)
        if is_traced(inputs[0]):
            if (forms := Operator.plain_forms) is not None:
                if self.name not in forms:
                    raise NotImplementedError(f"Lamina cannot export its operator {self.name}")
                return forms[self.name](options, *inputs)
            leaves = _leaves(options, self._nesting)
            results = self.forward_op(*_pack(inputs), list(needs), *leaves)
            return [None if t.dtype == _MARKER else t for t in results[: self.outputs]]
        if not self.takes_quantized:
            inputs = decoded(inputs)  # type: ignore[assignment]
        if torch._C._are_functorch_transforms_active():
            raise NotImplementedError("Lamina does not support torch.func transforms such as vmap")
        if _in_jit_trace():  # it would see no launch, and would fix what the host reads
            raise NotImplementedError("Lamina does not support torch.jit.trace; use torch.export")
        if True in needs:
            return self._apply((self, options, needs, local), *inputs)
        return self.forward(options, inputs, needs, local)[0]

    def forward(
        self, options: Any, inputs: Tensors, needs: Sequence[bool], local: Any
    ) -> tuple[Tensors, Tensors]:
        """Run the forward body, or replay it."""
        run = replayed if local is None and self.replays else plainly
        results = run(self._forward, (options, needs, local), inputs)
        return results[: self.outputs], results[self.outputs :]

    def backward(
        self, options: Any, saved: Tensors, grads: Tensors, needs: Sequence[bool], local: Any
    ) -> Tensors:
        """Run the backward body, or replay it."""
        run = replayed if local is None and self.replays else plainly
        return run(self._backward, (options, needs, local), (*grads, *saved))

    def in_place(self, options: Any) -> Any:
        """The options under which backward overwrites what forward made and saved, if it can."""
        return None

    def _opaque_forward(self, body: Forward) -> Callable[..., list[torch.Tensor]]:
        def run(tensors: Tensors, present: list[bool], needs: list[bool], *leaves: Any) -> Any:
            inputs = _unpack([t.detach() for t in tensors], present)
            outputs, saved = body(_rebuilt(self.options, iter(leaves)), inputs, (*needs,), None)
            return _encode([*outputs, *saved], inputs, tensors[0])

        return run

    def _opaque_backward(self, body: Backward) -> Callable[..., list[torch.Tensor]]:
        def run(tensors: Tensors, present: list[bool], needs: list[bool], *leaves: Any) -> Any:
            given = _unpack([t.detach() for t in tensors], present)
            grads, saved = given[: self.outputs], given[self.outputs :]
            results = body(_rebuilt(self.options, iter(leaves)), saved, grads, (*needs,), None)
            return _encode(results, given, tensors[0])

        return run

    def _traced_setup(self, ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        tensors, ctx.present, ctx.needs, *ctx.options = inputs
        given = _unpack(tensors, ctx.present)
        pairs = zip(given, ctx.needs, strict=True)
        ctx.unprepared = any(t is not None and t.requires_grad and not need for t, need in pairs)
        results = _decode(output, given)
        ctx.save_for_backward(*results[self.outputs :])
        ctx.mark_non_differentiable(*output[self.outputs :])
        ctx.set_materialize_grads(False)

    def _traced_backward(self, ctx: Any, grads: Tensors) -> tuple[Any, ...]:
        if ctx.unprepared:  # an exported program has fixed what forward saves
            raise RuntimeError(
                f"an input of {self.name} requires a gradient, and did not when the program was "
                "traced; export it outside no_grad, with requires_grad set on the example inputs"
            )
        given = [*grads[: self.outputs], *ctx.saved_tensors]
        results = _decode(self.backward_op(*_pack(given), ctx.needs, *ctx.options), given)
        wanted = zip(results, ctx.present, ctx.needs, strict=True)
        tensor_grads = [grad if need else None for grad, present, need in wanted if present]
        # PyTorch takes an empty list of ints for a list of tensors.
        return (
            tensor_grads,
            None,
            None,
            *[[] if isinstance(o, list) and not o else None for o in ctx.options],
        )


class _Eager(torch.autograd.Function):
    """Once a hook or a reader may hold the saved tensors, ``ctx.shared`` has their contiguity."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Operator, Any, Sequence[bool], Any], *inputs: Any) -> Any:
        operator, options, needs, local = ctx.call = call
        outputs, saved = operator.forward(options, inputs, needs, local)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.shared = None if _saved_tensor_hooks(True) is None else _contiguity(saved)
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable  # compiled autograd would trace the body's launches and caches
    def backward(ctx: Any, *grads: Any) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError("Lamina has no second derivatives: use create_graph=False")
        operator, options, needs, local = ctx.call
        is_node = isinstance(ctx, torch._C._FunctionBase)  # and not compiled autograd's stand-in
        saved = _saved_tensors(ctx) if is_node else ctx.saved_tensors
        if grads[0] is None and all(grad is None for grad in grads):
            return (None,) * (1 + len(needs))
        if ctx.shared is not None:  # a hook need not give back the same strides
            saved = [t.contiguous() if was else t for t, was in zip(saved, ctx.shared, strict=True)]
        elif is_node and (in_place := operator.in_place(options)) and not _keeps_graph():
            ctx.maybe_clear_saved_tensors()  # so that a pass that fails cannot be tried again
            options = in_place
        return (None, *operator.backward(options, saved, decoded(grads), needs, local))


def _sharing(attribute: str) -> property:
    """A node's ``attribute``, which notes that its reader may hold or hook the saved tensors."""
    read = getattr(torch._C._FunctionBase, attribute).__get__

    def share(ctx: Any) -> Any:
        if ctx.shared is None:
            ctx.shared = _contiguity(_saved_tensors(ctx))
        return read(ctx)

    return property(share)


def _contiguity(tensors: Tensors) -> list[bool]:
    return [t is not None and t.is_contiguous() for t in tensors]


@cache
def _kinds(kind: Any) -> list[Any]:
    return list(typing.get_type_hints(kind).values())


def _nesting(kind: Any, types: bool = False) -> Any:
    """A record as nested lists, with each leaf's type or ``None``."""
    if hasattr(kind, "_fields"):
        return [_nesting(field, types) for field in _kinds(kind)]
    return kind if types else None


def _leaves(record: Any, nesting: Any) -> list[Any]:
    if nesting is None:
        return [record]
    return [leaf for n in range(len(nesting)) for leaf in _leaves(record[n], nesting[n])]


def _rebuilt(kind: Any, leaves: Iterator[Any]) -> Any:
    if hasattr(kind, "_fields"):
        return kind(*[_rebuilt(field, leaves) for field in _kinds(kind)])
    leaf = next(leaves)
    return tuple(leaf) if isinstance(leaf, list) else leaf


def _needs(inputs: Tensors) -> tuple[bool, ...]:
    if not torch.is_grad_enabled():
        return (False,) * len(inputs)
    return tuple([t is not None and t.requires_grad for t in inputs])


def _pack(tensors: Tensors) -> tuple[list[torch.Tensor], list[bool]]:
    return [t for t in tensors if t is not None], [t is not None for t in tensors]


def _unpack(tensors: Tensors, present: Sequence[bool]) -> list[Any]:
    remaining = iter(tensors)
    return [next(remaining) if here else None for here in present]


def _encode(results: Tensors, arguments: Tensors, like: torch.Tensor) -> list[torch.Tensor]:
    """Replace ``None``, arguments and repeats among ``results`` by markers."""
    widths = {id(t): position + 1 for position, t in enumerate(arguments)} | {id(None): 0}
    encoded = []
    for position, result in enumerate(results, len(arguments)):
        width = widths.setdefault(id(result), position + 1)
        is_new = width == position + 1
        encoded.append(result if is_new else like.new_empty((0, width), dtype=_MARKER))
    if isinstance(like, FakeTensor):
        _refuse_views([t for t in encoded if t.dtype != _MARKER], arguments)
    return encoded


def _decode(encoded: Tensors, arguments: Tensors) -> list[Any]:
    known = [None, *arguments, *encoded]
    return [known[t.shape[1]] if t.dtype == _MARKER else t for t in encoded]


def _refuse_views(results: Tensors, arguments: Tensors) -> None:
    """The compiler reuses the memory of operators' results, so a hidden view would corrupt data."""
    storages = {t.untyped_storage()._cdata for t in arguments if t is not None}
    for result in results:
        if result.untyped_storage()._cdata in storages:
            raise RuntimeError("an operator's body returned a view of another of its tensors")
        storages.add(result.untyped_storage()._cdata)
