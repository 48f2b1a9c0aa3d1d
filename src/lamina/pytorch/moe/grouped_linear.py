"""GroupedLinear."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lamina.common.errors import check_choice, check_count, refuse_unbuilt
from lamina.common.formats import ROW_BLOCKS
from lamina.common.prologue import Activation
from lamina.pytorch.comm.collectives import may_inspect
from lamina.pytorch.linear.call import linear
from lamina.pytorch.linear.plan import NO_ACTIVATION, check_call
from lamina.pytorch.linear.weight_grad import Backlog, weight_grad_mode
from lamina.pytorch.linear.weights import Outline
from lamina.pytorch.matmul.grouped import Grouped
from lamina.pytorch.module.gemm_module import GemmModule
from lamina.pytorch.module.parameters import Initializer
from lamina.pytorch.module.tensor_parallel import TensorParallel, group_size
from lamina.pytorch.moe import buffers
from lamina.pytorch.moe.maps import on_device
from lamina.pytorch.moe.operator import Inputs, Options, grouped_linear, suits_kernels
from lamina.pytorch.moe.padding import Splits, read_splits
from lamina.pytorch.moe.parameters import are_alike, check_fits
from lamina.pytorch.quantization.delayed.state import amax_to_record
from lamina.pytorch.quantization.gemm_quantizers import GemmQuantizers
from lamina.pytorch.quantization.grouped_tensor import GroupedTensor
from lamina.pytorch.quantization.recompute import active_key, begin_call
from lamina.pytorch.quantization.tensor import QuantizedTensor
from lamina.pytorch.runtime.autocast_state import SETTINGS, uses_fp8
from lamina.pytorch.runtime.device import DeviceLike
from lamina.pytorch.runtime.inputs import autocast_dtype, check_input, check_tensor
from lamina.pytorch.runtime.operator import decoded, is_traced


class GroupedLinear(GemmModule):
    """``num_gemms`` linear layers, one for each expert, on consecutive blocks of rows.

    Expert ``n`` has ``weight<n>`` and ``bias<n>``, and FP8 scales of its own. On Hopper, in 16 bits
    or FP8, one kernel multiplies for all experts; otherwise each has its own GEMM.
    ``parallel_mode`` only shrinks the weights: the caller communicates.

    :param save_original_input: In FP8, keep the input itself for backward, and cast it again.
    :param single_grouped_weight: Hold one parameter ``weight [num_gemms, out, in]``.
    :param single_grouped_bias: Hold one parameter ``bias [num_gemms, out]``.
    :param use_grouped_tensor: A hint. Counts in a tensor always stay on their device.
    """

    _module_type = "grouped_linear"

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: Initializer | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: DeviceLike = None,
        ub_overlap_rs: bool = False,
        ub_overlap_ag: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        name: str | None = None,
        use_grouped_tensor: bool | None = None,
    ) -> None:
        check_count("num_gemms", num_gemms)
        check_count("in_features", in_features)
        check_count("out_features", out_features)
        check_choice("parallel_mode", parallel_mode, (None, "column", "row"))
        check_choice("ub_overlap_rs", ub_overlap_rs, (False,))
        check_choice("ub_overlap_ag", ub_overlap_ag, (False,))
        ranks = group_size(tp_group, tp_size)
        parallel = TensorParallel(ranks, sequence_parallel, [(None, None)], {})
        if ranks > 1 and bias:
            raise ValueError(f"bias is {bias!r} and tp_size {ranks}; sharded experts take no bias")
        super().__init__(
            num_gemms,
            bias=bias,
            return_bias=return_bias,
            fuse_wgrad_accumulation=fuse_wgrad_accumulation,
            tp_group=tp_group,
            parallel=parallel,
            delay_wgrad_compute=delay_wgrad_compute,
            params_dtype=params_dtype,
            device=device,
            get_rng_state_tracker=get_rng_state_tracker,
            rng_tracker_name=rng_tracker_name,
            name=name,
        )
        self.num_gemms, self.parallel_mode = num_gemms, parallel_mode
        self.in_features, self.out_features = parallel.features(
            parallel_mode, in_features, out_features
        )
        for expert in range(num_gemms):
            pieces = [("", self.out_features)]
            self._add_gemm(self.in_features, pieces, init_method, parallel_mode, str(expert))
        self.save_original_input, self.use_grouped_tensor = save_original_input, use_grouped_tensor
        self.single_grouped_weight = bool(single_grouped_weight)
        self.single_grouped_bias = bool(single_grouped_bias)
        if single_grouped_weight:
            self.weight_names = self._join("weight", self.weight_names)
        if single_grouped_bias and bias:
            self.bias_names = self._join("bias", self.bias_names)
        self._finish()

    def _join(self, name: str, parts: list[str]) -> list[str]:
        """Replace the experts' parameters by one, whose slices start as they would."""
        (initialize, marks), shape = self._initializers[parts[0]], getattr(self, parts[0]).shape
        for part in parts:
            del self._parameters[part], self._initializers[part]
        if "partition_dim" in marks:
            marks = {**marks, "partition_dim": marks["partition_dim"] + 1}
        self._add_parameter(name, (len(parts), *shape), partial(_fill_each, initialize), **marks)
        return [name]

    @property
    def wgrad_store(self) -> Backlog:
        """The weight gradients that wait for ``backward_dw``. Two modules may share them."""
        return self._linear_state.backlog

    @wgrad_store.setter
    def wgrad_store(self, store: Backlog) -> None:
        refuse_unbuilt(**{"a wgrad_store of another class": not isinstance(store, Backlog)})
        self._linear_state.backlog = store

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Check ``num_gemms``. Megatron-Core calls this before a load; nothing needs making."""
        check_choice("num_gemms", num_gemms, (self.num_gemms,))

    def forward(
        self,
        inp: Tensor,
        m_splits: Splits,
        is_first_microbatch: bool | None = None,
        out: Tensor | None = None,
        dgrad_out: Tensor | None = None,
    ) -> Any:
        """Give the next ``m_splits[n]`` rows of ``inp [..., in_features]`` to expert ``n``.

        An expert without rows gets zero gradients. Counts in a tensor on the GPU may add up to
        fewer rows, and the rest give zeros. With ``return_bias`` the result is ``(y, [bias0, bias1,
        ...])``, or ``(y, bias)`` for a single one, and no bias is added.

        The output is copied to the contiguous matrix ``out``, whose memory the result shares.
        Backward copies the input's gradient to ``dgrad_out``.
        """
        check_input("inp", inp, (self.in_features,))
        check_choice("is_first_microbatch", is_first_microbatch, (None, True, False))
        forced, key = autocast_dtype(inp), active_key(self._linear_state.scales)
        x = (inp if inp.dim() == 2 else inp.reshape(-1, self.in_features)).to(forced or inp.dtype)
        (x,) = (x,) if is_traced(x) else decoded((x,))
        splits = self._checked(m_splits, x)
        if out is not None:
            buffers.check_buffer("out", out, x, self.out_features)
        if dgrad_out is not None:
            buffers.check_buffer("dgrad_out", dgrad_out, x, self.in_features)
            x = buffers.with_gradient_in(dgrad_out, x)
        weights, biases = self._fetch(self.weight_names), self._biases(x)
        fits = self._suits_kernels(x, key) and weights[0].dtype.itemsize <= 4
        # An export cannot read the counts, so the loop over them must be inside the operator.
        whole = fits or (isinstance(splits, Tensor) and _is_exporting())
        if self.single_grouped_weight or (whole and self._are_alike(weights, x, forced, key)):
            bias = self._stacked_bias(biases, x, forced)
            y = self._together(x, splits, key, weights, bias, is_first_microbatch, not fits)
        else:
            each = biases[0].unbind() if self.single_grouped_bias and self.use_bias else biases
            y = self._one_by_one(x, splits, weights, each, is_first_microbatch)
        y = y if out is None else buffers.written_to(out, y)
        y = y if inp.dim() == 2 else y.view(*inp.shape[:-1], self.out_features)
        if not self.return_bias:
            return y
        biases = [y.new_empty(0) if b is None else self._as_output(b.to(y.dtype)) for b in biases]
        return y, biases[0] if self.single_grouped_bias and self.use_bias else biases

    def _gated(self, x: Tensor, m_splits: Splits, gate: Activation, shares: Tensor) -> Any:
        """:meth:`forward` of ``gate(x)`` times ``shares``, if its cast can compute that."""
        forced, key = autocast_dtype(x), active_key(self._linear_state.scales)
        if self.return_bias or not (uses_fp8(key) and self._suits_kernels(x, key)):
            return None
        weights, (x,) = self._fetch(self.weight_names), (x,) if is_traced(x) else decoded((x,))
        alike = self.single_grouped_weight or self._are_alike(weights, x, forced, key)
        if not alike or weights[0].dtype.itemsize > 4:
            return None
        splits, bias = self._checked(m_splits, x), self._stacked_bias(self._biases(x), x, forced)
        return self._together(x, splits, key, weights, bias, None, False, (gate, shares))

    def _checked(self, m_splits: Splits, x: Tensor) -> Splits:
        """A list, or a tensor whose values the host cannot see without a wait."""
        if isinstance(m_splits, Tensor) and (not m_splits.is_cpu or is_traced(m_splits)):
            check_tensor("m_splits", m_splits, (self.num_gemms,), integers=True)
            if not is_traced(m_splits) and may_inspect(m_splits):
                self._with_spare(m_splits, x)
            return m_splits.to(x.device)
        return read_splits(m_splits, self.num_gemms, x.shape[0])

    def _with_spare(self, splits: Splits, x: Tensor) -> list[int]:
        """Each expert's count of rows, and then that of the rows that no expert has."""
        sizes = read_splits(splits, self.num_gemms)
        if sum(sizes) > x.shape[0]:
            raise ValueError(f"m_splits adds up to {sum(sizes)}; inp has {x.shape[0]} rows")
        return [*sizes, x.shape[0] - sum(sizes)]

    def _biases(self, x: Tensor) -> list[Any]:
        """The biases; or if they are still the empty ones of ``bias=False``, perhaps just Nones."""
        if not (self.use_bias or self.return_bias or is_traced(x)):
            with suppress(KeyError, TypeError):
                if not any(map(Tensor.numel, map(vars(self).__getitem__, self.bias_names))):
                    return [None] * self.num_gemms
        return self._fetch(self.bias_names)

    def _suits_kernels(self, x: Tensor, key: str) -> bool:
        shape = self.num_gemms, self.out_features, self.in_features
        return suits_kernels(x, x.shape[0], shape, x.dtype, key)

    def _are_alike(self, weights: list[Any], x: Tensor, forced: Any, key: str) -> bool:
        """Whether all weights fit the input, have one type and form, and train or not as one."""
        first, shape = weights[0], (self.out_features, self.in_features)
        if not (forced or first.dtype is x.dtype):
            return False
        if (first.shape, first.device) != (shape, x.device) or not are_alike(weights, is_traced(x)):
            return False
        if not isinstance(first, QuantizedTensor):
            return True
        fmt, used = first._format, None if is_traced(x) else SETTINGS[key].precision.weight
        suits = used is not None and used[:2] == fmt[:2] and fmt.block != ROW_BLOCKS
        return suits and all(w._format == fmt for w in weights)

    def _stacked_bias(self, biases: list[Any], x: Tensor, forced: Any) -> Tensor | None:
        present = [(n, b) for n, b in enumerate(biases) if b is not None and b.numel()]
        if self.return_bias or not present:
            return None
        single = self.single_grouped_bias and self.use_bias
        shape = (self.num_gemms, self.out_features)[not single :]
        for n, bias in present:
            check_fits(self.bias_names[n], bias, shape, x, forced)
        if len(present) < len(biases):
            biases = [b if b is not None and b.numel() else x.new_zeros(shape) for b in biases]
        return (biases[0] if single else torch.stack(biases)).to(x.dtype)

    def _together(
        self,
        x: Tensor,
        splits: Splits,
        key: str,
        weights: Any,
        bias: Any,
        first: Any,
        looped: bool,
        gate: tuple[Activation, Any] = (NO_ACTIVATION, None),
    ) -> Tensor:
        state, traced, own = self._linear_state, is_traced(x), self._options(0, 1)
        if stacked := self.single_grouped_weight:
            shape = self.num_gemms, self.out_features, self.in_features
            check_fits("weight", weights[0], shape, x, autocast_dtype(x))
        scales, handle = begin_call(state.scales, key, x)
        proxies, mode = [None], None
        if own.main_grad or own.delay_wgrad:
            proxies, mode = weight_grad_mode(own, state.backlog, weights, bool(first), traced)
        counts = splits if isinstance(splits, Tensor) else on_device(splits, x)
        forms: Any = [None] * 4
        recast = own.recast
        owners = weights if proxies[0] is None else proxies
        if stacked and isinstance(weight := weights[0], QuantizedTensor):
            block, backward = tuple(map(int, weight._format.block)), torch.is_grad_enabled()
            dtype = weight._format.dtype
            if isinstance(weight, GroupedTensor) and _takes_stack(key, backward, dtype, *block):
                data, forms[1] = weight._operands()
                weights, looped, recast = [data], looped or block == ROW_BLOCKS, True
            else:
                weights = [weight.dequantize()]
            if traced and proxies[0] is None:
                owners = [Outline.apply(weight)]
        elif isinstance(weights[0], QuantizedTensor):
            stored = [weight._operand for weight in weights]
            forms[1], recast = torch.stack([operand.scale for operand in stored]), True
            weights = [operand.data for operand in stored]
        elif first is not None and not (traced or looped) and uses_fp8(key):
            q = GemmQuantizers.of(key, x.dtype, scales, amax_to_record(handle))
            cast = partial(
                Grouped(counts, self.num_gemms, 0, q).cast_weights, quantizer=q.weight(0, True)
            )
            (forms,) = state.weight_cache.forms(
                -1,
                (key, x.dtype),
                [weights],
                lambda _, w: cast(w[0] if stacked else w),
                renew=first,
            )
            recast = False
        if owners[0] is not weights[0]:
            weights = [weight.detach() for weight in weights] + owners
        options = Options(
            key,
            x.dtype,
            x.dtype,
            owners[0].dtype,
            self.num_gemms,
            self.in_features,
            self.out_features,
            looped,
            stacked,
            recast=recast,
            keeps_input=bool(self.save_original_input),
            fills=counts is splits,
            traced=traced,
            activation=gate[0],
        )
        head = Inputs(x, counts, None, None, bias, scales, handle, *forms)._replace(shares=gate[1])
        return grouped_linear(options, head, weights, mode)

    def _one_by_one(
        self, x: Tensor, splits: Splits, weights: Any, biases: Any, first: bool | None
    ) -> Tensor:
        calls = [
            (self._options(expert, 1), (None, None, *pair))
            for expert, pair in enumerate(zip(weights, biases, strict=True))
        ]
        for options, parameters in calls:  # before any expert runs
            check_call(options, x, parameters, autocast_dtype(x))
        *blocks, spare = x.split(self._with_spare(splits, x))
        outputs = [
            linear(options, self._linear_state, rows, parameters, first).output
            for rows, (options, parameters) in zip(blocks, calls, strict=True)
        ]
        return torch.cat([*outputs, outputs[0].new_zeros(spare.shape[0], self.out_features)])

    def extra_repr(self) -> str:
        return f"{self.num_gemms}, {self.in_features}, {self.out_features}, bias={self.use_bias}"


@torch.compiler.assume_constant_result
def _takes_stack(key: str, backward: bool, dtype: str, *block: int) -> bool:
    """Whether the GEMMs read the bytes of a stack that is stored in this format."""
    precision = SETTINGS[key].precision
    if precision.weight is None or (backward and precision.gradient is None):
        return False
    return precision.weight[:2] == (dtype, block)


def _is_exporting() -> bool:
    """PyTorch 2.11 answers its own question with a yes under ``torch.compile`` too."""
    return not torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting()


def _fill_each(initialize: Initializer, stack: Tensor) -> None:
    for part in stack:
        initialize(part)
