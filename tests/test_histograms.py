"""The AUC from histograms, against scikit-learn's from all the answers."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks.evaluating import HARD_CASES, hard_case, in_parts
from kqn_dist.training import histograms, metrics
from kqn_dist.training.histograms import Histogram, SpillingHistogram


@pytest.mark.parametrize("name", HARD_CASES)
def test_the_auc_of_merged_parts_is_within_a_hundred_thousandth(name):
    logits, correct = hard_case(name, 600_000)
    exact = roc_auc_score(correct, logits)
    assert metrics.auc(logits, correct) == pytest.approx(exact, abs=1e-12)
    for parts in (3, 40):
        whole = in_parts(logits, correct, parts)
        assert whole.aucs() == [pytest.approx(exact, abs=1e-5)]
        assert len(whole.cells) <= whole.most_cells < len(logits)


def test_small_sets_are_exact_however_they_are_cut():
    rng = np.random.default_rng(0)
    values = np.array([-3e38, -1, -1e-45, -0.0, 0.0, 1e-45, 1, 1.0000001, 3e38], np.float32)
    for size in range(2, 40):
        logits, correct = rng.choice(values, size), rng.permutation(size) % 2 == 0
        exact = roc_auc_score(correct, np.unique(logits, return_inverse=True)[1])
        assert in_parts(logits, correct, 5).aucs() == [pytest.approx(exact, abs=1e-12)]
    assert in_parts(values, np.ones(9, bool), 2).aucs() == Histogram().aucs() == [None]


def test_a_long_stream_is_not_kept(monkeypatch):
    monkeypatch.setattr(histograms, "_PENDING", 20_000)
    (logits, correct), histogram = hard_case("ordinary", 1_000_000), Histogram()
    for first in range(0, len(logits), 5000):
        histogram.add(logits[first : first + 5000], correct[first : first + 5000])
        assert len(histogram.cells) + sum(map(len, histogram._pending)) <= 1.5 * histogram.most_cells
    assert histogram.aucs() == [pytest.approx(roc_auc_score(correct, logits), abs=1e-5)]


def test_a_large_vocabulary_goes_to_disk_and_keeps_every_auc(monkeypatch):
    monkeypatch.setattr(histograms, "_HELD_GROUPS", 3)
    logits, correct = hard_case("ordinary", 400_000)
    # One skill is common enough to be pooled, and the last has no answer.
    skills = np.random.default_rng(0).integers(-20, 31, len(logits)).clip(0).astype(np.int32)
    whole = SpillingHistogram(32)
    for rows in np.array_split(np.arange(len(logits)), 9):
        part = Histogram(32)
        part.add(logits[rows], correct[rows], skills[rows])
        whole.merge(part)
        assert len(whole.cells) <= 3 * whole.most_cells
    exact = [roc_auc_score(correct[skills == k], logits[skills == k]) for k in range(31)]
    assert whole.aucs() == [*(pytest.approx(auc, abs=1e-5) for auc in exact), None]
