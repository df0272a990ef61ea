"""Where some students stand on some skills, and the `mastery` table of that."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from kqn_dist.core.batch import Codes, Flags, Floats, Ints
from kqn_dist.model.features import NO_TIME
from kqn_dist.model.saved import SavedModel
from kqn_dist.scoring.practice import STATUSES, Practice, Thresholds
from kqn_dist.scoring.states import States


@dataclass(frozen=True)
class Cohort:
    """Some students after their last answers."""

    students: pl.DataFrame  # student_id and from_starting_state
    states: States
    practice: Practice | None  # unknown if there are only states, of a model that keeps no record

    def span(self, first: int, last: int) -> Cohort:
        practice = None if self.practice is None else self.practice.span(first, last)
        return Cohort(self.students[first:last], self.states.span(first, last), practice)


@dataclass(frozen=True)
class Columns:
    """Some of a model's skills."""

    codes: Codes
    column_of: Codes  # by the model's code, or -1
    ids: Any
    names: Any  # a skill without a name has its id
    rare: Flags

    @classmethod
    def of(cls, model: SavedModel, codes: Codes, thresholds: Thresholds) -> Columns:
        column_of = np.full(len(model.skill_ids), -1, np.int32)
        column_of[codes] = np.arange(len(codes))
        ids = pa.array([model.skill_ids[code] for code in codes])
        names = pa.array([model.skill_names[code] or model.skill_ids[code] for code in codes])
        rare = np.array(model.skill_responses)[codes] < thresholds.rare_below
        return cls(codes, column_of, ids, names.dictionary_encode(), rare)

    def labels(self, columns: Codes) -> dict[str, Any]:
        names = self.names.indices.to_numpy()
        unique = len(self.names.dictionary) == len(names)
        return {
            "skill_id": coded(columns, self.ids),
            "skill_name": coded(columns if unique else names.take(columns), self.names.dictionary),
        }


class Practised(NamedTuple):
    """The cells of a block that have been practised."""

    cells: Ints  # student * columns + column
    attempts: Codes
    correct: Codes
    time: Ints
    status: NDArray[np.int8]


@dataclass(frozen=True)
class Block:
    """Some students by some skills."""

    cohort: Cohort
    columns: Columns
    probability: Floats
    thresholds: Thresholds

    @cached_property
    def practised(self) -> Practised | None:
        if (practice := self.cohort.practice) is None:
            return None
        columns = self.columns.column_of.take(practice.skill)
        shown = slice(None) if columns.min(initial=0) >= 0 else columns >= 0
        cells = (practice.owners * self.probability.shape[1] + columns)[shown]
        attempts, correct = practice.attempts[shown], practice.correct[shown]
        status = self.thresholds.status(self.probability.take(cells), attempts, correct)
        return Practised(cells, attempts, correct, practice.time[shown], status)

    @cached_property
    def status(self) -> NDArray[np.int8]:
        """Of every cell. Where the practice is unknown, each counts as not started."""
        if self.practised is None:
            return np.zeros(self.probability.shape, np.int8)
        return self._spread(self.practised.cells, self.practised.status).reshape(self.probability.shape)

    def mastery(self) -> Any:
        (rows, width), students = self.probability.shape, self.cohort.students
        labels = self.columns.labels(np.tile(np.arange(width, dtype=np.int32), rows))
        attempts, correct, last, status = self._own_columns()
        return complete_table(
            {
                "student_id": self.student_ids(np.repeat(np.arange(rows, dtype=np.int32), width)),
                "skill_id": labels["skill_id"],
                "probability": self.probability.ravel(),
                "attempts": attempts,
                "from_starting_state": _flags(np.repeat(students["from_starting_state"].to_numpy(), width)),
                "skill_name": labels["skill_name"],
                "correct": correct,
                "last_answered_at": last,
                "status": status,
                "rare_skill": _flags(np.tile(self.columns.rare, rows)),
            },
            but=["last_answered_at"]
            if self.practised
            else ["attempts", "correct", "last_answered_at", "status"],
        )

    def student_ids(self, rows: Codes) -> Any:
        return coded(rows, self.cohort.students["student_id"].to_arrow())

    def _own_columns(self) -> list[Any]:
        size, moment = self.probability.size, pa.timestamp("us")
        if (own := self.practised) is None:
            return [pa.nulls(size, kind) for kind in (pa.int32(), pa.int32(), moment, pa.string())]
        timed = own.time != NO_TIME
        cells = own.cells[timed]
        valid = _flags(self._spread(cells, np.ones(len(cells), np.bool_))).buffers()[1]
        times = pa.py_buffer(self._spread(cells, own.time[timed] * 10**6))
        return [
            self._spread(own.cells, own.attempts),
            self._spread(own.cells, own.correct),
            pa.Array.from_buffers(moment, size, [valid, times]),
            coded(self.status.ravel(), pa.array(STATUSES)),
        ]

    def _spread(self, cells: Ints, values: NDArray[Any]) -> NDArray[Any]:
        every = np.zeros(self.probability.size, values.dtype)
        every[cells] = values
        return every


def complete_table(columns: dict[str, Any], but: Collection[str] = ()) -> Any:
    """An Arrow table that declares its columns free of nulls, which Parquet then writes twice as fast."""
    table = pa.table(columns)
    schema = pa.schema(field.with_nullable(field.name in but) for field in table.schema)
    return pa.Table.from_arrays(table.columns, schema=schema)


def coded(places: NDArray[Any], values: Any) -> Any:
    """`values[places]`, as a dictionary column."""
    return pa.DictionaryArray.from_arrays(places, values, safe=False)


def _flags(values: Flags) -> Any:
    """NumPy packs bits many times faster than Arrow."""
    bits = pa.py_buffer(np.packbits(values, bitorder="little"))
    return pa.Array.from_buffers(pa.bool_(), len(values), [None, bits])
