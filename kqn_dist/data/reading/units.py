"""Times that a log gives as numbers, to and from seconds since 1970.

Numbers and times alike are the columns `order`, a whole number, and `nanos`, billionths of one.
"""

import polars as pl

BILLION = 10**9
NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": BILLION}
NANOSECONDS |= {"min": 60 * BILLION, "h": 3600 * BILLION, "d": 86400 * BILLION}

_EPOCH_SECONDS = (10**8, 42 * 10**8)  # 1973 to 2103
_EPOCH_RANGES = {
    unit: tuple(seconds * (BILLION // NANOSECONDS[unit]) for seconds in _EPOCH_SECONDS)
    for unit in ("s", "ms", "us", "ns")
}


def epoch_unit(number: float) -> str | None:
    """The unit in which `number` is a plausible time since 1970."""
    for unit, (low, high) in _EPOCH_RANGES.items():
        if low <= number < high:
            return unit
    return None


def epoch_units(numbers: pl.Series, low: int, high: int) -> frozenset[str | None]:
    """The `epoch_unit`s of numbers that range from `low` to `high`, apart from zeros."""
    if high < _EPOCH_SECONDS[0]:
        return frozenset([None] if low or high else [])
    if epoch_unit(low) == epoch_unit(high) is not None:
        return frozenset([epoch_unit(low)])
    counts = {unit: int(numbers.is_between(a, b, "left").sum()) for unit, (a, b) in _EPOCH_RANGES.items()}
    others = int((numbers != 0).sum()) - sum(counts.values())
    return frozenset(unit for unit, count in (counts | {None: others}).items() if count)


def to_seconds(rows: pl.DataFrame, unit: str | None) -> pl.DataFrame:
    """Rows whose order is in `unit`, with it in seconds.

    Without `unit`, each number shows its own by its size, and a column `unit` has its nanoseconds.
    """
    if unit == "s":
        return rows
    order = pl.col("order")
    nanos = pl.col("nanos").cast(pl.Int64) if "nanos" in rows else pl.lit(0, pl.Int64)
    if unit is None:
        size = pl.coalesce(
            *(pl.when(order < high).then(NANOSECONDS[name]) for name, (_, high) in _EPOCH_RANGES.items())
        )
        rows, size = rows.with_columns(unit=size.cast(pl.Int32)), pl.col("unit").cast(pl.Int64)
    elif (seconds := NANOSECONDS[unit] // BILLION) > 1:
        return rows.with_columns(
            order=order * seconds + nanos * seconds // BILLION,
            nanos=(nanos * seconds % BILLION).cast(pl.Int32),
        )
    else:
        size = pl.lit(NANOSECONDS[unit], pl.Int64)
    per_second = BILLION // size
    return rows.with_columns(
        order=order // per_second, nanos=(order % per_second * size + nanos // per_second).cast(pl.Int32)
    )


def from_seconds(rows: pl.DataFrame, unit: str, fractions: bool) -> pl.Series:
    """The numbers that `to_seconds` was given."""
    order = rows["order"]
    nanos = rows["nanos"].cast(pl.Int64) if "nanos" in rows else 0
    if (seconds := NANOSECONDS[unit] // BILLION) > 1:
        return _as_written((order + nanos / BILLION) / seconds) if fractions else order // seconds
    size = rows["unit"].cast(pl.Int64) if "unit" in rows else NANOSECONDS[unit]
    whole = order * (BILLION // size) + nanos // size
    return _as_written(whole + nanos % size / size) if fractions else whole


def _as_written(numbers: pl.Series) -> pl.Series:
    """Rounding mends the last digit of a small number, and would spoil that of a large one."""
    return numbers.round(9).zip_with(numbers.abs() < 10**6, numbers)
