"""Summing students' residuals over pairs of skills: what reports group skills by, and judge groups with."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kqn_dist.core.batch import Flags, Histories, Ints, offsets_of
from kqn_dist.core.hashing import mix
from kqn_dist.core.jit import compiled
from kqn_dist.core.loader import HistoryLoader
from kqn_dist.model.questions import Questions
from kqn_dist.model.skill_pairs import SkillPairs
from kqn_dist.training import difficulty
from kqn_dist.training.difficulty import Sums

FEWEST_STUDENTS = 3
"""In each half, for a pair to be kept: so that no sum is about one student."""

_PAIRS, _FEWEST_PARTNERS = 2**18, 32  # a skill keeps its share of the pairs, those with the most students
_REACH = 128  # a student's skill is paired with this many that they practised before it, and after it
_NEAR_SKILLS = 4.0  # nearness falls by a factor of e over this many skills
_STUDENTS_PER_SKILL, _MOST_RESIDUALS = 10_000, 2**22  # on average, and in all: then reading stops


@dataclass(frozen=True)
class _Residuals:
    """One for each student and skill. A student's are together, in the order in which they practised."""

    lengths: Ints  # by student, as are the next two
    ability: Sums
    half: Ints
    skill: Ints
    value: Sums


def count_pairs(
    students: HistoryLoader, skills: int, questions: Questions | None, earlier: SkillPairs | None = None
) -> SkillPairs:
    """`students` have `fold` and `item` hashes. They are stored in random order, so the first are a sample.

    An `earlier` model's students may be among them, so sums do not add up: a pair keeps the larger sample.
    """
    if questions is None:
        questions = difficulty.estimate(HistoryLoader.of(students.head(_MOST_RESIDUALS // 2)), skills)
    parts, room = [], min(_STUDENTS_PER_SKILL * skills, _MOST_RESIDUALS)
    for chunk in students:
        parts.append(_residuals(chunk, skills, questions))
        if (room := room - len(parts[-1].skill)) <= 0:
            break
    joined = _Residuals(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))
    pairs = _sum_pairs(joined, skills)
    if earlier is not None:
        pairs = SkillPairs(
            *map(np.concatenate, zip(vars(pairs).values(), vars(earlier).values(), strict=True))
        )
    pairs = pairs.take(np.argsort(-pairs.students.sum(1), kind="stable"))
    pairs = pairs.take(np.unique(pairs.first.astype(np.int64) * skills + pairs.second, return_index=True)[1])
    most = skills * _partners(skills)
    return pairs.take(np.sort(np.argsort(-pairs.students.sum(1), kind="stable")[:most]))


def _partners(skills: int) -> int:
    return max(_FEWEST_PARTNERS, _PAIRS // skills)


def _one_skill_each(histories: Histories) -> Flags:
    """One response of each attempt. An answer that counted for two skills would make them correlate."""
    starts = np.flatnonzero(histories["start"])
    sizes = np.diff(starts, append=histories.responses).astype(np.uint64)
    keep = np.zeros(histories.responses, np.bool_)
    keep[starts + (mix(starts.astype(np.uint64)) % sizes).astype(np.int64)] = True
    return keep


def _residuals(histories: Histories, skills: int, questions: Questions) -> _Residuals:
    if not histories["start"].all():
        histories = histories.where(_one_skill_each(histories))
    histories = histories.take(np.flatnonzero(histories.lengths))
    owner, correct = histories.owners, histories["correct"]
    odds = np.exp(difficulty.average_logits(questions, histories))
    ability = difficulty.abilities_of(histories.offsets, odds, correct, np.ones_like(odds), 4)
    chance = 1 - 1 / (1 + odds * np.exp(ability)[owner])
    keys, place = np.unique(owner * skills + histories["skill"], return_inverse=True)
    value = np.bincount(place, correct - chance) / (np.bincount(place, chance * (1 - chance)) + 1)
    order = np.argsort(np.bincount(place, np.arange(len(place))) / np.bincount(place), kind="stable")
    half = histories["fold"][histories.offsets[:-1]].astype(np.int64) % 2
    return _Residuals(np.bincount(keys // skills), ability, half, keys[order] % skills, value[order])


def _standardised(residuals: _Residuals, skills: int) -> Sums:
    """With unit variance for each skill, and without what a parabola in ability explains.

    Skills that tell strong students from weak ones equally well would otherwise look related.
    """
    skill, ability = residuals.skill, np.repeat(residuals.ability, residuals.lengths)
    moments = np.stack([np.bincount(skill, ability**power, skills) for power in range(5)], 1)
    targets = np.stack(
        [np.bincount(skill, residuals.value * ability**power, skills) for power in range(3)], 1
    )
    gram = moments[:, np.add.outer(range(3), range(3))] + np.eye(3)
    a, b, c = np.linalg.solve(gram, targets[..., None])[..., 0].T
    value = residuals.value - a[skill] - ability * (b[skill] + ability * c[skill])
    spread = np.sqrt(np.bincount(skill, value**2, skills) / np.maximum(moments[:, 0], 1))
    return np.asarray(value / np.maximum(spread, 1e-6)[skill])


def _sum_pairs(residuals: _Residuals, skills: int) -> SkillPairs:
    """Each skill with its partners, so most pairs come twice."""
    skill, value, offsets = residuals.skill, _standardised(residuals, skills), offsets_of(residuals.lengths)
    owner = np.repeat(np.arange(len(residuals.lengths)), residuals.lengths)
    students = np.bincount(2 * skill + residuals.half[owner], minlength=2 * skills).reshape(skills, 2)
    by_skill = np.split(np.argsort(skill, kind="stable"), np.cumsum(students.sum(1))[:-1])
    nearness = np.exp(-np.arange(_REACH + 1) / _NEAR_SKILLS)
    sums, met, ends, kept = np.zeros((skills, 2, 4)), np.zeros(skills, np.bool_), [], []
    for own, rows in enumerate(by_skill):
        _add_partners(rows, owner, offsets, residuals.half, skill, value, nearness, sums, met)
        touched = np.flatnonzero(met)
        others = touched[sums[touched, :, 0].min(1) >= FEWEST_STUDENTS]
        others = others[np.argsort(-sums[others, :, 0].sum(1), kind="stable")[: _partners(skills)]]
        ends.append(np.sort([np.full_like(others, own), others], axis=0))
        kept.append(sums[others].astype(np.float32))
        sums[touched], met[touched] = 0, False
    first, second = np.concatenate(ends, axis=1).astype(np.int32)
    both, products, squares, near = np.concatenate(kept).transpose(2, 0, 1)
    overlap = (both / np.sqrt(students[first] * students[second])).astype(np.float32)
    return SkillPairs(first, second, both, products, squares, near, overlap)


@compiled()
def _add_partners(
    rows: Ints,
    owners: Ints,
    offsets: Ints,
    halves: Ints,
    skills: Ints,
    values: Sums,
    nearness: Sums,
    sums: NDArray[np.float64],
    met: Flags,
) -> None:
    """For one skill's `rows`, add to the sums of each other skill of the same students."""
    reach = len(nearness) - 1
    for row in rows:
        student = owners[row]
        half = halves[student]
        for other in range(max(offsets[student], row - reach), min(offsets[student + 1], row + reach + 1)):
            if other != row:
                skill, product = skills[other], values[row] * values[other]
                sums[skill, half, 0] += 1
                sums[skill, half, 1] += product
                sums[skill, half, 2] += product * product
                sums[skill, half, 3] += nearness[abs(other - row)]
                met[skill] = True
