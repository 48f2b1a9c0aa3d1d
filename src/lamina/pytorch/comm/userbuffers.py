"""``initialize_ub`` and ``destroy_ub``: the process-wide set-up of communication overlap."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lamina.common.errors import check_choice, check_count, refuse_unbuilt
from lamina.planning.overlap_settings import check_agreement, read_splits
from lamina.pytorch.comm.collectives import Group, gather_records
from lamina.pytorch.comm.links import CollectiveLink, Link
from lamina.pytorch.comm.symmetric import SymmetricBuffers, share_buffers

_REFUSALS = {
    kind.__name__: kind for kind in (ValueError, TypeError, NotImplementedError, RuntimeError)
}


class UserBufferQuantizationMode(enum.Enum):
    """The precision to which an entry of ``ub_cfgs`` applies."""

    NONE = "none"
    FP8 = "fp8"


class Overlap(NamedTuple):
    """What ``initialize_ub`` set up."""

    tp_size: int
    splits: Sequence[Mapping[str, int]]
    """The chunks of each GEMM, without FP8 and with it."""
    buffers: SymmetricBuffers | None
    groups: Sequence[Any]

    def link(self, group: Group, like: Tensor, shard_bytes: int) -> Link:
        """The best link for shards of this size on the device of ``like``."""
        if self.buffers is not None and like.device == self.buffers.device:
            peers = self.buffers.link(group)
            if peers is not None and shard_bytes <= peers.capacity:
                return peers
        return CollectiveLink(group)


class _Process:
    overlap: Overlap | None = None


_process = _Process()


def current_overlap(tp_size: int) -> Overlap:
    """The set-up for a module that has an overlap flag and ``tp_size`` ranks."""
    overlap = _process.overlap
    if overlap is None:
        raise RuntimeError("the ub_* overlap flags need initialize_ub(shape, tp_size) first")
    if overlap.tp_size != tp_size:
        raise ValueError(
            f"the module has tp_size {tp_size} and initialize_ub got {overlap.tp_size}; "
            "they must be equal"
        )
    return overlap


def initialize_ub(
    shape: Sequence[int],
    tp_size: int,
    use_fp8: bool = False,
    quantization_modes: Sequence[UserBufferQuantizationMode] | None = None,
    dtype: torch.dtype = torch.bfloat16,
    ub_cfgs: Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None = None,
    bootstrap_backend: str | None = None,
    with_cublasmp: bool = False,
) -> None:
    """Prepare the ``ub_*`` flags. Every rank calls this alike, before it builds its modules.

    :param shape: ``[tokens, hidden]`` for the whole sequence. With ``dtype`` it sizes the symmetric
        memory; larger inputs go through the process group instead.
    :param tp_size: Tensor-parallel groups are runs of this many consecutive ranks.
    :param use_fp8: Short for one of ``quantization_modes``.
    :param quantization_modes: The precisions that ``ub_cfgs`` describes.
    :param ub_cfgs: Options by GEMM, such as ``{"fc2_fprop": {"num_splits": 8}}``; or a list with
        one such dict for each mode.
    :param bootstrap_backend: ``"mpi"``, ``"gloo"`` or ``"nccl"``, for the set-up; by default the
        first that PyTorch has.
    :param with_cublasmp: Not supported.
    """
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("initialize_ub needs torch.distributed.init_process_group first")
    settings: dict[str, Any] = {}
    try:
        if _process.overlap is not None:
            raise RuntimeError("it was already called; call destroy_ub first")
        refuse_unbuilt(with_cublasmp=with_cublasmp)
        settings |= _read_sizes(shape, tp_size, dtype)
        settings |= _read_modes(use_fp8, quantization_modes, ub_cfgs, tp_size)
        settings["bootstrap_backend"] = _choose_backend(bootstrap_backend)
    except tuple(_REFUSALS.values()) as error:
        settings = {"refusal": [type(error).__name__, str(error)]}
    _compare(settings)
    backend, (tokens, hidden) = settings["bootstrap_backend"], settings["shape"]
    world = Group.of("group", dist.group.WORLD)
    timeout = world.timeout(world.process_group._device_types[0])
    bootstrap = dist.new_group(timeout=timeout, backend=backend)
    group, _ = dist.new_subgroups(int(tp_size), timeout=timeout, backend=backend)
    capacity = tokens // tp_size * hidden * dtype.itemsize
    buffers = share_buffers(bootstrap, Group.of("group", group), capacity)
    _process.overlap = Overlap(int(tp_size), settings["ub_cfgs"], buffers, (group, bootstrap))


def destroy_ub() -> None:
    """Free what :func:`initialize_ub` made, if anything. Every rank calls this."""
    overlap, _process.overlap = _process.overlap, None
    if overlap is None:
        return
    if overlap.buffers is not None:
        overlap.buffers.free()
    for group in overlap.groups:
        if group in dist.distributed_c10d._world.pg_map:  # the user may have destroyed them all
            dist.destroy_process_group(group)


def _compare(settings: dict[str, Any]) -> None:
    """Raise on every rank if any was refused, or differs. The default group needs no setting."""
    everyone = gather_records(settings, dist.group.WORLD)
    for rank, theirs in enumerate(everyone):
        if "refusal" in theirs:
            kind, message = theirs["refusal"]
            raise _REFUSALS[kind](f"initialize_ub on rank {rank}: {message}")
    check_agreement(everyone)


def _read_sizes(shape: Any, tp_size: int, dtype: torch.dtype) -> dict[str, Any]:
    if not isinstance(shape, Sequence) or len(shape) != 2:
        raise ValueError(f"shape is {shape!r}; it must be [tokens, hidden]")
    for size in shape:
        check_count("a size in shape", size)
    check_count("tp_size", tp_size)
    if dist.get_world_size() % tp_size:
        raise ValueError(f"tp_size is {tp_size}; it must divide the {dist.get_world_size()} ranks")
    if shape[0] % tp_size:
        raise ValueError(f"shape is {list(shape)}; tp_size, {tp_size}, must divide its tokens")
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype is {dtype!r}; it must be a torch.dtype")
    return {"shape": [int(size) for size in shape], "tp_size": int(tp_size), "dtype": str(dtype)}


def _read_modes(use_fp8: bool, modes: Any, ub_cfgs: Any, tp_size: int) -> dict[str, Any]:
    kinds = list(UserBufferQuantizationMode)
    modes = [kinds[bool(use_fp8)]] if modes is None else modes
    if not (isinstance(modes, list | tuple) and modes and all(mode in kinds for mode in modes)):
        raise TypeError(f"quantization_modes is {modes!r}; it must be a list drawn from {kinds}")
    configs = ub_cfgs if isinstance(ub_cfgs, list | tuple) else [ub_cfgs] * len(modes)
    if len(configs) != len(modes):
        raise ValueError(
            f"ub_cfgs has {len(configs)} entries; it needs one for each of the {len(modes)} "
            "quantization_modes"
        )
    splits = {mode: read_splits(c, tp_size) for mode, c in zip(modes, configs, strict=True)}
    return {
        "quantization_modes (or use_fp8)": [mode.value for mode in modes],
        "ub_cfgs": [splits.get(kind, splits[modes[0]]) for kind in kinds],
        "ub_cfgs as given": [
            sorted((name, sorted(options.items())) for name, options in (config or {}).items())
            for config in configs
        ],
    }


def _choose_backend(name: str | None) -> str:
    built = {
        "mpi": dist.is_mpi_available(),
        "gloo": dist.is_gloo_available(),
        "nccl": dist.is_nccl_available() and torch.cuda.is_available(),
    }
    if name is None:
        return next(backend for backend, present in built.items() if present)
    check_choice("bootstrap_backend", name, built)
    if not built[name]:
        usable = [backend for backend, present in built.items() if present]
        raise ValueError(
            f"bootstrap_backend is {name!r}, which cannot run here; use one of {usable}"
        )
    return str(name)
