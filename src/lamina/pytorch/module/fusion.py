"""When a container may fuse work into a child instead of calling it."""

from typing import Any

from torch.nn.modules import module as torch_module


def can_fuse(module: Any, cls: Any) -> bool:
    """Whether ``module`` is exactly a ``cls`` whose call no hook or wrapper sees."""
    return type(module) is cls and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._has_any_global_hook()
        or "forward" in module.__dict__
    )
