"""Delayed scales as the bytes of an ``_extra_state`` entry. Nothing here unpickles.

Version 1 is little-endian: b"LMNA"; the version, the slots and the history's length as uint32; then
the gradient format's maximum, the scales and the history, row by row, as float32.
"""

import io
import struct
import warnings
from typing import NamedTuple

import numpy as np
import torch

from lamina.common.formats import FP8_MAX

_HEADER = struct.Struct("<4sIIIf")
_MAGIC, _VERSION = b"LMNA", 1
_PICKLE = b"\x80"
_PICKLED_HISTORY = object()


class Snapshot(NamedTuple):
    """The fields of a ``ScaleState`` that are stored."""

    scales: torch.Tensor
    history: torch.Tensor
    gradient_max: float


def encode(snapshot: Snapshot) -> torch.Tensor:
    """A 1-D CPU tensor of bytes."""
    scales, history, gradient_max = snapshot
    values = torch.cat([scales[None], history]).cpu().numpy().astype("<f4")
    header = _HEADER.pack(_MAGIC, _VERSION, len(scales), len(history), gradient_max)
    return torch.frombuffer(bytearray(header + values.tobytes()), dtype=torch.uint8).clone()


def check(entry: object, slots: int, name: str) -> None:
    """Raise if :func:`decode` would."""
    _parse(entry, slots, name)


def decode(entry: object, slots: int) -> Snapshot | None:
    """The scales and history in ``entry``, or ``None`` if it has none that can be read."""
    parsed = _parse(entry, slots, "_extra_state")
    if parsed is _PICKLED_HISTORY:
        warnings.warn(
            "This checkpoint's _extra_state is a pickle from Transformer Engine, which Lamina "
            "never runs: the weights were loaded, and the FP8 amax history was dropped",
            stacklevel=2,
        )
    return parsed if isinstance(parsed, Snapshot) else None


def _parse(entry: object, slots: int, name: str) -> object:
    if entry is None or (isinstance(entry, torch.Tensor) and entry.numel() == 0):
        return None
    if isinstance(entry, io.BytesIO):
        return _PICKLED_HISTORY
    if not isinstance(entry, torch.Tensor) or entry.dtype != torch.uint8:
        found = getattr(entry, "dtype", type(entry).__name__)
        raise TypeError(f"{name} is {found}; it must be a uint8 tensor, or be left out")
    data = entry.cpu().numpy().tobytes()
    if data.startswith(_PICKLE):
        return _PICKLED_HISTORY if b"amax_history" in data else None
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise ValueError(f"{name} is damaged: it is neither Lamina's nor Transformer Engine's")
    _, version, stored_slots, length, gradient_max = _HEADER.unpack_from(data)
    if version != _VERSION:
        raise ValueError(f"{name} has format version {version}; upgrade Lamina to read it")
    if stored_slots != slots:
        raise ValueError(f"{name} has {stored_slots} scales, and this module has {slots}")
    if gradient_max not in FP8_MAX.values():
        raise ValueError(f"{name} is damaged: no FP8 type has the maximum {gradient_max}")
    if length < 1 or len(data) != _HEADER.size + 4 * slots * (1 + length):
        raise ValueError(f"{name} is damaged: its {len(data)} bytes do not match its header")
    values = np.frombuffer(data, "<f4", offset=_HEADER.size).astype(np.float32).reshape(-1, slots)
    if not (np.isfinite(values[0]) & (values[0] > 0)).all():
        raise ValueError(f"{name} is damaged: its scales are not all positive and finite")
    return Snapshot(torch.from_numpy(values[0]), torch.from_numpy(values[1:]), gradient_max)
