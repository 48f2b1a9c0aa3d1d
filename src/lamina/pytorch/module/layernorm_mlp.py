"""LayerNormMLP."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from lamina.common.errors import check_count, share
from lamina.common.prologue import activation_of
from lamina.pytorch.module.gemm_module import GemmModule
from lamina.pytorch.module.parameters import Initializer
from lamina.pytorch.module.tensor_parallel import TensorParallel, group_size, overlap_flags
from lamina.pytorch.runtime.device import DeviceLike


class LayerNormMLP(GemmModule):
    """``fc2(activation(fc1(norm(x))))``, each prologue fused with the FP8 cast of its GEMM.

    The GEMMs' parameters are ``fc1_weight``, ``fc1_bias``, ``fc2_weight`` and ``fc2_bias``.
    Arguments not listed here are those of :class:`LayerNormLinear`. ``seq_length`` and
    ``micro_batch_size`` are ignored.

    :param ffn_hidden_size: The width of fc2's input. With a gated activation, fc1 has twice as many
        outputs.
    :param activation: ``"gelu"`` (the tanh form), ``"qgelu"``, ``"relu"``, ``"srelu"`` or
        ``"silu"``; or a gated one, which gives ``f(first half) * second half``: ``"geglu"``,
        ``"qgeglu"``, ``"reglu"``, ``"sreglu"``, ``"swiglu"``, ``"glu"`` or ``"clamped_swiglu"``.
    :param activation_params: For ``"clamped_swiglu"``: ``limit`` (7), ``alpha`` (1.702) and
        ``glu_linear_offset`` (1).
    :param output_layer_init_method: Fills fc2's weight, as ``init_method`` fills fc1's.
    :param set_parallel_mode: Make fc1 column-parallel and fc2 row-parallel.
    :param checkpoint: Keep only the input for backward, and compute the rest again there.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        return_bias: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        init_method: Initializer | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        output_layer_init_method: Initializer | None = None,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        set_parallel_mode: bool = False,
        zero_centered_gamma: bool = False,
        device: DeviceLike = None,
        ub_overlap_ag: bool = False,
        name: str | None = None,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        checkpoint: bool = False,
    ) -> None:
        check_count("hidden_size", hidden_size)
        check_count("ffn_hidden_size", ffn_hidden_size)
        stages = [("column", "fc1"), ("row", "fc2")] if set_parallel_mode else [(None, None)]
        parallel = TensorParallel(
            group_size(tp_group, tp_size), sequence_parallel, stages, overlap_flags(locals())
        )
        super().__init__(
            2,
            bias=bias,
            return_bias=return_bias,
            fuse_wgrad_accumulation=fuse_wgrad_accumulation,
            tp_group=tp_group,
            parallel=parallel,
            delay_wgrad_compute=delay_wgrad_compute,
            params_dtype=params_dtype,
            device=device,
            get_rng_state_tracker=get_rng_state_tracker,
            name=name,
        )
        self.activation, self.activation_params = activation, activation_params
        self._activation = activation_of(activation, activation_params)
        self.set_parallel_mode, self.checkpoint = set_parallel_mode, bool(checkpoint)
        self.return_layernorm_output = bool(return_layernorm_output)
        self._gathers_norm = parallel.gathers and bool(return_layernorm_output_gathered)
        self._add_input_norm(hidden_size, normalization, eps, zero_centered_gamma)
        if set_parallel_mode:
            ffn_hidden_size = share("ffn_hidden_size", ffn_hidden_size, self.tp_size)
        fc1_rows = ffn_hidden_size * (1 + self._activation.gated)
        self._add_gemm(hidden_size, [("fc1_", fc1_rows)], init_method, "column")
        self._add_gemm(ffn_hidden_size, [("fc2_", hidden_size)], output_layer_init_method, "row")
        self._finish()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("activation", "activation_params") and self._gemms:
            wanted = vars(self) | {name: value}
            changed = activation_of(wanted["activation"], wanted["activation_params"])
            if changed.gated != self._activation.gated:
                raise ValueError(f"fc1 was built for {self.activation}, and does not fit {value}")
            self._activation = changed
        super().__setattr__(name, value)

    def forward(self, inp: torch.Tensor, is_first_microbatch: bool | None = None) -> Any:
        """Return ``y``, then fc2's bias and the norm's output if they were asked for."""
        return self._returned(self._run(inp, is_first_microbatch))

    def extra_repr(self) -> str:
        sizes = ", ".join(str(gemm.in_features) for gemm, _ in self._gemms)
        return f"{sizes}, normalization={self.normalization!r}, activation={self.activation!r}"
