"""Numeric ids that an export respelled: pandas turns 7 into 7.0, and a spreadsheet turns 007 into 7."""

from dataclasses import dataclass

import polars as pl

_WHOLE = r"^([0-9]+)(?:\.0+)?$"


@dataclass(frozen=True)
class Spelling:
    """How a history writes its ids that are whole numbers."""

    suffix: str  # "" or ".0"
    width: int  # to which zeros pad them, or 0

    @classmethod
    def of(cls, ids: pl.Series) -> Spelling | None:
        """None if no id is a number, or if the point may tell ids apart, as with 7 and 7.0, or 7.1."""
        numbers = ids.filter(ids.str.contains(r"^[0-9]+(\.[0-9]+)?$"))
        if numbers.is_empty():
            return None
        if numbers.str.ends_with(".0").all():
            return cls(".0", 0)
        if numbers.str.contains(".", literal=True).any():
            return None
        widths = numbers.str.len_bytes().unique()
        return cls("", widths[0] if len(widths) == 1 and numbers.str.contains("^0.").any() else 0)

    def apply(self, ids: pl.Series) -> pl.Series:
        return (ids.str.extract(_WHOLE).str.zfill(self.width) + self.suffix).fill_null(ids).alias(ids.name)
