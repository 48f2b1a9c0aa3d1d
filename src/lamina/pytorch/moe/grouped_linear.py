"""GroupedLinear."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lamina.common.errors import check_choice, check_count, refuse_unbuilt
from lamina.common.formats import expert_tiles
from lamina.pytorch.linear.call import linear
from lamina.pytorch.linear.plan import check_call
from lamina.pytorch.linear.weight_grad import weight_grad_mode
from lamina.pytorch.matmul.grouped import cast_weights
from lamina.pytorch.module.gemm_module import GemmModule
from lamina.pytorch.module.parameters import Initializer
from lamina.pytorch.module.tensor_parallel import TensorParallel, group_size
from lamina.pytorch.moe.operator import MOST_TILES, Options, grouped_linear, has_kernels
from lamina.pytorch.moe.padding import Splits, read_splits
from lamina.pytorch.quantization.delayed.state import FORWARD_SLOTS, amax_to_record
from lamina.pytorch.quantization.gemm_quantizers import GemmQuantizers
from lamina.pytorch.quantization.recompute import active_key, begin_call
from lamina.pytorch.runtime.autocast_state import traits
from lamina.pytorch.runtime.device import DeviceLike
from lamina.pytorch.runtime.inputs import autocast_dtype, check_input
from lamina.pytorch.runtime.operator import is_traced


class GroupedLinear(GemmModule):
    """``num_gemms`` linear layers, one for each expert, on consecutive blocks of rows.

    Expert ``n`` has ``weight<n>`` and ``bias<n>``, and FP8 scales of its own. On Hopper, in 16 bits
    or FP8, one kernel multiplies for all experts; otherwise each has its own GEMM.
    ``parallel_mode`` only shrinks the weights: the caller communicates. ``save_original_input`` and
    ``use_grouped_tensor`` are hints, and are ignored.
    """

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
        refuse_unbuilt(
            single_grouped_weight=single_grouped_weight, single_grouped_bias=single_grouped_bias
        )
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
        self._finish()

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

        An expert without rows gets zero gradients. With ``return_bias`` the result is
        ``(y, [bias0, bias1, ...])``, and no bias is added.
        """
        refuse_unbuilt(out=out is not None, dgrad_out=dgrad_out is not None)
        width = self.in_features
        check_input("inp", inp, (width,))
        check_choice("is_first_microbatch", is_first_microbatch, (None, True, False))
        splits = read_splits(m_splits, self.num_gemms, inp.numel() // width)
        forced = autocast_dtype(inp)
        weights, biases = self._fetch(self.weight_names), self._fetch(self.bias_names)
        x, key = (
            inp.reshape(-1, width).to(forced or inp.dtype),
            active_key(self._linear_state.scales),
        )
        if self._are_alike(weights, biases, inp, forced) and self._suits_kernels(x, key):
            added = self.use_bias and not self.return_bias
            bias = torch.stack(biases).to(x.dtype) if added else None
            y = self._together(x, splits, key, weights, bias, is_first_microbatch)
        else:
            y = self._one_by_one(x, splits, weights, biases, is_first_microbatch)
        y = y.view(*inp.shape[:-1], self.out_features)
        if self.return_bias:
            return y, [y.new_empty(0) if bias is None else bias.to(y.dtype) for bias in biases]
        return y

    def _are_alike(self, weights: list[Any], biases: list[Any], inp: Tensor, forced: Any) -> bool:
        """Whether all experts' parameters fit the input, have one type, and train or not as one."""
        first, device = weights[0], inp.device
        dtype, trains, shape = first.dtype, first.requires_grad, (self.out_features, inp.shape[-1])
        if self.primary_weights_in_fp8 or dtype.itemsize > 4 or not (forced or dtype is inp.dtype):
            return False
        for w in weights:
            if w.shape != shape or w.dtype is not dtype or w.device != device:
                return False
            if w.requires_grad is not trains:
                return False
        if not self.use_bias:
            return all(bias is None or bias.numel() == 0 for bias in biases)
        return all(
            b is not None and b.shape == shape[:1] and b.dtype is dtype and b.device == device
            for b in biases
        )

    def _suits_kernels(self, x: Tensor, key: str) -> bool:
        """The copy engine takes rows that are multiples of 16 bytes."""
        return (
            has_kernels(x.device, x.dtype, key)
            and self.in_features % 8 == self.out_features % 8 == 0
            and x.shape[0] > 0
            and expert_tiles(x.shape[0], self.num_gemms) <= MOST_TILES
        )

    def _together(
        self, x: Tensor, splits: list[int], key: str, weights: Any, bias: Any, first: bool | None
    ) -> Tensor:
        state, traced, own = self._linear_state, is_traced(x), self._options(0, 1)
        scales, handle = begin_call(state.scales, key, x)
        proxies, mode = weight_grad_mode(own, state.backlog, weights, bool(first), traced)
        cached: Any = [None] * 4
        if first is not None and not traced and traits(key).fp8:
            quantizer = GemmQuantizers.of(key, x.dtype, scales, amax_to_record(handle)).weight(
                0, True
            )
            (cached,) = state.weight_cache.forms(
                -1,
                (key, x.dtype),
                [weights],
                lambda _, all_: cast_weights(all_, x.dtype, quantizer, FORWARD_SLOTS),
                renew=first,
            )
        if proxies[0] is not None:
            weights = [weight.detach() for weight in weights] + proxies
        recast = own.recast and cached[0] is None
        options = Options(key, x.shape[1], weights[-1].dtype, recast, traced, tuple(splits))
        return grouped_linear(options, x, bias, scales, handle, *cached, *weights, local=mode)[0]

    def _one_by_one(
        self, x: Tensor, splits: list[int], weights: Any, biases: Any, first: bool | None
    ) -> Tensor:
        calls = [
            (self._options(expert, 1), (None, None, *pair))
            for expert, pair in enumerate(zip(weights, biases, strict=True))
        ]
        for options, parameters in calls:  # before any expert runs
            check_call(options, x, parameters, autocast_dtype(x))
        outputs = [
            linear(options, self._linear_state, rows, parameters, first).output
            for rows, (options, parameters) in zip(x.split(splits), calls, strict=True)
        ]
        return torch.cat(outputs)

    def extra_repr(self) -> str:
        return f"{self.num_gemms}, {self.in_features}, {self.out_features}, bias={self.use_bias}"
