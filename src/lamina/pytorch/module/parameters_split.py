"""``parameters_split``: one weight, stored as named pieces."""

from collections.abc import Mapping, Sequence

from lamina.common.errors import check_count

Split = Sequence[str] | Mapping[str, int] | None


class UnevenSplitError(ValueError, RuntimeError):
    """A bad argument, for which Transformer Engine's callers expect a RuntimeError."""


def split_rows(
    parameters_split: Split, out_features: int, ranks: int
) -> tuple[tuple[str, int], ...]:
    """One rank's pieces of a weight under ``parameters_split``, if ``ranks`` share its rows."""
    if parameters_split is None:
        return (("", out_features // ranks),)
    if isinstance(parameters_split, str) or not isinstance(parameters_split, Sequence | Mapping):
        raise TypeError(
            f"parameters_split is {parameters_split!r}; pass a tuple of names or a dict"
        )
    names = [name.rstrip("_") + "_" for name in parameters_split]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"parameters_split is {parameters_split!r}; it needs distinct names")
    rows = [out_features // len(names)] * len(names)
    if isinstance(parameters_split, Mapping):
        rows = list(parameters_split.values())
    for count in rows:
        check_count("a size in parameters_split", count, least=0)
    if sum(rows) != out_features:
        raise ValueError(f"parameters_split gives {rows} rows; they must add up to {out_features}")
    if any(count % ranks for count in rows):
        raise UnevenSplitError(
            f"parameters_split gives {rows} rows; each must be a multiple of tp_size, {ranks}"
        )
    return tuple((name, count // ranks) for name, count in zip(names, rows, strict=True))
