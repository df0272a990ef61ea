"""The loop and the measures, without Ray."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import safetensors.torch
import torch

import kqn_dist
from kqn_dist import InputError
from kqn_dist.core import loader
from kqn_dist.core.batch import Histories
from kqn_dist.core.loader import HistoryLoader
from kqn_dist.core.settings import Settings
from kqn_dist.data import model_input, shards
from kqn_dist.storage.locations import Location
from kqn_dist.training import evaluation
from kqn_dist.training.baselines import baseline_aucs
from kqn_dist.training.loop import Trainer, has_levelled_off
from kqn_dist.training.trials import new_network
from kqn_dist.workflows.training_data import TrainingData
from tests.helpers import ROOT, cli, multi_skill_log, read

TINY = {"rnn_hidden": 16, "dim": 8, "mlp_hidden": 8, "epochs": 3}


def trial(log, folder="trial", **values):
    return TrainingData.of(read(log)).trial(Location.of(folder), Settings.of(TINY | values))


def test_the_same_seed_gives_the_same_model(log):
    digests = [kqn_dist.fit(log, seed=seed, **TINY).saved.digest for seed in (1, 1, 2)]
    assert digests[0] == digests[1] != digests[2]


def test_the_network_learns_and_beats_the_skill_mean(log):
    one = trial(log, epochs=12)
    aucs = baseline_aucs(one.train, one.valid, one.skills)
    assert one.run().best.valid_auc > aucs["skill mean"] + 0.03
    assert aucs["PFA"] > aucs["skill mean"] > 0.55


def test_early_stopping_keeps_the_best_epoch(log):
    one = trial(log, epochs=200, patience=2, learning_rate=0.05)
    outcome = one.run()
    assert len(outcome.curve) == outcome.best.epoch + 2
    measured = evaluation.measure(one.network(), one.held_out(one.valid))
    assert measured["auc"] == pytest.approx(outcome.best.valid_auc, abs=1e-5)


def test_min_delta_cuts_a_long_tail_but_not_a_slow_start():
    def epochs(percentages, **values):
        aucs, settings = [value / 100 for value in percentages], Settings(patience=2, **values)
        return next(count for count in range(len(aucs) + 1) if has_levelled_off(aucs[:count], settings))

    tail = [70, 72, 73, 73.1, 73.15, 73.2, 73.25, 73.2, 73.2]
    assert (epochs(tail), epochs(tail, min_delta=0.002)) == (9, 5)
    assert epochs([70, 70.05, 70.1, 70.15, 71, 72, 72.05, 72.1, 72.15], min_delta=0.002) == 8


@pytest.mark.parametrize("columns", [["attempt_id"], ["item_id", "timestamp"], ["timestamp"], ["item_id"]])
def test_multi_skill_attempts_do_not_leak(columns):
    train, test = (
        multi_skill_log(250, 30, seed).select("student_id", "skill_id", "correct", *columns)
        for seed in (0, 1)
    )
    measures = kqn_dist.fit(train, **TINY).evaluate(test)
    assert measures["targets"] == (250 * 29 if columns == ["attempt_id"] else len(test) - 250)
    assert measures["auc"] == pytest.approx(0.5, abs=0.02)


def test_the_same_rows_as_separate_answers_would_leak():
    train, test = (
        multi_skill_log(250, 30, seed).select("student_id", "skill_id", "correct") for seed in (0, 1)
    )
    assert kqn_dist.fit(train, **TINY).evaluate(test)["auc"] > 0.8


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_a_resumed_trial_equals_an_uninterrupted_one(log, recipe):
    whole = trial(log, "whole", recipe=recipe, epochs=5, patience=0)
    broken = replace(whole, folder=Location.of("broken"), checkpoint_seconds=0, rungs=frozenset([3]))

    def die(curve):
        if len(curve) == 3:
            raise KeyboardInterrupt

    whole.run()
    with pytest.raises(KeyboardInterrupt):
        broken.run(report=die)
    with pytest.raises(ValueError, match="other data"):
        replace(broken, fingerprint="other").run()
    broken.run()
    torch.testing.assert_close(broken.network().state_dict(), whole.network().state_dict(), rtol=0, atol=0)


def test_a_checkpoint_names_its_tensors_and_survives_a_new_setting(log):
    one = trial(log, recipe="paper")
    first, second = (Trainer(one.settings, new_network(one.settings, 12), one.train, None) for _ in "12")
    first.run_epoch()
    tensors = safetensors.torch.load(first.checkpoint("data"))
    assert tensors["means/recurrent"].shape == tensors["weights/recurrent"].shape == (48, 16)
    header = json.loads(tensors["header"].numpy().tobytes())
    del header["settings"]["shared_inputs"]  # as if it were newer than the checkpoint
    tensors["header"] = torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8)
    second.restore(safetensors.torch.save(tensors), "data")
    assert first.run_epoch().train_loss == second.run_epoch().train_loss


def test_baselines_see_nothing_of_a_block():
    rng = np.random.default_rng(0)
    twice = Histories.of(
        [40] * 400, rng.integers(3, size=8000).repeat(2), rng.integers(2, size=8000).repeat(2)
    )
    for blocks, leaks in ((twice["block"], True), (np.arange(16_000) % 2 == 0, False)):
        sets = (HistoryLoader.of(twice.with_columns(block=blocks).span(n, n + 200)) for n in (0, 200))
        assert (baseline_aucs(*sets, 3)["PFA"] > 0.53) == leaks


def test_divergence_fails_the_trial_with_its_reason(log):
    outcome = trial(log, learning_rate=1e30).run()
    assert outcome.status == "failed"
    assert "non-finite" in outcome.error


@pytest.mark.parametrize("options", [{}, {"dkt": True}, {"dkt": True, "input_vectors": torch.rand(12, 5)}])
def test_shared_inputs_fold_into_the_plain_network(log, options):
    one, network = trial(log), new_network(Settings.of(TINY), 12, **options)
    Trainer(one.settings, network, one.train, None).run_epoch()
    torch.testing.assert_close(network.export().tables().weights, network.tables().weights)


@pytest.mark.parametrize("features", [False, True])
def test_continuing_from_a_model_starts_as_that_model_and_adds_skills(log, features):
    model = kqn_dist.fit(log, features=features, **TINY)
    more = pl.concat(
        [log, log.head(900).with_columns(skill_id=pl.lit("a new one"), timestamp=pl.col("timestamp") + 1)]
    )
    data = TrainingData.of(read(more), model.saved)
    one = data.trial(
        Location.of("trial"),
        Settings.of(model.settings | {"learning_rate": 1e-9, "epochs": 1, "weight_decay": 0}),
    )
    one.run()
    continued = kqn_dist.Model(data.model(one))
    assert continued.skill_ids == [*model.skill_ids, "a new one"]
    now, before = continued.mastery(log, model.skill_ids), model.mastery(log)
    # With features, each skill's prior is estimated afresh.
    np.testing.assert_allclose(now["probability"], before["probability"], atol=0.04 if features else 1e-5)


def test_streamed_epochs_see_every_student_once_in_a_new_order(log_file, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_RESPONSES", 600)
    monkeypatch.setattr(loader, "WINDOW", 2500)
    cli("prepare", log_file, "--out", "out")
    dataset = read("out")
    students = model_input.loader(dataset, dataset.skills.ids)

    def histories(batches):
        return [t.tobytes() for batch in batches for t in np.split(batch.tokens, batch.offsets[1:-1])]

    first, second = (histories(students.batches(16, np.random.default_rng(seed))) for seed in (0, 1))
    assert sorted(first) == sorted(second) == sorted(histories(shard.histories for shard in dataset))
    assert set(first[:50]) != set(second[:50])
    assert "_whole" not in vars(students)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"dimm": 3}, "Did you mean 'dim'"),
        ({"rnn": "rnn"}, "lstm or gru"),
        ({"dim": 1.5}, "whole number"),
        ({"dropout": "nan"}, "from 0 to"),
    ],
)
def test_bad_settings(log, values, message):
    with pytest.raises(InputError, match=message):
        kqn_dist.fit(log, **values)


@pytest.mark.slow
def test_the_numerical_core_and_the_gpu_checks_import_without_the_rest():
    blocked = ["polars", "typer", "xxhash", "filelock", "msgspec", "tenacity"]
    code = f"""import sys
sys.modules.update(dict.fromkeys(["ray", "mlflow", *{blocked}]))
import kqn_dist.training.trials, kqn_dist.model.saved
for name in {blocked}:
    del sys.modules[name]
import benchmarks.gpu"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


@pytest.mark.slow
def test_a_group_of_three_adds_up(tmp_path):
    """Two workers, who take a short cut, are tested under Ray."""
    code = f"""import sys, torch, torch.distributed as dist
from kqn_dist.training.workers import WorkerGroup
dist.init_process_group("gloo", "{(tmp_path / "store").as_uri()}", world_size=3, rank=int(sys.argv[1]))
group = WorkerGroup(distributed=True)
group.add_up(total := torch.tensor([1.0, group.rank]))
print(total.tolist(), group.any(group.rank == 2))
dist.destroy_process_group()"""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    workers = [
        subprocess.Popen([sys.executable, "-c", code, rank], env=env, stdout=subprocess.PIPE, text=True)
        for rank in "012"
    ]
    for worker in workers:
        assert worker.communicate(timeout=120)[0].splitlines()[-1] == "[3.0, 3.0] True"
