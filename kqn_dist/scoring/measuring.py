"""Measuring a model on a log, and against another model. Each shard gives sums, which are then merged."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from kqn_dist.core.batch import Histories, Ints
from kqn_dist.core.errors import InputError
from kqn_dist.core.loader import CHUNK
from kqn_dist.data import model_input
from kqn_dist.data.dataset import Dataset
from kqn_dist.model.saved import SavedModel
from kqn_dist.model.targets import Targets
from kqn_dist.scoring.threads import a_shard_a_core
from kqn_dist.training import evaluation
from kqn_dist.training.comparison import PairedTally
from kqn_dist.training.metrics import Logits
from kqn_dist.training.tally import Slices, Tally


@dataclass(frozen=True)
class Tallies:
    """Of some shards. What was not asked for stays empty."""

    overall: Tally
    slices: Slices
    paired: PairedTally
    left_out: Ints  # of the comparison: targets that the model lacks, that the other does, and that both do

    @classmethod
    def empty(cls, skills: int) -> Tallies:
        return cls(Tally(), Slices(skills), PairedTally(), np.zeros(3, np.int64))


@dataclass(frozen=True)
class Evaluation:
    model: SavedModel
    log: Dataset
    against: SavedModel | None = None
    only_compare: bool = False

    def to(self, device: torch.device) -> Evaluation:
        return replace(self, model=self.model.to(device), against=self.against and self.against.to(device))

    @property
    def shards(self) -> list[int]:
        return list(range(len(self.log)))

    @property
    def effort(self) -> int:
        """In responses through a network."""
        return self.log.summary.responses * (1 if self.against is None else 2)

    def tally_shard(self, index: int) -> Tallies:
        tallies = Tallies.empty(len(self.model.skill_ids))
        context = any(model and model.questions is not None for model in (self.model, self.against))
        histories = model_input.read_histories(self.log, index, "all", context)
        if not self.only_compare:
            attempts = sum(sum(self.log.count(what, "all")[:index]) for what in ("students", "targets"))
            chunks = self._read_by(self.model, histories)
            for predictions in evaluation.predict(self.model.network, chunks, attempts):
                tallies.overall.add(predictions)
                tallies.slices.add(predictions)
        if self.against is not None:
            self._compare(histories, self.against, tallies)
        for part in (tallies.overall, tallies.slices, tallies.paired):
            part.settle()
        return tallies

    def merged(self, parts: Iterable[Tallies]) -> Tallies:
        """The shards' tallies must come in order. Then it makes no difference where they were made."""
        whole = Tallies.empty(len(self.model.skill_ids))
        for part in parts:
            whole.overall.merge(part.overall)
            whole.slices.merge(part.slices)
            whole.paired.merge(part.paired)
            whole.left_out[:] += part.left_out
        return whole

    def run(self) -> Tallies:
        """In this process."""
        return self.merged(a_shard_a_core(self.tally_shard, self.shards, len(self.shards)))

    def measures(self, tallies: Tallies) -> dict[str, Any]:
        measures = tallies.overall.measures()
        if not measures["targets"]:
            raise InputError("No student has a second attempt, so there is nothing to evaluate.")
        if measures["auc"] is None:
            raise InputError("The answers to predict are all correct or all wrong, so AUC is undefined.")
        return measures | tallies.slices.measures(self.model.skill_ids)

    def _read_by(self, model: SavedModel, histories: Histories) -> Iterable[Histories]:
        model.network.freeze()
        known = histories.recode(self.log.skills.codes_in(model.skill_ids))
        return (model.annotate(chunk) for chunk in known.chunks(CHUNK) if chunk.responses)

    def _compare(self, histories: Histories, against: SavedModel, tallies: Tallies) -> None:
        """On the targets that both models predict. Each sees all the history that it can."""
        starts = histories["start"]
        own, other = (self._attempt_logits(model, histories) for model in (self.model, against))
        targets = evaluation.held_out(histories).copy()
        targets[histories.offsets[:-1]] = False
        targets, lacks, other_lacks = targets[starts], np.isnan(own), np.isnan(other)
        tallies.left_out[:] += np.bincount((lacks + 2 * other_lacks)[targets], minlength=4)[1:]
        shared = targets & ~lacks & ~other_lacks
        columns = own, other, histories["correct"][starts], histories.owners[starts]
        tallies.paired.add(*(column[shared] for column in columns))

    @torch.no_grad()
    def _attempt_logits(self, model: SavedModel, histories: Histories) -> Logits:
        """By attempt of `histories`. NaN where the model's `auc` has no target."""
        logits = np.full(np.count_nonzero(histories["start"]), np.nan, np.float32)
        for chunk in self._read_by(model, histories.with_columns(attempt=np.cumsum(histories["start"]) - 1)):
            targets, _ = Targets.scored(chunk)
            pooled = targets.pool(model.network(chunk, targets.queries)[0]).cpu().numpy()
            logits[chunk["attempt"][targets.queries.responses]] = pooled[targets.target_of]
        return logits


def evaluate(model: SavedModel, log: Dataset) -> dict[str, Any]:
    """The measures of `kqn-dist evaluate`, made in this process."""
    job, unknown = Evaluation(model, log), log.unknown_responses(model.skill_ids)
    return job.measures(job.run()) | {"unknown_skill_responses": unknown}
