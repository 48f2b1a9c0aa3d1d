"""A dry run of a whole layer, so that its later operators' kernels do not wait for the first's."""

import copy
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module

from lamina.pytorch.linear.call import LinearState
from lamina.pytorch.runtime.autocast_state import THREAD, Region
from lamina.pytorch.runtime.dry_run import dry_run, meta_like, wants_dry_run
from lamina.pytorch.runtime.inputs import autocast_dtype

_seen: set[tuple[Any, ...]] = set()


def compile_layer(layer: Any, run: Callable[..., Tensor], x: Tensor, *arguments: Any) -> None:
    """Before the first call of its width and recipe, run ``run(layer, x, *arguments)`` dry.

    That is on a copy of the layer and in a thread of its own, so no state of the caller's changes.
    """
    caller = THREAD.state
    key = layer.hidden_size, caller.region.key, torch.is_grad_enabled(), run
    if key in _seen or not wants_dry_run(x):
        return
    _seen.add(key)
    dtype, trains = autocast_dtype(x), torch.is_grad_enabled()

    def both_passes(*blanks: Any) -> None:
        with torch.set_grad_enabled(trains), torch.autocast("cuda", dtype, dtype is not None):
            output = run(_meta_copy(layer), *blanks)
        if output.requires_grad:
            output.backward(torch.empty_like(output))

    def in_thread() -> None:
        THREAD.state.region, THREAD.state.backend = Region(key[1], False, None), caller.backend
        dry_run(x.device, both_passes, x, *arguments)

    if all(map(_runs_no_user_code, layer.modules())):
        thread = threading.Thread(target=in_thread)
        thread.start()
        thread.join()


def _runs_no_user_code(module: Any) -> bool:
    """Whether that holds for a copy of ``module``, which lacks only its own hooks."""
    ours = type(module).__module__.startswith(("lamina.", "torch.nn.modules."))
    return ours and "forward" not in vars(module) and not torch_module._has_any_global_hook()


def _meta_copy(module: Any) -> Any:
    """``module`` without its values, hooks, scales and generators."""
    blank = copy.copy(module)
    fields = vars(blank)
    fields |= {name: OrderedDict() for name in fields if name.endswith(("_hooks", "_with_kwargs"))}
    for name, convert in (
        ("_parameters", meta_like),
        ("_buffers", meta_like),
        ("_modules", _meta_copy),
    ):
        fields[name] = {
            key: None if part is None else convert(part) for key, part in fields[name].items()
        }
    if "_linear_state" in fields:
        fields["_linear_state"] = LinearState(module._linear_state.scales.gemms)
    if "get_rng_state_tracker" in fields:
        fields["get_rng_state_tracker"] = None
    return blank
