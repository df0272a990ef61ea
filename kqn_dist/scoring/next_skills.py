"""Which skills usually come next in a training log: the table that a saved model keeps as `next_skills`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

from kqn_dist.core.batch import Codes, Floats, Histories, ranges
from kqn_dist.model.saved import NO_NEXT_SKILLS
from kqn_dist.scoring.practice import Practice

START = -1
"""Stands before each student's first skill."""

_WINDOW = 3  # a skill comes next if it is among the next so many that a student begins
_KEPT, _TRACKED = 16, 128  # for each skill: in the model, and between shards
_FEWEST_STUDENTS = 3  # so that the table says nothing about any one student


def count_next_skills(students: Iterable[Histories], skills: int, earlier: Any = NO_NEXT_SKILLS) -> Any:
    """How many `students` began `next` soon after `skill`, added to the counts of an `earlier` model."""
    counts = pl.DataFrame(earlier)
    for histories in students:
        practice = Practice.of(histories, skills)
        begun = np.insert(practice.skill, practice.offsets[:-1], START)
        starts = practice.offsets[:-1] + np.arange(len(practice))
        parts = [counts]
        for step in range(1, _WINDOW + 1):
            rows = ranges(starts, np.maximum(practice.lengths + 1 - step, 0))
            pairs = pl.DataFrame({"skill": begun[rows], "next": begun[rows + step]})
            parts.append(pairs.with_columns(students=pl.repeat(1, pl.len(), dtype=pl.Int64)))
        counts = _commonest(pl.concat(parts).group_by("skill", "next").sum(), _TRACKED)
    common = counts.filter(pl.col("students") >= _FEWEST_STUDENTS)
    return _commonest(common, _KEPT).to_arrow().cast(NO_NEXT_SKILLS.schema)


def shares(table: Any, skills: int) -> tuple[Codes, Floats]:
    """A row for each skill, and a last one for `START`: the skills that come next, and the share of each."""
    skill, following, students = (table[name].to_numpy() for name in table.column_names)
    codes, counts = np.zeros((skills + 1, _KEPT), np.int32), np.zeros((skills + 1, _KEPT), np.float32)
    places = np.arange(len(skill)) - np.searchsorted(skill, skill)
    codes[skill, places], counts[skill, places] = following, students
    counts /= np.maximum(counts.sum(1, keepdims=True), 1)
    return codes, counts


def _commonest(counts: pl.DataFrame, most: int) -> pl.DataFrame:
    ordered = counts.sort("skill", "students", "next", descending=[False, True, False])
    return ordered.filter(pl.int_range(pl.len()).over("skill") < most)
