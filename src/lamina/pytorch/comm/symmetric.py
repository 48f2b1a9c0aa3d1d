"""A buffer on every GPU of a group that all of them can address."""

import logging
import socket
import warnings
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from lamina.common import env
from lamina.kernels.spec import round_up
from lamina.planning.overlap_settings import places
from lamina.pytorch.comm.collectives import Group, gather_records
from lamina.pytorch.comm.links import PeerLink

_LOGGER = logging.getLogger("lamina")


class SymmetricBuffers:
    """The memory behind a :class:`PeerLink`, for shards of up to ``capacity`` bytes."""

    def __init__(self, group: Group, capacity: int) -> None:
        from torch.distributed import _symmetric_memory as symmetric

        self.group, self.device = group, torch.device("cuda", torch.cuda.current_device())
        # Unlike symmetric.empty, a pool goes through the caching allocator and its statistics.
        allocator = symmetric.get_mempool_allocator(self.device)
        self._pool: Any = torch.cuda.MemPool(allocator, no_split=True)
        with torch.cuda.use_mem_pool(self._pool), torch.inference_mode(False):
            count = (group.size + 1) * round_up(capacity, 256)
            self._bytes: Any = torch.empty(count, dtype=torch.uint8, device=self.device)
        self._handle: Any = None
        self._buffers: list[torch.Tensor] = []
        self._links: dict[Group, PeerLink | None] = {}

    def connect(self) -> None:
        """Map the other ranks' buffers. Every rank of the group calls this."""
        from torch.distributed import _symmetric_memory as symmetric

        self._handle = symmetric.rendezvous(self._bytes, self.group.process_group)
        self._buffers = [
            self._handle.get_buffer(rank, self._bytes.shape, torch.uint8)
            for rank in range(self.group.size)
        ]
        self._stream = torch.cuda.Stream(self.device, priority=-1)

    def link(self, group: Group) -> PeerLink | None:
        """The link for a module's group; ``None`` unless that has this group's ranks."""
        if group not in self._links:
            self._links[group], ranks = None, dist.get_process_group_ranks
            if ranks(group.process_group) == ranks(self.group.process_group):
                timeout = group.timeout(self.device) or timedelta()  # 0 is no limit
                barrier = partial(self._handle.barrier, 0, int(timeout.total_seconds() * 1000))
                self._links[group] = PeerLink(group, self._buffers, barrier, self._stream)
        return self._links[group]

    def free(self) -> None:
        """Give the memory back to the driver."""
        torch.cuda.synchronize(self.device)
        self._links, self._buffers = {}, []
        self._handle = self._bytes = None
        self._pool = None  # last: a pool frees only the blocks that are no longer in use


def share_buffers(bootstrap: Any, group: Group, capacity: int) -> SymmetricBuffers | None:
    """Buffers for a group of consecutive ranks, if all its GPUs reach each other.

    Every rank of ``bootstrap``, which is the world, calls this.
    """
    gpus = [
        str(torch.cuda.get_device_properties(index).uuid)
        for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    ]
    own = gpus[torch.cuda.current_device()] if gpus else None
    hosts, used = zip(*gather_records([socket.gethostname(), own], bootstrap), strict=True)
    everyone, first = places(hosts), bootstrap.rank() - group.rank
    nodes = {place.node_rank for place in everyone[first : first + group.size]}
    obstacle = _obstacle(len(nodes), gpus, used[first : first + group.size])
    obstacle = next(filter(None, gather_records(obstacle, group.process_group)), "")
    route = f"collectives, as {obstacle}" if obstacle else "symmetric memory"
    _LOGGER.info("%s overlaps through %s", everyone[bootstrap.rank()], route)
    if obstacle:
        return None
    buffers = None
    for allocate in (True, False):  # a rank that could not allocate would never come to connect
        failure = ""
        try:
            if allocate:
                buffers = SymmetricBuffers(group, capacity)
            elif buffers is not None:
                buffers.connect()
        except RuntimeError as error:
            failure = repr(error)
        if failure := next(filter(None, gather_records(failure, group.process_group)), ""):
            warnings.warn(
                f"Overlap uses collectives: symmetric memory gave {failure}", stacklevel=3
            )
            if buffers is not None:
                buffers.free()
            return None
    return buffers


def _obstacle(nodes: int, visible: list[str], used: tuple[str | None, ...]) -> str:
    """Why this rank cannot address the GPUs that its group ``used``; empty if it can."""
    if len(used) == 1:
        return "the group has one rank"
    if nodes > 1:
        return "the group spans several nodes"
    if not all(gpu in visible for gpu in used):
        return "a rank has no GPU, or cannot see another's"
    if len(set(used)) < len(used) and not env.flag(
        "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", False
    ):
        return "ranks share a GPU"
    own = torch.cuda.current_device()
    others = {visible.index(gpu) for gpu in used if gpu is not None} - {own}
    if not all(torch.cuda.can_device_access_peer(own, other) for other in others):
        return "its GPUs have no peer access"
    return ""
