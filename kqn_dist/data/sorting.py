"""Putting rows in order by student and time, and seeing which way a file's order column runs.

Rows are a Polars frame with integer `student` and `skill`, and where known `order`, `nanos`, `counter`
and `item`.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from kqn_dist.core.batch import Flags, Ints
from kqn_dist.core.jit import compiled
from kqn_dist.data.arrays import Places, lookup, read_only

_NONE = read_only(np.empty(0, np.int32))


def time_columns(rows: pl.DataFrame) -> list[str]:
    return [name for name in ("order", "nanos") if name in rows]


def changes(*columns: NDArray[np.generic]) -> Flags:
    """Whether each row differs from the one before in any of `columns`. The first row does."""
    changed = np.ones(len(columns[0]), np.bool_)
    changed[1:] = columns[0][1:] != columns[0][:-1]
    for column in columns[1:]:
        changed[1:] |= column[1:] != column[:-1]
    return changed


def moments(rows: pl.DataFrame) -> Flags:
    """Whether each of some rows `in_order` is its student's first at its time."""
    return changes(*(rows[name].to_numpy() for name in ("student", *time_columns(rows))))


def sort_order(*keys: NDArray[np.integer]) -> Places:
    """The order that sorts rows by the first key, then by the second, and so on. Ties keep their order.

    NumPy sorts plain 64-bit numbers with SIMD, several times as fast as it does anything else. So each row
    becomes one number, with the keys in its high bits and its place in the low ones. Keys that are too wide
    for that take several rounds, from their last bits to their first.
    """
    size, places = len(keys[0]), None
    if not size:
        return np.empty(0, np.uint32)
    packed, digits = np.arange(size, dtype=np.uint64), np.empty(size, np.uint64)
    used = place_bits = (size - 1).bit_length()

    def sorted_places() -> Places:
        if not (packed[1:] > packed[:-1]).all():
            packed.sort()
        order = packed.astype(np.uint32)
        order &= (1 << place_bits) - 1
        return order if places is None else lookup(places, order)

    for key in reversed(keys):
        low, done = key.min(), 0
        width = (int(key.max()) - int(low)).bit_length()
        while done < width:
            if used == 64:
                places, used = sorted_places(), place_bits
                packed = np.arange(size, dtype=np.uint64)
            values = key if places is None else lookup(key, places)
            np.subtract(values, low, out=digits.view(np.int64), dtype=np.int64)
            if done:
                digits >>= done
            digits <<= used  # which drops the bits that must wait for the next round
            packed |= digits
            taken = min(width - done, 64 - used)
            used, done = used + taken, done + taken
    return sorted_places()


def take(rows: pl.DataFrame, places: Places) -> pl.DataFrame:
    """`rows[places]`, in half the time where most columns are integers."""
    indices = pl.Series(places)
    return pl.DataFrame(
        [
            pl.Series(column.name, lookup(column.to_numpy(), places))
            if column.dtype.is_integer() and not column.has_nulls()
            else column.gather(indices)
            for column in rows
        ]
    )


def in_order(rows: pl.DataFrame) -> pl.DataFrame:
    """By student, then time, then counter. Ties keep their order."""
    students = _column(rows, "student", np.int32)
    if "order" in rows and _steps(students, *_times(rows), _NONE)[1]:
        rows = take(rows, sort_order(students, *_times(rows)[: len(time_columns(rows))]))
    else:
        rows = take(rows, _by_student(students))
    return _ties_by_counter(rows) if "counter" in rows else rows


def _ties_by_counter(rows: pl.DataFrame) -> pl.DataFrame:
    """Tied rows among which the counter restarts, as in two quizzes on one date, keep their order."""
    opens, counter = moments(rows), _column(rows, "counter", np.int64)
    if not (~opens[1:] & (counter[1:] < counter[:-1])).any():
        return rows
    ties = np.cumsum(opens) - 1
    restarts, _ = _restarts(np.flatnonzero(opens), counter, _items(rows), _column(rows, "skill", np.int32))
    return take(rows, sort_order(ties, np.where(restarts[ties] > 0, 0, counter)))


@dataclass(frozen=True)
class Trend:
    """How the order column moves from each of a student's rows to their next, down the file."""

    rises: int = 0
    falls: int = 0
    turns: int = 0  # summed over students: the rarer of rising and falling
    restarts: int = 0  # returns to a student's lowest value

    def __add__(self, other: Trend) -> Trend:
        return Trend(*(value + getattr(other, name) for name, value in vars(self).items()))

    @classmethod
    def of(cls, rows: pl.DataFrame, may_restart: bool) -> Trend:
        """Of rows in file order, with their `source`."""
        students = _column(rows, "student", np.int32)
        rises, falls = _steps(students, *_times(rows), _column(rows, "source", np.int32))
        if not may_restart or not _steps(students, *_times(rows), _NONE)[1]:
            return cls(rises, falls)
        rows = take(rows, _by_student(students))
        restarts, turns = _restarts(
            np.flatnonzero(changes(rows["student"].to_numpy())),
            _column(rows, "order", np.int64),
            _items(rows),
            _column(rows, "skill", np.int32),
        )
        return cls(rises, falls, int(turns.sum()), int(restarts.sum()))

    @property
    def is_falling(self) -> bool:
        return self.falls > 4 * self.rises

    @property
    def is_restarting(self) -> bool:
        """In a shuffled file, or one sorted by skill, few of the turns lead back to the lowest value."""
        return 2 * self.restarts > self.turns


def _column[T: np.generic](rows: pl.DataFrame, name: str, kind: type[T]) -> NDArray[T]:
    column = rows[name].fill_null(0) if rows[name].has_nulls() else rows[name]
    return read_only(column.to_numpy().astype(kind, copy=False))


def _times(rows: pl.DataFrame) -> tuple[Ints, NDArray[np.int32]]:
    nanos = _column(rows, "nanos", np.int32) if "nanos" in rows else _NONE
    return _column(rows, "order", np.int64), nanos


def _items(rows: pl.DataFrame) -> NDArray[np.uint64]:
    return rows["item"].hash().to_numpy(writable=True) if "item" in rows else np.empty(0, np.uint64)


@compiled()
def _steps(
    students: NDArray[np.int32], order: Ints, nanos: NDArray[np.int32], sources: NDArray[np.int32]
) -> tuple[int, int]:
    """How often a student's time rises and falls: within one source, unless `sources` is empty."""
    latest = np.full(students.max() + 1 if len(students) else 0, -1)
    rises = falls = 0
    for row, student in enumerate(students):
        before, latest[student] = latest[student], row
        if before < 0 or (len(sources) and sources[before] != sources[row]):
            continue
        if order[row] == order[before] and len(nanos):
            rises, falls = rises + (nanos[row] > nanos[before]), falls + (nanos[row] < nanos[before])
        else:
            rises, falls = rises + (order[row] > order[before]), falls + (order[row] < order[before])
    return rises, falls


@compiled()
def _restarts(
    firsts: Ints, values: Ints, items: NDArray[np.uint64], skills: NDArray[np.int32]
) -> tuple[Ints, Ints]:
    """For each run of rows that begins at one of `firsts`, the `restarts` and `turns` of a `Trend`."""
    restarts, turns = np.zeros(len(firsts), np.int64), np.zeros(len(firsts), np.int64)
    for run, first in enumerate(firsts):
        end = firsts[run + 1] if run + 1 < len(firsts) else len(values)
        lowest = first + values[first:end].argmin()
        rises = falls = 0
        for row in range(first + 1, end):
            rises, falls = rises + (values[row] > values[row - 1]), falls + (values[row] < values[row - 1])
            if row > lowest and values[row] == values[lowest] != values[row - 1]:
                further_skill = (
                    len(items) > 0 and items[row] == items[lowest] and skills[row] != skills[lowest]
                )
                restarts[run] += not further_skill
        turns[run] = min(rises, falls)
    return restarts, turns


@compiled()
def _by_student(students: NDArray[np.int32]) -> Places:
    """The same as `sort_order(students)`, by counting."""
    counts = np.bincount(students)
    free, result = np.cumsum(counts) - counts, np.empty(len(students), np.uint32)
    for place, student in enumerate(students):
        result[free[student]] = place
        free[student] += 1
    return result
