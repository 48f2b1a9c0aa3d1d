"""The options of ``initialize_ub``, and where the ranks of a job are."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lamina.common.errors import check_choice, check_count, refuse_unbuilt

LAYERS = ("qkv", "proj", "fc1", "fc2")
_METHODS = {
    **dict.fromkeys(("qkv_fprop", "fc1_fprop", "proj_dgrad", "fc2_dgrad"), "ring_exchange"),
    **dict.fromkeys(("proj_fprop", "fc2_fprop"), "pipeline"),
    **dict.fromkeys(("qkv_dgrad", "qkv_wgrad", "fc1_dgrad", "fc1_wgrad"), "bulk"),
    **dict.fromkeys(("proj_wgrad", "fc2_wgrad"), "external"),
}
_HINTS = (
    *("is_reduce_scatter", "num_sm", "cga_size", "set_sm_margin", "aggregate", "use_ce"),
    *("fp8_buf", "comm_priority", "gemm_priority", "pipeline_rs_overlap_first_gemm"),
)
_PIPELINE_SPLITS = 4


def read_splits(ub_cfgs: Any, tp_size: int) -> dict[str, int]:
    """For each GEMM, the least number of chunks that it is cut into when it is overlapped."""
    given = {} if ub_cfgs is None else ub_cfgs
    if not isinstance(given, Mapping) or not all(isinstance(o, Mapping) for o in given.values()):
        raise TypeError(f"ub_cfgs is {ub_cfgs!r}; it must map names like 'qkv_fprop' to dicts")
    for name in given:
        check_choice("a name in ub_cfgs", name, _METHODS)
    return {name: _splits(name, given.get(name, {}), tp_size) for name in _METHODS}


def _splits(name: str, options: Mapping[str, Any], tp_size: int) -> int:
    for option in options:
        known = ("method", "num_splits", "atomic_gemm", *_HINTS)
        check_choice(f"an option of ub_cfgs[{name!r}]", option, known)
    refuse_unbuilt(atomic_gemm=options.get("atomic_gemm"))
    method = options.get("method", _METHODS[name])
    possible = ["ring_exchange", "pipeline"]
    if _METHODS[name] not in possible:
        possible += ["bulk", "external"]
    check_choice(f"ub_cfgs[{name!r}]['method']", method, possible)
    splits = options.get("num_splits", _PIPELINE_SPLITS if method == "pipeline" else tp_size)
    check_count(f"ub_cfgs[{name!r}]['num_splits']", splits)
    return int(splits)


def check_agreement(settings: Sequence[Mapping[str, Any]]) -> None:
    """Raise unless every rank's settings equal rank 0's."""
    for rank, theirs in enumerate(settings):
        for name, value in settings[0].items():
            if theirs[name] != value:
                raise ValueError(
                    f"initialize_ub got {name}={value} on rank 0 and {theirs[name]} on rank "
                    f"{rank}; every rank must pass the same"
                )


class Place(NamedTuple):
    """Where a rank runs."""

    world_rank: int
    local_rank: int
    node_rank: int


def places(hosts: Sequence[str]) -> list[Place]:
    """Each rank's place, given each rank's host name. Nodes are numbered as they first appear."""
    nodes: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        nodes.setdefault(host, []).append(rank)
    return sorted(
        Place(rank, local, node)
        for node, ranks in enumerate(nodes.values())
        for local, rank in enumerate(ranks)
    )
