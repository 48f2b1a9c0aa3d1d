"""What a device can run. Nothing here starts CUDA until it is asked about a GPU."""

import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor

from lamina.common import env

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
    return KNOWN.get(device) or KNOWN.setdefault(device, _inspect(device))


def _inspect(device: torch.device) -> Capabilities:
    if device.type != "cuda":
        return Capabilities()
    properties = torch.cuda.get_device_properties(device)
    capability = (properties.major, properties.minor)
    no_fp8 = ""
    if capability < (8, 9):
        no_fp8 = "FP8 needs a GPU of compute capability 8.9 or later"
    elif env.flag("LAMINA_EMULATE_FP8", False):
        no_fp8 = "LAMINA_EMULATE_FP8 is set"
    no_kernels = triton_obstacle()
    if capability < (8, 0):
        no_kernels = "Triton needs a GPU of compute capability 8.0 or later"
    return Capabilities(capability, properties.multi_processor_count, no_kernels, no_fp8)


def triton_obstacle() -> str:
    """Why this installation cannot launch Triton kernels; empty if it can."""
    if find_spec("triton") is None:
        return "Triton is not installed"
    if not (env.text("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler: install gcc or clang, or set CC"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return "Triton needs Python's C headers: install them (python3-dev on Debian and Ubuntu)"
    return ""


def runs_kernels(tensor: torch.Tensor) -> bool:
    """Whether Triton kernels can read ``tensor``. Where they cannot, their twins run."""
    return not (
        isinstance(tensor, FakeTensor)
        or tensor.dtype is torch.float64
        or capabilities(tensor.device).no_kernels
    )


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
