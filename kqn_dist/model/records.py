"""Students' records as they are stored, and taking them through responses: a batch, or one attempt."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from kqn_dist.core.batch import Codes, Flags, Floats, Histories, Ints, Ragged
from kqn_dist.core.jit import compiled
from kqn_dist.model.features import (
    INPUT_FEATURES,
    NO_TIME,
    QUERY_FEATURES,
    SKILL_SIZE,
    STUDENT_FEATURES,
    STUDENT_SIZE,
    Address,
    Key,
    Number,
    absorb,
    counts_are_sound,
    describe,
    describe_student,
    residual_of,
)
from kqn_dist.model.targets import Queries
from kqn_dist.ops.cpu.planning import chain
from kqn_dist.ops.cpu.simd import at, pointer

TYPICAL = (np.int32(0), np.float32(0), np.float32(0))  # a question's key, difficulty and evidence
_ENTRY = 1 + SKILL_SIZE  # a skill's code and its part
_BLANK = np.zeros(STUDENT_SIZE, np.float32)  # the part of a new student, or of an untried skill
_inline = compiled(forceinline=True, _nrt=False)


@dataclass(frozen=True)
class Records(Ragged):
    """Each student's part, then the code and the part of each skill. Empty for a new student."""

    offsets: Ints
    values: Floats

    @classmethod
    def blank(cls, students: int) -> Self:
        return cls(np.zeros(students + 1, np.int64), np.empty(0, np.float32))

    def _select(self, students: Ints | slice, offsets: Ints, rows: Ints | slice) -> Self:
        return type(self)(offsets, self.values[rows])


@_inline
def _copy(source: Address, target: Address, count: int) -> None:
    for place in range(count):
        target[place] = source[place]


class Responses(NamedTuple):
    """The columns of a batch that features are made of."""

    skill: Codes
    correct: Flags
    start: Flags
    time: Ints
    key: Codes
    difficulty: Floats
    evidence: Floats

    @classmethod
    def of(cls, batch: Histories) -> Responses:
        """Where the log has no questions, each is the typical one."""
        missing = {
            "time": np.int64(NO_TIME),
            "key": np.int32(0),
            "difficulty": np.float32(0),
            "evidence": np.float32(0),
        }
        found = (
            batch[n] if n in batch.columns else np.full(batch.responses, missing[n]) for n in cls._fields
        )
        return cls._make(column if column.flags.writeable else column.copy() for column in found)


class Features(NamedTuple):
    inputs: Floats  # [responses, INPUT_FEATURES]
    students: Floats  # [queries, STUDENT_FEATURES]
    difficulties: Floats  # [queries]
    described: Ints  # the queries that are not plain
    queries: Floats  # [described, QUERY_FEATURES]
    records: Records  # at the end, if asked for


def compute_features(
    batch: Histories, queries: Queries, priors: Floats, records: Records | None, final: bool
) -> Features:
    """Take students through their responses, from `records` on, and describe each query on the way."""
    records = records or Records.blank(len(batch))
    asked = queries.states, np.require(queries.skills, requirements="W"), queries.responses
    inputs, students, difficulties, described, features, offsets, values = _walk(
        batch.offsets, Responses.of(batch), priors, asked, records.offsets, records.values, final
    )
    return Features(inputs, students, difficulties, described, features, Records(offsets, values))


@compiled(error_model="numpy")
def _walk(
    offsets: Ints,
    responses: Responses,
    priors: Floats,
    queries: tuple[Ints, Codes, Ints],
    record_offsets: Ints,
    record_values: Floats,
    final: bool,
) -> tuple[Floats, Floats, Floats, Ints, Floats, Ints, Floats]:
    """Each student's record grows in place at the end of `values`, where `place_of` finds its skills."""
    (states, asked_skills, about), count = queries, len(offsets) - 1
    skill_of, correct, start, time, key, difficulty, evidence = responses
    first_query, next_query = chain(states, len(skill_of) + count)
    residuals = np.empty(len(skill_of), np.float32)
    for r, k in enumerate(skill_of):  # by itself, so that the walk does not wait for each exponential
        residuals[r] = residual_of(correct[r], priors[k], difficulty[r])
    inputs = np.empty((len(skill_of), INPUT_FEATURES), np.float32)
    students = np.empty((len(about), STUDENT_FEATURES), np.float32)
    features = np.empty((len(about), QUERY_FEATURES), np.float32)
    difficulties, described = np.empty(len(about), np.float32), np.empty(len(about), np.int64)
    most = len(record_values) + count * STUDENT_SIZE + (min(len(skill_of), count * len(priors)) + 1) * _ENTRY
    values, ends = np.empty(most, np.float32), np.zeros(count + 1, np.int64)
    place_of, blank, found = np.zeros(len(priors), np.int32), pointer(_BLANK), 0
    for i in range(count):
        record, length = at(pointer(values), ends[i]), record_offsets[i + 1] - record_offsets[i]
        _copy(blank, record, STUDENT_SIZE)
        _copy(at(pointer(record_values), record_offsets[i]), record, length)
        length = max(length, STUDENT_SIZE)
        for first in range(STUDENT_SIZE, length, _ENTRY):
            place_of[int(record[first])] = first
        for r in range(offsets[i], offsets[i + 1] + 1):
            _copy(blank, at(record, length), _ENTRY)  # the entry of any skill that is not yet tried
            query = first_query[r + i]
            while query >= 0:
                q, skill = about[query], at(record, (place_of[asked_skills[query]] or length) + 1)
                now = NO_TIME if q < 0 else time[r]  # when the block began
                describe_student(record, now, at(pointer(students), query * STUDENT_FEATURES))
                question = (key[q], difficulty[q], evidence[q]) if q >= 0 else TYPICAL
                described[found], difficulties[query] = query, question[1]
                out = at(pointer(features), found * QUERY_FEATURES)
                found += describe(record, skill, now, question[0], question[1], question[2], out)
                query = next_query[query]
            if r < offsets[i + 1]:
                first = place_of[skill_of[r]] = place_of[skill_of[r]] or length
                record[first], length = skill_of[r], max(length, first + _ENTRY)
                skill, out = at(record, first + 1), at(pointer(inputs), r * INPUT_FEATURES)
                absorb(record, skill, correct[r], start[r], time[r], key[r], residuals[r], difficulty[r], out)
        for first in range(STUDENT_SIZE, length, _ENTRY):
            place_of[int(record[first])] = 0
        ends[i + 1] = ends[i] + (length if final and length > STUDENT_SIZE else 0)
    return inputs, students, difficulties, described[:found], features[:found], ends, values[: ends[-1]]


@compiled(error_model="numpy")
def absorb_attempt(
    record: Floats, skills: Codes, correct: bool, time: int, key: Key, priors: Floats, difficulty: Number
) -> tuple[Floats, Floats]:
    """One record after an attempt, changed in place unless it had to grow; and the features for the RNN."""
    inputs = np.empty((len(skills), INPUT_FEATURES), np.float32)
    for place, code in enumerate(skills):
        first = _find(pointer(record), len(record), code)
        if first >= len(record):
            shorter, record = record, np.zeros(first + _ENTRY, np.float32)
            for known, value in enumerate(shorter):
                record[known] = value
            record[first] = code
        student, out = pointer(record), at(pointer(inputs), place * INPUT_FEATURES)
        residual = residual_of(correct, priors[code], difficulty)
        absorb(student, at(student, first + 1), correct, place == 0, time, key, residual, difficulty, out)
    return record, inputs


@_inline
def _find(record: Address, length: int, skill: int) -> int:
    """Where a skill stands in a record, or would."""
    first: int = STUDENT_SIZE
    while first < length and record[first] != skill:
        first += _ENTRY
    return first


@_inline
def student_part(offsets: Ints, values: Floats, student: int) -> Address:
    """Where a student's record begins among `Records`."""
    return (
        at(pointer(values), offsets[student]) if offsets[student + 1] > offsets[student] else pointer(_BLANK)
    )


@_inline
def entries_of(offsets: Ints, student: int) -> range:
    """The place in that record of each skill's code, which its part follows."""
    return range(STUDENT_SIZE, offsets[student + 1] - offsets[student], _ENTRY)


@_inline
def skill_part(offsets: Ints, values: Floats, student: int, skill: int) -> Address:
    record, length = student_part(offsets, values, student), offsets[student + 1] - offsets[student]
    first = _find(record, length, skill)
    return at(record, first + 1) if first < length else pointer(_BLANK)


def is_sound(record: Floats, skills: int) -> bool:
    """Whether a record from outside is safe to use: compiled code takes its counts and codes as indices."""
    if not len(record):
        return True
    if len(record) <= STUDENT_SIZE or (len(record) - STUDENT_SIZE) % _ENTRY:
        return False
    parts = record[STUDENT_SIZE:].reshape(-1, _ENTRY)
    return bool(0 <= parts[:, 0].min() <= parts[:, 0].max() < skills) and counts_are_sound(
        record[:STUDENT_SIZE], parts[:, 1:]
    )
