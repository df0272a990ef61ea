"""Which skills a student should practise next."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from kqn_dist.core.batch import Codes, Floats, Ints
from kqn_dist.core.jit import compiled
from kqn_dist.model.saved import SavedModel
from kqn_dist.scoring import next_skills
from kqn_dist.scoring.mastery import Block, coded, complete_table
from kqn_dist.scoring.practice import MASTERED, NOT_STARTED

TARGET = 0.7
REASONS = ("in progress", "comes next", "review", "near target")
_IN_PROGRESS, _COMES_NEXT, _REVIEW, _NEAR_TARGET = range(4)

_RECENT_SKILLS = 8  # whose successors count

Priorities = NDArray[np.float64]


@dataclass(frozen=True)
class Recommender:
    """With `nearest`, only the distance from the `target` counts. Otherwise the student's path comes first.

    A student's n-th latest skill weighs `decay` ** n. It passes that weight on to the skills that usually
    come next, by their shares, and keeps `stay` times as much for itself.
    """

    model: SavedModel
    target: float = TARGET
    nearest: bool = False
    decay: float = 0.6
    stay: float = 0.3

    def priorities(self, block: Block) -> Priorities:
        """Students by skills; the highest is the best. Over 0 is on the path, and -inf is never chosen."""
        priorities: Priorities = -np.abs(block.probability - np.float32(self.target)).astype(np.float64)
        if not self.nearest and (practice := block.cohort.practice) is not None:
            path = practice.offsets, practice.skill, practice.last
            _follow(priorities, path, self._shares, block.columns.column_of, self.decay, self.stay)
            mastered = block.status == MASTERED
            priorities[mastered] = -1 - block.probability[mastered]
        priorities[:, block.columns.rare] = -np.inf
        return priorities

    def skills(self, block: Block, count: int) -> Any:
        """The `recommendations` table: `count` skills for each student, or all that are not rare."""
        count = min(count, int((~block.columns.rare).sum()))
        best, chosen = (found.numpy() for found in torch.from_numpy(self.priorities(block)).topk(count))
        reasons = np.full(chosen.shape, _NEAR_TARGET, np.int8)
        if not self.nearest:
            status = np.take_along_axis(block.status, chosen, 1)
            reasons[best > 0] = _COMES_NEXT
            reasons[status != NOT_STARTED] = _IN_PROGRESS
            reasons[status == MASTERED] = _REVIEW
        labels = block.columns.labels(chosen.ravel().astype(np.int32))
        return complete_table(
            {
                "student_id": block.student_ids(np.repeat(np.arange(len(chosen), dtype=np.int32), count)),
                "rank": np.tile(np.arange(1, count + 1, dtype=np.int32), len(chosen)),
                "skill_id": labels["skill_id"],
                "probability": np.take_along_axis(block.probability, chosen, 1).ravel(),
                "skill_name": labels["skill_name"],
                "reason": coded(reasons.ravel(), pa.array(REASONS)),
            }
        )

    @cached_property
    def _shares(self) -> tuple[Codes, Floats]:
        return next_skills.shares(self.model.next_skills, len(self.model.skill_ids))


@compiled()
def _follow(
    priorities: Priorities,
    path: tuple[Ints, Codes, Codes],
    successors: tuple[Codes, Floats],
    column_of: Codes,
    decay: float,
    stay: float,
) -> None:
    """Give the skills on each student's path their weights. Nearness to the target then only breaks ties."""
    (offsets, skills, last), (following, shares) = path, successors
    for student, row in enumerate(priorities):
        first, end, weight, before = offsets[student], offsets[student + 1], 1.0, 2**31
        for place in range(first, end):  # however long ago it was left, the latest first
            _add(row, column_of[skills[place]], 1e-6 * (1 + last[place] / (last[place] + 1000)))
        for _ in range(max(min(end - first, _RECENT_SKILLS), 1)):
            skill, latest = next_skills.START, -1
            for place in range(first, end):
                if latest < last[place] < before:
                    skill, latest = skills[place], last[place]
            if skill != next_skills.START:
                _add(row, column_of[skill], stay * weight)
            for place, share in enumerate(shares[skill]):
                _add(row, column_of[following[skill, place]], share * weight)
            weight, before = weight * decay, latest


@compiled(forceinline=True)
def _add(row: Priorities, column: int, weight: float) -> None:
    if column >= 0 and weight > 0:
        row[column] = weight + (row[column] if row[column] > 0 else 1e-9 * (1 + row[column]))
