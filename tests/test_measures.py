"""The measures of a network's predictions."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn import metrics as sk

from kqn_dist.data import shards, temporary
from kqn_dist.model.targets import Queries
from kqn_dist.ops import recurrence, reference
from kqn_dist.scoring import measuring
from kqn_dist.training import evaluation, metrics
from kqn_dist.training.comparison import PairedTally, paired_interval
from kqn_dist.training.intervals import StudentBatches, auc_interval, resampled_errors
from tests.helpers import ROOT, assert_same_measures, cli, read, refusal, run


def bootstrap(logits, correct, students, parts=1):
    whole = StudentBatches(resampled_errors)
    for number in range(parts):
        part, rows = StudentBatches(resampled_errors), students % parts == number
        part.add(students[rows], logits[rows], correct[rows])
        whole.merge(part.settle())
    return auc_interval(metrics.auc(logits, correct), whole)


def test_measures_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=20_000).round(1).astype(np.float32)
    chance = 1 / (1 + np.exp(-logits))
    correct = rng.random(len(logits)) < chance
    assert metrics.auc(logits, correct) == pytest.approx(sk.roc_auc_score(correct, logits), abs=1e-12)
    assert metrics.log_loss(logits, correct) == pytest.approx(sk.log_loss(correct, chance), abs=1e-6)
    assert metrics.calibration_error(metrics.calibration(metrics.calibration_sums(logits, correct))) < 0.015
    assert metrics.calibration_error(metrics.calibration(metrics.calibration_sums(3 * logits, correct))) > 0.1


def test_the_auc_interval_resamples_students_not_answers():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=300).astype(np.float32)
    correct, students = logits + rng.normal(size=300) > 0, np.arange(300, dtype=np.int32)
    low, high = bootstrap(logits, correct, students)
    assert low < metrics.auc(logits, correct) < high
    repeated = bootstrap(*(np.repeat(values, 30) for values in (logits, correct, students)))
    assert repeated == pytest.approx((low, high), abs=0.02)


@pytest.mark.parametrize("parts", [4, 1500])
def test_intervals_from_parts_are_those_of_the_whole(parts):
    """Parts of one student each, as a late `--since` gives, have no spread of their own."""
    rng, students = np.random.default_rng(0), np.repeat(np.arange(1500), 50)
    truth = rng.normal(size=1500)[students] + rng.normal(size=len(students))
    correct = rng.logistic(size=len(students)) < truth
    first, second = ((truth + rng.normal(size=1500)[students]).astype(np.float32) for _ in range(2))
    whole = PairedTally()
    for number in range(parts):
        part, rows = PairedTally(), students % parts == number
        part.add(first[rows], second[rows], correct[rows], students[rows])
        whole.merge(part.settle())
    assert whole.counts() == (1500, len(students))
    assert whole.interval() == pytest.approx(paired_interval(first, second, correct, students), abs=1e-4)
    # Against a model that says the same to all, DeLong's interval is that of the AUC itself.
    expected = np.array(paired_interval(first, np.zeros_like(first), correct, students)) + 0.5
    assert bootstrap(first, correct, students, parts) == pytest.approx(expected, abs=np.ptp(expected) / 8)


def test_slices_agree_with_scikit_learn(model, log):
    measures, rows = model.evaluate(log), model.predict(log)
    bands = ["0"] + ["1-4"] * 4 + ["5-19"] * 15 + ["20-99"] * 80 + ["100-499"] * 400
    rows = rows.with_columns(earlier_attempts=pl.Series(bands).gather(rows["position"]))
    for name, key in (("by_history", "earlier_attempts"), ("by_skill", "skill_id")):
        assert sum(row["targets"] for row in measures[name]) == len(log)
        for row in measures[name]:
            correct, chance = rows.filter(pl.col(key) == row[key]).select("correct", "probability")
            expected = sk.log_loss(correct, chance), sk.accuracy_score(correct, chance > 0.5), len(correct)
            assert (row["log_loss"], row["accuracy"], row["targets"]) == pytest.approx(expected, abs=1e-5)
            assert row["auc"] == pytest.approx(sk.roc_auc_score(correct, chance), abs=1e-4)


def test_a_large_file_is_measured_in_shards_with_the_same_result(model, log_file, monkeypatch):
    expected, read_shards, tally = model.evaluate(log_file), [], measuring.Evaluation.tally_shard
    monkeypatch.setattr(shards, "SHARD_RESPONSES", 2048)
    monkeypatch.setattr(temporary, "_SMALL_BYTES", 1000)
    monkeypatch.setattr(measuring.Evaluation, "tally_shard", lambda *a: read_shards.append(a[1]) or tally(*a))
    assert_same_measures(model.evaluate(log_file), expected, 1e-5)
    assert len(read_shards) == 8


def test_the_back_end_of_gpus_gives_the_same_measures(model, log, monkeypatch):
    expected = model.evaluate(log)
    monkeypatch.setattr(recurrence, "backend_for", lambda _: reference)
    assert_same_measures(model.evaluate(log), expected, 1e-4)


@pytest.mark.parametrize("command", [["evaluate"], ["score", "--out=scores"]])
def test_gpus_that_cannot_be_had_are_refused_before_the_log_is_read(command, models, store, monkeypatch):
    monkeypatch.setattr("kqn_dist.core.devices._fault", lambda _: "no NVIDIA driver")
    command = [*command, "no-such-log.csv", f"--model={models['gru']}"]
    assert "This machine cannot meet --gpus-per-worker" in refusal(*command, "--gpus-per-worker=0.5")
    for amount in ("2", "1e-9"):
        assert "a fraction from 0.01" in refusal(*command, f"--gpus-per-worker={amount}")


@pytest.mark.ray
def test_evaluating_on_ray_changes_no_figure(models, store, log_file, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_RESPONSES", 2048)
    cli("prepare", log_file, "--out=dataset")
    for name, folder in models.items():  # with no record of their data, they may be compared on it
        header = json.loads((shutil.copytree(folder, Path(name)) / "model.json").read_text())
        Path(name, "model.json").write_text(json.dumps(header | {"trained_on": []}))
    command = ["evaluate", "dataset", "--model=gru", "--against=lstm", "--since=1701000000"]
    here, on_ray = cli(*command), run(*command, "--address=local")
    assert here["against"]["interval"]
    assert here | {"run_id": None} == on_ray | {"run_id": None}


VALIDATING = """
import sys, numpy as np, torch.distributed as dist
from kqn_dist.core.batch import Histories
from kqn_dist.core.loader import HistoryLoader
from kqn_dist.core.settings import Settings
from kqn_dist.training.trials import new_network
from kqn_dist.training.validation import validate
from kqn_dist.training.workers import WorkerGroup

dist.init_process_group("gloo", sys.argv[1], world_size=2, rank=int(sys.argv[2]))
rng, network = np.random.default_rng(0), new_network(Settings.of({"rnn_hidden": 16}), 12)
many = Histories.of([50] * 14_000, rng.integers(12, size=700_000), rng.integers(2, size=700_000))
groups = WorkerGroup(), WorkerGroup(distributed=True)
print([[list(validate(network, HistoryLoader.of(h), g)) for g in groups] for h in (many, many.span(0, 1))])
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_two_workers_validate_as_one_does(tmp_path):
    """With enough answers that each pools its histogram, and with so few that one has none."""
    command = [sys.executable, "-c", VALIDATING, (tmp_path / "store").as_uri()]
    options = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "stdout": subprocess.PIPE, "cwd": ROOT}
    workers = [subprocess.Popen([*command, rank], **options) for rank in "01"]
    first, second = (json.loads(worker.communicate(timeout=120)[0].splitlines()[-1]) for worker in workers)
    for (alone, together), (_, other) in zip(first, second, strict=True):
        assert together == other == pytest.approx(alone, abs=1e-6)


def test_later_auc_and_wrong_moves_match_a_plain_count(model, log):
    batch = read(log).shard(0).histories
    measures = evaluation.measure(model.saved.network, [batch])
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
