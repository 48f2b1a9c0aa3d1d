"""Let an activation checkpoint's recompute see what its first pass saw.

PyTorch restores its own state for a recompute, and offers no way to add to that. So a call looks
for the checkpoints around it: a non-reentrant one has a saved-tensor hook in force, and a reentrant
one is an ``autograd.Function`` whose ``forward`` is on the stack. Each gets a :class:`Record`,
which lives as long as the checkpoint does, and through which its recompute is made to run.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

import torch
from torch._dynamo import compiled_autograd
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import CheckpointFunction, _CheckpointFrame

from lamina.pytorch.runtime.autocast_state import THREAD

_T = TypeVar("_T")
_autograd: Any = torch._C._autograd
_top_hooks, _outside_functions = (
    _autograd._top_saved_tensors_default_hooks,
    torch._C._is_fwd_grad_enabled,  # an autograd.Function switches forward-mode gradients off
)


class Record:
    """The region in which a checkpoint began, and the values that its first pass read."""

    def __init__(self, reentrant: bool, ordered: bool) -> None:
        self.region, self.within = THREAD.state.region, THREAD.state.recompute
        self.backend, self.reentrant = THREAD.state.backend, reentrant
        self.ordered = ordered
        """False for a compiled graph, whose backward recomputes any of its calls in any order."""
        self.values: dict[Hashable, list[Any]] = {}

    def run(self, function: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
        """Call ``function`` as the recompute."""
        thread, recompute = THREAD.state, Recompute(self)
        outer = thread.region, thread.backend, thread.recompute
        thread.region, thread.backend, thread.recompute = self.region, self.backend, recompute
        try:
            result = function(*args, **kwargs)
        finally:
            thread.region, thread.backend, thread.recompute = outer
        for callback in recompute.callbacks:
            after_backward(callback)
        return result


class Recompute:
    """One run through a record."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.reads: Counter[Hashable] = Counter()
        self.callbacks: list[Callable[[], None]] = []

    def read(self, name: Hashable) -> Any:
        """The next of the values that the first pass read under ``name``."""
        values, position = self.record.values.get(name, []), self.reads[name]
        self.reads[name] += 1
        if self.record.ordered and position < len(values):
            return values[position]
        if len(set(map(id, values))) != 1:
            raise RuntimeError(
                "a recomputed call cannot be matched to its first pass, whose delayed scales or "
                "random seed it needs; make the same calls in both, with lamina.pytorch.checkpoint"
            )
        return values[0]


def watch_checkpoints() -> None:
    """See to it that each checkpoint around this call will recompute in the region it began in."""
    if _top_hooks(True) is not None:
        _hooked_records()
    if not _outside_functions():
        thread, number = THREAD.state, _autograd._get_sequence_nr()
        if thread.searched_at != number:  # each function that begins takes a number
            thread.searched_at = number
            _function_records(compiled=False)


@torch.compiler.assume_constant_result
def watch_torch_checkpoints() -> bool:
    """Make PyTorch's own checkpoints keep their region from now on, whatever they call.

    Compiled code that is replayed as a CUDA graph runs no Python that could look for them.
    """
    first_pass, set_up = CheckpointFunction.forward, _CheckpointFrame.__init__

    def forward(ctx: Any, *args: Any) -> Any:
        watch_checkpoints()
        return first_pass(ctx, *args)

    def __init__(frame: Any, *args: Any, **kwargs: Any) -> None:
        set_up(frame, *args, **kwargs)
        if not torch.compiler.is_compiling():
            _record_of(frame)

    if not hasattr(CheckpointFunction, "lamina_watches"):
        classes: Any = CheckpointFunction, _CheckpointFrame
        classes[0].forward, classes[0].lamina_watches = staticmethod(forward), True
        classes[1].__init__ = __init__
    return True


def recall(name: Hashable, read: Callable[[], _T]) -> _T:
    """``read()``; or in a recompute, what that gave at the same point of the first pass."""
    recompute = THREAD.state.recompute
    value = read() if recompute is None else recompute.read(name)
    for record in enclosing_records():
        if record.within is recompute:
            record.values.setdefault(name, []).append(value)
    return value


def enclosing_records() -> list[Record]:
    """The records of the checkpoints whose first pass this call is part of."""
    records = [] if _top_hooks(True) is None else _hooked_records()
    return records if _outside_functions() else records + _function_records(compiled=True)


def in_reentrant_pass() -> bool:
    """Whether gradients are off only because a reentrant checkpoint will make this call again."""
    if _outside_functions() or torch.is_inference_mode_enabled():
        return False
    nodes = _running_functions()
    return not nodes or any(node.next_functions and not _is_compiled(node) for node in nodes)


def after_backward(callback: Callable[[], None]) -> None:
    """Call ``callback`` when the user's backward pass ends, and not one that a checkpoint runs."""
    if compiled_autograd.in_compiled_autograd_region:  # it drops the engine's callbacks
        raise NotImplementedError(
            "compiled autograd does not say when a backward pass ends, which DelayedScaling needs; "
            "turn it off, or use Float8CurrentScaling"
        )
    if (recompute := THREAD.state.recompute) is not None:
        recompute.callbacks.append(callback)
    else:
        torch.autograd.Variable._execution_engine.queue_callback(callback)


def _hooked_records() -> list[Record]:
    stack, records = [], []
    while (hooks := _top_hooks(True)) is not None:  # only the top can be read
        stack.append(hooks)
        _autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        _autograd._push_saved_tensors_default_hooks(*hooks)
    for pack, _ in stack:
        if getattr(pack, "__module__", None) != _CheckpointFrame.__module__:
            continue
        for cell in pack.__closure__ or ():
            frame: Any = cell.cell_contents
            if type(frame) is _CheckpointFrame:
                records.append(_record_of(frame))
    return records


def _record_of(frame: Any) -> Record:
    if "lamina_record" not in vars(frame):
        frame.lamina_record = Record(reentrant=False, ordered=True)
        frame.recompute_fn = partial(frame.lamina_record.run, frame.recompute_fn)
    return frame.lamina_record


def _function_records(compiled: bool) -> list[Record]:
    records = []
    for node in [] if torch.is_inference_mode_enabled() else _running_functions():
        if "lamina_record" not in vars(node):
            eager = not _is_compiled(node)
            if not ((eager or compiled) and node.next_functions):
                continue
            node.lamina_record = Record(reentrant=eager, ordered=eager)
            for name in {"apply", "apply_boxed"} & vars(BackwardCFunction).keys():
                method = weakref.WeakMethod(getattr(node, name))
                setattr(node, name, partial(node.lamina_record.run, _call, method))
        records.append(node.lamina_record)
    return records


def _call(method: Any, *args: Any) -> Any:
    return method()(*args)


def _running_functions() -> list[Any]:
    """The ``ctx`` of each ``autograd.Function`` whose ``forward`` is on this thread's stack."""
    nodes: list[Any] = []
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            node = frame.f_locals.get(code.co_varnames[0])
            if isinstance(node, BackwardCFunction) and node not in nodes:
                nodes.append(node)
    return nodes


def _is_compiled(node: Any) -> bool:
    return node._forward_cls.__module__.startswith("torch._functorch")
