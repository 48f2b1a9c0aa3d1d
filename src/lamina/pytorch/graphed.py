"""A module that is replayed from CUDA graphs. What a graph fixes is checked before each replay."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from lamina.pytorch.attention.dot_product import DotProductAttention
from lamina.pytorch.capture import Capture, Pool, differentiate, main_grad_flags
from lamina.pytorch.linear.weights import stamp_of
from lamina.pytorch.module.gemm_module import GemmModule
from lamina.pytorch.quantization.delayed.state import gradient_scales
from lamina.pytorch.quantization.recompute import module_key
from lamina.pytorch.runtime.autocast_state import THREAD, current_region, in_backward, records_amax
from lamina.pytorch.runtime.checkpoints import enclosing_records
from lamina.pytorch.runtime.operator import bare_apply
from lamina.pytorch.runtime.partial_pass import asks_for, is_partial, node_of
from lamina.pytorch.runtime.rng import CudaRNGStatesTracker

FIRST = "is_first_microbatch"
HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
_LEAVES = {Tensor, type(None), bool, int, float, str}
_ALWAYS = 2**62


class Options(NamedTuple):
    """What ``make_graphed_callables`` was told about one module."""

    region: Callable[[], AbstractContextManager[None]]
    caching: bool
    retain: bool
    hooks: Mapping[str, Mapping[Any, Callable[[Any], Any]]]
    scheduled: bool
    """Whether there is an ``_order``, so that calls stand for the module's, not for its forward."""


def gemm_layers(module: torch.nn.Module) -> list[GemmModule]:
    """The layers that have FP8 state."""
    return [layer for layer in module.modules() if isinstance(layer, GemmModule)]


def _flatten(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], Any]:
    """The leaves of a call, ``is_first_microbatch`` apart, and a structure to compare."""
    names = sorted(kwargs.keys() - {FIRST})
    values, nesting = [*args, *map(kwargs.get, names)], None
    if not _LEAVES.issuperset(map(type, values)):  # pytree takes longer than a replay
        values, nesting = pytree.tree_flatten(values)
        nesting = None if all(child.is_leaf() for child in nesting.children()) else nesting
    return values, (len(args), names, nesting)


def _unflatten(leaves: list[Any], structure: Any) -> tuple[list[Any], dict[str, Any]]:
    count, names, nesting = structure
    values = leaves if nesting is None else pytree.tree_unflatten(leaves, nesting)
    return values[:count], dict(zip(names, values[count:], strict=True))


def _describe(leaf: Any) -> Any:
    """What a graph fixes about an argument."""
    return (tuple(leaf.shape), leaf.dtype, leaf.device) if isinstance(leaf, Tensor) else leaf


def _torch_autocast() -> torch.dtype | None:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None


class GraphedModule:
    """What all graphed calls of one module share."""

    def __init__(self, module: Any, options: Options) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"modules holds a {type(module).__name__}; each must be an nn.Module")
        self.module, self.options, self.training = module, options, module.training
        self.eager = module if options.scheduled else module.forward
        inner = getattr(module, "_orig_mod", module)  # torch.compile's wrapper only passes on
        self.redirects = options.scheduled and type(inner).__call__ is not torch.nn.Module.__call__
        """Megatron-Core's layers call their graphs themselves, so these have no eager way out."""
        takes = inspect.signature(inner.forward).parameters
        open_ended = any(p.kind is p.VAR_KEYWORD for p in takes.values()) and not self.redirects
        self.takes_first = FIRST in takes or open_ended
        self.layers, self.parameters = gemm_layers(module), list(module.parameters())
        self.backlogs = [layer._linear_state.backlog for layer in self.layers]
        if any(self.backlogs):
            raise RuntimeError("weight gradients are waiting: call backward_dw before graphing")
        _check_trackers(module)
        self.weights = [p for layer in self.layers for p in layer.parameters() if p.dim() > 1]
        with options.region():
            self._region = current_region()  # its key keeps its meaning while it lives
            self.recipe_key, self.forced = self._region.key, _torch_autocast()
        self.histories: list[tuple[Any, str, Tensor]] = []
        """The layers' delayed scales, each with its key and the history that was captured."""
        self.cast: tuple[object, Any] = None, None
        """The claim on the weights that a replay last cast, and their stamp."""
        self.kept: list[Any] = []
        """Those weights, until the last capture."""
        self._members: list[Any] = []
        self._last_glance: list[Any] | None = None
        self._addresses = self._current_addresses()
        self._main_grads: list[tuple[Any, int]] = [
            (p, p.main_grad.data_ptr()) for p in self.parameters if hasattr(p, "main_grad")
        ]

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """An eager call."""
        if not self.takes_first:
            kwargs = {name: value for name, value in kwargs.items() if name != FIRST}
        return self.eager(*args, **kwargs)

    @contextmanager
    def hooks(self, direction: str) -> Iterator[None]:
        """Run the ``capture_time_hooks`` of this direction around the block."""
        for hook in self.options.hooks.get(f"{direction}_pre_hooks", {}).values():
            hook(self.module)
        yield
        for hook in self.options.hooks.get(f"{direction}_hooks", {}).values():
            hook(self.module)

    def forget_casts(self) -> None:
        """Make the next eager call or capture cast the weights."""
        for layer in self.layers:
            layer._linear_state.weight_cache.clear()

    @contextmanager
    def trial(self, device: torch.device) -> Iterator[None]:
        """For runs that leave no trace in amax, buffers or ``main_grad``."""
        self.histories = []
        for state in [layer._linear_state.scales for layer in self.layers]:
            if records_amax(key := module_key(state, self.recipe_key)):
                state.join(key, device, THREAD.state)
                self.histories.append((state, key, state.history))
        main_grads = [parameter.main_grad for parameter, _ in self._main_grads]
        amax = [state.amax for state, *_ in self.histories]
        written = [*amax, *self.module.buffers(), *main_grads]
        originals = [tensor.clone() for tensor in written]
        try:
            with main_grad_flags(self.parameters):
                yield
        finally:
            for tensor, original in zip(written, originals, strict=True):
                tensor.copy_(original)
            self.forget_casts()

    def check(self) -> None:
        """Raise unless the regions and the parameters are as they were."""
        if current_region().key != self.recipe_key or _torch_autocast() != self.forced:
            raise ValueError("autocast, its recipe or torch.autocast is not what was graphed")
        if self._glance() != self._last_glance:
            if self._current_addresses() != self._addresses:
                raise RuntimeError("parameters were replaced, moved or frozen after graphing")
            self._members = list(self.module.modules())
            self._last_glance = self._glance()
        if any(p.main_grad.data_ptr() != address for p, address in self._main_grads):
            raise RuntimeError("a main_grad was replaced after graphing")

    def check_pass(self) -> None:
        """Raise if the running backward pass leaves out a gradient that would avoid autograd."""
        for layer in self.layers if is_partial() else ():
            if layer.fuse_wgrad_accumulation or layer.delay_wgrad_compute:
                nodes = map(node_of, layer._fetch(layer.weight_names))
                if not all(map(asks_for, filter(None, nodes))):
                    raise NotImplementedError(
                        "with fuse_wgrad_accumulation or delay_wgrad_compute, a graph computes "
                        "every weight's gradient; call backward(), or name them all as inputs"
                    )

    def _current_addresses(self) -> list[tuple[int, bool]]:
        return [(p.data_ptr(), p.requires_grad) for p in self.module.parameters()]

    def _glance(self) -> list[Any]:
        """Something that changes whenever those addresses do, and is much quicker to read."""
        found: list[Any] = []
        for member in self._members:
            found += member._modules.values()
            for p in member._parameters.values():
                found += () if p is None else (id(p), p.data_ptr(), p.requires_grad)
        return found


def _check_trackers(module: torch.nn.Module) -> None:
    for layer in module.modules():
        tracks = isinstance(layer, DotProductAttention) and layer._tracks_dropout
        if tracks and not isinstance(layer.get_rng_state_tracker(), CudaRNGStatesTracker):  # type: ignore[operator]
            raise NotImplementedError(
                "a graph can capture attention dropout only if get_rng_state_tracker returns "
                "Lamina's CudaRNGStatesTracker"
            )


class GraphedCall:
    """A module's graphs for one sample: its new ``forward``, or one entry of a schedule."""

    def __reduce__(self) -> Any:
        """A copy of the module runs eagerly: a graph holds the original's addresses."""
        return self.owner.eager.__reduce__()

    def __init__(self, owner: GraphedModule, args: Any, kwargs: Mapping[str, Any]) -> None:
        if not isinstance(args, tuple | list):
            raise TypeError(f"sample_args holds a {type(args).__name__}; pass a tuple of arguments")
        self.owner, self.is_reset = owner, False
        self.sample_first = kwargs.get(FIRST) if owner.takes_first else None
        self.samples, self.structure = _flatten(args, kwargs)
        self.signature = [_describe(leaf) for leaf in self.samples]
        self.trains = [isinstance(leaf, Tensor) and leaf.requires_grad for leaf in self.samples]
        self.inputs = [leaf for leaf in self.samples if isinstance(leaf, Tensor)]
        tensors = (*owner.parameters, *self.inputs)
        self.device = tensors[0].device if tensors else torch.device("cpu")
        for tensor in self.inputs:
            if tensor.device != self.device:  # a replay would keep the sample's values
                raise ValueError(
                    f"a sample is on {tensor.device}, and the graph on {self.device}; "
                    "move it, or pass plain numbers"
                )
        self.captures: dict[bool | None, Capture] = {}

    def _run(self, first: bool | None, inputs: list[Tensor]) -> Any:
        owner, tensors = self.owner, iter(inputs)
        leaves = [next(tensors) if isinstance(leaf, Tensor) else leaf for leaf in self.samples]
        args, kwargs = _unflatten(leaves, self.structure)
        cast = torch.autocast("cuda", owner.forced, owner.forced is not None, cache_enabled=False)
        with owner.options.region(), cast:
            return owner.run(args, kwargs if first is None else {**kwargs, FIRST: first})

    def warm_up(self, first: bool | None) -> None:
        """An eager forward and backward pass on the sample."""
        owner = self.owner
        inputs = [t.detach().clone().requires_grad_(t.requires_grad) for t in self.inputs]
        with owner.hooks("forward"):
            results = pytree.tree_leaves(self._run(first, inputs))
        outputs = [t for t in results if isinstance(t, Tensor)]
        grads = [torch.zeros_like(t) for t in outputs if t.requires_grad]
        with owner.hooks("backward"):
            differentiate(outputs, [*inputs, *owner.parameters], grads)
        for backlog in owner.backlogs:
            while backlog:
                backlog.take_oldest()

    def capture_forward(self, pool: Pool, first: bool | None) -> Capture:
        """Begin the capture for this value of ``is_first_microbatch``."""
        owner, run = self.owner, partial(self._run, first)
        if first or not owner.options.caching:
            owner.forget_casts()
        with owner.hooks("forward"):
            capture = Capture(pool, run, self.inputs, owner.parameters, owner.options.retain)
        if first and owner.options.caching:  # they now belong to the graphs
            owner.kept += [dict(layer._linear_state.weight_cache) for layer in owner.layers]
        self.captures[first] = capture
        return capture

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owner = self.owner
        if self.is_reset:
            raise RuntimeError("these graphs have been reset")
        # A recompute must save the tensors that its first pass saved.
        other = not torch.is_grad_enabled() or in_backward() or enclosing_records()
        if owner.module.training != owner.training or (other and not owner.redirects):
            return self._run_eagerly(args, kwargs)
        leaves, structure = _flatten(args, kwargs)
        first = kwargs.get(FIRST) if owner.takes_first or owner.options.caching else None
        self._check(leaves, structure, first)
        reuses = owner.options.caching and owner.recipe_key != ""
        stamp = stamp_of(owner.weights) if reuses else None
        capture = self.captures.get(first)
        if reuses and capture is not None and not first:
            claim, cast_stamp = owner.cast
            if stamp != cast_stamp or not capture.pool.holds(claim):
                first, capture = True, None if owner.takes_first else self.captures.get(True)
        if capture is None:
            return self._run_eagerly(args, kwargs)
        for state, key, history in owner.histories:
            state.forward_scales(key, self.device, current_region().calibrating, False)
            if state.history is not history:
                raise RuntimeError("the module has run under another recipe since it was graphed")
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        outputs = _replay(owner, capture, *inputs, *owner.parameters)
        if reuses and first:
            owner.forget_casts()
            owner.cast = capture.pool.claim(capture.graph, _ALWAYS), stamp
        return capture.rebuild(outputs)

    def _run_eagerly(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self.owner.redirects and self.captures and self.owner.module.training:
            raise RuntimeError(
                f"no graph serves this call: {FIRST} must be True for the first micro-batch, and "
                "False for the others, with the weights unchanged between them"
            )
        return self.owner.run(args, kwargs)

    def _check(self, leaves: list[Any], structure: Any, first: bool | None) -> None:
        if structure != self.structure:
            raise ValueError("a graphed module takes the arguments and keywords of its sample")
        for leaf, trains, expected in zip(leaves, self.trains, self.signature, strict=True):
            if _describe(leaf) != expected:
                raise ValueError(f"an argument is {_describe(leaf)}; the graph needs {expected}")
            if isinstance(leaf, Tensor) and leaf.requires_grad and not trains:
                raise ValueError("an argument requires a gradient, and its sample did not")
        allowed = (True, False) if self.owner.options.caching else (self.sample_first,)
        if first not in allowed:
            raise ValueError(f"{FIRST} is {first!r}; the graphs were made for {allowed}")
        self.owner.check()

    def backward_dw(self) -> None:
        """Compute the weight gradients that the module's oldest backward pass delayed."""
        for layer in self.owner.layers:
            GemmModule.backward_dw(layer)

    def reset(self) -> None:
        """Free the graphs. A module whose ``forward`` this was runs eagerly again."""
        self.captures, self.is_reset, owner = {}, True, self.owner
        if vars(owner.module).get("forward") is self:
            owner.module.forward = owner.eager
            if getattr(owner.eager, "__func__", None) is type(owner.module).forward:
                del owner.module.forward


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owner: GraphedModule, capture: Capture, *tensors: Tensor) -> Any:
        outputs, claim = capture.forward(tensors[: len(capture.inputs)])
        ctx.call = owner, capture, claim
        flags = zip(outputs, capture.differentiable, strict=True)
        ctx.mark_non_differentiable(*(output for output, used in flags if not used))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        owner, capture, claim = ctx.call
        owner.check_pass()
        for state, key, _ in owner.histories:  # as the captured backward's Python would have done
            gradient_scales(state.handle, key, state.scales)
        return (None, None, *capture.backward(grads, claim))


_replay = bare_apply(_Replay)
