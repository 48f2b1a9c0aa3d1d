"""The bases of the operations, and the autograd node in which users' own passes run."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamina.pytorch.linear.weight_grad import proxies_behind
from lamina.pytorch.module.base import BaseModule
from lamina.pytorch.runtime.partial_pass import asks_for, is_partial, node_of


class Fused(NamedTuple):
    """What ``count`` operations gave together."""

    output: Tensor
    extra_outputs: Sequence[Tensor]
    count: int  # type: ignore[assignment]


class OperationContext:
    """Carries an operation's tensors, and any attributes, from its forward to its backward."""

    def __init__(self, requires_grad: bool) -> None:
        self.requires_grad = requires_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self.graph: Any = None
        """The inputs and the outputs of a ``forward`` that autograd has followed."""

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Backward finds these in ``saved_tensors``."""
        self.saved_tensors = tensors


class FusibleOperation(BaseModule):
    """The base of the operations."""

    num_extra_inputs = num_extra_outputs = 0

    def _fuse(self, ops: Sequence[Any], x: Tensor, extras: Sequence[Tensor]) -> Fused | None:
        """Run the first few of ``ops``, which begin with this one, as one operator; or decline."""
        return None


class BasicOperation(FusibleOperation):
    """An operation of one's own defines :meth:`op_forward` and :meth:`op_backward`.

    One with extra inputs or outputs sets ``num_extra_inputs`` or ``num_extra_outputs``, and defines
    the two methods of :class:`FusedOperation` instead. Defining only ``forward`` leaves the
    gradient to autograd.
    """

    _is_random = False
    _needs_forward = True
    """Whether ``fuser_backward`` needs what ``fuser_forward`` left."""

    def forward(self, x: Tensor, *extras: Tensor) -> Any:
        """The output, and in a tuple with it any extra outputs."""
        return returned(*run_passes([self], [self], x, extras))

    def op_forward(self, ctx: OperationContext, input_: Tensor, **kwargs: Any) -> Tensor:
        """The output. Tensors that backward needs go to ``ctx.save_for_backward``."""
        raise NotImplementedError(f"{type(self).__name__} defines neither op_forward nor forward")

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> tuple[Tensor, Any]:
        """The input's gradient, and a sequence with each parameter's."""
        raise NotImplementedError(f"{type(self).__name__} defines no op_backward")

    @property
    def _uses_autograd(self) -> bool:
        return type(self).forward is not BasicOperation.forward

    def fuser_forward(
        self, basic_op_ctxs: Any, input_: Tensor, *, basic_op_extra_inputs: Any, **kwargs: Any
    ) -> tuple[Tensor, Any]:
        """As for :class:`FusedOperation`."""
        (ctx,), (extras,) = basic_op_ctxs, basic_op_extra_inputs
        if not self._uses_autograd:
            kwargs.pop("basic_op_kwargs")
            return self.op_forward(ctx, input_, **kwargs), [()]
        ctx.save_for_backward(input_, *extras)
        trains = ctx.requires_grad
        inputs = [
            t.detach().requires_grad_(trains and t.is_floating_point()) for t in ctx.saved_tensors
        ]
        with torch.set_grad_enabled(trains):
            output, more = taken_apart(self, self.forward(*inputs))
        ctx.graph = inputs, [output, *more]
        return output.detach(), [[t.detach() for t in more]]

    def fuser_backward(
        self, basic_op_ctxs: Any, grad_output: Tensor, *, basic_op_grad_extra_outputs: Any
    ) -> tuple[Tensor, Any, Any]:
        """As for :class:`FusedOperation`."""
        (ctx,), (more,) = basic_op_ctxs, basic_op_grad_extra_outputs
        if not self._uses_autograd:
            grad, parameter_grads = self.op_backward(ctx, grad_output)
            return grad, [parameter_grads], [()]
        inputs, outputs = ctx.graph
        keep, whole = torch._C._autograd._get_current_graph_task_keep_graph(), not is_partial()
        asked = (p if whole or asks_for(node_of(p)) else p.detach() for p in self.parameters())
        leaves = [*inputs, *asked]
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        if any(leaf.requires_grad for leaf in leaves[len(inputs) :]):
            wanted += proxies_behind(outputs)
        found = iter(
            torch.autograd.grad(outputs, wanted, [grad_output, *more], keep, allow_unused=True)
        )
        grads = [next(found) if leaf.requires_grad else None for leaf in leaves]
        return grads[0], [grads[len(inputs) :]], [grads[1 : len(inputs)]]  # type: ignore[return-value]


class FusedOperation(FusibleOperation):
    """Stands for ``basic_ops`` in one pass. A function that is registered as a fusion makes it.

    The arguments and the results of its methods that are sequences have an entry for each of those.
    """

    def __init__(self, basic_ops: Iterable[FusibleOperation]) -> None:
        super().__init__()
        self.basic_ops = torch.nn.ModuleList(part for op in basic_ops for part in parts_of(op))
        self.num_extra_inputs = sum(op.num_extra_inputs for op in parts_of(self))
        self.num_extra_outputs = sum(op.num_extra_outputs for op in parts_of(self))

    def forward(self, x: Tensor, *extras: Tensor) -> Any:
        """Run it alone. For a pass that it does not define, its parts stand in."""
        passes = [
            parts_of(self) if getattr(type(self), name) is getattr(FusedOperation, name) else [self]
            for name in ("fuser_forward", "fuser_backward")
        ]
        return returned(*run_passes(passes[0], passes[1], x, extras))

    def fuser_forward(
        self, basic_op_ctxs: Any, input_: Tensor, *, basic_op_extra_inputs: Any, **kwargs: Any
    ) -> tuple[Tensor, Any]:
        """The output, and the extra outputs."""
        raise NotImplementedError(f"{type(self).__name__} defines no fuser_forward")

    def fuser_backward(
        self, basic_op_ctxs: Any, grad_output: Tensor, *, basic_op_grad_extra_outputs: Any
    ) -> tuple[Tensor, Any, Any]:
        """The gradients of the input, of the parameters, and of the extra inputs."""
        raise NotImplementedError(f"{type(self).__name__} defines no fuser_backward")


def parts_of(op: Any) -> list[Any]:
    """The basic operations that ``op`` stands for."""
    return [*op.basic_ops] if isinstance(op, FusedOperation) else [op]


def returned(output: Tensor, extra_outputs: Sequence[Tensor]) -> Any:
    """What a call gives its caller."""
    return (output, *extra_outputs) if extra_outputs else output


def taken_apart(op: Any, result: Any) -> tuple[Any, Sequence[Tensor]]:
    """The reverse of :func:`returned`."""
    return (result[0], result[1:]) if getattr(op, "num_extra_outputs", 0) else (result, ())


def _cut(flat: Iterable[Any], counts: Iterable[int]) -> list[tuple[Any, ...]]:
    remaining = iter(flat)
    return [tuple(islice(remaining, count)) for count in counts]


def _spans(ops: Sequence[Any]) -> list[tuple[Any, slice]]:
    """Each operation with the place of its parts among those of all."""
    spans, start = [], 0
    for op in ops:
        spans.append((op, slice(start, start := start + len(parts_of(op)))))
    return spans


@torch.compiler.disable
def run_passes(
    forward_ops: Sequence[Any], backward_ops: Sequence[Any], x: Tensor, extras: Sequence[Tensor]
) -> tuple[Tensor, Sequence[Tensor]]:
    """One autograd node for basic operations, which each pass may have fused in its own way."""
    parts = [part for op in forward_ops for part in parts_of(op)]
    if len(extras) != (count := sum(op.num_extra_inputs for op in parts)):
        raise ValueError(f"there are {len(extras)} extra inputs; the operations take {count}")
    tensors = x, *extras, *(parameter for op in parts for parameter in op.parameters())
    trains = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    output, *more = _Passes.apply((parts, forward_ops, backward_ops, trains), *tensors)
    return output, more


_KEYWORDS = {"prev_op_grad_output_quantizer": None, "next_op_input_quantizer": None}


def _forward(op: Any, contexts: Any, x: Tensor, extras: Any) -> tuple[Tensor, Any]:
    keywords = {"basic_op_extra_inputs": extras, "basic_op_kwargs": [{} for _ in extras]}
    return op.fuser_forward(contexts, x, **keywords, **_KEYWORDS)


def _follow(parts: list[Any], contexts: Any, x: Tensor, extras: Any, unfused: set[Any]) -> None:
    """Run the parts of a fused forward singly, as far as autograd must have followed them."""
    needy = [op in unfused and op._uses_autograd and op._needs_forward for op in parts]
    for n, op in enumerate(parts):
        if not any(needy[n:]):
            return
        if op._is_random and op.training:
            raise NotImplementedError(
                f"a forward fusion that holds {type(op).__name__} needs a backward fusion too"
            )
        own = contexts[n] if needy[n] else OperationContext(False)
        x = _forward(op, [own], x, extras[n : n + 1])[0]


class _Passes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, x: Tensor, *tensors: Tensor) -> Any:
        parts, forward_ops, backward_ops, trains = call
        contexts = [OperationContext(trains) for _ in parts]
        extras, more = _cut(tensors, (op.num_extra_inputs for op in parts)), []
        for op, span in _spans(forward_ops):
            if trains and isinstance(op, FusedOperation):
                _follow(parts[span], contexts[span], x, extras[span], set(backward_ops))
            x, found = _forward(op, contexts[span], x, extras[span])
            more += [t for own in found for t in own]
        ctx.save_for_backward(*(t for own in contexts for t in own.saved_tensors))
        ctx.call = parts, backward_ops, contexts, [len(own.saved_tensors) for own in contexts]
        for own in contexts:
            own.saved_tensors = ()
        return x, *more

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, *more: Tensor) -> Any:
        parts, backward_ops, contexts, counts = ctx.call
        for own, saved in zip(contexts, _cut(ctx.saved_tensors, counts), strict=True):
            own.saved_tensors = saved
        incoming = _cut(more, (op.num_extra_outputs for op in parts))
        extra_grads: list[Any] = []
        parameter_grads: list[Any] = []
        for op, span in reversed(_spans(backward_ops)):
            grad, parameters, extras = op.fuser_backward(
                contexts[span], grad, basic_op_grad_extra_outputs=incoming[span]
            )
            parameter_grads[:0] = _flat(
                op, "parameter", parameters, lambda p: len([*p.parameters()])
            )
            extra_grads[:0] = _flat(op, "extra input", extras, lambda p: p.num_extra_inputs)
        for own in contexts:
            own.saved_tensors = ()
        return None, grad, *extra_grads, *parameter_grads


def _flat(op: Any, kind: str, grads: Any, count_of: Any) -> list[Any]:
    counts = [count_of(part) for part in parts_of(op)]
    grads = [[None] * n if own is None else [*own] for own, n in zip(grads, counts, strict=False)]
    if (given := [*map(len, grads)]) != counts:
        raise RuntimeError(f"{type(op).__name__} gave {given} {kind} gradients; it has {counts}")
    return [grad for own in grads for grad in own]
