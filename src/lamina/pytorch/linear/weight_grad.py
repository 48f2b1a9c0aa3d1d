"""Weight gradients that go around autograd: into ``main_grad``, or later, in ``backward_dw``."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lamina.common.errors import refuse_unbuilt
from lamina.pytorch.linear.plan import LinearOptions
from lamina.pytorch.quantization.recompute import may_be_replayed
from lamina.pytorch.quantization.storage import Operand
from lamina.pytorch.runtime.autocast_state import in_backward
from lamina.pytorch.runtime.operator import define
from lamina.pytorch.runtime.partial_pass import asks_for, behind, is_partial, node_of

Multiply = Callable[..., Tensor]
"""A weight gradient's GEMM: ``(dtype, addend=None, out=None)``."""
_STALE = "_main_grad_is_stale"
"""Set on a weight from a step's first call until a gradient has overwritten its ``main_grad``."""
_PROXY = "_stands_for_a_delayed_weight"


def main_grad_of(weight: Tensor) -> Tensor:
    """The buffer that the trainer attached to ``weight``."""
    main_grad = getattr(weight, "main_grad", None)
    if not isinstance(main_grad, Tensor):
        raise ValueError("fuse_wgrad_accumulation needs a tensor weight.main_grad on each weight")
    if main_grad.shape != weight.shape or main_grad.device != weight.device:
        raise ValueError(
            f"weight.main_grad is {tuple(main_grad.shape)} on {main_grad.device}; "
            f"it must be {tuple(weight.shape)} on {weight.device}, like its weight"
        )
    if not main_grad.is_floating_point():
        raise TypeError(f"weight.main_grad is {main_grad.dtype}; it must be a floating-point type")
    return main_grad


class MainGrads(NamedTuple):
    """Eager calls, whose GEMMs write into the buffers. These are looked up in backward."""

    weights: Sequence[Any]
    unasked: frozenset[int] = frozenset()
    """The weights whose gradients this backward pass does not want."""

    def check(self) -> None:
        """Raise unless each weight that trains has a buffer."""
        for weight in self.weights:
            if weight.requires_grad and "get_main_grad" not in vars(weight):
                main_grad_of(weight)

    def in_this_pass(self) -> "MainGrads | None":
        """The mode for the backward pass that is running; ``None`` if that wants no weight's."""
        self.check()
        if not is_partial():
            return self
        unasked = frozenset(n for n, w in enumerate(self.weights) if not asks_for(node_of(w)))
        return None if len(unasked) == len(self.weights) else self._replace(unasked=unasked)

    def claim(self, index: int) -> tuple[Tensor, bool]:
        """The buffer, and whether to overwrite it: only the step's first gradient to come does."""
        weight = self.weights[index]
        if index in self.unasked:
            return torch.empty_like(weight), True
        own = vars(weight)
        stale = own.pop(_STALE, False)
        if "get_main_grad" in own:  # Megatron-FSDP lends a buffer, and takes it back to reduce it
            weight.main_grad = weight.get_main_grad()
            stale |= bool(own.get("overwrite_main_grad") and not own.get("grad_added_to_main_grad"))
            return main_grad_of(weight), stale
        return weight.main_grad, stale

    def receipt(self, index: int) -> Tensor | None:
        """What autograd gets: nothing, unless the trainer needs its hooks to fire."""
        weight = self.weights[index]
        if index in self.unasked or not hasattr(weight, "grad_added_to_main_grad"):
            return None
        weight.grad_added_to_main_grad = True
        zeroed = getattr(weight, "zero_out_wgrad", False)
        return torch.zeros_like(weight) if zeroed else torch.empty_like(weight)

    def receive(self, index: int, multiply: Multiply, operands: Sequence[Operand]) -> Tensor | None:
        """Run the GEMM, and give the receipt."""
        out, overwrite = self.claim(index)
        multiply(out.dtype, addend=None if overwrite else out, out=out)
        return self.receipt(index)


class _Job(NamedTuple):
    mode: "DelayedGrads"
    number: int
    multiply: Multiply
    versions: list[tuple[Tensor, int]]


class Backlog(deque[tuple[int, Any]]):
    """For each backward pass through a module, oldest first, its id and the GEMMs that it left."""

    passed_over = False
    """Whether a partial pass has left out its GEMMs."""

    def run_oldest(self) -> bool:
        """Run the GEMMs of the oldest backward pass. Say whether there was one."""
        if not self:
            passed_over, self.passed_over = self.passed_over, False
            if passed_over:
                raise RuntimeError(
                    "backward_dw has nothing to serve: torch.autograd.grad and backward(inputs=...)"
                    " cannot reach a weight with delay_wgrad_compute; call a plain backward()"
                )
            return False
        weights, grads = self.take_oldest()
        if weights:  # autograd reaches the pieces of a stacked weight, and runs hooks
            torch.autograd.backward(weights, grads)
        return True

    def take_oldest(self) -> tuple[list[Tensor], list[Tensor]]:
        """Run those GEMMs, and give the weights with their gradients."""
        _, jobs = self.popleft() if self else (0, [])
        if callable(jobs):  # a CUDA graph holds them
            return jobs()
        if any(t._version != version for job in jobs for t, version in job.versions):
            raise RuntimeError(
                "the input or the output's gradient was changed in place between backward and "
                "backward_dw, which needs both; change a copy, or call backward_dw first"
            )
        weights, grads = [], []
        jobs.reverse()
        with torch.no_grad(), torch._C._DisableAutocast():
            while jobs:
                mode, index, multiply, _ = jobs.pop()
                weight, main = mode.weights[index], mode.main_grads
                grad = main.receive(index, multiply, ()) if main else multiply(weight.dtype)
                if grad is not None:
                    weights.append(weight)
                    grads.append(grad)
        return weights, grads


class DelayedGrads(NamedTuple):
    """A call whose weight gradients wait in ``backlog``."""

    weights: Sequence[Any]
    main_grads: MainGrads | None
    backlog: Backlog
    task: int
    """The backward pass that recomputed the call, inside which its own will run; or -1."""
    proxies: Sequence[Any]

    def in_this_pass(self) -> "DelayedGrads | None":
        """As for :class:`MainGrads`."""
        if self.main_grads is not None:
            self.main_grads.check()
        # A partial pass cannot name a proxy. A full one may be running inside it, though.
        if not is_partial() or any(asks_for(node_of(proxy)) for proxy in self.proxies):
            return self
        self.backlog.passed_over |= any(proxy is not None for proxy in self.proxies)
        return None

    def receive(self, index: int, multiply: Multiply, operands: Sequence[Operand]) -> None:
        """Keep the GEMM, and with it its operands."""
        task = self.task if self.task >= 0 else torch._C._current_graph_task_id()
        if not self.backlog or self.backlog[-1][0] != task:
            self.backlog.append((task, []))
        versions = [(operand.data, operand.data._version) for operand in operands]
        self.backlog[-1][1].append(_Job(self, index, multiply, versions))


WeightGradMode = MainGrads | DelayedGrads | None
"""Where an eager call's weight gradients go, if not straight to autograd."""


def proxies_behind(outputs: Sequence[Tensor]) -> list[Tensor]:
    """What ``torch.autograd.grad`` of ``outputs`` must name for delayed gradients to be kept."""
    leaves: Any = (getattr(node, "variable", None) for node in behind(map(node_of, outputs)))
    return [leaf for leaf in leaves if hasattr(leaf, _PROXY)]


def weight_grad_mode(
    options: LinearOptions, backlog: Backlog, weights: Sequence[Any], first: bool, traced: bool
) -> tuple[list[Any], WeightGradMode]:
    """Each weight's ``grad_proxy``, a tensor without storage that asks for its gradient; and
    the call's mode. ``first`` says that the call begins a step."""
    none = [None] * len(weights)
    starts = [first or getattr(w, "overwrite_main_grad", False) for w in weights]
    if options.main_grad and not traced and not in_backward() and may_be_replayed():
        for weight, start in zip(weights, starts, strict=True):
            if start and weight.requires_grad:
                vars(weight)[_STALE] = True
    if not ((options.main_grad or options.delay_wgrad) and torch.is_grad_enabled()):
        return none, None
    if traced:
        refuse_unbuilt(**{"delay_wgrad_compute under torch.compile": options.delay_wgrad})
        return [_traced_proxy(*pair) for pair in zip(weights, starts, strict=True)], None
    main_grads = MainGrads(tuple(weights)) if options.main_grad else None
    if not options.delay_wgrad:
        return none, main_grads
    refuse_unbuilt(**{"delay_wgrad_compute under FSDP": options.recast})
    if (ddp := DistributedDataParallel._active_ddp_module) is not None:  # it would count no use
        searches = ddp.find_unused_parameters or ddp.static_graph
        name = "delay_wgrad_compute with DDP's find_unused_parameters or static_graph"
        refuse_unbuilt(**{name: searches})
    # The weights stay out of the graph, so their hooks fire only once there is a gradient.
    proxies = [
        torch.empty((), dtype=w.dtype, device=w.device).expand(w.shape).requires_grad_()
        if w.requires_grad
        else None
        for w in weights
    ]
    for proxy in proxies:
        if proxy is not None:
            vars(proxy)[_PROXY] = True
    task = torch._C._current_graph_task_id()
    return proxies, DelayedGrads(tuple(weights), main_grads, backlog, task, proxies)


def _traced_proxy(weight: Any, starts: bool) -> Tensor | None:
    """Its gradient is added to ``main_grad`` outside the operator, where the compiler sees it."""
    if not weight.requires_grad:
        return None
    hooked = hasattr(weight, "grad_added_to_main_grad")
    if hooked:
        weight.grad_added_to_main_grad = True
    return _TracedProxy.apply(weight, main_grad_of(weight), starts, hooked)


def _begin(main_grad: Tensor, starts: bool) -> Tensor:
    """Compiled code cannot know which of a step's gradients comes first, so all of them add."""
    if starts and not in_backward():
        main_grad.data.zero_()
    return _outline(main_grad, starts)


def _outline(main_grad: Tensor, starts: bool) -> Tensor:
    return main_grad.new_empty_strided(main_grad.shape, (0, 0))


_BEGIN = define("begin_main_grad(Tensor main_grad, bool starts) -> Tensor", _begin, _outline)


def _is_asked(grad: Tensor, main_grad: Tensor) -> Tensor:
    """Compiled code computes every gradient, whichever the pass wants. ``grad`` only keeps this
    call in backward."""
    owners = []
    if is_partial() and (running := torch._C._current_autograd_node()) is not None:
        for node, _ in running.next_functions:
            buffer = getattr(getattr(node, "variable", None), "main_grad", None)
            if buffer is not None and buffer.data_ptr() == main_grad.data_ptr():
                owners.append(node)
    return grad.new_full((), not owners or any(map(asks_for, owners)), dtype=torch.bool)


_IS_ASKED = define(
    "main_grad_is_asked(Tensor grad, Tensor main_grad) -> Tensor",
    _is_asked,
    lambda grad, _: grad.new_empty((), dtype=torch.bool),
)


class _TracedProxy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, main_grad: Tensor, starts: bool, hooked: bool) -> Any:
        # Not save_for_backward: other micro-batches write the buffer before this one's backward.
        ctx.main_grad, ctx.hooked, ctx.dtype = main_grad, hooked, weight.dtype
        return _BEGIN(main_grad, starts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        ctx.main_grad.add_(grad.where(_IS_ASKED(grad, ctx.main_grad), 0))
        return torch.zeros_like(grad, dtype=ctx.dtype) if ctx.hooked else None, None, None, None
