"""The values of attention's sequence offsets, checked where reading them costs no wait."""

from itertools import pairwise

from torch import Tensor

from lamina.common.attention_problem import AttentionProblem
from lamina.pytorch.attention.backends.protocol import AttentionInputs
from lamina.pytorch.comm.collectives import may_inspect


def cut_offsets(problem: AttentionProblem, inputs: AttentionInputs) -> AttentionInputs:
    """Cut offsets that were sized for a larger batch than q's."""
    if inputs.cu_q is None or inputs.cu_kv is None or problem.q_format == "thd":
        return inputs
    count = inputs.q.shape[problem.q_format.index("b")] + 1
    if inputs.cu_q.shape[0] == count and inputs.cu_kv.shape[0] == count:
        return inputs
    return inputs._replace(cu_q=inputs.cu_q[:count], cu_kv=inputs.cu_kv[:count])


def checked_offsets(problem: AttentionProblem, inputs: AttentionInputs) -> AttentionInputs:
    """:func:`cut_offsets`, which first raises for bad ones on the CPU or under ``NVTE_DEBUG``."""
    cut = cut_offsets(problem, inputs)
    if may_inspect(inputs.q):
        assert inputs.cu_q is not None and inputs.cu_kv is not None
        batch, q_rows, kv_rows = cut.sizes(problem)
        _check("cu_seqlens_q", inputs.cu_q, inputs.starts_q, batch, q_rows)
        _check("cu_seqlens_kv", inputs.cu_kv, inputs.starts_kv, batch, kv_rows)
        if inputs.bias is not None and problem.q_format == "thd" and batch:
            _check_bias(inputs.bias, int(inputs.cu_q.diff().max()), int(inputs.cu_kv.diff().max()))
    return cut


def _check_bias(bias: Tensor, longest_q: int, longest_kv: int) -> None:
    if (bias.shape[2] != 1 and bias.shape[2] < longest_q) or bias.shape[3] < longest_kv:
        raise ValueError(
            f"core_attention_bias has shape {list(bias.shape)}; it must cover the longest "
            f"sequence's {longest_q} queries and {longest_kv} keys"
        )


def _check(name: str, cu: Tensor, starts: Tensor | None, batch: int, rows: int) -> None:
    totals = _ascending(name, cu)
    if totals[0] != 0:
        raise ValueError(f"{name}[0] is {totals[0]}; it must be 0")
    if totals[-1] != totals[batch]:
        raise ValueError(
            f"{name} describes {len(totals) - 1} sequences, but the batch holds {batch}; "
            "to pack several sequences into one row, use qkv_format='thd'"
        )
    lengths = [end - start for start, end in pairwise(totals)]
    rooms = [rows] * len(lengths)
    if starts is not None:
        slots = _ascending(f"{name}_padded", starts)
        slots_name = name if slots == totals else f"{name}_padded"
        if slots[-1] > rows:
            raise ValueError(f"{slots_name} ends at {slots[-1]}, but the tensor has {rows} rows")
        rooms = [end - start for start, end in pairwise(slots)]
    for number, (length, room) in enumerate(zip(lengths, rooms, strict=True)):
        if length > room:
            holder = "the tensor" if starts is None else f"its slot in {name}_padded"
            raise ValueError(
                f"{name} gives sequence {number} {length} tokens, but {holder} has room for {room}"
            )


def _ascending(name: str, offsets: Tensor) -> list[int]:
    values: list[int] = offsets.tolist()
    for place, (before, value) in enumerate(pairwise([0, *values])):
        if value < before:
            raise ValueError(f"{name}[{place}] is {value}; it must be at least {before}")
    return values
