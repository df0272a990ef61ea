"""What is known of each skill and question before a student is seen: estimates, not learnt weights."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from kqn_dist.core.batch import Codes, Floats, Histories, Ints
from kqn_dist.core.jit import compiled

_KEYS = 2**23 - 1  # a key and an answer fit a float32 exactly


class HashIndex:
    """Finds hashes among ascending ones. They are spread evenly, so their top bits say where to start."""

    def __init__(self, known: NDArray[np.uint64]) -> None:
        self._known = known
        self._firsts = np.searchsorted(known, np.arange(2**16, dtype=np.uint64) << np.uint64(48))

    def find(self, hashes: NDArray[np.uint64]) -> Codes:
        """Each one's place, or 0."""
        return _find(self._known, self._firsts, hashes)


@dataclass(frozen=True)
class Questions:
    """An average student's logit on question `q` of skill `k` is `skill_logits[k] - difficulties[q]`.

    Question 0 is the typical question, and stands for any that is not listed. The estimates have a column
    for each fold, made without that fold's students, and a last one made with all. A saved model keeps that.
    """

    skill_logits: Floats  # [skills, columns]
    skill_responses: Ints
    hashes: NDArray[np.uint64]  # of the ids, ascending from question 0's, which is 0
    difficulties: Floats  # [questions, columns]
    responses: Floats  # [questions, columns]
    slots: Codes  # a question's row among the network's question vectors. Most share row 0

    @property
    def vectors(self) -> int:
        return int(self.slots.max()) + 1

    def of_all_students(self) -> Questions:
        names = ("skill_logits", "difficulties", "responses")
        return replace(self, **{name: getattr(self, name)[:, -1:].copy() for name in names})

    def find(self, hashes: NDArray[np.uint64]) -> Codes:
        return self._index.find(hashes)

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save({field.name: getattr(self, field.name) for field in fields(self)})

    @classmethod
    def from_bytes(cls, content: bytes) -> Questions:
        return cls(**safetensors.numpy.load(content))

    @cached_property
    def _index(self) -> HashIndex:
        return HashIndex(self.hashes)


def annotated(histories: Histories, known: Questions | None, out_of_fold: bool = False) -> Histories:
    """Replace `item` and `fold` by what the features need. Without `known` questions, there are no features.

    The students whom the estimates were made from must be taken `out_of_fold`. Otherwise each
    difficulty would hold a trace of the very answer, and the network would learn to trust it too much.
    """
    columns: dict[str, Any] = dict(histories.columns)
    items, folds = columns.pop("item", None), columns.pop("fold", None)
    if known is None:
        columns.pop("time", None)
    elif items is not None:
        questions, skills, column = known.find(items), histories["skill"], folds if out_of_fold else -1
        columns |= {"key": keys_of(items), "slot": known.slots.take(questions)}
        columns |= {
            "difficulty": known.difficulties[questions, column],
            "evidence": known.responses[questions, column],
        }
        if out_of_fold:  # the network knows each skill's logit from all students
            columns["difficulty"] += known.skill_logits[skills, -1] - known.skill_logits[skills, column]
    return Histories(histories.offsets, columns)


@compiled()
def keys_of(hashes: NDArray[np.uint64]) -> Codes:
    """What a student's record knows a question by, listed or not. 0 is no question."""
    keys = np.empty(len(hashes), np.int32)
    for row, value in enumerate(hashes):
        keys[row] = np.int32(value % np.uint64(_KEYS)) + 1 if value else 0
    return keys


@compiled()
def _find(known: NDArray[np.uint64], firsts: Ints, hashes: NDArray[np.uint64]) -> Codes:
    questions = np.zeros(len(hashes), np.int32)
    for row, value in enumerate(hashes):
        place = firsts[value >> np.uint64(48)]
        while place < len(known) and known[place] < value:
            place += 1
        if place < len(known) and known[place] == value:
            questions[row] = place
    return questions
