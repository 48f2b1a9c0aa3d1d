"""What an attention back end is given, and what it must return.

A back end is a module with the members of :class:`Backend`. The maths is defined in
:mod:`lamina.common.attention_problem`. Back ends see only real tensors, none of them empty, with
autograd and ``torch.autocast`` off. They write to no input, and only ``reference`` may wait for
the device.

**Padding** is every row of q, k or v that belongs to no sequence: the rest of a "bshd" or "sbhd"
row, the gaps and the tail of "thd", unused cache slots. It may hold NaN, as may the same rows of
the output gradient and of the bias, and none of that may reach a real row. The back end writes
zeros to the padding of ``out``, ``dq``, ``dk``, ``dv`` and ``dbias``. Real tokens always come first
in their slot: a mask with left padding or holes is compacted before it gets here.

**A row with no visible key** (or only scores of -inf) has zero output and gives zero gradients.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lamina.common.attention_problem import AttentionProblem, Sizes


class AttentionInputs(NamedTuple):
    """The tensors of one call, all on one device. Those that the problem lacks are ``None``.

    q, k and v are views in the problem's formats, to be read in place: ``[b, s, h, d]``,
    ``[s, b, h, d]``, ``[t, h, d]`` or, for paged k and v, ``[pages, page_size, g, d]``. Their
    strides are unrelated to each other, and positive. The last is 1. If a head is a multiple of 16
    bytes, so are the address and every other stride. (Tensors that differ were copied.)

    Offsets are contiguous int32 ``[b + 1]``, not necessarily aligned, and **not trusted**. Sequence
    ``n`` starts at row ``start = clamp(starts[n], 0, rows)`` with "thd" and at 0 otherwise, and has
    ``clamp(cu[n + 1] - cu[n], 0, rows - start)`` tokens, possibly none, with ``rows`` from
    :class:`Sizes`. Sequences that overlap or descend may give any values, but no stray access.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    """``[b or 1, h or 1, s_q or 1, s_kv]``, of any float type and strides, indexed by
    ``[n, head, i, j]``. With "thd" or "paged" its last two extents are the caller's choice, and it
    counts as 0 beyond them."""
    sinks: Tensor | None = None
    """Contiguous float32 ``[h]``: one more logit in every row, unscaled, whose value is zero."""
    slopes: Tensor | None = None
    """Contiguous float32 ``[b or 1, h]``, for ALiBi."""
    mask: Tensor | None = None
    """Bool ``[b, h, s_q, s_kv]``, with strides of 0 where it is broadcast. True hides."""
    cu_q: Tensor | None = None
    cu_kv: Tensor | None = None
    """Running totals of the real lengths: both present exactly when the problem is ``padded``."""
    starts_q: Tensor | None = None
    starts_kv: Tensor | None = None
    """Each present exactly when its side is "thd". Without gaps it is that side's ``cu``."""
    page_table: Tensor | None = None
    """Contiguous int32 ``[b, pages]``, not trusted either. Key ``j`` of sequence ``n`` is
    ``k[page_table[n, j // page_size], j % page_size]``. An unpaged cache has one page a sequence.
    Paged problems have no backward."""
    seed: Tensor | None = None
    """Int64 ``[1]``. Row ``r`` of the queries (side 0) or the keys (side 1) has as its factor word
    ``r % 4`` of ``philox(seed, r // 4, side, head, n)``, made odd. Probability ``[n, head, i, j]``
    is kept if the top 24 bits of the 32-bit product of its two factors reach
    ``dropout_threshold(p)``. The draws of a row, or of a column, are thus independent and uniform.
    Dropout changes neither ``lse`` nor ``max_logit``."""
    kv_scales: Tensor | None = None
    """With paged k and v in E4M3: contiguous bfloat16 ``[pages, g, page_size, 2]``, the factors of
    each token's key and value. Head sizes are then multiples of 16."""

    def sizes(self, problem: AttentionProblem) -> Sizes:
        """The batch size and the row counts."""
        axis = 1 if problem.q_format == "bshd" else 0
        shape = self.q.shape
        batch = shape[1 - axis] if self.cu_q is None else self.cu_q.shape[0] - 1
        if self.page_table is None:
            return Sizes(batch, shape[axis], self.k.shape[axis])
        return Sizes(batch, shape[axis], self.page_table.shape[1] * self.k.shape[1])


class Attended(NamedTuple):
    """Forward's results: new contiguous tensors, not views."""

    out: Tensor
    """Shaped like q, but for a last extent of ``v_size``; of q's type."""
    lse: Tensor
    """Float32, of ``lse_shape``: the natural logarithm of each row's sum of ``exp(score)``, the
    sink included. Without sinks it is -inf in padding and in rows with no visible key; with
    sinks those rows hold the sink or -inf."""
    max_logit: Tensor | None = None
    """Float32 ``[h]``, if asked for: each head's largest visible score, sinks apart, or -inf."""
    correction: Tensor | None = None
    """With a bias, laid out like ``lse``: each row's true probabilities over ``exp(score - lse)``.
    It is 1 but for the rounding of ``lse``, which loses the whole sum in a row whose every score is
    near -1e9. The caller multiplies ``dout`` by it."""
    records: Tensor | None = None
    """Float32 ``[b * g, FP8_RECORD]``: scales that the FP8 kernels' backward is to be given."""
    copies: Any = None
    """If they were asked for: FP8 forms of q, k and v, which that backward reads in their place."""


def like_rows(problem: AttentionProblem, lse: Tensor) -> Tensor:
    """A view of ``lse`` in q's format, with a head size of 1."""
    return like_q(problem, lse.unsqueeze(-1))


def like_q(problem: AttentionProblem, x: Tensor) -> Tensor:
    """A view in q's format of ``[b, h, s, d]``, or with "thd" of ``[h, t, d]``."""
    x = x.transpose(-3, -2)
    return x.transpose(0, 1) if problem.q_format == "sbhd" else x


class Sums(NamedTuple):
    """dQ as a kernel has added it up, for a reader that spares it the last pass."""

    values: Tensor
    """Shaped like q, with any strides but the last."""
    gains: Tensor | None = None
    """Float32 ``[b, s, g]`` or ``[s, b, g]``: the factors that they lack. Without these, they are
    float32, lack the scale and dropout's gain, and have each 8 channels as 0 2 4 6 1 3 5 7."""


class Gradients(NamedTuple):
    """Backward's results: new contiguous tensors with the shapes and types of the inputs."""

    dq: Any
    """``Sums`` if that was allowed, and the back end has them."""
    dk: Tensor
    dv: Tensor
    dbias: Tensor | None = None
    """Only if the problem has ``needs_bias_grad``."""


class Backend(Protocol):
    """One way to compute attention.

    One that sets ``GIVES_SUMS`` takes ``sums=True`` in backward, which allows it to give ``Sums``.
    """

    FEATURES: frozenset[str]
    """The names of ``AttentionProblem.features`` that it has; any other is declined for it.

    "sinks" is the exception: a back end without it gets the problem without them, and the caller
    rescales its ``out`` and ``lse``.
    """

    def unavailable(self, device: torch.device) -> str:
        """Why nothing can run on ``device``; empty if something can.

        It is asked first, and only where Triton works if the back end is built on Triton.
        """

    def declines(self, problem: AttentionProblem, sizes: Sizes, device: torch.device) -> list[str]:
        """Reasons beyond ``FEATURES``, such as types and head sizes, covering backward as well.

        The answer is cached. Having given none, the back end must run the problem.
        """

    def forward(self, problem: AttentionProblem, inputs: AttentionInputs) -> Attended:
        """Attend."""

    def backward(
        self,
        problem: AttentionProblem,
        inputs: AttentionInputs,
        out: Tensor,
        lse: Tensor,
        dout: Tensor,
    ) -> Gradients:
        """Gradients for probabilities ``exp(score - lse)`` and row sums ``sum(out * dout)``.

        ``out`` and ``lse`` are laid out as forward's are, but may cover more keys than ``inputs``
        has. That is how context parallelism works, and why sinks need no code here: the caller
        computes their gradient. ``dout`` is laid out like ``out``: contiguous and aligned.
        """
