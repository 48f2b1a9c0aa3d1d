"""Which gradients the running backward pass wants.

``torch.autograd.grad`` and ``backward(inputs=...)`` want only some. An ``autograd.Function`` is not
told which, and must ask before it sends a gradient anywhere but to autograd.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge


def is_partial() -> bool:
    """Whether this pass, or one around it, has named the tensors whose gradients it wants."""
    return not torch.autograd._is_checkpoint_valid()


def node_of(tensor: Tensor | None) -> Any:
    """The node that takes the gradient of ``tensor``, if it has one."""
    if tensor is None or not tensor.requires_grad:
        return None
    with torch.enable_grad():
        return get_gradient_edge(tensor).node


def behind(nodes: Iterable[Any]) -> Iterator[Any]:
    """The ``nodes``, and all that their gradients flow to."""
    waiting, seen = [*nodes], {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]


def asks_for(node: Any) -> bool:
    """Whether ``node`` is in the graph of the pass, which wants a gradient that it takes."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its answer for a leaf that torch.autograd.grad was given
        return True
