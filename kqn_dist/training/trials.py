"""One training run whose progress lives in a folder, so that any process can carry it on."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Literal

import safetensors.torch
import torch
from torch import Tensor

from kqn_dist.core.clock import now_ms
from kqn_dist.core.errors import DivergedError
from kqn_dist.core.loader import HistoryLoader
from kqn_dist.core.settings import Settings
from kqn_dist.model.context import trust_of
from kqn_dist.model.dkt import DKT
from kqn_dist.model.kqn import KQN
from kqn_dist.model.network import Network
from kqn_dist.model.questions import Questions, annotated
from kqn_dist.storage.locations import Location
from kqn_dist.training.difficulty import estimate
from kqn_dist.training.loop import Epoch, Trainer, best_epoch
from kqn_dist.training.workers import WorkerGroup

_CHECKPOINT, _OUTCOME, _NETWORK, _STOP = (
    "checkpoint.safetensors",
    "outcome.json",
    "network.safetensors",
    "stop",
)
_QUESTIONS = "questions.safetensors"
_REPORT_SECONDS = 2.0

Status = Literal["running", "finished", "stopped", "failed"]


def new_network(
    settings: Settings,
    skills: int,
    dkt: bool = False,
    input_vectors: Tensor | None = None,
    questions: Questions | None = None,
) -> Network:
    """An untrained network, drawn from the settings' seed."""
    shape = (skills, settings.rnn, settings.rnn_hidden)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        if dkt:
            return DKT(*shape, settings.shared_inputs, input_vectors)
        network = KQN(*shape, settings.mlp_hidden, settings.dim, settings.shared_inputs, settings.embedding)
        if questions is not None:
            priors = questions.skill_logits[:, -1].copy()
            network.add_context(priors, trust_of(questions.skill_responses), questions.vectors)
        return network


@dataclass(frozen=True)
class Outcome:
    status: Status
    curve: list[Epoch]
    error: str = ""
    started: int | None = None  # when its last process took it up, in milliseconds since 1970
    ended: int | None = None

    @property
    def best(self) -> Epoch:
        return best_epoch(self.curve)

    @property
    def seconds(self) -> float:
        return sum(epoch.seconds for epoch in self.curve)


@dataclass(frozen=True)
class Trial:
    folder: Location
    settings: Settings
    train: HistoryLoader
    valid: HistoryLoader | None
    skills: int
    fingerprint: str
    dkt: bool = False
    input_vectors: Tensor | None = None
    start: dict[str, Tensor] | None = None  # an earlier network's weights
    earlier: Questions | None = None  # and what its model knew of questions
    checkpoint_seconds: float = 30.0
    rungs: frozenset[int] = field(default_factory=frozenset)  # epochs after which it may be stopped

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def network_name(self) -> str:
        return "KQN" if not self.dkt else "DKT" if self.input_vectors is None else "DKT+KQN"

    def outcome(self) -> Outcome | None:
        """How the trial ended, if it has."""
        if not (self.folder / _OUTCOME).exists():
            return None
        stored = (self.folder / _OUTCOME).read_json()
        curve = [Epoch.from_stored(epoch) for epoch in stored["curve"]]
        return Outcome(stored["status"], curve, stored["error"], stored.get("started"), stored.get("ended"))

    def network(self) -> Network:
        """The weights of the best epoch of a trial that has ended."""
        network = self.new_network().export()
        network.load_state_dict(safetensors.torch.load((self.folder / _NETWORK).read()))
        network.freeze()
        return network

    @staticmethod
    def ask_to_stop(folder: Location) -> None:
        (folder / _STOP).write(b"stop")

    def refit(self, everyone: HistoryLoader) -> Trial:
        """The same training on all students, for as many epochs as validation chose."""
        outcome = self.outcome()
        assert outcome is not None
        settings = replace(self.settings.suited_to(self.train.students), epochs=outcome.best.epoch)
        folder = self.folder.parent / f"{self.name}-refit"
        return replace(self, folder=folder, settings=settings, train=everyone, valid=None, rungs=frozenset())

    def run(
        self, group: WorkerGroup | None = None, report: Callable[[list[Epoch]], None] = lambda _: None
    ) -> Outcome:
        """Train from the last checkpoint on. Every worker of `group` calls `report` at the same epochs."""
        group = group or WorkerGroup()
        outcome = self.outcome()
        if outcome is not None:
            # A resumed search's scheduler learns from these what a good trial looks like.
            for epoch in sorted(rung for rung in self.rungs if rung <= len(outcome.curve)):
                report(outcome.curve[:epoch])
            return outcome
        started, trainer = now_ms(), self.trainer(group)
        if (self.folder / _CHECKPOINT).exists():
            trainer.restore((self.folder / _CHECKPOINT).read(), self.fingerprint)
        group.any(False)  # nobody writes before everybody has read
        try:
            outcome = Outcome(self._train(trainer, group, report), trainer.curve)
        except DivergedError as error:
            outcome = Outcome("failed", trainer.curve, str(error))
        outcome = replace(outcome, started=started, ended=now_ms())
        if group.rank == 0:
            if outcome.status != "failed":
                if self.questions is not None:
                    (self.folder / _QUESTIONS).write(self.questions.of_all_students().to_bytes())
                (self.folder / _NETWORK).write(safetensors.torch.save(trainer.best_network().state_dict()))
            (self.folder / _OUTCOME).write_json(asdict(outcome))
            (self.folder / _CHECKPOINT).remove()
        return outcome

    def _train(self, trainer: Trainer, group: WorkerGroup, report: Callable[[list[Epoch]], None]) -> Status:
        saved = reported = time.monotonic()
        while not trainer.finished:
            at_rung = trainer.run_epoch().epoch in self.rungs
            if group.any(at_rung or time.monotonic() - reported >= _REPORT_SECONDS):
                report(trainer.curve)
                reported = time.monotonic()
            if self.rungs and group.any(group.rank == 0 and (self.folder / _STOP).exists()):
                return "finished" if trainer.finished else "stopped"
            if group.rank == 0 and time.monotonic() - saved >= self.checkpoint_seconds:
                (self.folder / _CHECKPOINT).write(trainer.checkpoint(self.fingerprint))
                saved = time.monotonic()
        return "finished"

    @cached_property
    def questions(self) -> Questions | None:
        """Estimated from the training students alone, if the network is to have features."""
        if self.dkt or not self.settings.features:
            return None
        if self.outcome() is not None and (self.folder / _QUESTIONS).exists():
            return Questions.from_bytes((self.folder / _QUESTIONS).read())
        return estimate(self.train, self.skills, self.earlier)

    def held_out(self, students: HistoryLoader) -> HistoryLoader:
        """Students other than the training ones, as the network reads them."""
        return students.map(partial(annotated, known=self.questions))

    def trainer(self, group: WorkerGroup | None = None) -> Trainer:
        train = self.train.map(partial(annotated, known=self.questions, out_of_fold=True))
        return Trainer(
            self.settings, self.new_network(), train, self.valid and self.held_out(self.valid), group
        )

    def new_network(self) -> Network:
        network = new_network(self.settings, self.skills, self.dkt, self.input_vectors, self.questions)
        if self.start is not None:
            network.start_from(self.start)
        return network
