"""What is compiled into a kernel: its tile sizes, and how it spends registers and shared memory.

A head is padded with zeros to a *width*, and copied in *boxes* of 64 or 128 columns. Products take
one box at a time, and of the last only the columns within the width.
"""

from dataclasses import dataclass, replace
from itertools import product

from lamina.common.attention_problem import AttentionProblem
from lamina.kernels.attention.hopper.plan import TILE
from lamina.kernels.spec import cached_spec, round_up

WIDTHS = (64, 80, 96, 128, 192, 256)
_SHARED_BYTES = (227 << 10) - 1024  # less barriers and notes
_TILE_REGISTERS = 192  # of a thread's 240; addresses and row statistics take the others
_TILE: int = TILE.value


@dataclass(frozen=True)
class Form:
    """What both directions have."""

    qk: int
    v: int
    """Widths."""
    qk_box: int
    v_box: int
    block: int
    """The other side's rows in one step."""
    natural: bool
    """Whether scores are scaled before the softmax, in base e, so that terms can be added."""
    pre_scale: bool
    bias_stages: int

    @property
    def qk_bytes(self) -> int:
        """Of one row in shared memory."""
        return 2 * round_up(self.qk, self.qk_box)

    @property
    def v_bytes(self) -> int:
        """Of one row in shared memory."""
        return 2 * round_up(self.v, self.v_box)


@dataclass(frozen=True)
class ForwardForm(Form):
    """The forward kernel's."""

    q_in_registers: bool
    stages: int
    outboxes: int
    """The boxes of output that a warpgroup can hand over at once."""


@dataclass(frozen=True)
class BackwardForm(Form):
    """The backward kernel's. It gives all three gradients, unless registers are too few."""

    dq: bool = True
    dkv: bool = True
    held: int = 0
    """So many columns of K and of V stay in registers, in a form without dQ."""
    dout_stages: int = 2
    dbias_box: bool = False
    """Whether the bias gradient has an outbox of its own, or shares dQ's."""

    @property
    def fused(self) -> bool:
        """Whether it gives all three."""
        return self.dq and self.dkv

    @property
    def swapped(self) -> bool:
        """Whether a tile is of queries."""
        return not self.dkv

    @property
    def rows(self) -> int:
        """Of a tile. Without dQ, both warpgroups have the same ones."""
        return _TILE if self.dq else 64


def _common(problem: AttentionProblem) -> Form:
    qk, v = (min(w for w in WIDTHS if w >= size) for size in (problem.qk_size, problem.v_size))
    qk_box, v_box = (64 if width % 128 else 128 for width in (qk, v))
    natural = bool(problem.bias or problem.alibi)
    return Form(qk, v, qk_box, v_box, 64, natural, problem.bias == "pre_scale_bias", 0)


@cached_spec
def forward_form(problem: AttentionProblem, bias_bytes: int) -> ForwardForm:
    """The fastest that fits. ``bias_bytes`` is the size of an element of the bias, or 0."""
    base = _common(problem)
    choices = product((128, 64), (True, False), (2, 1), (4, 2), (base.v_box, 64))
    forms = (
        ForwardForm(
            **vars(replace(base, block=block, bias_stages=bias_stages, v_box=v_box)),
            q_in_registers=q_in_registers,
            stages=stages,
            outboxes=outboxes,
        )
        for block, q_in_registers, bias_stages, stages, v_box in choices
        for outboxes in (round_up(base.v, v_box) // v_box, 1)
        if q_in_registers or not bias_bytes
    )

    def registers(form: ForwardForm) -> int:
        columns = 2 * form.v + form.q_in_registers * form.qk + 3 * form.block
        return (columns + form.block * bias_bytes // 2) // 4

    def shared_bytes(form: ForwardForm) -> int:
        tiles = _TILE * (form.qk_bytes + 2 * form.outboxes * form.v_box)
        blocks = form.stages * form.block * (form.qk_bytes + form.v_bytes)
        factors = 4 * (4 * _TILE + 2 * form.stages * form.block) if problem.dropout else 0
        return tiles + blocks + factors + form.bias_stages * _TILE * form.block * bias_bytes

    return next(
        f for f in forms if registers(f) <= _TILE_REGISTERS and shared_bytes(f) <= _SHARED_BYTES
    )


@cached_spec
def backward_forms(problem: AttentionProblem, bias_bytes: int) -> tuple[BackwardForm, ...]:
    """One form that gives dQ, dK and dV, or one for dQ and one for the others."""
    base = BackwardForm(**vars(_common(problem)))
    plain = not (problem.dropout or problem.softcap or base.natural)
    if base.v > 128 or base.qk > (192 if plain else 128):
        queries = replace(base, dkv=False)
        if base.qk + base.v == 512 and problem.dropout:
            queries = replace(queries, block=32)
        elif base.qk + base.v > 384:
            queries = replace(queries, dout_stages=1)
        return queries, replace(base, dq=False, held=0 if problem.dropout else 128)
    block = 128 if base.qk == base.v == 64 and not bias_bytes else 64
    forms = (
        replace(base, block=block, dout_stages=dout, dbias_box=box, bias_stages=bias)
        for dout, box, bias in product((2, 1), (problem.needs_bias_grad, False), (2, 1))
    )

    def shared_bytes(form: BackwardForm) -> int:
        heads = (_TILE + 2 * block) * form.qk_bytes + (
            _TILE + form.dout_stages * block
        ) * form.v_bytes
        scores = _TILE * block * (4 + form.bias_stages * bias_bytes)
        rows = 16 * block + (8 * (_TILE + block) if problem.dropout else 0)
        return heads + scores + rows + (1 + form.dbias_box) * _TILE * 64 * 4

    return (next(form for form in forms if shared_bytes(form) <= _SHARED_BYTES),)
