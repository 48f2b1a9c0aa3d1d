"""Where the heads that RoPE rotates lie in a projection's output."""

from typing import NamedTuple


class RopeProblem(NamedTuple):
    """A packed tensor is ``[outer, inner, heads, size]``, with a token at each ``[outer, inner]``.

    Its heads are ``groups`` runs of query heads, then ``kv_heads`` key heads, then as many value
    heads. One tensor on its own is a single group with no key or value heads. Cross attention's
    keys and values have no query heads.
    """

    groups: int
    kv_heads: int
    """The key heads in one group."""
    sequence_first: bool
    """Whether ``outer`` is the position, where no positions are given."""
    interleaved: bool
    """Whether neighbouring channels pair up, rather than the two halves."""
    offsets: bool = False
    """Whether the positions come as ``cu_seqlens``. Rows after the last sequence count as 0."""
