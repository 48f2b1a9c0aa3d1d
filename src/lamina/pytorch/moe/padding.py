"""Blocks of rows, one for each expert, and padding them to a multiple."""

from collections.abc import Sequence

import torch

from lamina.common.errors import check_count
from lamina.pytorch.moe.maps import chunk_maps, on_device, traceable
from lamina.pytorch.moe.routing import reorder
from lamina.pytorch.runtime.autocast_state import SETTINGS, current_region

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


@torch.compiler.assume_constant_result
def _alignment(recipe_key: str) -> int:
    return SETTINGS[recipe_key].precision.alignment


class _Blocks(torch.nn.Module):
    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        super().__init__()
        self.num_gemms, self.align_size = num_gemms, align_size
        check_count("num_gemms", num_gemms)
        if align_size is not None:
            check_count("align_size", align_size)

    def _rows(self, inp: torch.Tensor) -> torch.Tensor:
        if not isinstance(inp, torch.Tensor) or inp.dim() < 2:
            found = tuple(inp.shape) if isinstance(inp, torch.Tensor) else type(inp).__name__
            raise TypeError(f"inp is {found}; it must be a tensor [rows, features]")
        return inp.flatten(0, -2)

    def _unit(self) -> int:
        return self.align_size or _alignment(current_region().key)

    def _padded(self, sizes: list[int]) -> list[int]:
        unit = self._unit()
        return [size + -size % unit for size in sizes]

    def _maps(self, like: torch.Tensor, sizes: list[int], padded: int) -> Sequence[torch.Tensor]:
        counts = on_device(sizes, like)
        return traceable(chunk_maps, like)(counts, None, sum(sizes), self._unit(), padded)


class Fp8Padding(_Blocks):
    """Append rows of zeros to each expert's block, up to a multiple of ``align_size``.

    By default that is the recipe's: 16, or 32 for MXFP8 and 128 for NVFP4.
    :class:`GroupedLinear` takes blocks of any size; this serves code that pads them anyway.
    """

    def forward(self, inp: torch.Tensor, m_splits: Splits) -> tuple[torch.Tensor, list[int]]:
        """The padded rows, and the padded sizes. With nothing to add, ``inp`` itself."""
        rows = self._rows(inp)
        sizes = read_splits(m_splits, self.num_gemms, rows.shape[0])
        padded = self._padded(sizes)
        if padded == sizes:
            return inp, sizes
        return reorder(rows, *self._maps(rows, sizes, sum(padded))), padded


class Fp8Unpadding(_Blocks):
    """The inverse of :class:`Fp8Padding`."""

    def forward(self, inp: torch.Tensor, m_splits: Splits) -> torch.Tensor:
        """Drop the padding. ``m_splits`` holds the sizes from before it was added."""
        rows, sizes = self._rows(inp), read_splits(m_splits, self.num_gemms)
        padded = sum(self._padded(sizes))
        if padded != rows.shape[0]:
            raise ValueError(
                f"m_splits adds up to {padded} once padded; inp has {rows.shape[0]} rows"
            )
        if padded == sum(sizes):
            return inp
        places, origins = self._maps(rows, sizes, padded)
        return reorder(rows, origins, places)
