"""The epoch loop. One worker or many, a search or a refit, KQN or DKT: this is the only one."""

import copy
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kqn_dist.core.batch import Codes, Histories
from kqn_dist.core.devices import exact_arithmetic
from kqn_dist.core.errors import DivergedError
from kqn_dist.core.loader import HistoryLoader
from kqn_dist.core.settings import Settings
from kqn_dist.model.network import Network
from kqn_dist.training.checkpoints import Checkpoint, Epoch
from kqn_dist.training.loss import Terms, count_targets, dropout_masks, hide_questions
from kqn_dist.training.optimiser import Optimiser
from kqn_dist.training.validation import validate
from kqn_dist.training.vocabulary import LargeTables
from kqn_dist.training.workers import WorkerGroup

__all__ = ["Epoch", "Trainer", "best_epoch"]

_PLANNED_STEPS, _PLANNED_TARGETS = 64, 2**18  # the most that are held


class _Plan(NamedTuple):
    """The part of a step that does not depend on the weights."""

    students: Histories  # this worker's
    terms: Terms | None  # None if they have no responses
    rows: dict[str, Codes]  # of each large table
    targets: int  # of all workers


def _in_advance(plans: Iterator[_Plan]) -> Iterator[_Plan]:
    """Plan many steps in a row. Between two steps, the planning's code and data would leave the cache."""
    held, targets = [], 0
    for plan in plans:
        held.append(plan)
        if (targets := targets + plan.targets) >= _PLANNED_TARGETS or len(held) == _PLANNED_STEPS:
            yield from held
            held, targets = [], 0
    yield from held


def best_epoch(curve: list[Epoch]) -> Epoch:
    """The epoch with the highest validation AUC. Without validation, the last."""
    if curve[-1].valid_auc is None:
        return curve[-1]
    return max(curve, key=lambda epoch: epoch.valid_auc or 0.0)


def has_levelled_off(aucs: list[float], settings: Settings) -> bool:
    """Whether the last `patience` epochs gained at most `min_delta`, and at most a fifth of the whole gain.

    The second limit waits out a slow start: the features work from the first epoch, and the RNN only later.
    """
    if not 0 < settings.patience < len(aucs):
        return False
    recent, whole = max(aucs) - max(aucs[: -settings.patience]), max(aucs) - aucs[0]
    return recent <= min(settings.min_delta, whole / 5)


class Trainer:
    """Trains `network` an epoch at a time.

    An epoch's random draws depend only on the seed and the epoch's number, so a checkpoint needs no
    random state, and a resumed run equals an uninterrupted one.
    """

    def __init__(
        self,
        settings: Settings,
        network: Network,
        train: HistoryLoader,
        valid: HistoryLoader | None,
        group: WorkerGroup | None = None,
    ) -> None:
        self.settings = settings = settings.suited_to(train.students)
        self.curve: list[Epoch] = []
        self._train, self._valid, self._group = train, valid, group or WorkerGroup()
        self._network = network.to(self._group.device)
        self._averaged = copy.deepcopy(network)  # what is validated and kept
        self._large = LargeTables(network)
        self._optimiser = Optimiser(
            network, self._large.columns, settings, -(-train.students // settings.batch_size)
        )
        self._optimiser.lend(self._optimiser.state("average"), self._averaged)
        self._best = [block.clone() for block in self._optimiser.state("average")]

    def _plans(self, rng: np.random.Generator) -> Iterator[_Plan]:
        """An epoch's steps."""
        for batch in self._train.batches(self.settings.batch_size, rng):
            if targets := count_targets(self.settings, batch):
                seeds = rng.bit_generator.random_raw(len(batch)) >> np.uint64(1)
                masks = dropout_masks(self.settings, rng)
                batch, rows = self._large.narrow(hide_questions(batch, self.settings.question_dropout, seeds))
                mine, places = self._group.share(batch)
                terms = (
                    Terms.of(self.settings, mine, seeds[places], masks, targets) if mine.responses else None
                )
                yield _Plan(mine, terms, rows, targets)

    def _step(self, plan: _Plan) -> float:
        """One update. Gives the batch's mean loss, which is all that the host waits for."""
        mine, terms, rows, _ = plan
        tables = self._optimiser.rows(rows)
        if terms is not None:
            arguments = (mine, terms.targets.queries, None, terms.dropout)
            logits, _ = self._network.with_tables(tables | self._large.constants(rows), *arguments)
            loss = terms.loss(logits)
        else:
            loss = torch.zeros((), device=self._group.device)
        *gradients, loss = self._group.sums([*self._optimiser.gradients(loss, tables), loss.detach()])
        mean_loss = self._require_finite(loss.item(), "loss")
        self._optimiser.step(rows, gradients)
        return mean_loss

    def run_epoch(self) -> Epoch:
        started, number = time.perf_counter(), len(self.curve) + 1
        rng = np.random.default_rng([self.settings.seed, number])
        loss = targets = 0.0
        with torch.enable_grad(), exact_arithmetic(self._group.device):
            for plan in _in_advance(self._plans(rng)):
                loss += self._step(plan) * plan.targets
                targets += plan.targets
        average = self._optimiser.state("average")
        scores: tuple[float | None, float | None] = None, None
        if self._valid:
            with self._averaged.frozen() as network:
                scores = validate(network, self._valid, self._group)
            self._require_finite(scores[1] or 0.0, "validation loss")
        self.curve.append(Epoch(number, time.perf_counter() - started, loss / max(targets, 1), *scores))
        if best_epoch(self.curve).epoch == number:
            self._require_finite(float(sum(block.sum() for block in average)), "weights")
            for best, block in zip(self._best, average, strict=True):
                best.copy_(block)
        return self.curve[-1]

    @property
    def finished(self) -> bool:
        aucs = [epoch.valid_auc for epoch in self.curve if epoch.valid_auc is not None]
        return len(self.curve) >= self.settings.epochs or has_levelled_off(aucs, self.settings)

    def run(self) -> Network:
        while not self.finished:
            self.run_epoch()
        return self.best_network()

    def best_network(self) -> Network:
        network = copy.deepcopy(self._averaged)
        self._optimiser.lend(self._best, network)
        return network.export()

    def checkpoint(self, fingerprint: str) -> bytes:
        """All that `restore` needs. `fingerprint` names the data."""
        return Checkpoint(
            fingerprint, self.settings, self.curve, self._optimiser.steps, self._state()
        ).to_bytes()

    def restore(self, content: bytes, fingerprint: str) -> None:
        checkpoint = Checkpoint.from_bytes(content, dict(self._network.named_parameters()))
        if (checkpoint.fingerprint, checkpoint.settings) != (fingerprint, self.settings):
            raise ValueError("The checkpoint was made with other data or settings.")
        self.curve = checkpoint.curve
        self._optimiser.steps = checkpoint.steps
        for name, tensor in self._state().items():
            tensor.copy_(checkpoint.tensors[name])

    def _state(self) -> dict[str, Tensor]:
        optimiser, kept = self._optimiser, ["average"] if self.settings.averaging else []
        roles = {role: optimiser.state(role) for role in ("weights", "means", "squares", *kept)}
        return {
            f"{role}/{name}": tensor
            for role, blocks in (roles | {"best": self._best}).items()
            for name, tensor in optimiser.named(blocks).items()
        }

    def _require_finite(self, value: float, what: str) -> float:
        if not math.isfinite(value):
            raise DivergedError(
                f"The {what} became non-finite in epoch {len(self.curve) + 1}. Lower learning_rate."
            )
        return value
