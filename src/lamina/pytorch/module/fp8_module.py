"""A module's FP8 state: its delayed scales, their place in a checkpoint, and its cast weights."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from lamina.pytorch.linear.weight_cache import Options, quantize_weight
from lamina.pytorch.module.quantized_weights import WeightHolder
from lamina.pytorch.quantization.delayed import extra_state as storage
from lamina.pytorch.quantization.delayed.state import SLOTS, ScaleState
from lamina.pytorch.runtime.autocast_state import SETTINGS, traits


class Fp8Module(WeightHolder):
    """Keeps the FP8 state of ``gemms`` GEMMs. The other arguments are ``ParameterModule``'s."""

    def __init__(self, gemms: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._scale_state = ScaleState(gemms)
        self._weight_cache: tuple[tuple[Any, ...], list[Sequence[Any]]] | None = None

    @property
    def fp8(self) -> bool:
        """Whether the last eager call ran in FP8."""
        return traits(self._scale_state.key)[0]

    @property
    def fp8_calibration(self) -> bool:
        """Whether the last eager call only recorded amax."""
        return traits(self._scale_state.key) == (False, True)

    @property
    def fp8_meta(self) -> dict[str, Any]:
        """The last recipe, and copies of the delayed scales that the next step will use."""
        state = self._scale_state
        meta: dict[str, Any] = {"recipe": SETTINGS[state.key].recipe, "num_gemms": state.gemms}
        if (snapshot := state.snapshot()) is not None:
            for name, (scale, history, _) in zip(
                ("fwd", "bwd"), state.slots(*snapshot[:2]), strict=True
            ):
                meta[f"scaling_{name}"] = SimpleNamespace(scale=scale, amax_history=history)
        return {**meta, "fp8_checkpoint": snapshot is not None}

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initialise the parameters; those on the meta device get memory on the default device."""
        super().reset_parameters(defer_init)
        self._weight_cache = None

    def get_extra_state(self) -> torch.Tensor:
        """The delayed scales and their history; no bytes if there are none."""
        snapshot = self._scale_state.snapshot()
        return super().get_extra_state() if snapshot is None else storage.encode(snapshot)

    def set_extra_state(self, state: Any) -> None:
        """Restore what :meth:`get_extra_state` gave."""
        if (snapshot := storage.decode(state, SLOTS * self._scale_state.gemms)) is not None:
            self._scale_state.restore(snapshot)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        name = prefix + "_extra_state"
        slots = SLOTS * self._scale_state.gemms
        storage.check(state_dict.get(name), slots, name)  # before any change
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._weight_cache = None

    def _cached(
        self,
        weights: list[torch.Tensor],
        key: str,
        dtype: torch.dtype,
        handle: Any,
        scales: Any,
        renew: bool,
        stacked: bool = False,
    ) -> list[Any]:
        """The weights in FP8, cast again if ``renew`` is set or the kept ones do not fit.

        With ``stacked`` there is one entry, for all of them.
        """
        inference = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
        valid_for = (key, dtype, weights[0].device, inference, stacked)
        if renew or self._weight_cache is None or self._weight_cache[0] != valid_for:
            detached = [weight.detach() for weight in weights]
            self._weight_cache = (
                valid_for,
                [
                    quantize_weight(Options(key, dtype, n, stacked), *group, handle, scales)
                    for n, group in enumerate([detached] if stacked else [[w] for w in detached])
                ],
            )
        return self._weight_cache[1]
