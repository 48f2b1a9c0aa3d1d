"""One call of a module and its backward, as a pair of CUDA graphs."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree


class Capture:
    """Graphs of ``run()``, which reads the tensors ``inputs`` and ``parameters`` in place."""

    def __init__(
        self,
        run: Callable[[], Any],
        inputs: Sequence[torch.Tensor],
        parameters: Sequence[torch.Tensor],
        pool: Any,
        retain: bool,
    ) -> None:
        self.inputs, self.retain = inputs, retain
        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        stream = torch.cuda.current_stream()
        gc.collect()  # a dead graph that was destroyed during the capture would spoil it
        with torch.cuda.graph(self._forward, pool, stream):
            leaves, self.structure = pytree.tree_flatten(run())
        outputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        self.differentiable = [output.requires_grad for output in outputs]
        self._output_grads = [torch.empty_like(t) for t in outputs if t.requires_grad]
        with torch.cuda.graph(self._backward, pool, stream):
            self._grads = differentiate(outputs, [*inputs, *parameters], self._output_grads, retain)
        # Autograd's nodes remember the capture's stream, so none of them may outlive it.
        self._outputs = [output.detach() for output in outputs]
        self.constants = {n: v for n, v in enumerate(leaves) if not isinstance(v, torch.Tensor)}

    def forward(self, inputs: Sequence[torch.Tensor]) -> list[Any]:
        """Replay forward on new inputs. The results are copies, which later replays leave alone."""
        for static, value in zip(self.inputs, inputs, strict=True):
            static.copy_(value)
        self._forward.replay()
        return [output.clone() for output in self._outputs]

    def backward(self, grads: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
        """Replay backward, and return copies of the inputs' and the parameters' gradients."""
        wanted = [grad for grad, used in zip(grads, self.differentiable, strict=True) if used]
        for static, value in zip(self._output_grads, wanted, strict=True):
            static.copy_(value)
        self._backward.replay()
        present = [grad for grad in self._grads if grad is not None]
        copies = iter(torch._foreach_mul(present, 1) if present else ())  # one launch for all
        return [None if grad is None else next(copies) for grad in self._grads]

    def rebuild(self, outputs: Sequence[torch.Tensor]) -> Any:
        """Put replayed tensors into the structure that ``run()`` returned."""
        if self.structure.is_leaf() and outputs:
            return outputs[0]
        remaining, count = iter(outputs), len(outputs) + len(self.constants)
        leaves = [
            self.constants[n] if n in self.constants else next(remaining) for n in range(count)
        ]
        return pytree.tree_unflatten(leaves, self.structure)


def differentiate(
    outputs: Sequence[torch.Tensor],
    leaves: Sequence[torch.Tensor],
    output_grads: Sequence[torch.Tensor],
    retain: bool = False,
) -> list[torch.Tensor | None]:
    """Each leaf's gradient, or ``None``. ``output_grads`` skips outputs that take none."""
    roots = [output for output in outputs if output.requires_grad]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    if not roots:
        return [None] * len(leaves)
    grads = iter(torch.autograd.grad(roots, wanted, output_grads, retain, allow_unused=True))
    return [next(grads) if leaf.requires_grad else None for leaf in leaves]
