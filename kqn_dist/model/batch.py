"""Ragged batches: students' histories end to end, with no padding."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kqn_dist.model.jit import compiled

if TYPE_CHECKING:  # preparing data needs batches, and should not wait for PyTorch to load
    from torch import Tensor

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]


def offsets_of(lengths: ArrayLike) -> Ints:
    """Where each of several runs starts, and where the last one ends."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths, dtype=np.int64)])


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """`arange(start, start + length)` for each pair, end to end."""
    ends = offsets_of(lengths)
    return np.repeat(starts - ends[:-1], lengths) + np.arange(ends[-1])


def last_rows(offsets: Ints, lengths: Ints) -> Ints | slice:
    """The last `lengths` rows of each student."""
    return slice(None) if lengths.sum() == offsets[-1] else ranges(offsets[1:] - lengths, lengths)


@compiled()
def rows_of(offsets: Ints, students: Ints) -> tuple[Ints, Ints]:
    """The offsets that some students have by themselves, and their rows among all."""
    taken = np.zeros(len(students) + 1, np.int64)
    for place, student in enumerate(students):
        taken[place + 1] = taken[place] + offsets[student + 1] - offsets[student]
    rows = np.empty(taken[-1], np.int64)
    for place, student in enumerate(students):
        for step in range(taken[place + 1] - taken[place]):
            rows[taken[place] + step] = offsets[student] + step
    return taken, rows


@compiled()
def _states_before_attempts(offsets: Ints, starts: NDArray[np.bool_]) -> Ints:
    states, opening = np.empty(len(starts), np.int64), 0
    for student in range(len(offsets) - 1):
        for response in range(offsets[student], offsets[student + 1]):
            opening = response if starts[response] else opening
            states[response] = opening + student
    return states


@dataclass(frozen=True)
class Histories:
    """Student `i` gave responses `offsets[i]` to `offsets[i + 1]`, in that order.

    A student with n responses passes through n + 1 states, so the state before response `r` of
    student `i` has the index `r + i`.
    """

    offsets: Ints
    tokens: NDArray[np.int32]  # 2 * skill + correct
    starts: NDArray[np.bool_]  # whether the response opens an attempt

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Ints:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def owners(self) -> Ints:
        """The student of each response."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def take(self, students: Ints) -> Self:
        offsets, rows = rows_of(self.offsets, students)
        return type(self)(offsets, self.tokens[rows], self.starts[rows])

    def ends(self, lengths: Ints) -> Self:
        """The last `lengths` responses of each student."""
        rows = last_rows(self.offsets, lengths)
        return type(self)(offsets_of(lengths), self.tokens[rows], self.starts[rows])

    def chunks(self, responses: int) -> Iterator[Self]:
        """Consecutive whole students, about `responses` responses at a time."""
        first = 0
        while first < len(self):
            low = self.offsets[first]
            last = min(int(np.searchsorted(self.offsets, low + responses)), len(self))
            rows = slice(low, self.offsets[last])
            yield type(self)(self.offsets[first : last + 1] - low, self.tokens[rows], self.starts[rows])
            first = last

    def recode(self, skills: NDArray[np.int32]) -> Self:
        """Rename skill `k` to `skills[k]`, and drop the responses where that is negative."""
        tokens = np.column_stack([2 * skills, 2 * skills + 1]).take(self.tokens)
        if (keep := tokens >= 0).all():
            return type(self)(self.offsets, tokens, self.starts)
        starts = np.diff(np.cumsum(self.starts)[keep], prepend=-1) > 0
        return type(self)(offsets_of(keep)[self.offsets], tokens[keep], starts)

    def own_queries(self) -> "Queries":
        """Each response's skill, asked of the state before its attempt: the only one that may predict it."""
        return Queries(_states_before_attempts(self.offsets, self.starts), self.tokens >> 1)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(
            offsets_of(np.concatenate([part.lengths for part in parts])),
            np.concatenate([part.tokens for part in parts]),
            np.concatenate([part.starts for part in parts]),
        )


class Queries(NamedTuple):
    """Questions to the model: what is the logit of `skills[q]` in state `states[q]`?

    For dropout, query `q` multiplies the state by the window of `masks` from `mask_starts[q]` on.
    Drawing one number a query, not one a unit, makes dropout almost free.
    """

    states: Ints
    skills: NDArray[np.int32]
    mask_starts: NDArray[np.int32] | None = None
    masks: Floats | None = None

    @classmethod
    def none(cls) -> "Queries":
        return cls(np.empty(0, np.int64), np.empty(0, np.int32))


class Weights(NamedTuple):
    """A model as the recurrence sees it, for U skills, state size H and G = 3H or 4H gates."""

    inputs: "Tensor"  # [2U, G]: a one-hot token times the input matrix is one of these rows
    recurrent: "Tensor"  # [G, H]
    candidate_bias: "Tensor"  # [H]: the GRU's bias inside the reset gate; an LSTM ignores it
    readout: "Tensor"  # [U, H]
    readout_bias: "Tensor"  # [U]

    @property
    def hidden(self) -> int:
        return self.recurrent.shape[1]

    @property
    def is_lstm(self) -> bool:
        return self.recurrent.shape[0] == 4 * self.hidden

    @property
    def state_size(self) -> int:
        """A state is `h` for a GRU, and `h` then `c` for an LSTM."""
        return self.hidden * (2 if self.is_lstm else 1)


Backward = Callable[[Floats, "Tensor | None"], tuple[Weights, "Tensor | None"]]
"""From the gradients of the logits and the final states, those of the weights and the starting states.

It may be called once. Both states' gradients are None where the students started from zero.
"""
