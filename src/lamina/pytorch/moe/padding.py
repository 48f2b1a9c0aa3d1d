"""Blocks of rows, one for each expert, and padding them to a multiple."""

from collections.abc import Sequence

import torch

from lamina.common.errors import check_count

Splits = Sequence[int] | torch.Tensor


def read_splits(
    m_splits: Splits, count: int, rows: int | None = None, name: str = "m_splits"
) -> list[int]:
    """``count`` sizes that add up to ``rows``. A tensor on a GPU makes the host wait."""
    sizes = m_splits.tolist() if hasattr(m_splits, "tolist") else m_splits
    if not isinstance(sizes, list | tuple):
        raise TypeError(f"{name} is {m_splits!r}; it must be a list or a 1-D tensor of integers")
    if len(sizes) != count:
        raise ValueError(f"{name} has {len(sizes)} entries; it must have {count}, one an expert")
    for size in sizes:
        if type(size) is not int or size < 0:
            check_count(f"an entry of {name}", size, least=0)
    if rows is not None and sum(sizes) != rows:
        raise ValueError(f"{name} adds up to {sum(sizes)}; inp has {rows} rows")
    return list(sizes)


class _Blocks(torch.nn.Module):
    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        super().__init__()
        self.num_gemms, self.align_size = num_gemms, 16 if align_size is None else align_size
        check_count("num_gemms", num_gemms)
        check_count("align_size", self.align_size)

    def _rows(self, inp: torch.Tensor) -> torch.Tensor:
        if not isinstance(inp, torch.Tensor) or inp.dim() < 2:
            found = tuple(inp.shape) if isinstance(inp, torch.Tensor) else type(inp).__name__
            raise TypeError(f"inp is {found}; it must be a tensor [rows, features]")
        return inp.flatten(0, -2)


class Fp8Padding(_Blocks):
    """Append rows of zeros to each expert's block, up to a multiple of ``align_size`` (16).

    :class:`GroupedLinear` takes blocks of any size; this serves code that pads them anyway.
    """

    def forward(self, inp: torch.Tensor, m_splits: Splits) -> tuple[torch.Tensor, list[int]]:
        """The padded rows, and the padded sizes. With nothing to add, ``inp`` itself."""
        rows = self._rows(inp)
        sizes = read_splits(m_splits, self.num_gemms, rows.shape[0])
        padded = [size + -size % self.align_size for size in sizes]
        if padded == sizes:
            return inp, sizes
        zeros, parts = rows.new_zeros(self.align_size, rows.shape[1]), []
        for block, size in zip(rows.split(sizes), padded, strict=True):
            parts += [block, zeros[: size - block.shape[0]]]
        return torch.cat(parts), padded


class Fp8Unpadding(_Blocks):
    """The inverse of :class:`Fp8Padding`."""

    def forward(self, inp: torch.Tensor, m_splits: Splits) -> torch.Tensor:
        """Drop the padding. ``m_splits`` holds the sizes from before it was added."""
        rows, sizes = self._rows(inp), read_splits(m_splits, self.num_gemms)
        parts = [part for size in sizes for part in (size, -size % self.align_size)]
        if sum(parts) != rows.shape[0]:
            raise ValueError(
                f"m_splits adds up to {sum(parts)} once padded; inp has {rows.shape[0]} rows"
            )
        return inp if sum(parts) == sum(sizes) else torch.cat(rows.split(parts)[::2])
