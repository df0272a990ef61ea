"""The queries that predict answers. Training, evaluation and scoring all take them from here.

Every response of a block is asked of the state before that block, so no answer can leak into its own
prediction. An attempt's logit is the mean of its skills' logits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kqn_dist.core.batch import Codes, Flags, Floats, Histories, Ints
from kqn_dist.core.devices import to_device
from kqn_dist.core.jit import compiled


class Queries(NamedTuple):
    """Query `q` asks for the logit of `skills[q]` in state `states[q]`.

    It is about the question of `responses[q]`, at the time when the block after that state began. Where that
    is -1 it is about a typical question, as of the last answer.
    """

    states: Ints
    skills: Codes
    responses: Ints

    @classmethod
    def typical(cls, states: Ints, skills: Codes) -> Queries:
        return cls(states, skills, np.full(len(states), -1))

    @classmethod
    def none(cls) -> Queries:
        return cls.typical(np.empty(0, np.int64), np.empty(0, np.int32))

    @classmethod
    def own(cls, histories: Histories) -> Queries:
        """Each response, asked of the state before its block: the only one that may predict it."""
        states = _states_before_blocks(histories.offsets, histories["block"])
        return cls(states, histories["skill"], np.arange(len(states)))

    @classmethod
    def join(cls, parts: Sequence[Queries]) -> Queries:
        return cls._make(np.concatenate(column) for column in zip(*parts, strict=True))


class Attempts(NamedTuple):
    """The attempts of a batch, in order."""

    bounds: Ints  # attempt `a` is responses bounds[a] to bounds[a + 1]
    students: Ints
    positions: Ints  # within the student's history, from 0
    remaining: Ints  # how many attempts the student has left, this one included
    states_before: Ints  # the state before its block
    correct: Flags

    @classmethod
    def of(cls, histories: Histories) -> Attempts:
        return cls(
            *_attempts(histories.offsets, histories["correct"], histories["start"], histories["block"])
        )

    @property
    def states_around(self) -> tuple[Ints, Ints]:
        """The states just before and just after each attempt, wherever in its block it stands."""
        return self.bounds[:-1] + self.students, self.bounds[1:] + self.students

    def draw_later(self, uniform: NDArray[np.float64]) -> Ints:
        """For each attempt, one of the student's attempts from that one on."""
        return np.arange(len(self.remaining)) + (uniform * self.remaining).astype(np.int64)


class Targets(NamedTuple):
    """Attempts to predict, as one query per skill."""

    queries: Queries
    target_of: Ints  # by query
    shares: Floats  # by query: one over its attempt's number of skills
    count: int  # type: ignore[assignment]

    @classmethod
    def ask(
        cls, histories: Histories, attempts: Attempts, states: Ints, about: Ints, own: int | None = None
    ) -> Targets:
        """Ask each of `states` about the attempt beside it in `about`.

        Targets after the first `own` ask only about its skills, and so about a typical question.
        """
        asked, responses, target_of, shares = _expand(attempts.bounds, states, about)
        skills = histories["skill"].take(responses)
        if own is not None:
            responses[np.searchsorted(target_of, own) :] = -1
        return cls(Queries(asked, skills, responses), target_of, shares, len(about))

    @classmethod
    def scored(cls, histories: Histories) -> tuple[Targets, Flags]:
        """What `auc` counts, and the answers: as in the paper, every attempt but a student's first."""
        attempts = Attempts.of(histories)
        about = np.flatnonzero(attempts.positions)
        return cls.ask(histories, attempts, attempts.states_before[about], about), attempts.correct[about]

    def pool(self, logits: Tensor) -> Tensor:
        """Each attempt's logit, from those of its queries."""
        return pool(logits, self.target_of, self.shares, self.count)


def pool(logits: Tensor, attempt_of: Ints, shares: Floats, attempts: int) -> Tensor:
    """Each attempt's logit, from its skills' logits, in order, and their `shares` of it."""
    if len(shares) == attempts:
        return logits
    weighted = logits * to_device(shares, logits.device)
    return logits.new_zeros(attempts).index_add(0, to_device(attempt_of, logits.device), weighted)


@compiled()
def _states_before_blocks(offsets: Ints, blocks: Flags) -> Ints:
    states = np.empty(len(blocks), np.int64)
    for student in range(len(offsets) - 1):
        opening = offsets[student]
        for response in range(offsets[student], offsets[student + 1]):
            opening = response if blocks[response] else opening
            states[response] = opening + student
    return states


@compiled()
def _attempts(
    offsets: Ints, answers: Flags, starts: Flags, blocks: Flags
) -> tuple[Ints, Ints, Ints, Ints, Ints, Flags]:
    count, states = np.count_nonzero(starts), _states_before_blocks(offsets, blocks)
    bounds, students = np.empty(count + 1, np.int64), np.empty(count, np.int64)
    positions, remaining = np.empty(count, np.int64), np.empty(count, np.int64)
    before, correct = np.empty(count, np.int64), np.empty(count, np.bool_)
    attempt = 0
    for student in range(len(offsets) - 1):
        first = attempt
        for response in range(offsets[student], offsets[student + 1]):
            if starts[response]:
                bounds[attempt], students[attempt], positions[attempt] = response, student, attempt - first
                before[attempt], correct[attempt] = states[response], answers[response]
                attempt += 1
        for earlier in range(first, attempt):
            remaining[earlier] = attempt - earlier
    bounds[count] = len(starts)
    return bounds, students, positions, remaining, before, correct


@compiled(error_model="numpy")
def _expand(bounds: Ints, states: Ints, about: Ints) -> tuple[Ints, Ints, Ints, Floats]:
    count = 0
    for attempt in about:
        count += bounds[attempt + 1] - bounds[attempt]
    asked, responses = np.empty(count, np.int64), np.empty(count, np.int64)
    target_of, shares = np.empty(count, np.int64), np.empty(count, np.float32)
    query = 0
    for target, attempt in enumerate(about):
        share = np.float32(1) / np.float32(bounds[attempt + 1] - bounds[attempt])
        for response in range(bounds[attempt], bounds[attempt + 1]):
            asked[query], responses[query] = states[target], response
            target_of[query], shares[query] = target, share
            query += 1
    return asked, responses, target_of, shares
