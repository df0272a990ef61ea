"""A student's record, and the features that it gives. Training, batch scoring and `Student` all use these.

The record is a few running sums for the student and for each skill that they have practised, and their
latest questions. `absorb` updates it in constant time, and `describe` reads a query's features from it.
A *residual* is an answer minus the chance that an average student has on that skill and question.

All of it is float32, in which counts and keys are exact, so a stored record carries on to the last bit.
"""

from typing import Any

import numpy as np

from kqn_dist.core.batch import Floats
from kqn_dist.core.jit import compiled
from kqn_dist.ops.cpu.simd import WIDTH, clamp, load, splat, total

RECENT = 64
"""How many attempts back the record remembers the questions."""

BREAK = 1800
"""Seconds. The gap before an answer includes the time taken over it, which gives the answer away. So a
shorter gap counts as none, and a longer one in whole units of this."""

Key = int | np.int32
Number = float | np.float32

NO_TIME = -(2**39)

# The student's part of a record. A time takes two places. The ring has 2 * key + correct for each attempt.
RESPONSES, ATTEMPTS, SUM, MEAN, TIME, RING = 0, 1, 2, 3, 4, 6
STUDENT_SIZE = RING + RECENT
# A skill's part.
RIGHT, WRONG, FAST, SLOW, SKILL_SUM, LAST, SKILL_TIME = range(7)
SKILL_SIZE = 8

INPUT_FEATURES, STUDENT_FEATURES, QUERY_FEATURES = 5, 4, 20
BREAK_FEATURES = [3, 11]
OPTIONAL_FEATURES = [*BREAK_FEATURES, *range(12, 19)]
"""The query features that only a log with times or with questions gives."""

Address = Any
"""Of float32 numbers, from `simd.pointer`. A view of an array would cost more to make than the features."""

_F = np.float32  # numba would widen an expression with a plain Python number to float64
_LOGS = np.log1p(np.arange(2**15, dtype=np.float32))
_inline = compiled(forceinline=True, error_model="numpy", _nrt=False)


@_inline
def _log(count: Any) -> Any:
    return _LOGS[np.uint32(count)] if count < len(_LOGS) else _F(np.log1p(count))


@_inline
def time_at(record: Address, place: int) -> int:
    return int(record[place]) * 2**16 + int(record[place + 1]) + NO_TIME


@_inline
def _set_time(record: Address, place: int, time: int) -> None:
    record[place], record[place + 1] = (time - NO_TIME) >> 16, (time - NO_TIME) & (2**16 - 1)


@_inline
def _breaks(earlier: int, later: int) -> int:
    """The gap between two times, in whole units of `BREAK`."""
    return max(later - earlier, 0) // BREAK * (earlier != NO_TIME)


@_inline
def is_tried(skill: Address) -> bool:
    return bool(skill[LAST] > 0)


@_inline
def recent_attempt(student: Address, since: int) -> int:
    """`2 * key + correct` of the attempt that has had `since` others after it."""
    return int(student[RING + (int(student[ATTEMPTS]) - 1 - since) % RECENT])


@_inline
def describe_student(student: Address, now: int, out: Address) -> None:
    """The first `STUDENT_FEATURES` of a query, which are the same for every skill."""
    out[0] = _F(3) * student[SUM] / (student[RESPONSES] + _F(10))
    out[1] = _F(3) * student[MEAN]
    out[2] = _log(student[RESPONSES]) / _F(4)
    out[3] = _log(_breaks(time_at(student, TIME), now)) / _F(3)


@_inline
def _in_ring(student: Address, entry: Key) -> int:
    """How often the ring holds `entry`. All are whole numbers, so each other one differs by at least 1."""
    others = splat(0.0)
    for place in range(RING, RING + RECENT, WIDTH):
        differs = clamp(load(student, place) - _F(entry), 1.0)
        others = others + differs * differs
    return RECENT - int(total(others))


@_inline
def _recall(student: Address, key: Key) -> tuple[int, int, int, int]:
    """Of recent attempts at a question: how many right and wrong, the last (±1), and the attempts since."""
    right, wrong = (_in_ring(student, 2 * key + 1), _in_ring(student, 2 * key)) if key else (0, 0)
    if right + wrong:
        for since in range(RECENT):
            entry = recent_attempt(student, since)
            if entry >> 1 == key:
                return right, wrong, 2 * (entry & 1) - 1, since
    return 0, 0, 0, 0


@_inline
def describe(
    student: Address, skill: Address, now: int, key: Key, difficulty: Number, evidence: Number, out: Address
) -> bool:
    """The features of a query about a question of a skill, at the time `now`.

    False for a *plain* query, which has none: a typical question of a skill that the student has not tried.
    """
    if not (evidence or is_tried(skill)):
        return False
    describe_student(student, now, out)
    tries, last = skill[RIGHT] + skill[WRONG], time_at(student, TIME)
    out[4], out[5] = _log(skill[RIGHT]) / _F(2), _log(skill[WRONG]) / _F(2)
    out[6], out[7] = _F(2) * skill[FAST], _F(3) * skill[SLOW]
    out[8] = _F(3) * skill[SKILL_SUM] / (tries + _F(3))
    out[9] = tries == 0
    out[10] = _log(student[RESPONSES] - skill[LAST]) / _F(3) * _F(tries != 0)
    out[11] = _log(_breaks(time_at(skill, SKILL_TIME), last) + _breaks(last, now)) / _F(3)
    right, wrong, answer, since = _recall(student, key)
    out[12], out[13], out[14] = _log(right), _log(wrong), answer
    out[15] = _F(1) - _log(since) / _F(5) if answer else _F(0)
    out[16] = answer != 0 and since == 0
    out[17], out[18] = difficulty, _log(evidence) / _F(3)
    out[19] = 1
    return True


@_inline
def residual_of(correct: bool, prior: Number, difficulty: Number) -> np.float32:
    return _F(correct - 1 / (1 + np.exp(difficulty - prior)))


@_inline
def absorb(
    student: Address,
    skill: Address,
    correct: bool,
    start: bool,
    time: int,
    key: Key,
    residual: np.float32,
    difficulty: Number,
    out: Address,
) -> None:
    """Take a response into the record, and put in `out` the features that it gives the RNN."""
    out[0] = _F(2) * residual
    out[1], out[2] = difficulty * _F(correct), difficulty * _F(not correct)
    out[3] = _log(_breaks(time_at(student, TIME), time)) / _F(3)
    out[4] = start and key != 0 and recent_attempt(student, 0) >> 1 == key

    student[RESPONSES] += _F(1)
    student[SUM] += residual
    student[MEAN] += _F(0.1) * (residual - student[MEAN])
    if start:
        student[RING + int(student[ATTEMPTS]) % RECENT] = 2 * key + correct
        student[ATTEMPTS] += _F(1)
    skill[RIGHT] += _F(correct)
    skill[WRONG] += _F(not correct)
    skill[FAST] += _F(0.5) * (residual - skill[FAST])
    skill[SLOW] += _F(0.15) * (residual - skill[SLOW])
    skill[SKILL_SUM] += residual
    skill[LAST] = student[RESPONSES]
    if time != NO_TIME:
        _set_time(student, TIME, time)
        _set_time(skill, SKILL_TIME, time)


def counts_are_sound(student: Floats, skills: Floats) -> bool:
    counts = np.append(student[[RESPONSES, ATTEMPTS]], skills[:, [RIGHT, WRONG, LAST]])
    largest = max(np.abs(student).max(), np.abs(skills).max())
    return bool(counts.min() >= 0 and skills[:, LAST].max() <= student[RESPONSES] and largest <= 2**24)
