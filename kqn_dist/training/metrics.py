"""Measures of predicted logits against answers. A measure that is undefined is None."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kqn_dist.training.histograms import Histogram

Logits = NDArray[np.float32]
Answers = NDArray[np.bool_]

CALIBRATION_BINS = 10


def probabilities(logits: Logits) -> Logits:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * logits))


def auc(logits: Logits, correct: Answers) -> float | None:
    """The area under the ROC curve. It is exact, as the histogram takes all the answers in at once."""
    histogram = Histogram()
    histogram.add(logits, correct)
    return histogram.aucs()[0]


def histogram_auc(histogram: NDArray[np.float64]) -> Any:
    """The AUC, or NaN, from counts of wrong and of correct answers in turn, by rising prediction."""
    wrong, right = histogram[0::2], histogram[1::2]
    with np.errstate(invalid="ignore"):
        return (right * (wrong.cumsum(0) - wrong / 2)).sum(0) / (wrong.sum(0) * right.sum(0))


def losses(logits: Logits, correct: Answers) -> NDArray[np.float32]:
    """The log loss of each answer."""
    against = logits * (1 - 2 * correct.view(np.int8))
    return np.asarray(against.clip(0) + np.log1p(np.exp(-np.abs(logits))))


def log_loss(logits: Logits, correct: Answers) -> float | None:
    return float(losses(logits, correct).mean(dtype=np.float64)) if len(logits) else None


def hits(logits: Logits, correct: Answers) -> Answers:
    """Whether each answer was the likelier one."""
    return np.asarray((logits > 0) == correct)


def accuracy(logits: Logits, correct: Answers) -> float | None:
    return float(hits(logits, correct).mean()) if len(logits) else None


def calibration_sums(logits: Logits, correct: Answers) -> NDArray[np.float64]:
    """In each of equal-width bins of probability: the answers, their predictions' sum, and the correct."""
    predicted = probabilities(logits)
    bins = np.minimum((predicted * CALIBRATION_BINS).astype(np.intp), CALIBRATION_BINS - 1)
    return np.stack([np.bincount(bins, each, CALIBRATION_BINS) for each in (None, predicted, correct)])


def calibration(sums: NDArray[np.float64]) -> list[dict[str, float]]:
    """Mean prediction and share correct, in each occupied bin of `calibration_sums`."""
    return [
        {"predicted": predicted / count, "observed": right / count, "targets": int(count)}
        for count, predicted, right in sums.T.tolist()
        if count
    ]


def calibration_error(bins: list[dict[str, float]]) -> float | None:
    if not bins:
        return None
    gaps = [abs(b["predicted"] - b["observed"]) for b in bins]
    return float(np.average(gaps, weights=[b["targets"] for b in bins]))
