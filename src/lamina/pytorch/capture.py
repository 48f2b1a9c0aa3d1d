"""CUDA graphs of calls and their backward passes, which share one pool of memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from lamina.pytorch.linear.weight_grad import Backlog, proxies_behind
from lamina.pytorch.runtime.rng import GraphStreams

_FLAG = "grad_added_to_main_grad"


class Graph(NamedTuple):
    """A graph, and its place in the order of its pool's captures."""

    cuda: torch.cuda.CUDAGraph
    position: int


class Pool:
    """Memory that the allocator hands from graph to graph in the order of their capture.

    What one graph leaves there for another is safe from the graphs that were captured between the
    two, and from no others. A *claim* tells whether any of those has been replayed since.
    """

    def __init__(self, device: torch.device) -> None:
        self.handle, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self.random, self.graphs = GraphStreams(), 0
        self._claims: dict[object, range] = {}

    @contextmanager
    def capture(self) -> Iterator[Graph]:
        """Capture the block."""
        graph = Graph(torch.cuda.CUDAGraph(), self.graphs)
        self.graphs += 1
        for generator in self.random.values():
            graph.cuda.register_generator_state(generator)
        with torch.cuda.graph(graph.cuda, self.handle, self.stream):
            yield graph

    def replay(self, graph: Graph) -> None:
        """Run ``graph``, which voids the claims whose memory it may use."""
        self._claims = {c: safe for c, safe in self._claims.items() if graph.position in safe}
        self.random.replay(graph.cuda)

    def claim(self, graph: Graph, until: int) -> object:
        """A claim on what ``graph`` just left, and was kept until there were so many graphs."""
        claim = object()
        self._claims[claim] = range(graph.position + 1, until)
        return claim

    def holds(self, claim: object) -> bool:
        """Whether the claimed memory is intact."""
        return claim in self._claims

    def drop(self, claim: object) -> None:
        """The claimed memory has been used up."""
        del self._claims[claim]


def _borrowed(tensor: Tensor) -> Tensor:
    """A tensor at the same address that does not keep later captures from reusing it."""
    if type(tensor) is not Tensor or not tensor.is_cuda:
        return tensor.detach()
    storage, construct = tensor.untyped_storage(), torch._C._construct_storage_from_data_pointer
    memory: Any = construct(storage.data_ptr(), tensor.device, storage.nbytes())
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.detach().new_empty(0).set_(memory, *layout)


@contextmanager
def main_grad_flags(parameters: Sequence[Any]) -> Iterator[list[int]]:
    """Leave ``grad_added_to_main_grad`` as it is, and list where the block set it."""
    before = {n: getattr(p, _FLAG) for n, p in enumerate(parameters) if hasattr(p, _FLAG)}
    raised: list[int] = []
    for n in before:
        setattr(parameters[n], _FLAG, False)
    try:
        yield raised
    finally:
        raised += [n for n in before if getattr(parameters[n], _FLAG)]
        for n, flag in before.items():
            setattr(parameters[n], _FLAG, flag)


class _Gradients:
    """A graph of ``compute()``, which gives a gradient or ``None`` for each of ``leaves``."""

    def __init__(self, pool: Pool, leaves: Sequence[Any], compute: Callable[[], Any]) -> None:
        with main_grad_flags(leaves) as raised, pool.capture() as self.graph:
            grads = compute()
        self.pool, self._flagged = pool, [leaves[n] for n in raised]
        self._grads = [None if grad is None else _borrowed(grad) for grad in grads]
        self._receipts = {n for n in raised if not getattr(leaves[n], "zero_out_wgrad", False)}
        """These only make a trainer's hooks fire, so their values need no copy."""

    def replay(self) -> list[Tensor | None]:
        self.pool.replay(self.graph)
        for parameter in self._flagged:
            setattr(parameter, _FLAG, True)
        real = [g for n, g in enumerate(self._grads) if g is not None and n not in self._receipts]
        copies = iter(torch._foreach_mul(real, 1) if real else ())  # one launch for all
        return [
            None
            if grad is None
            else torch.empty_like(grad)
            if n in self._receipts
            else next(copies)
            for n, grad in enumerate(self._grads)
        ]


class Capture:
    """Graphs of ``run(inputs)``, on tensors like ``samples`` and on ``parameters`` in place.

    Forward is captured at once. :meth:`capture_backward`, :meth:`capture_weight_grads` and
    :meth:`finish` follow in this order, with any other captures between them. Results are copies.
    """

    def __init__(
        self,
        pool: Pool,
        run: Callable[[list[Tensor]], Any],
        samples: Sequence[Tensor],
        parameters: Sequence[Tensor],
        retain: bool,
    ) -> None:
        self.pool, self.parameters, self.retain = pool, parameters, retain
        with pool.capture() as self.graph:
            inputs = [torch.empty_like(t, requires_grad=t.requires_grad) for t in samples]
            leaves, self.structure = pytree.tree_flatten(run(inputs))
        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self.differentiable = [output.requires_grad for output in outputs]
        self.constants = {n: v for n, v in enumerate(leaves) if not isinstance(v, Tensor)}
        self.inputs, self._outputs = [*map(_borrowed, inputs)], [*map(_borrowed, outputs)]
        self._autograd: Any = inputs, outputs
        self._jobs: list[tuple[Backlog, Any]] = []
        self._delayed: list[tuple[Backlog, _Gradients]] = []
        self._activations_end = self._operands_end = 0

    def capture_backward(self, backlogs: Sequence[Backlog]) -> None:
        """Capture the backward pass, which may leave weight gradients in ``backlogs``."""
        inputs, outputs = self._autograd
        leaves = [*inputs, *self.parameters]

        def compute() -> Any:
            grads = [torch.empty_like(output) for output in outputs if output.requires_grad]
            self._output_grads = [*map(_borrowed, grads)]
            return differentiate(outputs, leaves, grads, self.retain)

        self._backward = _Gradients(self.pool, leaves, compute)
        self._jobs = [(backlog, backlog.popleft()) for backlog in backlogs for _ in [*backlog]]
        if not self.retain:
            self.finish()

    def capture_weight_grads(self) -> None:
        """Capture a graph for each layer's ``backward_dw``. They may be replayed in any order."""
        for backlog, (task, jobs) in self._jobs:
            own = Backlog([(task, [*jobs])])  # the originals keep all operands until the last
            compute = partial(_weight_grads, own, self.parameters)
            self._delayed.append((backlog, _Gradients(self.pool, self.parameters, compute)))
        self._jobs, self._operands_end = [], self.pool.graphs

    def finish(self) -> None:
        """Let go of the activations. Autograd's nodes remember the capture's stream, so none of
        them may outlive it."""
        if self._autograd is not None:
            self._autograd, self._activations_end = None, self.pool.graphs

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], object]:
        """Replay forward on new inputs. Give the outputs, and the claim on the activations."""
        for static, value in zip(self.inputs, inputs, strict=True):
            static.copy_(value)
        self.pool.replay(self.graph)
        claim = self.pool.claim(self.graph, self._activations_end)
        return [output.clone() for output in self._outputs], claim

    def backward(self, grads: Sequence[Tensor], claim: object) -> list[Tensor | None]:
        """Replay backward, and give the inputs' and the parameters' gradients."""
        if not self.pool.holds(claim):
            raise RuntimeError(
                "a graphed module's activations were overwritten: follow _order, or without one "
                "run one backward after each forward; a second needs retain_graph_in_backward=True"
            )
        wanted = [grad for grad, used in zip(grads, self.differentiable, strict=True) if used]
        for static, value in zip(self._output_grads, wanted, strict=True):
            static.copy_(value)
        results = self._backward.replay()
        if not self.retain:
            self.pool.drop(claim)
        if self._delayed:
            operands = self.pool.claim(self._backward.graph, self._operands_end)
            for backlog, graph in self._delayed:
                backlog.append((-1, partial(self._replay_weight_grads, graph, operands)))
        return results

    def _replay_weight_grads(self, graph: _Gradients, claim: object) -> tuple[Any, Any]:
        if not self.pool.holds(claim):
            raise RuntimeError(
                "the operands of a graphed backward_dw were overwritten: call it where _order has "
                "its fraction, or else before the next graph is replayed"
            )
        found = [p for p in zip(self.parameters, graph.replay(), strict=True) if p[1] is not None]
        return [weight for weight, _ in found], [grad for _, grad in found]

    def rebuild(self, outputs: Sequence[Tensor]) -> Any:
        """Put replayed tensors into the structure that ``run`` returned."""
        if self.structure.is_leaf() and outputs:
            return outputs[0]
        remaining, count = iter(outputs), len(outputs) + len(self.constants)
        leaves = [
            self.constants[n] if n in self.constants else next(remaining) for n in range(count)
        ]
        return pytree.tree_unflatten(leaves, self.structure)


def _weight_grads(backlog: Backlog, parameters: Sequence[Tensor]) -> list[Tensor | None]:
    weights, grads = backlog.take_oldest()
    return differentiate(weights, parameters, grads)


def differentiate(
    outputs: Sequence[Tensor],
    leaves: Sequence[Tensor],
    output_grads: Sequence[Tensor],
    retain: bool = False,
) -> list[Tensor | None]:
    """Each leaf's gradient, or ``None``. ``output_grads`` skips outputs that take none."""
    roots = [output for output in outputs if output.requires_grad]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    if not roots:
        return [None] * len(leaves)
    wanted += proxies_behind(roots)
    grads = iter(torch.autograd.grad(roots, wanted, output_grads, retain, allow_unused=True))
    return [next(grads) if leaf.requires_grad else None for leaf in leaves]
