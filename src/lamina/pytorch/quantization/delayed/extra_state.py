"""The bytes of an ``_extra_state`` entry, as docs/checkpoints.md lays them out. Nothing unpickles.

A record about the weights comes first, and one of delayed scales second. Either may be absent.
"""

import io
import struct
import warnings
from typing import NamedTuple

import numpy as np
import torch

from lamina.common.formats import FP8_MAX

_HEADER = struct.Struct("<4sIIIf")
_WEIGHTS = struct.Struct("<8s4I")
_MAGIC, _VERSION, _WEIGHTS_1 = b"LMNA", 1, b"LMNW\1\0\0\0"
_PICKLE = b"\x80"
_PICKLED_HISTORY = object()


class Snapshot(NamedTuple):
    """The fields of a ``ScaleState`` that are stored."""

    scales: torch.Tensor
    history: torch.Tensor
    gradient_max: float


class Weights(NamedTuple):
    """What the values of a module's weights do not say about them."""

    masters: int = 0
    """1 if they are the master copies of quantized weights."""
    rank: int = 0
    ranks: int = 1
    """Which tensor-parallel shard they are, and of how many."""
    peer: int = 0
    """The global rank that has the next shard."""


_PLAIN = Weights()


def encode(snapshot: Snapshot | None, weights: Weights = _PLAIN) -> torch.Tensor:
    """A 1-D CPU tensor of bytes, which is empty if there is nothing to say."""
    data = b"" if weights == _PLAIN else _WEIGHTS.pack(_WEIGHTS_1, *weights)
    if snapshot is not None:
        scales, history, gradient_max = snapshot
        data += _HEADER.pack(_MAGIC, _VERSION, len(scales), len(history), gradient_max)
        data += torch.cat([scales[None], history]).cpu().numpy().astype("<f4").tobytes()
    return torch.tensor(np.frombuffer(data, np.uint8), device="cpu")


def weights_of(entry: object) -> Weights | None:
    """What ``entry`` says about the weights; ``None`` if :func:`encode` cannot have made it."""
    if type(entry) is not torch.Tensor or entry.dtype != torch.uint8 or entry.dim() != 1:
        return None
    head = bytes(entry[: _WEIGHTS.size].tolist())
    if len(head) == _WEIGHTS.size and head.startswith(_WEIGHTS_1):
        return Weights(*_WEIGHTS.unpack(head)[1:])
    return _PLAIN if not head or head.startswith(_MAGIC) else None


def check(entry: object, slots: int, name: str) -> bool:
    """Whether :func:`decode` would find scales. Raises if it would."""
    return isinstance(_parse(entry, slots, name), Snapshot)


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
    if type(entry).__name__ == "_EXTRA_STATE":  # set_model_state_dict's stand-in for a missing key
        return None
    if isinstance(entry, io.BytesIO):
        return _PICKLED_HISTORY
    if not isinstance(entry, torch.Tensor) or entry.dtype != torch.uint8:
        found = getattr(entry, "dtype", type(entry).__name__)
        raise TypeError(f"{name} is {found}; it must be a uint8 tensor, or be left out")
    data = entry.cpu().numpy().tobytes()
    if data.startswith(_PICKLE):
        return _PICKLED_HISTORY if b"amax_history" in data else None
    if data.startswith(_WEIGHTS_1) and len(data) >= _WEIGHTS.size:
        data = data[_WEIGHTS.size :]
        if not data:
            return None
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
