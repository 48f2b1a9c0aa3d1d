"""The tiles and launches of the decoding kernels."""

from typing import NamedTuple

from lamina.common.attention_problem import lse_shape
from lamina.kernels.attention import arguments, pages
from lamina.kernels.attention.arguments import VECTOR, Call, seal
from lamina.kernels.attention.decode import Plan, attention_decode, attention_join
from lamina.kernels.overlap import can_overlap, overlap_options
from lamina.kernels.spec import Buffer, KernelSpec, cached_spec, ceil_div, power_of_two

_LEAST_SHARE = 32
"""Fewer keys cost the join more than they save."""
_USUAL_PAGES = 16, 32, 64, 128, 256
"""These are compiled in. Without pages, the size is the longest sequence's, which varies."""


class Decoding(NamedTuple):
    """How the decoding kernel is compiled, and about how many of its programs fill the GPU."""

    rows: int
    keys: int
    warps: int
    stages: int
    qk_columns: int
    v_columns: int
    programs: int
    overlap: bool
    eager: int
    """The programs of the first wave, which ask for ``ahead`` keys while they wait."""
    ahead: int
    registers: int | None


@cached_spec
def choose_decoding(call: Call, capability: tuple[int, int], processors: int) -> Decoding | None:
    """The decoding kernel's tiles, or ``None`` if the call is one for the forward kernel."""
    problem = call.problem
    qk, v = (max(64, power_of_two(size)) for size in (problem.qk_size, problem.v_size))
    widest = max(qk, v)
    rows = max(8, power_of_two(problem.decode_tokens * problem.heads // problem.kv_heads))
    if (
        not problem.decode_tokens
        or (problem.bias or problem.dropout or problem.max_logit)
        or problem.dtype == "float32"
        or widest > 256
        or rows * widest > 128 * 128
    ):
        return None
    # A single warp needs no barriers. It has the registers for 2048 sums.
    warps = max(1, rows * widest // 2048)
    programs, overlap = 8 * processors // warps, can_overlap(capability)
    # Unbounded, ptxas takes 255, which leaves the kernels before and after no room beside it.
    registers = 192 if overlap and rows * widest <= 1024 else None
    return Decoding(rows, 16, warps, 3, qk, v, programs, overlap, programs, 32, registers)


@cached_spec
def decode_specs(call: Call, config: Decoding) -> tuple[KernelSpec, KernelSpec]:
    """The first kernel gives ``out``, ``lse`` and partial results; the second completes them."""
    problem, batch = call.problem, call.sizes.batch
    shares = max(1, config.programs // problem.kv_heads)
    if shares > 64:  # a few pieces over would cost the join another pass
        shares -= shares % 64
    # Idle programs would keep the next kernels from starting.
    shares = max(1, min(shares, ceil_div(batch * call.sizes.kv_rows, _LEAST_SHARE)))
    # The pieces that the join takes in one pass. It has a program for each head of each sequence,
    # so those of a large batch must be small.
    usual = min(shares // batch, call.sizes.kv_rows // _LEAST_SHARE)
    together = min(max(power_of_two(usual), 16), 128)
    programs, eager = (shares + batch) * problem.kv_heads, config.eager // problem.kv_heads
    pool, in_one_page = pages.sealed_pool(call), pages.tiles_stay_in_one_page(call, config.keys)
    shared = arguments.shared_scalars(call, every_option=False)
    both = {
        "sealed_shape": shared["sealed_shape"],
        "sealed_plan": seal(Plan(shares, _LEAST_SHARE, problem.sinks, eager, config.ahead)),
        "ROWS": config.rows,
        "KEYS": config.keys,
        "V": config.v_columns,
        "OVERLAP": config.overlap,
    }
    decode = KernelSpec(
        attention_decode,
        (programs, 1, 1),
        (
            Buffer(arguments.out_shape(call), problem.dtype),
            Buffer(lse_shape(problem, call.sizes), "float32"),
            Buffer((programs, config.rows, config.v_columns + VECTOR.value), "float32"),
        ),
        {
            **shared,
            **both,
            "pool": pool,
            "SEALED_PAGE": pool.page_size if call.page_size in _USUAL_PAGES else None,
            "QK": config.qk_columns,
            "IN_ONE_PAGE": in_one_page,
            "WIDTHS": (problem.qk_size, problem.v_size),
            "STEPS": (call.k_strides[1], call.v_strides[1]),
            "GROUP": problem.heads // problem.kv_heads,
        },
        {
            "num_warps": config.warps,
            "num_stages": config.stages,
            "maxnreg": config.registers,
            **overlap_options(config.overlap),
        },
    )
    join = KernelSpec(
        attention_join,
        (problem.heads, min(batch, ceil_div(shares, 2)), 1),
        (),
        {**both, "TOGETHER": together, "out_strides": shared["strides"][3]},
        {"num_warps": together // 16, "num_stages": 1, **overlap_options(config.overlap)},
    )
    return decode, join
