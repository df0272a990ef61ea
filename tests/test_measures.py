"""The measures of a network's predictions."""

import numpy as np
import pytest
from sklearn import metrics as sk

from kqn_dist.model.targets import Queries
from kqn_dist.training import evaluation, metrics
from tests.helpers import read


def test_measures_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=20_000).round(1).astype(np.float32)
    chance = 1 / (1 + np.exp(-logits))
    correct = rng.random(len(logits)) < chance
    assert metrics.auc(logits, correct) == pytest.approx(sk.roc_auc_score(correct, logits), abs=1e-12)
    assert metrics.log_loss(logits, correct) == pytest.approx(sk.log_loss(correct, chance), abs=1e-6)
    assert metrics.calibration_error(metrics.calibration(logits, correct)) < 0.015
    assert metrics.calibration_error(metrics.calibration(3 * logits, correct)) > 0.1


def test_the_auc_interval_resamples_students_not_answers():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=300).astype(np.float32)
    correct, students = logits + rng.normal(size=300) > 0, np.arange(300, dtype=np.int32)
    low, high = metrics.auc_interval(logits, correct, students)
    assert low < metrics.auc(logits, correct) < high
    repeated = metrics.auc_interval(*(np.repeat(values, 30) for values in (logits, correct, students)))
    assert repeated == pytest.approx((low, high), abs=0.005)


def test_later_auc_and_wrong_moves_match_a_plain_count(model, log):
    batch = read(log).shard(0).histories
    measures = evaluation.summarise(evaluation.predict(model.saved.network, [batch]))
    states = len(batch.tokens) + len(batch)
    every = Queries.typical(np.repeat(np.arange(states), 12), np.tile(np.arange(12, dtype=np.int32), states))
    chance = model.saved.network(batch, every)[0].sigmoid().detach().numpy().reshape(-1, 12)
    scores, answers, weights, wrong = [], [], [], []
    for student, (low, high) in enumerate(zip(batch.offsets, batch.offsets[1:], strict=False)):
        for row in range(low, high):
            skill, correct = divmod(batch.tokens[row], 2)
            move = chance[row + student + 1, skill] - chance[row + student, skill]
            wrong.append((-move if correct else move) > 0.01)
            for later in batch.tokens[row:high] if row > low else ():
                scores.append(chance[row + student, later // 2])
                answers.append(later % 2)
                weights.append(1 / (high - row))
    assert measures["later_auc"] == pytest.approx(
        sk.roc_auc_score(answers, scores, sample_weight=weights), abs=0.008
    )
    assert measures["wrong_direction_rate"] == pytest.approx(np.mean(wrong), abs=2e-4)
