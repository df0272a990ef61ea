"""The epoch loop. One worker or many, a search or a refit, KQN or DKT: this is the only one."""

import copy
import math
import time

import numpy as np
import torch
from torch import Tensor

from kqn_dist.core.batch import Histories
from kqn_dist.core.devices import exact_arithmetic
from kqn_dist.core.errors import DivergedError
from kqn_dist.core.loader import HistoryLoader
from kqn_dist.core.settings import Settings
from kqn_dist.model.network import Network
from kqn_dist.training.checkpoints import Checkpoint, Epoch
from kqn_dist.training.loss import Terms, count_targets, dropout_masks, hide_questions
from kqn_dist.training.optimiser import Optimiser
from kqn_dist.training.validation import validate
from kqn_dist.training.workers import WorkerGroup

__all__ = ["Epoch", "Trainer", "best_epoch"]


def best_epoch(curve: list[Epoch]) -> Epoch:
    """The epoch with the highest validation AUC. Without validation, the last."""
    if curve[-1].valid_auc is None:
        return curve[-1]
    return max(curve, key=lambda epoch: epoch.valid_auc or 0.0)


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
        self._optimiser = Optimiser(network, settings, -(-train.students // settings.batch_size))
        self._optimiser.lend(self._optimiser.average, self._averaged)
        self._best = self._optimiser.average.clone()

    def _step(self, batch: Histories, targets: int, rng: np.random.Generator) -> float:
        """One update. Gives the batch's mean loss, which is all that the host waits for."""
        seeds = rng.bit_generator.random_raw(len(batch)) >> np.uint64(1)
        masks = dropout_masks(self.settings, rng)
        mine, places = self._group.share(batch)

        self._optimiser.zero_grad()
        if mine.responses:
            mine = hide_questions(mine, self.settings.question_dropout, seeds[places])
            terms = Terms.of(self.settings, mine, seeds[places], masks, targets)
            logits, _ = self._network(mine, terms.targets.queries, dropout=terms.dropout)
            loss = terms.loss(logits)
            loss.backward()
            self._optimiser.loss.copy_(loss.detach())
        self._group.add_up(self._optimiser.message)
        mean_loss = self._require_finite(self._optimiser.loss.item(), "loss")
        self._optimiser.step()
        return mean_loss

    def run_epoch(self) -> Epoch:
        started, number = time.perf_counter(), len(self.curve) + 1
        rng = np.random.default_rng([self.settings.seed, number])
        loss = targets = 0.0
        with torch.enable_grad(), exact_arithmetic(self._group.device):
            for batch in self._train.batches(self.settings.batch_size, rng):
                if count := count_targets(self.settings, batch):
                    loss += self._step(batch, count, rng) * count
                    targets += count
        scores = validate(self._averaged, self._valid, self._group) if self._valid else (None, None)
        self._require_finite(scores[1] or 0.0, "validation loss")
        self.curve.append(Epoch(number, time.perf_counter() - started, loss / max(targets, 1), *scores))
        if best_epoch(self.curve).epoch == number:
            self._require_finite(self._optimiser.average.sum().item(), "weights")
            self._best.copy_(self._optimiser.average)
        return self.curve[-1]

    @property
    def finished(self) -> bool:
        if len(self.curve) >= self.settings.epochs:
            return True
        waited = len(self.curve) - best_epoch(self.curve).epoch if self.curve else 0
        return 0 < self.settings.patience <= waited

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
        self._optimiser.resume_at(checkpoint.steps)
        for name, tensor in self._state().items():
            tensor.copy_(checkpoint.tensors[name])

    def _state(self) -> dict[str, Tensor]:
        optimiser = self._optimiser
        roles = {"weights": optimiser.weights, "means": optimiser.means, "squares": optimiser.squares}
        roles |= {"best": self._best} | ({"average": optimiser.average} if self.settings.averaging else {})
        return {
            f"{role}/{name}": tensor
            for role, vector in roles.items()
            for name, tensor in optimiser.named(vector).items()
        }

    def _require_finite(self, value: float, what: str) -> float:
        if not math.isfinite(value):
            raise DivergedError(
                f"The {what} became non-finite in epoch {len(self.curve) + 1}. Lower learning_rate."
            )
        return value
