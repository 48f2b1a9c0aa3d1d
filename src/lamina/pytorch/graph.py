"""``make_graphed_callables``: training steps replayed from CUDA graphs, free of host time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lamina.common.errors import check_count, refuse_unbuilt
from lamina.common.recipe import Recipe
from lamina.pytorch.attention.dot_product import DotProductAttention
from lamina.pytorch.capture import Capture, differentiate
from lamina.pytorch.linear.weights import stamp_of
from lamina.pytorch.module.gemm_module import GemmModule
from lamina.pytorch.quantization import autocast
from lamina.pytorch.quantization.delayed import amax_buffer
from lamina.pytorch.quantization.delayed.state import gradient_scales
from lamina.pytorch.runtime.autocast_state import THREAD, current_region, in_backward, traits
from lamina.pytorch.runtime.checkpoints import enclosing_records
from lamina.pytorch.runtime.operator import bare_apply

__all__ = ["make_graphed_callables"]

_FIRST = "is_first_microbatch"
_LEAVES = {torch.Tensor, type(None), bool, int, float, str}


def make_graphed_callables(
    modules: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    sample_kwargs: Any = None,
    fp8_enabled: bool | Sequence[bool] | None = None,
    fp8_calibrating: bool | None = None,
    fp8_recipe: Recipe | None = None,
    fp8_group: Any = None,
    fp8_weight_caching: bool | None = None,
    enabled: bool | Sequence[bool] | None = None,
    calibrating: bool | None = None,
    recipe: Recipe | None = None,
    amax_reduction_group: Any = None,
    cache_quantized_params: bool | None = None,
    _order: Sequence[int] | None = None,
    _num_layers_per_chunk: Sequence[int] | None = None,
    pool: Any = None,
    retain_graph_in_backward: bool = False,
    _reuse_graph_input_output_buffers: bool = False,
    clone_param_grads_on_return: bool = True,
    pre_warmup_hook: Callable[[], Any] | None = None,
    post_warmup_hook: Callable[[], Any] | None = None,
    capture_time_hooks: Any = None,
) -> Any:
    """Make a module, or each of a tuple, replay its forward and backward from CUDA graphs.

    Later calls take arguments like the samples, inside an ``autocast`` region like the one that
    ``enabled``, ``calibrating`` and ``recipe`` describe. With ``cache_quantized_params`` they pass
    ``is_first_microbatch``. The modules are returned, with their ``forward`` replaced. ``pool`` is
    ignored: each module has its own.
    """
    refuse_unbuilt(_order=_order, capture_time_hooks=capture_time_hooks)
    check_count("num_warmup_iters", num_warmup_iters)
    enabled = _renamed("enabled", enabled, "fp8_enabled", fp8_enabled)
    calibrating = _renamed("calibrating", calibrating, "fp8_calibrating", fp8_calibrating)
    recipe = _renamed("recipe", recipe, "fp8_recipe", fp8_recipe)
    group = _renamed("amax_reduction_group", amax_reduction_group, "fp8_group", fp8_group)
    caching = _renamed(
        "cache_quantized_params", cache_quantized_params, "fp8_weight_caching", fp8_weight_caching
    )
    single = not isinstance(modules, tuple | list)
    if single:
        modules, sample_args, sample_kwargs = (modules,), (sample_args,), (sample_kwargs,)
    switches = enabled if isinstance(enabled, Sequence) else [enabled] * len(modules)
    sample_kwargs = sample_kwargs or [None] * len(modules)
    if not len(modules) == len(sample_args) == len(sample_kwargs) == len(switches):
        raise ValueError("sample_args, sample_kwargs and a tuple enabled need one entry a module")
    graphed = [
        _Graphed(module, args, kwargs or {}, bool(caching))
        for module, args, kwargs in zip(modules, sample_args, sample_kwargs, strict=True)
    ]
    hooks = (pre_warmup_hook, post_warmup_hook)
    for each, on in zip(graphed, switches, strict=True):
        region = partial(autocast, bool(on), bool(calibrating), recipe, group)
        each.capture(region, num_warmup_iters, hooks, retain_graph_in_backward)
    for each in graphed:
        each.module.forward = each
    return modules[0] if single else tuple(modules)


def _renamed(name: str, value: Any, old_name: str, old_value: Any) -> Any:
    if value is not None and old_value is not None:
        raise ValueError(f"{old_name} is the old name of {name}; pass only one of them")
    return old_value if value is None else value


def _flatten(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], Any]:
    """The leaves of a call, ``is_first_microbatch`` apart, and a structure to compare."""
    names = sorted(kwargs.keys() - {_FIRST})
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
    return (tuple(leaf.shape), leaf.dtype, leaf.device) if isinstance(leaf, torch.Tensor) else leaf


def _torch_autocast() -> torch.dtype | None:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None


class _Graphed:
    """A module's new ``forward``. Whatever a graph has fixed is checked before each replay."""

    def __reduce__(self) -> Any:
        """A copy of the module runs eagerly: a graph holds the original's addresses."""
        return self.eager.__reduce__()

    def __init__(self, module: Any, args: Any, kwargs: Mapping[str, Any], caching: bool) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"modules holds a {type(module).__name__}; each must be an nn.Module")
        if not isinstance(args, tuple | list):
            raise TypeError(f"sample_args holds a {type(args).__name__}; pass a tuple of arguments")
        self.module, self.eager, self.training = module, module.forward, module.training
        self.layers = [layer for layer in module.modules() if isinstance(layer, GemmModule)]
        refuse_unbuilt(delay_wgrad_compute=any(layer.delay_wgrad_compute for layer in self.layers))
        if any(isinstance(m, DotProductAttention) and m._tracks_dropout for m in module.modules()):
            raise NotImplementedError(
                "a graph cannot capture attention dropout that draws from get_rng_state_tracker"
            )
        self.parameters = list(module.parameters())
        self.weights = [p for layer in self.layers for p in layer.parameters() if p.dim() > 1]
        self.variants = (True, False) if caching else (kwargs.get(_FIRST),)
        leaves, self.structure = _flatten(args, kwargs)
        self.signature = [_describe(leaf) for leaf in leaves]
        self.samples = [
            t.detach().clone().requires_grad_(t.requires_grad) if isinstance(t, torch.Tensor) else t
            for t in leaves
        ]
        self.inputs = [t for t in self.samples if isinstance(t, torch.Tensor)]
        self.device = next(
            (t.device for t in (*self.parameters, *self.inputs)), torch.device("cpu")
        )
        for tensor in self.inputs:
            if tensor.device != self.device:  # a replay would keep the sample's values
                raise ValueError(
                    f"a sample is on {tensor.device}, and the graph on {self.device}; "
                    "move it, or pass plain numbers"
                )
        self.captures: dict[bool | None, Capture] = {}
        self.recipe_key, self.forced = "", _torch_autocast()
        self.replays = 0
        self._stamp: Any = None
        """That of the weights when a replay last cast them."""
        self._histories: list[tuple[Any, torch.Tensor]] = []
        self._flagged: list[Any] = []
        self._kept: list[Any] = []
        self._members: list[Any] = []
        self._last_glance: list[Any] | None = None
        self._addresses = self._current_addresses()
        self._main_grads: list[tuple[Any, int]] = [
            (p, p.main_grad.data_ptr()) for p in self.parameters if hasattr(p, "main_grad")
        ]

    def capture(
        self,
        region: Callable[[], AbstractContextManager[None]],
        warmups: int,
        hooks: tuple[Any, Any],
        retain: bool,
    ) -> None:
        """Warm up and capture each variant. On a CPU there is nothing to capture."""
        with amax_buffer.paused(), region():
            self.recipe_key = current_region().key
        if self.device.type != "cuda":
            return
        with amax_buffer.paused(), self._trial(), torch.enable_grad():
            for hook in filter(None, hooks[:1]):
                hook()
            for first in self.variants * warmups:
                results = pytree.tree_leaves(self._run(region, first))
                outputs = [t for t in results if isinstance(t, torch.Tensor)]
                grads = [torch.zeros_like(t) for t in outputs if t.requires_grad]
                differentiate(outputs, [*self.inputs, *self.parameters], grads)
                del results, outputs
            for hook in filter(None, hooks[1:]):
                hook()
            # In a pool shared with another module, its forward would overwrite these activations.
            pool = torch.cuda.graph_pool_handle()
            for layer in self.layers:
                layer._linear_state.weight_cache.clear()  # so that the first graph casts weights
            for first in self.variants:
                run = partial(self._run, region, first)
                self.captures[first] = Capture(run, self.inputs, self.parameters, pool, retain)

    def _run(self, region: Callable[[], AbstractContextManager[None]], first: bool | None) -> Any:
        args, kwargs = _unflatten(self.samples, self.structure)
        cast = torch.autocast("cuda", self.forced, self.forced is not None, cache_enabled=False)
        with region(), cast:
            return self.eager(*args, **kwargs, **({} if first is None else {_FIRST: first}))

    @contextmanager
    def _trial(self) -> Iterator[None]:
        """A side stream for runs that leave no trace in amax, buffers, ``main_grad`` or the RNG."""
        states = (
            [layer._linear_state.scales for layer in self.layers]
            if traits(self.recipe_key).delayed
            else []
        )
        for state in states:
            state.join(self.recipe_key, self.device, THREAD.state)
        self._histories = [(state, state.history) for state in states]
        main_grads = [parameter.main_grad for parameter, _ in self._main_grads]
        written = [*(state.amax for state in states), *self.module.buffers(), *main_grads]
        originals = [tensor.clone() for tensor in written]
        hooked: list[Any] = [p for p in self.parameters if hasattr(p, "grad_added_to_main_grad")]
        flags = [parameter.grad_added_to_main_grad for parameter in hooked]
        for parameter in hooked:
            parameter.grad_added_to_main_grad = False
        torch.cuda.synchronize(self.device)
        try:
            with (
                torch.random.fork_rng([self.device]),
                torch.cuda.stream(torch.cuda.Stream(self.device)),
            ):
                yield
        finally:
            torch.cuda.synchronize(self.device)
            for tensor, original in zip(written, originals, strict=True):
                tensor.copy_(original)
            self._flagged = [p for p in hooked if p.grad_added_to_main_grad]
            for parameter, flag in zip(hooked, flags, strict=True):
                parameter.grad_added_to_main_grad = flag
            # The cast weights now belong to the graphs, and hold no values until a replay.
            self._kept = [dict(layer._linear_state.weight_cache) for layer in self.layers]
            for layer in self.layers:
                layer._linear_state.weight_cache.clear()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.module.training != self.training or not torch.is_grad_enabled() or in_backward():
            return self.eager(*args, **kwargs)
        if enclosing_records():  # a recompute must save the tensors that its first pass saved
            return self.eager(*args, **kwargs)
        first = kwargs.get(_FIRST)
        leaves, structure = _flatten(args, kwargs)
        self._check(leaves, structure, first)
        if not self.captures:
            return self.eager(*args, **kwargs)
        if len(self.variants) > 1 and self.recipe_key:
            stamp = stamp_of(self.weights)
            if not first and stamp != self._stamp:  # the graphs' FP8 weights are out of date
                return self.eager(*args, **kwargs)
            self._stamp = stamp
            for layer in self.layers if first else ():
                layer._linear_state.weight_cache.clear()
        for state, history in self._histories:
            state.forward_scales(self.recipe_key, self.device, current_region().calibrating)
            if state.history is not history:
                raise RuntimeError("the module has run under another recipe since it was graphed")
        self.replays += 1
        inputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        capture = self.captures[first]
        return capture.rebuild(_replay(self, capture, *inputs, *self.parameters))

    def _check(self, leaves: list[Any], structure: Any, first: bool | None) -> None:
        if structure != self.structure:
            raise ValueError("a graphed module takes the arguments and keywords of its sample")
        for leaf, sample, expected in zip(leaves, self.samples, self.signature, strict=True):
            if _describe(leaf) != expected:
                raise ValueError(f"an argument is {_describe(leaf)}; the graph needs {expected}")
            if isinstance(leaf, torch.Tensor) and leaf.requires_grad and not sample.requires_grad:
                raise ValueError("an argument requires a gradient, and its sample did not")
        if first not in self.variants:
            raise ValueError(f"{_FIRST} is {first!r}; the graphs were made for {self.variants}")
        if current_region().key != self.recipe_key or _torch_autocast() != self.forced:
            raise ValueError("autocast, its recipe or torch.autocast is not what was graphed")
        if self._glance() != self._last_glance:
            if self._current_addresses() != self._addresses:
                raise RuntimeError("parameters were replaced, moved or frozen after graphing")
            self._members = list(self.module.modules())
            self._last_glance = self._glance()
        if any(p.main_grad.data_ptr() != address for p, address in self._main_grads):
            raise RuntimeError("a main_grad was replaced after graphing")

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

    def before_backward(self) -> None:
        """Do what the captured backward's Python would have done."""
        for state, _ in self._histories:
            gradient_scales(state.handle, self.recipe_key, state.scales)
        for parameter in self._flagged:
            parameter.grad_added_to_main_grad = True


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphed: _Graphed, capture: Capture, *tensors: torch.Tensor) -> Any:
        ctx.call = graphed, capture, graphed.replays
        outputs = capture.forward(tensors[: len(capture.inputs)])
        flags = zip(outputs, capture.differentiable, strict=True)
        ctx.mark_non_differentiable(*(output for output, used in flags if not used))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        graphed, capture, replay = ctx.call
        if replay != graphed.replays:
            raise RuntimeError(
                "a graphed module's activations were overwritten: run one backward after each "
                "forward, and pass retain_graph_in_backward=True for a second"
            )
        graphed.replays += not capture.retain
        graphed.before_backward()
        return (None, None, *capture.backward(grads))


_replay = bare_apply(_Replay)
