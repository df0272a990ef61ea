"""The loss and its gradient, against a plain statement of it."""

import numpy as np
import polars as pl
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import kqn_dist
from kqn_dist.core.hashing import mix
from kqn_dist.core.settings import Settings
from kqn_dist.data import simulation
from kqn_dist.model.questions import annotated
from kqn_dist.ops import recurrence, reference
from kqn_dist.ops.operands import Inputs, Reads
from kqn_dist.storage.locations import Location
from kqn_dist.training import evaluation
from kqn_dist.training.loss import Terms, count_targets, dropout_masks, hide_questions
from kqn_dist.training.trials import new_network
from kqn_dist.workflows.training_data import TrainingData
from tests.helpers import multi_skill_log, read

TINY = {"rnn_hidden": 16, "dim": 8, "mlp_hidden": 8}


def mean_loss(network, settings, batch, seeds, masks, count):
    terms = Terms.of(settings, batch, seeds, masks, count)
    return terms.loss(network(batch, terms.targets.queries, dropout=terms.dropout)[0])


def plain_loss(network, settings, batch, seeds, masks):
    """As docs/training.md has it, one attempt at a time."""
    states, weights = batch.responses + len(batch), network.tables().weights.projected()
    unit_readout = weights._replace(readout=torch.eye(16), readout_bias=torch.zeros(16))
    every = Reads(np.repeat(np.arange(states), 16), np.tile(np.arange(16, dtype=np.int32), states))
    h = reference.run(unit_readout, Inputs(batch.offsets, batch.tokens[:, None]), every, None)[0].view(
        states, 16
    )

    def logit(state, attempt, noise):
        asked, mask = torch.as_tensor(attempt >> 1).long(), torch.as_tensor(masks[noise % 4096 :][:16])
        return (weights.readout[asked] @ (h[state] * mask) + weights.readout_bias[asked]).mean()

    def entropy(z, attempt):
        return binary_cross_entropy_with_logits(z, torch.tensor(float(attempt[0] & 1)))

    total = 0
    for student, (low, high) in enumerate(zip(batch.offsets, batch.offsets[1:], strict=False)):
        attempts = np.split(batch.tokens[low:high], np.flatnonzero(batch["start"][low:high])[1:])
        state = low + student
        for position, attempt in enumerate(attempts):
            if batch["block"][state - student]:
                known = state
            noise = int(mix(seeds[student] + np.uint64(position)))
            draw = int(mix(np.uint64(noise))) / 2**64
            before, after = (logit(at, attempt, noise) for at in (state, state + len(attempt)))
            later = attempts[position + (noise >> 32) * (len(attempts) - position) // 2**32]
            if position or settings.first_attempts:
                total = total + entropy(logit(known, attempt, noise), attempt)
                if later[0] >> 1 != attempt[0] >> 1 and draw < 0.5:
                    total = total + 2 * settings.later_weight * entropy(
                        logit(known, later, noise >> 16), later
                    )
            move = (after.sigmoid() - before.sigmoid()) * (-1 if attempt[0] & 1 else 1)
            total = total + 4 * (draw >= 0.75) * settings.direction_weight * (move - 0.005).relu()
            state += len(attempt)
    return total


@pytest.mark.parametrize(
    ("values", "options"),
    [
        ({}, {}),
        ({"rnn": "lstm", "first_attempts": False}, {}),
        ({"recipe": "paper"}, {}),
        ({"embedding": 5}, {}),
        ({}, {"dkt": True}),
        ({}, {"dkt": True, "input_vectors": torch.linspace(0, 1, 3000).view(600, 5)}),
    ],
)
@pytest.mark.parametrize(
    "many_skills", [False, True], ids=["skills shared by attempts", "few of many skills"]
)
def test_the_loss_and_its_gradient_are_as_documented(values, options, many_skills):
    log = (
        pl.concat(simulation.simulate(400, 600, mean_length=12)) if many_skills else multi_skill_log(9, 12, 0)
    )
    settings, batch = Settings.of(TINY | values), read(log).shard(0).histories.take(np.arange(9))
    network = new_network(settings, 600 if many_skills or options else 40, **options)
    seeds, masks = (
        np.arange(9, dtype=np.uint64) << 20,
        dropout_masks(settings, np.random.default_rng(0)),
    )
    blocks = batch["start"] & (np.random.default_rng(0).random(batch.responses) < 0.6)
    blocks[batch.offsets[:-1]] = True
    batch, parameters = batch.with_columns(block=blocks), list(network.parameters())
    with torch.no_grad():
        for parameter in parameters:
            parameter.add_(torch.randn(parameter.shape, generator=torch.Generator().manual_seed(1)) / 3)
    ours, plain = (
        [loss, *torch.autograd.grad(loss, parameters, materialize_grads=True)]
        for loss in (
            mean_loss(network, settings, batch, seeds, masks, 7),
            plain_loss(network, settings, batch, seeds, masks) / 7,
        )
    )
    torch.testing.assert_close(ours, plain, atol=2e-5, rtol=1e-4)


@torch.no_grad()
def test_the_paper_recipe_is_the_papers_loss(log):
    settings = Settings.of(TINY | {"recipe": "paper", "dropout": 0})
    batch, network = read(log).shard(0).histories, new_network(settings, 12)
    seeds, masks = (
        np.zeros(len(batch), np.uint64),
        dropout_masks(settings, np.random.default_rng(0)),
    )
    count = count_targets(settings, batch)
    measures = evaluation.measure(network, [batch])
    assert count == measures["targets"] == len(log) - 300
    loss = mean_loss(network, settings, batch, seeds, masks, count)
    assert loss.item() == pytest.approx(measures["log_loss"], rel=1e-5)


def test_dropout_keeps_the_stated_share():
    masks = dropout_masks(Settings.of({"recipe": "paper"}), np.random.default_rng(0))
    assert (masks > 0).mean() == pytest.approx(0.6, abs=0.03)
    assert masks.max() == pytest.approx(1 / 0.6)


def test_training_through_the_reference_back_end_gives_the_same_model(log, monkeypatch):
    """That is the path that CUDA takes."""
    fused = kqn_dist.fit(log, epochs=1, batch_size=100, **TINY)
    monkeypatch.setattr(recurrence, "backend_for", lambda _: reference)
    plain = kqn_dist.fit(log, epochs=1, batch_size=100, **TINY)
    assert plain.saved.digest != fused.saved.digest
    torch.testing.assert_close(plain.saved.weights, fused.saved.weights, atol=1e-4, rtol=0)


def test_with_features_the_loss_does_not_depend_on_how_workers_share_a_batch():
    log = pl.concat(simulation.simulate(60, 4, mean_length=30, questions=12, forgetting=1))
    trial = TrainingData.of(read(log)).trial(Location.of("trial"), Settings.of(TINY))
    network, batch = (
        trial.new_network(),
        annotated(trial.train.head(10**6), trial.questions, out_of_fold=True),
    )
    seeds, masks = (
        np.random.default_rng(0).integers(2**63, size=len(batch), dtype=np.uint64),
        dropout_masks(trial.settings, np.random.default_rng(0)),
    )

    def gradient(students):
        some = hide_questions(batch.take(students), 0.3, seeds[students])
        assert 0.1 < (some["evidence"] == 0).mean() < 0.6
        loss = mean_loss(network, trial.settings, some, seeds[students], masks, 100)
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(network.parameters()))])

    everyone = np.arange(len(batch))
    assert batch["slot"].any()
    torch.testing.assert_close(
        gradient(everyone[::2].copy()) + gradient(everyone[1::2][::-1].copy()), gradient(everyone)
    )
