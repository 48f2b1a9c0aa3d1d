"""What Megatron-Core's subclasses of the layers count on."""

from functools import wraps
from typing import Any

import torch

from lamina.common.errors import refuse_unbuilt
from lamina.pytorch import DotProductAttention
from lamina.pytorch.module.gemm_module import GemmModule
from lamina.pytorch.quantization.delayed import extra_state
from lamina.pytorch.quantization.delayed.state import FORWARD_SLOTS, SLOTS
from transformer_engine.pytorch import graph


def _adapt(cls: Any) -> None:
    if not cls.__module__.startswith("megatron."):
        return
    # It sums the marked gradients itself, and lends these parameters to code that would not.
    cls._trainer_sums = True
    cls.disable_parameter_transpose_cache = property(_casts_always, _set_casts_always)
    cls.__init__ = _refusing(_with_whole_weights(cls.__init__), batch_invariant_mode=True)
    cls.__setattr__ = _with_quick_flag(cls.__setattr__)
    if hasattr(cls, "_split_extra_state"):  # its own versions unpickle
        cls._split_extra_state, cls._load_from_state_dict = _split_experts, _load_experts
        cls.__init__ = _refusing(
            cls.__init__, moe_paged_stash=True, moe_virtual_expert_load_balance=True
        )


def _adapt_attention(cls: Any) -> None:
    if cls.__module__.startswith("megatron."):
        cls.__init__ = _refusing(cls.__init__, attention_cp_layout="contiguous")


def _refusing(init: Any, **settings: Any) -> Any:
    """Its config's ``settings`` that would do nothing, or fail later without naming themselves."""

    @wraps(init)
    def checked(self: Any, *args: Any, **kwargs: Any) -> None:
        config = kwargs.get("config", args[0] if args else None)
        for name, value in settings.items():
            refuse_unbuilt(**{f"{name}={value!r}": getattr(config, name, None) == value})
        init(self, *args, **kwargs)

    return checked


def _with_whole_weights(init: Any) -> Any:
    """Under GTP, its constructors leave shards that a layer would have to gather."""

    @wraps(init)
    def checked(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        sharded = any(getattr(p, "is_distributed_weight", False) for p in self.parameters())
        refuse_unbuilt(**{"distributed_weight, which GTP weight sharding needs": sharded})

    return checked


def _with_quick_flag(assign: Any) -> Any:
    """It sets ``is_first_microbatch`` at every call, and a module's assignments are slow."""

    @wraps(assign)
    def quick(self: Any, name: str, value: Any) -> None:
        if name != "is_first_microbatch" or getattr(self, name, "") is not value:
            assign(self, name, value)

    return quick


def _casts_always(self: Any) -> bool:
    """Whether to pass no ``is_first_microbatch``. A graph that it captures itself serves every
    micro-batch, so it must cast the weights and add to ``main_grad`` each time."""
    return graph.OWN_CAPTURE.is_set() or vars(self)["disable_parameter_transpose_cache"]


def _set_casts_always(self: Any, value: bool) -> None:
    vars(self)["disable_parameter_transpose_cache"] = value


def _slots(experts: int) -> torch.Tensor:
    """``[experts, SLOTS]``: where each expert's scales lie among the module's."""
    parts = torch.arange(SLOTS * experts).tensor_split([FORWARD_SLOTS * experts])
    return torch.cat([part.view(experts, -1) for part in parts], 1)


def _split_experts(self: Any, entry: torch.Tensor) -> list[torch.Tensor]:
    """An entry for each expert, so that a checkpoint loads with any split of the experts."""
    if (whole := extra_state.decode(entry, SLOTS * self.num_gemms)) is None:
        return [extra_state.encode(None)] * self.num_gemms
    return [
        extra_state.encode(whole._replace(scales=whole.scales[own], history=whole.history[:, own]))
        for own in _slots(self.num_gemms)
    ]


def _load_experts(self: Any, state_dict: Any, prefix: str, *rest: Any) -> None:
    key = prefix + "_extra_state"
    others = [f"{key}{expert}" for expert in range(1, self.num_gemms)]
    if others and all(name in state_dict for name in (key, *others)):
        parts: Any = [extra_state.decode(state_dict.pop(name), SLOTS) for name in (key, *others)]
        if None not in parts:
            order = _slots(self.num_gemms).flatten().argsort()
            scales = torch.cat([part.scales for part in parts])[order]
            history = torch.cat([part.history for part in parts], 1)[:, order]
            state_dict[key] = extra_state.encode(parts[0]._replace(scales=scales, history=history))
    GemmModule._load_from_state_dict(self, state_dict, prefix, *rest)


GemmModule.__init_subclass__ = classmethod(_adapt)  # type: ignore[assignment, method-assign]
DotProductAttention.__init_subclass__ = classmethod(_adapt_attention)  # type: ignore[assignment, method-assign]
