"""The order column, as a number or a time and never as text.

Both become whole units (seconds since 1970, for a time) and billionths of one. Some spellings have
two readings: 03/04/2024, or 1.234. Both are kept until the whole input has been seen.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import polars as pl
import pyarrow as pa

from kqn_dist.core.errors import InputError
from kqn_dist.data import arrays
from kqn_dist.data.reading import cells
from kqn_dist.data.reading.options import ReadOptions
from kqn_dist.data.reading.units import BILLION, epoch_units

TIME_OF_DAY = (  # a spreadsheet dates a bare time 1899 or 1900
    r"(?:(?:1899|1900)-\d\d-\d\d[ Tt])?([01]?\d|2[0-4]):([0-5]\d)(?::([0-6]\d)(?:[.,](\d{1,9}))?)?"
    r"(?: ?([AaPp])\.?[Mm]\.?)? ?(?:[Zz]|UTC|utc|[+-]00(?::?00)?)?"
)

_CLOCKS = (" %H:%M:%S%.f", " %H:%M", " %I:%M:%S%.f %p", " %I:%M %p", "")
_ISO = ("%Y-%m-%dT%H:%M:%S%.f", "%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.f%#z", "%Y-%m-%d %H:%M:%S%.f%#z")
_NAMED = ("%d-%B-%y", "%d-%B-%Y", "%B-%d-%Y", "%Y-%B-%d", "%Y-%m-%d")
_SWAPPABLE = r"^\d{1,2}-\d{1,2}-\d{2}"
_RESPELLINGS = (
    (r"[\s,]+", " "),
    (r"^(?i:mon|tue|wed|thu|fri|sat|sun)[a-z]* ", ""),
    (r"^(\d{4})(\d\d)(\d\d)[T ](\d\d):?(\d\d):?(\d\d)", "$1-$2-$3 $4:$5:$6"),
    (
        r"^(\d{1,4}|[A-Za-z]+)(?:st|nd|rd|th)?[-/. ]+"
        r"(\d{1,2}|[A-Za-z]+)(?:st|nd|rd|th)?[-/. ]+(\d{1,4})\.?T? ?",
        "$1-$2-$3 ",
    ),
    (r"(:\d\d:\d\d) (\d+)", "$1.$2"),
    (r"(\d)(?i:([ap]m))", "$1 $2"),
    (r" ?(?:UTC|GMT)?([+-]\d\d):?(\d\d)$", "$1:$2"),
    (r" ?(Z|UTC|GMT)$", "+00:00"),
    (r" $", ""),
)


@dataclass(frozen=True)
class Clock:
    """What the order column has shown so far. Text fields hold an example, with its line."""

    number: str = ""
    time: str = ""
    is_zero: bool = True  # every number is 0
    epoch_units: frozenset[str | None] = frozenset()
    fractions: bool = False
    not_first: str = ""  # a value that month-first, or a decimal point, cannot explain
    not_second: str = ""  # and one that day-first, or a decimal comma, cannot
    two_readings: str = ""

    def __add__(self, other: Clock) -> Clock:
        merged = {name: value or getattr(other, name) for name, value in vars(self).items()}
        return replace(
            Clock(**merged),
            is_zero=self.is_zero and other.is_zero,
            epoch_units=self.epoch_units | other.epoch_units,
        )

    @property
    def has_values(self) -> bool:
        return bool(self.number or self.time)

    @property
    def is_spelled(self) -> bool:
        """Whether a value showed which of the two readings holds."""
        return bool(self.not_first or self.not_second)

    def uses_second_reading(self, usual_date_order: str | None) -> bool:
        if self.number and self.time:
            raise InputError(f"The order column mixes numbers ({self.number}) and times ({self.time}).")
        if self.not_first and self.not_second:
            raise InputError(f"The order column mixes two spellings: {self.not_first} and {self.not_second}.")
        if self.two_readings and not self.is_spelled:
            if self.time and usual_date_order:
                return usual_date_order == "dmy"
            doubt = (
                "Day and month could be swapped in {}. Settle it with --date-order dmy or --date-order mdy."
                if self.time
                else "The mark in {} could be decimal or thousands. Add --decimal point or --decimal comma."
            )
            raise InputError(doubt.format(self.two_readings))
        return bool(self.not_first)


def parse(
    column: Any, options: ReadOptions, delimiter: str, where: Callable[[int], str]
) -> tuple[pl.DataFrame, Clock]:
    """Columns `order` and, where needed, `nanos`, `second_order` and `second_nanos`.

    A blank is null, and a value that cannot be read is an error.
    """
    date_order = options.date_order
    written = column = arrays.whole(column) if _is_typed(column) else cells.text(column)
    if not _is_typed(column):
        column = _plainly_typed(column)
    typed, values = _is_typed(column), pl.Series(column)

    def example(rows: pl.Series) -> str:
        if (row := rows.arg_max()) is None or not rows[row]:
            return ""
        return f"'{written[row].cast(pa.string())}' at {where(row)}"  # Python's times have no nanoseconds

    if values.dtype in (pl.Date, pl.Datetime):
        first, second, is_time = (
            _from_time(values.cast(pl.Datetime("ms")) if values.dtype == pl.Date else values),
            None,
            True,
        )
    elif values.dtype.is_float():
        first, second, is_time = _from_float(values), None, False
    elif typed:
        first, second, is_time = (
            pl.DataFrame(
                {
                    "order": values
                    if values.dtype == pl.Int64
                    else values.to_physical().cast(pl.Int64, strict=False)
                }
            ),
            None,
            False,
        )
    else:
        # Where commas separate the columns, a point is the decimal mark unless the user says otherwise.
        by_point = delimiter == "," and not values.str.contains(",", literal=True).any()
        first, second, is_time = _from_text(
            values, date_order, options.decimal or ("point" if by_point else None)
        )
    known = first["order"].is_not_null()
    clock = Clock()
    if second is not None:
        other = second["order"].is_not_null()
        differ = (first["order"] != second["order"]) | (first["nanos"] != second["nanos"])
        clock = Clock(
            not_first=example(other & ~known),
            not_second=example(known & ~other),
            two_readings=example(differ),
        )
        known |= other
        first = first.hstack(second.rename(lambda name: f"second_{name}"))
    doubtful = not (typed or known.all())
    if doubtful and (bad := example(~known & ~values.str.to_lowercase().is_in(cells.NOTHING))):
        kind = "a number or a time" if not known.any() else "a time" if is_time else "a number"
        chosen = f" in the date order {date_order} (--date-order)" if date_order and is_time else ""
        raise InputError(
            f"{bad} cannot be read as {kind}{chosen}. Write times as 2024-01-31 14:05:09, "
            "or name another column with --order-col (none keeps file order)."
        )
    if not known.any():
        return first, clock
    order = first["order"] if second is None else first["order"].fill_null(second["order"])
    fractions = "nanos" in first and bool(first["nanos"].max())
    if second is None and "nanos" in first and not fractions:
        first = first.drop("nanos")
    fractions = fractions or (second is not None and bool(second["nanos"].max()))
    if is_time:
        return first, replace(clock, time=example(known), is_zero=False, fractions=fractions)
    low, high = cast(int, order.min()), cast(int, order.max())
    return first, replace(
        clock,
        number=example(known),
        is_zero=low == high == 0 and not fractions,
        epoch_units=epoch_units(order, low, high),
        fractions=fractions,
    )


def with_time_of_day(
    dates: pl.DataFrame, clock: Clock, column: Any, where: Callable[[int], str]
) -> tuple[pl.DataFrame, Clock]:
    """What `parse` gave for a column of dates, with a column of times of day added. A blank is midnight."""
    codes, values = cells.distinct(column)
    texts = pl.Series(values)
    hour, minute, second, digits, half = texts.str.extract_groups(f"^{TIME_OF_DAY}$").struct.unnest()
    if (bad := hour.is_null() & ~texts.str.to_lowercase().is_in(cells.NOTHING)).any():
        row = int(bad.to_numpy()[codes].argmax())
        raise InputError(f"'{texts[int(codes[row])]}' at {where(row)} cannot be read as a time of day.")
    hour, minute, second = (part.cast(pl.Int64).fill_null(0) for part in (hour, minute, second))
    hour = hour.zip_with(half.is_null(), hour % 12 + 12 * half.is_in(["P", "p"]).cast(pl.Int64))
    seconds = (3600 * hour + 60 * minute + second).gather(codes)
    nanos = digits.str.pad_end(9, "0").cast(pl.Int32).fill_null(0).gather(codes)
    if clock.number:  # such as 20240131
        days = dates["order"].cast(pl.String).str.to_date("%Y%m%d", strict=False)
        dates, clock = pl.DataFrame({"order": days.dt.epoch("s")}), Clock(time=clock.number, is_zero=False)
    for prefix in ("", "second_")[: 1 + ("second_order" in dates)]:
        dates = dates.with_columns(pl.col(f"{prefix}order") + seconds, nanos.alias(f"{prefix}nanos"))
    return dates, replace(clock, fractions=bool(nanos.max()))


def _is_typed(column: Any) -> bool:
    return any(
        test(column.type) for test in (pa.types.is_integer, pa.types.is_temporal, pa.types.is_floating)
    )


def _plainly_typed(texts: Any) -> Any:
    """Text that is all whole numbers or all ISO 8601, as Arrow reads it, which is much faster."""
    for kind in (pa.int64(), pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with suppress(pa.ArrowInvalid):
            texts[:16].cast(kind)  # a cast that fails goes on to the end
            return texts.cast(kind)
    return texts


def counter(column: Any) -> pl.Series:
    """A column that breaks ties in time. What is no whole number is null."""
    if pa.types.is_integer(column.type):
        return pl.Series(column).cast(pl.Int64, strict=False)
    return pl.Series(cells.text(column)).str.strip_suffix(".0").cast(pl.Int64, strict=False)


def _from_text(
    values: pl.Series, date_order: str | None, decimal: str | None
) -> tuple[pl.DataFrame, pl.DataFrame | None, bool]:
    whole = values.cast(pl.Int64, strict=False)
    if whole.null_count() == (values == "").sum():
        return pl.DataFrame({"order": whole}), None, False
    sample = values.filter(values.str.contains(r"\d")).head(1)
    if sample.str.contains(r"\d[-/:]\d|\d\. ?\d\d?\. ?\d\d|[A-Za-z]{3}|\dT\d").any():
        return *_times(values, date_order), True
    point = _numbers(values, r"\.", ",") if decimal != "comma" else None
    comma = _numbers(values, ",", r"\.") if decimal != "point" else None
    if point is None or comma is None:
        return next(frame for frame in (point, comma) if frame is not None), None, False
    return point, comma, False


def _numbers(values: pl.Series, mark: str, group: str) -> pl.DataFrame:
    spelled = rf"^[-+]?([1-9]\d{{0,2}}(({group}|[\s'])\d{{3}})+|\d*)({mark}\d*)?([eE][-+]?\d+)?$"
    plain = pl.col("value").str.replace_all(rf"{group}|[\s']", "").str.replace(mark, ".")
    text = (
        values.to_frame("value")
        .select(pl.when(pl.col("value").str.contains(spelled)).then(plain))
        .to_series()
    )
    frame = _from_float(text.cast(pl.Float64, strict=False))
    return frame.with_columns(order=text.cast(pl.Int64, strict=False).fill_null(frame["order"]))


def _from_float(values: pl.Series) -> pl.DataFrame:
    whole = values.cast(pl.Float64).floor()
    nanos = ((values - whole) * BILLION).round().clip(0, BILLION - 1).cast(pl.Int32, strict=False)
    return pl.DataFrame({"order": whole.cast(pl.Int64, strict=False), "nanos": nanos})


def _from_time(times: pl.Series) -> pl.DataFrame:
    return pl.DataFrame({"order": times.dt.epoch("s"), "nanos": times.dt.nanosecond()})


def _times(values: pl.Series, date_order: str | None) -> tuple[pl.DataFrame, pl.DataFrame | None]:
    iso = values.str.contains(r"^\d{4}-")
    times = _try_formats(values, _ISO, iso)
    if not (times.is_null() & (values != "")).any():
        return _from_time(times), None
    for pattern, replacement in _RESPELLINGS:
        values = values.str.replace_all(pattern, replacement)

    def formats(*dates: str) -> list[str]:
        return [date + clock + zone for date in dates for clock in _CLOCKS for zone in ("", "%#z")]

    swappable = values.str.contains(_SWAPPABLE)
    times = times.fill_null(_try_formats(values, formats(*_NAMED), times.is_null() & ~swappable))
    if not swappable.any():
        return _from_time(times), None
    readings = [
        _from_time(times.fill_null(_try_formats(values, formats(f"{start}-%y", f"{start}-%Y"), swappable)))
        for name, start in (("mdy", "%m-%d"), ("dmy", "%d-%m"))
        if date_order in (None, name)
    ]
    return readings[0], None if date_order else readings[1]


def _try_formats(values: pl.Series, formats: Any, wanted: pl.Series) -> pl.Series:
    """Parse the `wanted` values, with the formats that fit a sample of those still unread."""
    times = pl.repeat(None, len(values), dtype=pl.Datetime("us"), eager=True)
    rows = (wanted & values.str.contains(r"\d")).arg_true()

    def attempt(texts: pl.Series, spelling: str) -> pl.Series:
        parsed = texts.str.to_datetime(spelling, time_unit="us", strict=False, cache=False)
        parsed = parsed.dt.replace_time_zone(None)
        return parsed.set(parsed.dt.year() < 1000, None) if "%Y" in spelling else parsed

    for spelling in formats:
        if not len(rows):
            break
        sample = rows if len(rows) <= 4096 else rows.gather_every(len(rows) // 1024)
        if attempt(values.gather(sample), spelling).count():
            parsed = attempt(values.gather(rows), spelling)
            times.scatter(rows, parsed)
            rows = rows.filter(parsed.is_null())
    return times
