"""How far an AUC would vary with other students, whose answers are not independent, in bounded memory.

Students are stored in the order of a hash, so each batch of them is a random sample. To first order, the
error of the whole AUC is the mean of the batches' errors, weighted by their answers. So each batch is
worked on by itself, and only a few sums are kept.
"""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kqn_dist.core.batch import Codes, Floats
from kqn_dist.core.jit import compiled
from kqn_dist.training.metrics import Answers, Logits, histogram_auc

Sums = NDArray[np.float64]

RESAMPLES = 200
_LEVELS = 1024
_AT_ONCE = 40  # resamples, whose counts then fit in the cache
_FULL_ANSWERS, _FEWEST_ANSWERS, _FEWEST_STUDENTS = 2**20, 2**14, 200  # of a batch


class StudentBatches:
    """The sum of a `statistic` over batches of whole students.

    It is given each row's student, numbered from 0 without gaps, and the other columns.
    """

    def __init__(self, statistic: Callable[..., Sums]) -> None:
        self._statistic = statistic
        self._sums: Sums | None = None
        self._pending: list[tuple[NDArray[Any], ...]] = []
        self._students = self._answers = 0

    def add(self, students: NDArray[Any], *columns: NDArray[Any]) -> None:
        """All the rows of some students who have not been added before."""
        if len(students):
            numbers = np.cumsum(np.bincount(students) > 0, dtype=np.int32) + np.int32(self._students - 1)
            self._pending.append((numbers.take(students), *columns))
            self._students, self._answers = int(numbers[-1]) + 1, self._answers + len(students)
            if self._answers >= _FULL_ANSWERS:
                self.settle()

    def settle(self) -> Self:
        """End the batch, unless it is too small to stand alone. Then it goes on, even after a `merge`."""
        if self._students >= _FEWEST_STUDENTS and self._answers >= _FEWEST_ANSWERS:
            self._end_batch()
        return self

    def merge(self, other: Self) -> None:
        self._include(other._sums)
        for rows in other._pending:
            self.add(*rows)

    def total(self) -> Sums | None:
        """None if there are no rows."""
        if self._pending:
            self._end_batch()
        return self._sums

    def _end_batch(self) -> None:
        self._include(self._statistic(*map(np.concatenate, zip(*self._pending, strict=True))))
        self._pending, self._students, self._answers = [], 0, 0

    def _include(self, sums: Sums | None) -> None:
        if sums is not None:
            self._sums = sums if self._sums is None else self._sums + sums


def resampled_errors(students: Codes, logits: Logits, correct: Answers) -> Sums:
    """For each resample of a batch's students: its change in AUC times its weight, and that weight.

    Logits are rounded to quantiles, so a resample needs no sort. One without an AUC has no weight.
    """
    sample = np.sort(logits[:: 1 + len(logits) // 2**16])
    cells = _cells_between(sample[np.arange(_LEVELS) * len(sample) // _LEVELS], logits, correct)
    rng, count, aucs = np.random.default_rng(len(logits)), int(students.max()) + 1, []
    for _ in range(RESAMPLES // _AT_ONCE):
        times, counts = np.zeros((count, _AT_ONCE), np.float32), np.zeros((2 * _LEVELS, _AT_ONCE), np.float32)
        _resample(rng.integers(count, size=(_AT_ONCE, count), dtype=np.int32), students, cells, times, counts)
        aucs.append(histogram_auc(counts.astype(np.float64)))
    errors = np.concatenate(aucs) - histogram_auc(np.bincount(cells, minlength=2 * _LEVELS).astype(float))
    return np.array([np.nan_to_num(errors), ~np.isnan(errors)], np.float64) * len(logits)


def auc_interval(auc: float | None, resampled: StudentBatches) -> tuple[float, float] | None:
    """The central 95% of the AUC over resampled students, from the batches of `resampled_errors`."""
    if auc is None or (sums := resampled.total()) is None or not sums[1].any():
        return None
    errors, weights = sums[:, sums[1] > 0]
    low, high = np.clip(auc + np.quantile(errors / weights, [0.025, 0.975]), 0, 1)
    return float(low), float(high)


@compiled()
def _cells_between(edges: Logits, logits: Logits, correct: Answers) -> Codes:
    """Twice the number of edges after the first that lie below each logit, plus its answer."""
    cells = np.empty(len(logits), np.int32)
    for row in range(len(logits)):
        level, step = 0, _LEVELS // 2
        while step:  # a binary search without branches, several times as fast as `searchsorted`
            level += step * (edges[level + step] < logits[row])
            step //= 2
        cells[row] = 2 * level + correct[row]
    return cells


@compiled()
def _resample(drawn: Codes, students: Codes, cells: Codes, times: Floats, counts: Floats) -> None:
    """Count the `times` that each resample has drawn each student, and then its answers in each cell."""
    for resample in range(_AT_ONCE):
        for student in drawn[resample]:
            times[student, resample] += 1
    for row in range(len(cells)):
        source, target = times[students[row]], counts[cells[row]]
        for resample in range(len(source)):
            target[resample] += source[resample]
