"""What a device can run. Nothing here starts CUDA until it is asked about a GPU."""

from typing import NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor

from lamina.common.hardware import fp8_obstacle, kernel_obstacle
from lamina.pytorch.runtime.dry_run import DRY_RUN

DeviceLike = torch.device | str | int | None

DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


class Capabilities(NamedTuple):
    """The facts about one device that choose between code paths."""

    capability: tuple[int, int] = (0, 0)
    processors: int = 1
    no_kernels: str = "it is not a CUDA device"
    """Why Triton kernels cannot run here; empty if they can."""
    no_fp8: str = "it is not a CUDA device"
    """Why FP8 is emulated here; empty if the hardware does it."""


KNOWN: dict[torch.device, Capabilities] = {}


def capabilities(device: torch.device) -> Capabilities:
    """Describe ``device``, asking the driver only once."""
    return KNOWN.get(device) or _look_up(device)


def _look_up(device: torch.device) -> Capabilities:
    if device.type == "meta":
        return capabilities(DRY_RUN.device) if DRY_RUN.device else Capabilities()
    return KNOWN.setdefault(device, _inspect(device))


def _inspect(device: torch.device) -> Capabilities:
    if device.type != "cuda":
        return Capabilities()
    properties = torch.cuda.get_device_properties(device)
    capability = (properties.major, properties.minor)
    obstacles = kernel_obstacle(capability), fp8_obstacle(capability)
    return Capabilities(capability, properties.multi_processor_count, *obstacles)


def runs_kernels(tensor: torch.Tensor) -> bool:
    """Whether Triton kernels can read ``tensor``. Where they cannot, their references run."""
    return not (
        isinstance(tensor, FakeTensor)
        or tensor.dtype is torch.float64
        or capabilities(tensor.device).no_kernels
    )


def widen(x: torch.Tensor) -> torch.Tensor:
    """``x`` in the type that kernels compute in: float32, or float64 if it is that already."""
    return x if x.dtype == torch.float64 else x.float()


def resolve(device: DeviceLike) -> torch.device:
    """Turn a constructor's ``device`` into a real one.

    ``None`` follows ``torch.set_default_device`` and ``with torch.device(...)``, and is otherwise
    CUDA where there is one. A plain ``"cuda"``, Transformer Engine's default, gives the CPU on a
    machine without a GPU.
    """
    if device is None:
        ambient = torch.get_default_device()
        chosen = ambient.type != "cpu" or _default_device_is_set()
        device = ambient if chosen else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)


def _default_device_is_set() -> bool:
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__name__ == "DeviceContext" for mode in modes)
