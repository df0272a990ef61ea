"""The measures of a network's predictions, as running sums. Tallies of different students can be merged."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kqn_dist.core.batch import Codes, Ints
from kqn_dist.training import metrics
from kqn_dist.training.histograms import Histogram, SpillingHistogram
from kqn_dist.training.intervals import StudentBatches, auc_interval, resampled_errors
from kqn_dist.training.metrics import Answers, Logits

HISTORY_BANDS = (0, 1, 5, 20, 100, 500)  # attempts before the predicted one
_BAND_OF = np.searchsorted(HISTORY_BANDS, np.arange(HISTORY_BANDS[-1] + 1), "right").astype(np.int32) - 1


@dataclass(frozen=True)
class Predictions:
    """What a network said about each attempt of some students, and about each response within them."""

    logits: Logits
    correct: Answers
    students: Ints
    positions: Ints
    later_logits: Logits
    later_correct: Answers
    response_logits: Logits
    response_skills: Codes
    response_correct: Answers
    wrong_moves: Answers


class Headlines:
    """The AUC, log loss, accuracy and number of targets in each group of a histogram."""

    def __init__(self, histogram: Histogram) -> None:
        self.histogram, self._sums = histogram, np.zeros((3, len(histogram.surplus)))

    def add(self, logits: Logits, correct: Answers, groups: Codes | None = None) -> None:
        self.histogram.add(logits, correct, groups)
        losses, hits = metrics.losses(logits, correct), metrics.hits(logits, correct)
        if groups is None:
            self._sums[:, 0] += len(logits), losses.sum(dtype=np.float64), int(np.count_nonzero(hits))
        else:
            for sums, weights in zip(self._sums, (None, losses, hits), strict=True):
                sums += np.bincount(groups, weights, len(sums))

    def merge(self, other: Self) -> None:
        self.histogram.merge(other.histogram)
        self._sums += other._sums

    def rows(self) -> list[dict[str, Any]]:
        return [
            {
                "auc": auc,
                "log_loss": loss / count if count else None,
                "accuracy": hits / count if count else None,
                "targets": int(count),
            }
            for auc, (count, loss, hits) in zip(self.histogram.aucs(), self._sums.T.tolist(), strict=True)
        ]


class Tally:
    """The overall measures. As in the paper, a student's first attempt is not a target."""

    def __init__(self) -> None:
        self._next, self._later = Headlines(Histogram()), Histogram()
        self._resampled = StudentBatches(resampled_errors)
        self._calibration, self._moves = np.zeros((3, metrics.CALIBRATION_BINS)), np.zeros(2, np.int64)

    def add(self, predictions: Predictions) -> None:
        scored = np.flatnonzero(predictions.positions)
        logits, correct = predictions.logits.take(scored), predictions.correct.take(scored)
        self._next.add(logits, correct)
        self._later.add(predictions.later_logits, predictions.later_correct)
        self._resampled.add(predictions.students.take(scored), logits, correct)
        self._calibration += metrics.calibration_sums(logits, correct)
        self._moves += int(np.count_nonzero(predictions.wrong_moves)), len(predictions.wrong_moves)

    def settle(self) -> Self:
        """Do the work that is pending, which `merge` would otherwise do."""
        for part in (self._next.histogram, self._later, self._resampled):
            part.settle()
        return self

    def merge(self, other: Self) -> None:
        self._next.merge(other._next)
        self._later.merge(other._later)
        self._resampled.merge(other._resampled)
        self._calibration += other._calibration
        self._moves += other._moves

    def measures(self) -> dict[str, Any]:
        [headline], bins = self._next.rows(), metrics.calibration(self._calibration)
        wrong, moves = self._moves.tolist()
        return headline | {
            "auc_interval": auc_interval(headline["auc"], self._resampled),
            "later_auc": self._later.aucs()[0],
            "calibration_error": metrics.calibration_error(bins),
            "wrong_direction_rate": wrong / moves if moves else None,
            "calibration": bins,
        }


class Slices:
    """The measures by length of history and by skill, first attempts included."""

    def __init__(self, skills: int) -> None:
        self._by_history = Headlines(Histogram(len(HISTORY_BANDS)))
        self._by_skill = Headlines(SpillingHistogram(skills))

    def add(self, predictions: Predictions) -> None:
        bands = _BAND_OF.take(predictions.positions, mode="clip")
        self._by_history.add(predictions.logits, predictions.correct, bands)
        self._by_skill.add(
            predictions.response_logits, predictions.response_correct, predictions.response_skills
        )

    def settle(self) -> Self:
        """Do the work that is pending, which `merge` would otherwise do."""
        for part in (self._by_history, self._by_skill):
            part.histogram.settle()
        return self

    def merge(self, other: Self) -> None:
        self._by_history.merge(other._by_history)
        self._by_skill.merge(other._by_skill)

    def measures(self, skill_ids: list[str]) -> dict[str, list[dict[str, Any]]]:
        def named(key: str, names: list[str], part: Headlines) -> list[dict[str, Any]]:
            return [{key: name} | row for name, row in zip(names, part.rows(), strict=True) if row["targets"]]

        ends = [f"-{high - 1}" for high in HISTORY_BANDS[2:]]
        bands = [f"{low}{end}" for low, end in zip(HISTORY_BANDS, ["", *ends, "+"], strict=True)]
        return {
            "by_history": named("earlier_attempts", bands, self._by_history),
            "by_skill": named("skill_id", skill_ids, self._by_skill),
        }
