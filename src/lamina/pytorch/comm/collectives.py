"""``torch.distributed`` for operators' bodies: any type travels, and fake tensors only get shapes.

Transfers start after the work on the current stream, and return a :class:`Pending` at once.
"""

import json
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from lamina.common import env
from lamina.pytorch.runtime import replay

# PyTorch 2.13 renamed these two.
_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_SCATTER = "reduce_scatter_single" if _GATHER == "all_gather_single" else "reduce_scatter_tensor"


class Pending(NamedTuple):
    """A result that is on its way."""

    result: Any
    works: Sequence[Any] = ()
    """Each has a ``wait``. A Work also keeps its tensors alive."""
    then: Callable[[Any], Any] | None = None

    def wait(self) -> Any:
        """The result, which the current stream may now use. Call this once."""
        for work in self.works:
            work.wait()
        return self.result if self.then is None else self.then(self.result)


class Group(NamedTuple):
    """A process group by name, which is how it passes through a compiled graph."""

    name: str
    size: int
    rank: int

    @classmethod
    def of(cls, argument: str, group: Any) -> "Group":
        """The group of ``group``, which the user passed as ``argument``."""
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"{argument} is {group!r}; it must be a process group with this rank")
        return cls(group.group_name, group.size(), group.rank())

    @property
    def process_group(self) -> Any:
        """The process group, whose transfers no launch list can repeat."""
        replay.cancel()
        return dist.distributed_c10d._resolve_process_group(self.name)  # type: ignore[arg-type]

    def timeout(self, device: torch.device) -> timedelta | None:
        """How long the group waits for a rank on ``device``; ``None`` if it has no limit."""
        options = getattr(self.process_group._get_backend(device), "options", None)
        return None if options is None else options._timeout

    def gather(self, shard: Tensor) -> Pending:
        """Every rank's ``shard``, joined along dimension 0."""
        whole = shard.new_empty((self.size * shard.shape[0], *shard.shape[1:]))
        if not travels(shard):
            return Pending(whole)
        work = getattr(dist, _GATHER)(
            _bytes(whole), _bytes(shard), self.process_group, async_op=True
        )
        return Pending(whole, [work])

    def scatter(self, partial: Tensor) -> Pending:
        """This rank's share of dimension 0 of the sum of every rank's ``partial``."""
        shard = partial.new_empty((partial.shape[0] // self.size, *partial.shape[1:]))
        if not travels(partial):
            return Pending(shard)
        scatter = getattr(dist, _SCATTER)
        work = scatter(shard, partial.contiguous(), group=self.process_group, async_op=True)
        return Pending(shard, [work])

    def reduce(self, tensor: Tensor, operation: str = "SUM") -> Pending:
        """Reduce a contiguous tensor in place."""
        if not travels(tensor):
            return Pending(tensor)
        how = getattr(dist.ReduceOp, operation)
        return Pending(tensor, [dist.all_reduce(tensor, how, self.process_group, async_op=True)])

    def trade(self, parts: Tensor) -> Pending:
        """Send ``parts[n]`` to rank ``n``; entry ``n`` of the result comes from that rank."""
        traded = parts.new_empty(parts.shape)
        if not travels(parts):
            return Pending(traded)
        work = dist.all_to_all_single(
            _bytes(traded), _bytes(parts), group=self.process_group, async_op=True
        )
        return Pending(traded, [work])

    def shift(self, sent: Tensor, to: int, received: Tensor, source: int) -> Pending:
        """Send to one rank while the contiguous ``received`` is filled by another."""
        if not travels(sent):
            return Pending(received)
        group, outgoing, incoming = self.process_group, _bytes(sent), _bytes(received)
        staged = sent.is_cuda and group._get_backend(sent.device).name() == "gloo"
        if staged:  # Gloo's send and receive take only host memory
            outgoing, incoming = outgoing.cpu(), torch.empty_like(incoming, device="cpu")
        works = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, outgoing, group=group, group_peer=to),
                dist.P2POp(dist.irecv, incoming, group=group, group_peer=source),
            ]
        )

        def finish(tensors: tuple[Tensor, Tensor]) -> Tensor:
            if staged:
                _bytes(received).copy_(tensors[1])
            return received

        return Pending((outgoing, incoming), works, finish)

    def check_same_shape(self, name: str, tensor: Tensor) -> None:
        """Raise on every rank if their tensors differ in shape, which would hang a collective.

        On a GPU this makes the host wait, so there it is done only under ``NVTE_DEBUG``.
        """
        if not may_inspect(tensor):
            return
        own = torch.tensor([[tensor.shape[0], tensor.numel()]], device=tensor.device)
        rows, counts = self.gather(own).wait().t().tolist()
        if len(set(rows)) > 1 or len(set(counts)) > 1:
            raise ValueError(
                f"{name} has sizes {rows} along dimension 0 and {counts} elements on the "
                f"{self.size} ranks; pad it so that every rank has the same shape"
            )


def travels(tensor: Tensor) -> bool:
    """Whether ``tensor`` has any bytes to send."""
    return not (isinstance(tensor, FakeTensor) or tensor.is_meta) and tensor.numel() > 0


def may_inspect(tensor: Tensor) -> bool:
    """Whether values on the device of ``tensor`` may be read in order to check a call."""
    if isinstance(tensor, FakeTensor) or not tensor.is_cuda:
        return tensor.is_cpu and not isinstance(tensor, FakeTensor)
    return env.flag("NVTE_DEBUG", False) and not torch.cuda.is_current_stream_capturing()


def gather_records(record: Any, process_group: Any) -> list[Any]:
    """Every rank's ``record``, sent as JSON, since PyTorch's object collectives unpickle."""
    group = Group.of("group", process_group)
    on_host = torch.device("cpu") in process_group._device_types
    text = json.dumps(record, default=repr).encode()
    device = "cpu" if on_host else "cuda"
    longest = int(group.reduce(torch.tensor([len(text)], device=device), "MAX").wait())
    own = torch.tensor([list(text.ljust(longest))], dtype=torch.uint8, device=device)
    return [json.loads(bytes(row)) for row in group.gather(own).wait().tolist()]


def _bytes(tensor: Tensor) -> Tensor:
    """Gloo knows no FP8 type."""
    return tensor.contiguous().view(-1).view(torch.uint8)
