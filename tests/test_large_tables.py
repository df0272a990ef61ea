"""A step on the rows that it uses = a step on whole tables."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch

from kqn_dist.core.settings import Settings
from kqn_dist.data import simulation
from kqn_dist.ops import adamw
from kqn_dist.storage.locations import Location
from kqn_dist.training import difficulty, optimiser, vocabulary
from kqn_dist.training.workers import WorkerGroup
from kqn_dist.workflows.training_data import TrainingData
from tests.helpers import read

ROLES = ("weights", "means", "squares", "average")


@pytest.mark.parametrize("averaged", [True, False])
@pytest.mark.parametrize(("scale", "tolerance"), [(1e-2, 1e-5), (1e-7, 2e-3), (1e-11, 1e-6)])
def test_rows_that_sit_steps_out_end_where_adamw_takes_them(averaged, scale, tolerance, monkeypatch):
    """Only where gradients are about as small as epsilon do they differ: by under 1% of a move."""
    monkeypatch.setattr(adamw, "LONGEST_LAG", 70)
    torch.manual_seed(0)
    rng, start = np.random.default_rng(0), torch.randn(400, 90)
    lazy, plain = (
        kind(start.clone(), 0.007, 0.002, averaged) for kind in (adamw.LazyTableAdamW, adamw.TableAdamW)
    )
    for number in range(1, 200):
        rows = rng.permutation(400)[: rng.choice([1, 30, 390], p=[0.3, 0.68, 0.02])].astype(np.int32)
        torch.testing.assert_close(lazy.rows(rows), plain.rows(rows), rtol=1e-5, atol=tolerance)
        rows, count = (None, 400) if number == 100 else (rows, len(rows))
        gradient = scale * torch.randn(count, 90).sign() * (0.5 + torch.rand(count, 90))
        for one in (lazy, plain):
            one.step(number, rows, gradient, 1 / max(number / 3, 1))
    lazy.settle()
    for role, limit in zip(ROLES, (tolerance, scale * 1e-6, 0, tolerance), strict=True):
        torch.testing.assert_close(getattr(lazy, role), getattr(plain, role), rtol=2e-5, atol=limit)


@pytest.fixture
def trial(monkeypatch):
    monkeypatch.setattr(difficulty, "VECTOR_RESPONSES", 8)
    log = pl.concat(simulation.simulate(500, 600, mean_length=20, questions=900))
    settings = Settings(rnn_hidden=32, mlp_hidden=32, dim=32, batch_size=40, epochs=2)
    trial = TrainingData.of(read(log)).trial(Location.of("trial"), settings)
    assert trial.questions.vectors > vocabulary.SMALL_TABLE
    return trial


@pytest.mark.parametrize("dkt", [False, True])
def test_training_on_used_rows_equals_training_on_all(trial, dkt, monkeypatch):
    if dkt:
        trial = replace(trial, dkt=True, input_vectors=torch.rand(trial.skills, 32))
    ours = trial.trainer()
    monkeypatch.setattr(vocabulary, "SMALL_TABLE", 10**6)
    monkeypatch.setattr(optimiser, "adamw_for", adamw.TableAdamW)
    plain = trial.trainer()
    for name, tensor in plain.run().state_dict().items():
        assert (ours.run().state_dict()[name] - tensor).abs().mean() < 1e-4, name
    assert ours.curve[-1].valid_auc == pytest.approx(plain.curve[-1].valid_auc, abs=1e-4)


def test_workers_exchange_only_the_rows_of_the_batch(trial):
    class Listening(WorkerGroup):
        def sums(self, tensors):
            rows.append([len(tensor) for tensor in tensors[1:-1]])
            return tensors

    rows, trainer = [], replace(trial, settings=replace(trial.settings, batch_size=5)).trainer(Listening())
    batch = next(trainer._train.batches(5, np.random.default_rng(0)))
    trainer._step(next(trainer._plans(np.random.default_rng(0))))
    skills, questions = (len({0, *batch[column]}) for column in ("skill", "slot"))
    ((responses, encoder, inputs, context, vectors),) = rows
    assert responses == encoder == context == skills < trial.skills / 5
    assert 1 < inputs == vectors <= questions


def test_a_resumed_run_equals_an_uninterrupted_one(trial):
    whole, resumed = trial.trainer(), trial.trainer()
    whole.run_epoch()
    resumed.restore(whole.checkpoint("data"), "data")
    for trainer in (whole, resumed):
        trainer.run_epoch()
    torch.testing.assert_close(resumed.run().state_dict(), whole.run().state_dict(), rtol=0, atol=0)
