"""What the modules with GEMMs share: parameters and the linear path."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from lamina.common.errors import check_choice, check_range, refuse_unbuilt
from lamina.common.prologue import NORMALIZATIONS, Activation
from lamina.pytorch.comm.operators import gather_rows
from lamina.pytorch.linear import quantized_weight
from lamina.pytorch.linear.delayed_wgrad import Backlog, DelayedGrads, run_oldest
from lamina.pytorch.linear.forward import linear_chain
from lamina.pytorch.linear.main_grad import MainGrads, stand_in_for
from lamina.pytorch.linear.plan import Chain, Local, Route, Stage
from lamina.pytorch.module.fp8_module import Fp8Module
from lamina.pytorch.module.parameters import Initializer, default_weight
from lamina.pytorch.module.tensor_parallel import TensorParallel
from lamina.pytorch.quantization.recompute import active_key, read_scales
from lamina.pytorch.quantization.tensor import QuantizedTensor
from lamina.pytorch.runtime.autocast_state import traits
from lamina.pytorch.runtime.device import DeviceLike
from lamina.pytorch.runtime.inputs import autocast_dtype, check_input, check_parameter
from lamina.pytorch.runtime.operator import is_traced

NOT_CACHED = (None, None, None, None)


class Gemm(NamedTuple):
    """One GEMM's parameters: for each piece, the prefix of its names and its rows."""

    in_features: int
    pieces: tuple[tuple[str, int], ...]
    suffix: str = ""


class Plan(NamedTuple):
    """A call of the linear path, ready to run."""

    chain: Chain
    parameters: tuple[Any, ...]
    """The operator's inputs after ``x`` and the residual."""
    local: Local | None
    input: torch.Tensor
    """In the compute type."""
    leading: Sequence[int]
    """The output's sizes, but for the last."""
    left_out: torch.Tensor | None
    """The last GEMM's bias, if it is left for the caller to add."""


class Result(NamedTuple):
    """Everything that a call can return."""

    output: torch.Tensor
    bias: torch.Tensor | None
    """The last GEMM's bias, if it was left for the caller to add."""
    normed: torch.Tensor | None
    input: torch.Tensor
    """The input in the compute type, for a residual branch to start from."""


class GemmModule(Fp8Module):
    """Parameters for some GEMMs and perhaps a norm, looked up anew at every call."""

    layer_norm_weight: torch.Tensor
    layer_norm_bias: torch.Tensor | None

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
        super().__init__(gemms, params_dtype, device, get_rng_state_tracker, rng_tracker_name)
        if parallel.overlaps:  # the operands would wait in buffers that the next layer overwrites
            refuse_unbuilt(**{"delay_wgrad_compute with ub_* overlap": delay_wgrad_compute})
        self.delay_wgrad_compute = bool(delay_wgrad_compute)
        self._backlog: Backlog = deque()
        self._parallel, self._gathers_norm = parallel, False
        self.tp_size, self.sequence_parallel = parallel.size, parallel.sequence
        self.set_tensor_parallel_group(tp_group)
        self.name, self.use_bias, self.return_bias = name, bias, return_bias
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.normalization, self.eps, self.zero_centered_gamma = "", 0.0, False
        self.return_layernorm_output = self.checkpoint = False
        self.weight_names: list[str] = []
        self.bias_names: list[str] = []
        self._gemms: list[Gemm] = []
        self._activation = Activation("", False, 0.0, 0.0, 0.0)

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Set the group that the parameters are sharded over, which has ``tp_size`` ranks."""
        self._parallel.join(tp_group)
        self.tp_group = tp_group

    def backward_dw(self) -> None:
        """With ``delay_wgrad_compute``, give the weights their oldest outstanding gradients."""
        run_oldest(self._backlog)

    def _add_input_norm(
        self, features: int, normalization: str, eps: float, zero_centered_gamma: bool
    ) -> None:
        check_choice("normalization", normalization, NORMALIZATIONS)
        check_range("eps", eps, 0)
        self.normalization, self.eps = normalization, float(eps)
        self.zero_centered_gamma = bool(zero_centered_gamma)
        beta = normalization == "LayerNorm"
        marks = {"sequence_parallel": self.sequence_parallel}
        self._add_norm("layer_norm_", (features,), beta, zero_centered_gamma, **marks)
        if not beta:
            self.layer_norm_bias = None

    def _add_gemm(self, gemm: Gemm, init_method: Initializer | None, mode: str | None) -> None:
        if init_method is not None and not callable(init_method):
            raise TypeError(f"init_method is {init_method!r}; it must fill a tensor in place")
        if self.fuse_wgrad_accumulation and len(gemm.pieces) > 1:
            raise ValueError("fuse_wgrad_accumulation needs one weight; leave out parameters_split")
        self._check_pieces(len(gemm.pieces))
        sharded = {"tensor_model_parallel": True, "partition_dim": 0, "partition_stride": 1}
        weight_marks = {**sharded, "partition_dim": int(mode == "row")}
        summed = {"sequence_parallel": self.sequence_parallel}
        bias_marks: Any = {"column": sharded, "row": summed}.get(mode or "", {})
        for prefix, rows in gemm.pieces:
            shape, name = (rows, gemm.in_features), f"{prefix}weight{gemm.suffix}"
            self._add_parameter(name, shape, init_method or default_weight, **weight_marks)
            self.weight_names.append(name)
        for prefix, rows in gemm.pieces:
            name = f"{prefix}bias{gemm.suffix}"
            if self.use_bias:
                self._add_parameter(name, (rows,), nn.init.zeros_, **bias_marks)
            else:
                device = "cpu" if self._first_device.type == "meta" else self._first_device
                setattr(self, name, torch.empty(0, dtype=self.params_dtype, device=device))
            self.bias_names.append(name)
        self._gemms.append(gemm)

    def _run(
        self,
        inp: torch.Tensor,
        is_first_microbatch: bool | None,
        *,
        quantized_io: tuple[bool, bool] = (False, False),
        residual: torch.Tensor | None = None,
        add_input: bool = False,
        return_input: bool = False,
    ) -> Result:
        """Run the chain. With ``residual`` or ``add_input``, the last GEMM adds it and the bias."""
        features = self._gemms[0].in_features
        check_input("inp", inp, (features,))
        chain, parameters, local, inp, leading, left_out = self._plan(
            inp, is_first_microbatch, quantized_io, residual is not None, add_input, return_input
        )
        if residual is not None:
            residual = residual.reshape(-1, residual.shape[-1])
        x = inp.reshape(-1, features)
        output, normed, again = linear_chain(chain, x, residual, *parameters, local=local)
        if normed is not None:
            normed = normed.view(inp.shape)
            normed = gather_rows(normed, self._parallel.group) if self._gathers_norm else normed
        return Result(
            output.view(*leading, output.shape[1]),
            left_out,
            normed,
            inp if again is None else again.view(inp.shape),
        )

    def _plan(
        self,
        x: torch.Tensor,
        is_first_microbatch: bool | None,
        quantized_io: tuple[bool, bool] = (False, False),
        add_residual: bool = False,
        add_input: bool = False,
        return_input: bool = False,
    ) -> Plan:
        """Check a call on an input like ``x``, whose width is not read, and get ready for it."""
        if is_first_microbatch is not None:
            check_choice("is_first_microbatch", is_first_microbatch, (None, True, False))
        forced, traced = autocast_dtype(x), is_traced(x)
        gamma, beta, weights, biases = self._gather(x, forced)
        key, parallel = active_key(self._scale_state), self._parallel
        leading = parallel.leading(x, key) if parallel.active else x.shape[:-1]
        if any(quantized_io) and traits(key)[0]:
            refuse_unbuilt(fp8_output=quantized_io[0], fp8_grad=quantized_io[1])
        if forced is not None:  # the weights are converted by the kernel that casts them
            x = x.to(forced)
            gamma, beta, *biases = (
                t if t is None else t.to(forced) for t in (gamma, beta, *biases)
            )
        left_out = None
        if self.return_bias and not (add_residual or add_input):
            left_out, biases[-1] = biases[-1], None
        scaling, stages, local = self._stages(
            (x, gamma, beta), key, weights, biases, is_first_microbatch, traced
        )
        chain = Chain(
            key,
            self._gemms[0].in_features,
            self._gemms[-1].in_features,
            stages[0].wgrad_dtype,
            self.normalization,
            self.eps,
            self.zero_centered_gamma,
            self.return_layernorm_output,
            add_input,
            return_input and not traced,
            self.checkpoint,
            self._is_fsdp_managed_module and all(stage.cached is None for stage in stages),
            parallel.splits,
            0,
            *self._activation,
        )
        flat = stages[0] if len(stages) == 1 else (*stages[0], *stages[1])
        return Plan(chain, (gamma, beta, *scaling, *flat), local, x, leading, left_out)

    def _is_plain(self) -> bool:
        """Whether it is whole on one device, with plain weights and plain gradients."""
        diverts = self.fuse_wgrad_accumulation or self.delay_wgrad_compute
        return not (diverts or self._parallel.active) and self._holding is None

    def _gather(self, inp: torch.Tensor, forced: torch.dtype | None) -> tuple[Any, Any, Any, Any]:
        """The norm's gamma and beta, and each GEMM's weight and bias with their pieces stacked."""

        def fetch(name: str, *shape: int) -> Any:
            value = getattr(self, name)
            if value is None or (len(shape) == 1 and value.shape[0] == 0 and shape[0] > 0):
                return None
            check_parameter(name, value, shape, inp)
            if forced is None and value.dtype != inp.dtype:
                raise TypeError(
                    f"inp has dtype {inp.dtype} and {name} {value.dtype}; "
                    "convert one of them, or use torch.autocast"
                )
            return value

        gamma = beta = None
        if self.normalization:
            gamma = fetch("layer_norm_weight", self._gemms[0].in_features)
            beta = fetch("layer_norm_bias", self._gemms[0].in_features)
        weights, biases = [], []
        for columns, pieces, end in self._gemms:
            weights.append(_stack([fetch(f"{p}weight{end}", rows, columns) for p, rows in pieces]))
            biases.append(_stack([fetch(f"{p}bias{end}", rows) for p, rows in pieces]))
        return gamma, beta, weights, biases

    def _stages(
        self,
        head: tuple[Any, ...],
        key: str,
        weights: list[Any],
        biases: list[Any],
        is_first_microbatch: bool | None,
        traced: bool,
    ) -> tuple[tuple[Any, Any], list[Stage], Local | None]:
        """The linear path's ``handle`` and ``scales``, each GEMM's inputs, and its ``local``.

        ``head`` is the input in the compute type, then any norm's parameters.
        """
        x = head[0]
        scaling, stand_ins, local = self._begin(x, key, weights, bool(is_first_microbatch), traced)
        cached: list[Any] = [NOT_CACHED] * len(weights)
        if self._holding is not None:
            for n, weight in enumerate(weights):
                if isinstance(weight, QuantizedTensor):
                    upstream = (*head, *weights[:n], *biases[:n])
                    weights[n], cached[n] = quantized_weight.stage_inputs(weight, key, upstream)
        elif is_first_microbatch is not None and traits(key)[0]:
            cached = self._cached(weights, key, x.dtype, *scaling, is_first_microbatch)
        stages = [
            Stage(weight if stand_in is None else weight.detach(), bias, stand_in, *fp8)
            for weight, bias, stand_in, fp8 in zip(weights, biases, stand_ins, cached, strict=True)
        ]
        return scaling, stages, local

    def _begin(
        self, x: torch.Tensor, key: str, weights: list[Any], first: bool, traced: bool
    ) -> tuple[tuple[Any, Any], list[Any], Local | None]:
        """A call's ``handle`` and ``scales``, each weight's ``stand_in``, and its ``local``."""
        state, (stand_ins, route) = self._scale_state, self._divert(weights, first, traced)
        scaling: tuple[Any, Any] = None, None
        if traits(key)[1] and not x.is_meta:
            scaling = state.handle, read_scales(state, key, x)
        if traced:
            return scaling, stand_ins, None
        return scaling, stand_ins, Local(route, state, state.last_read[1] if state.last_read else 0)

    def _divert(
        self, weights: list[torch.Tensor], first: bool, traced: bool
    ) -> tuple[list[Any], Route]:
        """The route by which weight gradients reach ``main_grad`` or ``backward_dw``, if any."""
        unused, fused = [None] * len(weights), self.fuse_wgrad_accumulation
        if not ((fused or self.delay_wgrad_compute) and torch.is_grad_enabled()):
            return unused, None
        if traced:
            refuse_unbuilt(**{"delay_wgrad_compute under torch.compile": self.delay_wgrad_compute})
            return [stand_in_for(w, first) if w.requires_grad else None for w in weights], None
        main_grads = MainGrads(tuple(weights), first) if fused else None
        if not self.delay_wgrad_compute:
            return unused, main_grads
        refuse_unbuilt(**{"delay_wgrad_compute under FSDP": self._is_fsdp_managed_module})
        delayed = DelayedGrads(tuple(weights), main_grads, self._backlog, [])
        return delayed.stand_ins(), delayed

    def _returned(self, result: Result, no_bias: Any = None) -> Any:
        """The output, extended to a tuple as the ``return_*`` arguments ask."""
        extras = []
        if self.return_bias:
            extras.append(no_bias if result.bias is None else result.bias)
        if self.return_layernorm_output:
            extras.append(result.normed)
        return (result.output, *extras) if extras else result.output


def _stack(pieces: list[Any]) -> Any:
    if len(pieces) == 1 or all(piece is None for piece in pieces):
        return pieces[0]
    if any(piece is None for piece in pieces):
        raise ValueError("some pieces of parameters_split have a bias and others none")
    return torch.cat(pieces)
