"""A GEMM module's tensor parallelism: its group, its overlap flags, and the checks on a call."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from lamina.common.errors import check_choice, check_count, share
from lamina.planning.overlap_settings import LAYERS
from lamina.pytorch.comm.collectives import Group
from lamina.pytorch.comm.userbuffers import current_overlap
from lamina.pytorch.linear.tensor_parallel import Split
from lamina.pytorch.runtime.autocast_state import SETTINGS
from lamina.pytorch.runtime.operator import is_traced

_FLAGS = {
    "column": ("ub_overlap_ag", "ub_overlap_rs_dgrad", "ub_bulk_dgrad", "ub_bulk_wgrad"),
    "row": ("ub_overlap_ag", "ub_overlap_rs"),
}


def overlap_flags(arguments: Mapping[str, Any]) -> dict[str, bool]:
    """The five ``ub_*`` flags among a constructor's ``locals()``."""
    return {name: bool(arguments[name]) for names in _FLAGS.values() for name in names}


def group_size(tp_group: Any, tp_size: int) -> int:
    """The number of tensor-parallel ranks, which a group decides if there is one."""
    check_count("tp_size", tp_size)
    return tp_size if tp_group is None else Group.of("tp_group", tp_group).size


class TensorParallel:
    """``stages`` holds each GEMM's ``parallel_mode`` and ``ub_name``."""

    def __init__(
        self,
        size: int,
        sequence_parallel: bool,
        stages: Sequence[tuple[str | None, str | None]],
        flags: Mapping[str, bool],
    ) -> None:
        for mode, _ in stages:
            check_choice("parallel_mode", mode, (None, *_FLAGS))
        self.size, self.sequence = size, bool(sequence_parallel) and size > 1
        self._stages = [
            (mode, name or "", self._acting(mode, name, flags))
            for mode, name in stages
            if mode and size > 1
        ]
        self.active, self._has_mode = bool(self._stages), any(mode for mode, _ in stages)
        """Whether the module communicates, and whether it has shards if ``size`` exceeds 1."""
        self.overlaps = any(acting for _, _, acting in self._stages)
        self.gathers = self.sequence and stages[0][0] == "column"
        self._scatters = self.sequence and stages[-1][0] == "row"
        self.group: Any = None
        self.splits = ""
        """For the plan."""

    @property
    def sharded(self) -> bool:
        """Whether each rank has its own part of the weights."""
        return self._has_mode and self.size > 1

    @property
    def rank(self) -> int:
        """This shard's place. Until the group comes, it is taken to be of consecutive ranks."""
        if self.group is not None:
            return self.group.rank
        return dist.get_rank() % self.size if dist.is_initialized() else 0

    def _acting(self, mode: str, name: str | None, flags: Mapping[str, bool]) -> list[str]:
        acting = [flag for flag in _FLAGS[mode] if self.sequence and flags[flag]]
        if "ub_overlap_rs_dgrad" in acting:
            acting = [flag for flag in acting if "bulk" not in flag]
        if acting:
            current_overlap(self.size)
            check_choice(f"ub_name, which {acting[0]} needs,", name, LAYERS)
        return acting

    def features(self, mode: str | None, inputs: int, outputs: int) -> tuple[int, int]:
        """One rank's input and output features."""
        self._has_mode |= bool(mode)
        if mode == "row":
            return share("in_features", inputs, self.size), outputs
        return inputs, share("out_features", outputs, self.size) if mode else outputs

    def join(self, tp_group: Any) -> None:
        """Use this group from now on; ``None`` for none."""
        group = None if tp_group is None else Group.of("tp_group", tp_group)
        if group is not None and group.size != self.size and self._has_mode:
            raise ValueError(
                f"tp_group has {group.size} ranks, but the module was built for tp_size {self.size}"
            )
        self.group, self.splits = group, ""
        if group is not None and self._stages:
            splits = [Split(group, mode, self.sequence, *rest) for mode, *rest in self._stages]  # type: ignore[arg-type]
            self.splits = json.dumps(splits)

    def check(self, inp: torch.Tensor, recipe_key: str) -> None:
        """Check a call under the settings ``recipe_key``."""
        if self.group is None:
            raise RuntimeError(
                f"tp_size is {self.size} and there is no tp_group; pass one, or call "
                "set_tensor_parallel_group before forward"
            )
        shape, eager = inp.shape[:-1], not is_traced(inp)
        if self.overlaps and eager:
            current_overlap(self.size)
        if eager:
            self.group.check_same_shape("inp", inp)
        if not self.sequence:
            return
        if problem := _scales_problem(recipe_key, self.group.name):
            raise ValueError(problem)
        if not shape:
            raise ValueError("inp is a vector; sequence_parallel needs tokens along dimension 0")
        rows = shape[0] * self.size if self.gathers else shape[0]
        if self._scatters:
            share("under sequence_parallel, dimension 0 of inp", rows, self.size)


@torch.compiler.assume_constant_result
def _scales_problem(recipe_key: str, name: str) -> str:
    return _unshared_scales(recipe_key, Group(name, 0, 0).process_group)


@cache
def _unshared_scales(recipe_key: str, tp_group: Any) -> str:
    """Why ranks that gather each other's FP8 bytes could have different scales; or empty."""
    precision, _, amax_group = SETTINGS[recipe_key]
    if precision.rule is None or precision.input is None:
        return ""
    if not precision.rule.reduce:
        return "the recipe has reduce_amax=False; sequence_parallel needs reduce_amax=True"
    ranks, sharing = (dist.get_process_group_ranks(group) for group in (tp_group, amax_group))
    if not set(ranks) <= set(sharing):
        return (
            f"amax_reduction_group has the ranks {sharing}; with sequence_parallel it must include "
            f"those of tp_group, {ranks}"
        )
    return ""
