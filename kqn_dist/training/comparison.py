"""The difference between two models' AUCs on the same answers."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kqn_dist.core.batch import Codes
from kqn_dist.training.histograms import Histogram
from kqn_dist.training.intervals import StudentBatches, Sums
from kqn_dist.training.metrics import Answers, Logits

FEWEST_STUDENTS = 10
"""With fewer, the spread between students cannot be estimated well enough for an interval."""


class PairedTally:
    """Two models' predictions of the same answers, in bounded memory."""

    def __init__(self) -> None:
        self._histograms, self._batches = (Histogram(), Histogram()), StudentBatches(_paired_variance)

    def add(self, first: Logits, second: Logits, correct: Answers, students: NDArray[Any]) -> None:
        """All the answers of some students who have not been added before."""
        for histogram, logits in zip(self._histograms, (first, second), strict=True):
            histogram.add(logits, correct)
        self._batches.add(students, first, second, correct)

    def settle(self) -> Self:
        """Do the work that is pending, which `merge` would otherwise do."""
        for part in (*self._histograms, self._batches):
            part.settle()
        return self

    def merge(self, other: Self) -> None:
        for histogram, more in zip(self._histograms, other._histograms, strict=True):
            histogram.merge(more)
        self._batches.merge(other._batches)

    def aucs(self) -> list[float | None]:
        return [histogram.aucs()[0] for histogram in self._histograms]

    def counts(self) -> tuple[int, int]:
        """Of students, and of answers."""
        sums = self._batches.total()
        return (0, 0) if sums is None else (int(sums[0]), int(sums[1]))

    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of the first AUC minus the second, with students as the independent units."""
        from scipy.special import stdtrit

        (students, answers), (first, second), sums = self.counts(), self.aucs(), self._batches.total()
        if students < FEWEST_STUDENTS or first is None or second is None or sums is None:
            return None
        margin = float(stdtrit(students - 1, 0.975) * np.sqrt(sums[2]) / answers)
        return first - second - margin, first - second + margin


def paired_interval(
    first: Logits, second: Logits, correct: Answers, students: Codes
) -> tuple[float, float] | None:
    """`PairedTally.interval`, of answers that are all at hand."""
    tally = PairedTally()
    tally.add(first, second, correct, students)
    return tally.interval()


def _paired_variance(students: Codes, first: Logits, second: Logits, correct: Answers) -> Sums:
    """A batch's students and answers, and the variance of its difference in AUC times its answers squared.

    This is DeLong's method for clustered data (Obuchowski, Biometrics 1997). Each answer has an influence
    on an AUC, and the variance is that of the students' summed differences in influence.
    """
    count, variance = int(students.max()) + 1, 0.0
    if count > 1 and correct.any() and not correct.all():
        sums = np.bincount(students, _influences(first, correct) - _influences(second, correct))
        variance = count / (count - 1) * np.square(sums).sum()
    return np.array([count, len(correct), variance * len(correct) ** 2])


def _influences(logits: Logits, correct: Answers) -> NDArray[np.float64]:
    """By how much each answer raises the AUC. A tie counts a half."""
    _, levels = np.unique(logits, return_inverse=True)
    right, wrong = (np.bincount(levels, side) for side in (correct, ~correct))
    wrong_below = (wrong.cumsum() - wrong / 2) / wrong.sum()
    right_above = 1 - (right.cumsum() - right / 2) / right.sum()
    auc = float(np.average(wrong_below, weights=right))
    by_level = (wrong_below - auc) / right.sum(), (right_above - auc) / wrong.sum()
    return np.asarray(np.where(correct, by_level[0][levels], by_level[1][levels]))
