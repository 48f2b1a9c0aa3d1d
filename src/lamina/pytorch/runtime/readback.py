"""Values that the host needs from a GPU's tensors, fetched once for each version of them."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lamina.pytorch.runtime.device import capabilities
from lamina.pytorch.runtime.operator import is_traced

_MOST_KNOWN = 256
_KNOWN: dict[Hashable, tuple[Any, list[weakref.ref[Tensor]], int]] = {}


def read_once(
    compute: Callable[[], Tensor], options: Hashable, *tensors: Tensor | None, reader: object = None
) -> Any:
    """``compute().tolist()``, which must follow from ``options`` and ``tensors``.

    It is ``None`` while a compiler or a CUDA graph records, since later calls bring other values.
    Collectives write without raising a version. So among several ranks, the ``reader`` that asked
    first reads again at each of its calls, for the layers after it too.
    """
    given = [t for t in tensors if t is not None]
    first = given[0]
    if is_traced(first) or first.is_meta:
        return None
    if first.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    # A CPU has no queue to wait for, and inference tensors have no version.
    if capabilities(first.device).no_kernels or True in [t.is_inference() for t in given]:
        return compute().tolist()
    key = options, *[t if t is None else (id(t), t._version, t.data_ptr()) for t in tensors]
    known = _KNOWN.get(key)
    if known is None or _reads_again(reader, known[2]) or True in [t() is None for t in known[1]]:
        if len(_KNOWN) >= _MOST_KNOWN:
            _KNOWN.clear()
        known = _KNOWN[key] = compute().tolist(), [weakref.ref(t) for t in given], id(reader)
    return known[0]


def _reads_again(reader: object, first: int) -> bool:
    asked_first = reader is not None and id(reader) == first
    return asked_first and dist.is_initialized() and dist.get_world_size() > 1


def refuse_if(
    fault: Callable[[], Tensor],
    message: str,
    options: Hashable,
    *tensors: Tensor | None,
    reader: object = None,
) -> None:
    """Raise if ``fault()`` is true. Where the host cannot know, the device asserts."""
    found = read_once(fault, (message, options), *tensors, reader=reader)
    if found is None:
        torch._assert_async(~fault(), message)
    elif found:
        raise ValueError(message)
