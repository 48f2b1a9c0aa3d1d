"""GroupedLinear."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lamina.common.errors import check_choice, check_count, refuse_unbuilt
from lamina.common.formats import expert_tiles
from lamina.pytorch.linear.forward import linear_chain
from lamina.pytorch.linear.plan import Chain
from lamina.pytorch.module.gemm_module import NOT_CACHED, Gemm, GemmModule
from lamina.pytorch.module.parameters import Initializer
from lamina.pytorch.module.tensor_parallel import TensorParallel, group_size
from lamina.pytorch.moe import operator as grouped
from lamina.pytorch.moe.padding import Splits, read_splits
from lamina.pytorch.quantization.recompute import active_key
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
            gemm = Gemm(self.in_features, (("", self.out_features),), str(expert))
            self._add_gemm(gemm, init_method, parallel_mode)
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
        own = self._parameters  # getattr finds a parameter only after raising an exception
        weights = [own[name] if name in own else getattr(self, name) for name in self.weight_names]
        biases = [getattr(self, name) for name in self.bias_names]
        alike = self._are_alike(weights, biases, inp, forced)
        if not alike:
            _, _, weights, biases = self._gather(inp, forced)
        elif not self.use_bias:
            biases = [None] * self.num_gemms
        x, key = inp.reshape(-1, width).to(forced or inp.dtype), active_key(self._scale_state)
        if forced is not None:
            biases = [bias if bias is None else bias.to(forced) for bias in biases]
        added = [None] * self.num_gemms if self.return_bias else biases
        run = self._together if alike and self._suits_kernels(x, key) else self._one_by_one
        y = run(x, splits, key, weights, added, is_first_microbatch)
        y = y.view(*inp.shape[:-1], self.out_features)
        if self.return_bias:
            return y, [y.new_empty(0) if bias is None else bias for bias in biases]
        return y

    def _are_alike(self, weights: list[Any], biases: list[Any], inp: Tensor, forced: Any) -> bool:
        """Whether all experts' parameters fit the input, have one type, and train or not as one."""
        first, device = weights[0], inp.device
        dtype, trains, shape = first.dtype, first.requires_grad, (self.out_features, inp.shape[-1])
        if self._holding is not None or dtype.itemsize > 4 or not (forced or dtype is inp.dtype):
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
            grouped.has_kernels(x.device, x.dtype, key)
            and self.in_features % 8 == self.out_features % 8 == 0
            and x.shape[0] > 0
            and expert_tiles(x.shape[0], self.num_gemms) <= grouped.MOST_TILES
        )

    def _together(
        self, x: Tensor, splits: list[int], key: str, weights: Any, biases: Any, first: bool | None
    ) -> Tensor:
        scaling, stand_ins, local = self._begin(x, key, weights, bool(first), is_traced(x))
        cached, trained = NOT_CACHED, weights
        if first is not None and traits(key)[0]:
            (cached,) = self._cached(weights, key, x.dtype, *scaling, first, stacked=True)
        if stand_ins[0] is not None:
            trained = [weight.detach() for weight in weights] + stand_ins
        recast = self._is_fsdp_managed_module and cached[0] is None
        options = grouped.Options(key, x.shape[1], trained[-1].dtype, recast, tuple(splits))
        bias = None if biases[0] is None else torch.stack(biases)
        return grouped.grouped_linear(options, x, bias, *scaling, *cached, *trained, local=local)[0]

    def _one_by_one(
        self, x: Tensor, splits: list[int], key: str, weights: Any, biases: Any, first: bool | None
    ) -> Tensor:
        scaling, stages, local = self._stages((x,), key, weights, biases, first, is_traced(x))
        outputs, width = [], self.in_features
        for expert, (rows, stage) in enumerate(zip(x.split(splits), stages, strict=True)):
            recast = self._is_fsdp_managed_module and stage.cached is None
            chain = Chain(key, width, width, stage.wgrad_dtype, recast=recast, first_gemm=expert)
            inputs = (rows, None, None, None, *scaling, *stage)
            outputs.append(linear_chain(chain, *inputs, local=local and local.only(expert))[0])
        return torch.cat(outputs)

    def extra_repr(self) -> str:
        return f"{self.num_gemms}, {self.in_features}, {self.out_features}, bias={self.use_bias}"
