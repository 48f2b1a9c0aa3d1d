"""The base of the modules with GEMMs: their parameters, their FP8 state and their call."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lamina.common.errors import check_choice, check_range, refuse_unbuilt
from lamina.common.prologue import NORMALIZATIONS, Norm
from lamina.pytorch.comm.collectives import Group
from lamina.pytorch.comm.operators import gather_rows, sum_gradient
from lamina.pytorch.linear.call import LinearState, Result, linear
from lamina.pytorch.linear.plan import NO_ACTIVATION, Gemm, LinearOptions
from lamina.pytorch.module import quantized_weights
from lamina.pytorch.module.distributed_checkpoint import watch_shard
from lamina.pytorch.module.parameters import (
    Initializer,
    InitOnly,
    ParameterModule,
    default_weight,
    fill,
)
from lamina.pytorch.module.shard_init import ShardDraw
from lamina.pytorch.module.tensor_parallel import TensorParallel
from lamina.pytorch.quantization.delayed import extra_state
from lamina.pytorch.quantization.delayed.state import SLOTS
from lamina.pytorch.quantization.model_init import weight_storage
from lamina.pytorch.quantization.recompute import active_key
from lamina.pytorch.quantization.tensor_classes import FSDP_MARK
from lamina.pytorch.runtime.autocast_state import SETTINGS, records_amax, uses_fp8
from lamina.pytorch.runtime.checkpoints import in_reentrant_pass
from lamina.pytorch.runtime.device import DeviceLike
from lamina.pytorch.runtime.inputs import check_input

_NORM_NAMES = ("layer_norm_weight", "layer_norm_bias")
_SETTINGS = {"normalization", "eps", "zero_centered_gamma", "_activation", "checkpoint", "tp_group"}
_SETTINGS |= {"return_bias", "return_layernorm_output", "save_original_input"}
_SETTINGS |= {"fuse_wgrad_accumulation", "delay_wgrad_compute", "_is_fsdp_managed_module"}
"""The attributes that ``_options`` reads."""


class GemmModule(ParameterModule):
    """Parameters for ``gemms`` GEMMs and perhaps a norm, looked up anew at every call."""

    layer_norm_weight: torch.Tensor
    layer_norm_bias: torch.Tensor | None
    _cached_options: LinearOptions | None
    save_original_input = False
    _module_type = "linear"
    """What a custom recipe knows it as."""
    _is_new = False
    """Whether the constructor has yet to initialise the parameters."""
    _trainer_sums = False
    """Whether to mark replicated parameters ``sequence_parallel``, which leaves the sum of the
    ranks' gradients to the trainer."""

    def __init__(
        self,
        gemms: int,
        *,
        bias: bool,
        return_bias: bool,
        fuse_wgrad_accumulation: bool,
        tp_group: Any,
        parallel: TensorParallel,
        delay_wgrad_compute: bool,
        params_dtype: torch.dtype | None,
        device: DeviceLike,
        get_rng_state_tracker: Callable[[], Any] | None,
        rng_tracker_name: str | None = None,
        name: str | None,
    ) -> None:
        super().__init__(params_dtype, device)
        self.get_rng_state_tracker = get_rng_state_tracker
        self.rng_tracker_name = rng_tracker_name
        self._early_draws: dict[str, ShardDraw] = {}
        """The shards that were initialised before the group came."""
        if parallel.overlaps:  # the operands would wait in buffers that the next layer overwrites
            refuse_unbuilt(**{"delay_wgrad_compute with ub_* overlap": delay_wgrad_compute})
        self._linear_state = LinearState(gemms)
        self._linear_state.scales.role = role = self._module_type, name or ""
        self._weight_storage = weight_storage(*role)
        self._parallel, self._gathers_norm = parallel, False
        self._replica_marks = {"sequence_parallel": parallel.sequence and self._trainer_sums}
        self.tp_size, self.sequence_parallel = parallel.size, parallel.sequence
        self.set_tensor_parallel_group(tp_group)
        self.name, self.use_bias, self.return_bias = name, bias, return_bias
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.delay_wgrad_compute = bool(delay_wgrad_compute)
        self.normalization, self.eps, self.zero_centered_gamma = "", 0.0, False
        self.return_layernorm_output = self.checkpoint = False
        self.weight_names: list[str] = []
        self.bias_names: list[str] = []
        self._gemms: list[tuple[Gemm, tuple[str, ...]]] = []
        """Each with the names of its weights and then of its biases."""
        self._replicated: list[str] = []
        """The parameters of whose gradients each rank computes a part."""
        self._activation = NO_ACTIVATION

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _SETTINGS:
            vars(self)["_cached_options"] = None
        if name == "_is_fsdp_managed_module" and self._weight_storage is not None:
            quantized_weights.quantize_weights(self, self._weight_storage)

    def _finish(self) -> None:
        self._is_new = True
        super()._finish()
        del self._is_new

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Set the group that the parameters are sharded over, which has ``tp_size`` ranks."""
        self._parallel.join(tp_group)
        self.tp_group = tp_group
        self._note_shard()
        while tp_group is not None and self._early_draws:
            name, draw = self._early_draws.popitem()
            if draw.rank != self._parallel.rank:
                draw.redo(getattr(self, name), self._parallel.rank)

    def _note_shard(self) -> None:
        self._linear_state.scales.first_shard = not (self._parallel.sharded and self._parallel.rank)
        if (shard := self._shard()).ranks > 1:
            watch_shard(self, shard)

    def _shard(self) -> extra_state.Weights:
        parallel = self._parallel
        if not parallel.sharded or self.tp_group is None:
            return extra_state.Weights()
        peer = dist.get_global_rank(self.tp_group, (parallel.rank + 1) % parallel.size)
        return extra_state.Weights(0, parallel.rank, parallel.size, peer)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        group, saved = self.tp_group, self._parallel.group
        if saved is not None and (group is None or Group.of("tp_group", group) != saved):
            self.set_tensor_parallel_group(None)  # another process has loaded the pickle
        self._note_shard()

    def backward_dw(self) -> None:
        """With ``delay_wgrad_compute``, give the weights the gradients of the oldest backward pass
        that they still lack."""
        if self._linear_state.backlog.run_oldest():
            self._trigger_wgrad_accumulation_and_reduce_hooks()

    def need_backward_dw(self) -> bool:
        """Whether the weights get their gradients only in :meth:`backward_dw`."""
        return bool(self.delay_wgrad_compute)

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], object]) -> None:
        """Call ``hook()`` whenever :meth:`backward_dw` has given the weights a gradient."""
        self._linear_state.wgrad_hooks.append(hook)

    def _trigger_wgrad_accumulation_and_reduce_hooks(self) -> None:
        for hook in self._linear_state.wgrad_hooks:
            hook()

    @property
    def primary_weights_in_fp8(self) -> bool:
        """Whether the module was built under ``quantized_model_init``."""
        return self._weight_storage is not None

    @property
    def param_init_meta(self) -> dict[str, Any]:
        """For each parameter, an ``fp8_meta_index`` that is ``None`` unless it is a GEMM's weight.

        By it Megatron-FSDP knows which parameters on the meta device will be quantized.
        """
        storage = self._weight_storage
        if storage is not None and FSDP_MARK in vars(getattr(self, self.weight_names[0])):
            self._weight_storage = storage._replace(marked=True)  # its new parameters have no mark
        slots = dict.fromkeys(self.weight_names, 1)
        return {name: SimpleNamespace(fp8_meta_index=slots.get(name)) for name in self._parameters}

    @property
    def fp8(self) -> bool:
        """Whether the last eager call ran in FP8."""
        return uses_fp8(self._linear_state.scales.recipe_key)

    @property
    def fp8_calibration(self) -> bool:
        """Whether the last eager call only recorded amax."""
        return records_amax(self._linear_state.scales.recipe_key) and not self.fp8

    @property
    def fp8_meta(self) -> dict[str, Any]:
        """The last recipe, and copies of the delayed scales that the next step will use."""
        state, storage = self._linear_state.scales, self._weight_storage
        meta: dict[str, Any] = {"recipe": SETTINGS[state.recipe_key].recipe}
        if meta["recipe"] is None and storage is not None:
            meta["recipe"] = storage.recipe
        if (snapshot := state.snapshot()) is not None:
            slots = state.slots(snapshot.scales, snapshot.history)
            for name, (scale, history, _) in zip(("fwd", "bwd"), slots, strict=True):
                meta[f"scaling_{name}"] = SimpleNamespace(scale=scale, amax_history=history)
        return {**meta, "num_gemms": state.gemms, "fp8_checkpoint": snapshot is not None}

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initialise the parameters; those on the meta device get memory on the default device."""
        if defer_init:
            return
        self._linear_state.scales.reset()
        with quantized_weights.in_high_precision(self, self._weight_storage):
            super().reset_parameters()

    def _initialize(self, name: str, parameter: torch.Tensor, initialize: Initializer) -> None:
        """Shards draw from a stream of the rank's own, and replicas from the default generator."""
        parallel, get_tracker = self._parallel, self.get_rng_state_tracker
        if name not in self.weight_names or (parallel.size > 1 and not parallel.sharded):
            return fill(parameter, initialize)
        if get_tracker is not None:
            with get_tracker().fork(*filter(None, [self.rng_tracker_name])):
                return fill(parameter, initialize)
        if not parallel.sharded:
            return fill(parameter, initialize)
        draw = ShardDraw.new(parameter, initialize, parallel.rank)
        fill(parameter, draw.apply)
        if parallel.group is None:
            self._early_draws[name] = draw

    def get_extra_state(self) -> torch.Tensor:
        """The delayed scales and their history, and what the weights are; often no bytes."""
        weights = self._shard()._replace(masters=quantized_weights.has_masters(self))
        return extra_state.encode(self._linear_state.scales.snapshot(), weights)

    def set_extra_state(self, state: Any) -> None:
        """Restore what :meth:`get_extra_state` gave."""
        scales = self._linear_state.scales
        if (snapshot := extra_state.decode(state, SLOTS * scales.gemms)) is not None:
            scales.restore(snapshot)

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Any:
        self._linear_state.weight_cache.clear()
        if self._weight_storage is None and not quantized_weights.quantized_parameters(self):
            return super()._apply(fn, recurse)
        lent = quantized_weights.lent_weights(self)
        quantized_weights.apply_to(self, partial(super()._apply, recurse=recurse), fn)
        if self._weight_storage is not None:
            quantized_weights.quantize_weights(self, self._weight_storage, lent)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Checkpoints hold ordinary tensors, from which a load finds the same bytes again."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            for name, weight in quantized_weights.quantized_parameters(self).items():
                destination[prefix + name] = weight._exact()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        name, slots = prefix + "_extra_state", SLOTS * self._linear_state.scales.gemms
        has_scales = extra_state.check(state_dict.get(name), slots, name)  # before any change
        lent = quantized_weights.lent_weights(self)
        super()._load_from_state_dict(state_dict, prefix, *rest)
        loaded = {n: state_dict[prefix + n] for n in self.weight_names if prefix + n in state_dict}
        self._early_draws = {n: draw for n, draw in self._early_draws.items() if n not in loaded}
        if loaded and not has_scales:
            self._linear_state.scales.reset()
        if self._weight_storage is not None:  # assign=True leaves the checkpoint's tensors in place
            quantized_weights.quantize_weights(self, self._weight_storage, lent)
            if (weights := extra_state.weights_of(state_dict.get(name))) and weights.masters:
                quantized_weights.restore_masters(self, loaded)

    def _add_input_norm(
        self, features: int, normalization: str, eps: float, zero_centered_gamma: bool
    ) -> None:
        check_choice("normalization", normalization, NORMALIZATIONS)
        check_range("eps", eps, 0)
        self.normalization, self.eps = normalization, float(eps)
        self.zero_centered_gamma = bool(zero_centered_gamma)
        has_beta, marks = normalization == "LayerNorm", self._replica_marks
        self._add_norm("layer_norm_", (features,), has_beta, zero_centered_gamma, **marks)
        self._replicated += _NORM_NAMES
        if not has_beta:
            self.layer_norm_bias = None

    def _add_gemm(
        self,
        in_features: int,
        pieces: Sequence[tuple[str, int]],
        init_method: Initializer | None,
        mode: str | None,
        suffix: str = "",
    ) -> None:
        """``pieces`` has the prefix of each one's names, and its rows."""
        if init_method is not None and not callable(init_method):
            raise TypeError(f"init_method is {init_method!r}; it must fill a tensor in place")
        if self.fuse_wgrad_accumulation and len(pieces) > 1:
            raise ValueError("fuse_wgrad_accumulation needs one weight; leave out parameters_split")
        if self._weight_storage is not None and len(pieces) > 1:
            raise RuntimeError(
                f"quantized_model_init needs one weight for each GEMM, and not {len(pieces)} "
                "pieces; leave out parameters_split, or pass fuse_qkv_params=True"
            )
        sharded = {"tensor_model_parallel": True, "partition_dim": 0, "partition_stride": 1}
        weight_marks = {**sharded, "partition_dim": int(mode == "row")}
        if self.delay_wgrad_compute:
            weight_marks["skip_backward_post_hook"] = True
        bias_marks: Any = {"column": sharded, "row": self._replica_marks}.get(mode or "", {})
        rows = tuple(count for _, count in pieces)
        weights, biases = ([f"{p}{kind}{suffix}" for p, _ in pieces] for kind in ("weight", "bias"))
        for name, count in zip(weights, rows, strict=True):
            initialize = default_weight if init_method is None else InitOnly(init_method)
            self._add_parameter(name, (count, in_features), initialize, **weight_marks)
        for name, count in zip(biases, rows, strict=True):
            if self.use_bias:
                self._add_parameter(name, (count,), nn.init.zeros_, **bias_marks)
            else:
                device = "cpu" if self._first_device.type == "meta" else self._first_device
                setattr(self, name, torch.empty(0, dtype=self.params_dtype, device=device))
        self._note_shard()
        self.weight_names += weights
        self.bias_names += biases
        self._gemms.append((Gemm(in_features, rows), (*weights, *biases)))
        if mode == "row" or not self._parallel.active:
            self._replicated += biases
        if not self._parallel.active:
            self._replicated += weights

    def _options(self, first: int = 0, count: int = 2) -> LinearOptions:
        """Those of ``count`` GEMMs from ``first`` on, as the attributes now stand."""
        gemms, norm = self._gemms[first : first + count], None
        if self.normalization:
            offset = float(self.zero_centered_gamma)
            norm = Norm(self.normalization == "LayerNorm", self.eps, offset)
        return LinearOptions(
            tuple(gemm for gemm, _ in gemms),
            (*(_NORM_NAMES if norm else ("", "")), *(n for _, names in gemms for n in names)),
            norm,
            self._activation,
            bool(self.return_layernorm_output),
            bool(self.return_bias),
            bool(self.checkpoint),
            self._is_fsdp_managed_module,
            bool(self.fuse_wgrad_accumulation),
            bool(self.delay_wgrad_compute),
            splits=self._parallel.splits,
            first_gemm=first,
            remakes=int(bool(self.save_original_input)),
        )

    def _operands(self) -> tuple[LinearOptions, list[Any]]:
        """The options and the parameters, as they now stand."""
        if torch.compiler.is_compiling():
            options = self._options()
        elif (options := self._cached_options) is None:  # type: ignore[assignment]
            options = vars(self)["_cached_options"] = self._options()
        return options, self._fetch(options.names)

    def _run(self, inp: torch.Tensor, is_first_microbatch: bool | None, **ending: Any) -> Result:
        """Call :func:`~lamina.pytorch.linear.call.linear`, whose keywords ``ending`` holds."""
        options, parameters = self._operands()
        state, parallel = self._linear_state, self._parallel
        if parallel.size == 1:
            return linear(options, state, inp, parameters, is_first_microbatch, **ending)
        check_input("inp", inp, (options.gemms[0].in_features,))
        if parallel.active:
            parallel.check(inp, active_key(state.scales))
        if parallel.sequence and parallel.group is not None:
            if options.main_grad and not parallel.active:
                self._check_trainer_sums()
            ending["shard"] = parallel.group.rank
            parameters = [
                sum_gradient(value, parallel.group) if name in self._replicated else value
                for name, value in zip(options.names, parameters, strict=True)
            ]
        result = linear(options, state, inp, parameters, is_first_microbatch, **ending)
        if result.normed is not None and self._gathers_norm:
            return result._replace(normed=gather_rows(result.normed, parallel.group))
        return result

    def _run_with(self, inp: torch.Tensor, first: bool | None, output: bool, grad: bool) -> Result:
        """:meth:`_run` with ``fp8_output`` and ``fp8_grad``, which the compiler cannot trace."""
        if not ((output or grad) and uses_fp8(active_key(self._linear_state.scales))):
            return self._run(inp, first)
        return _run_uncompiled(self, inp, first, fp8_output=output, fp8_grad=grad)

    def _check_trainer_sums(self) -> None:
        for weight in self._fetch(self.weight_names):
            if weight.requires_grad and not getattr(weight, "sequence_parallel", False):
                raise ValueError(
                    "under sequence_parallel a weight that is not sharded gets only this rank's "
                    "part of main_grad; sum it over tp_group and set weight.sequence_parallel = "
                    "True, or leave out fuse_wgrad_accumulation"
                )

    def _returned(self, result: Result, no_bias: Any = None) -> Any:
        """The output, extended to a tuple as the ``return_*`` arguments ask."""
        extras = []
        if self.return_bias:
            extras.append(no_bias if result.bias is None else self._as_output(result.bias))
        if self.return_layernorm_output:
            extras.append(result.normed)
        return (result.output, *extras) if extras else result.output

    def _as_output(self, bias: torch.Tensor) -> torch.Tensor:
        """FSDP may free a parameter when the call returns, and a reentrant checkpoint that returned
        one would become its ``grad_fn``."""
        if self._is_fsdp_managed_module or hasattr(bias, FSDP_MARK):
            return bias.clone()
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or not in_reentrant_pass():
            return bias
        return bias.detach()


@torch.compiler.disable
def _run_uncompiled(module: GemmModule, *arguments: Any, **ending: Any) -> Result:
    return module._run(*arguments, **ending)
