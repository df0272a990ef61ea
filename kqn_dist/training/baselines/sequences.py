"""Each student's responses, regrouped into one sequence for each skill or question."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kqn_dist.core.batch import Flags, Histories, Ints, offsets_of


class Sequences(NamedTuple):
    """The sequences stand end to end, and a place is an index into them."""

    rows: Ints  # by place: the response's row in the histories
    first: Ints  # by place: where its sequence begins
    block_first: Ints  # by place: where the sequence enters that response's block

    @classmethod
    def of(cls, histories: Histories, codes: NDArray[Any]) -> Sequences:
        """A sequence for each student and code."""
        pairs = histories.owners * (int(codes.max(initial=0)) + 1) + codes
        rows = np.argsort(pairs, kind="stable")
        new_pair = np.diff(pairs[rows], prepend=-1) != 0
        new_block = np.diff(np.cumsum(histories["block"])[rows], prepend=-1) != 0
        return cls(rows, _run_starts(new_pair), _run_starts(new_pair | new_block))

    def by_row(self, by_place: NDArray[Any]) -> NDArray[Any]:
        values = np.empty_like(by_place)
        values[self.rows] = by_place
        return values

    def count_before_block(self, marked: Flags) -> Ints:
        """For each response, the marked responses of its sequence that come before its block."""
        before = offsets_of(marked[self.rows])
        return self.by_row(before[self.block_first] - before[self.first])


def _run_starts(new: Flags) -> Ints:
    return np.maximum.accumulate(np.arange(len(new)) * new)
