"""What follows a search: refits, measures and baselines. Each can run as a task on a worker."""

from dataclasses import dataclass
from typing import Any

import torch

from kqn_dist.core.errors import DivergedError
from kqn_dist.data.dataset import Dataset
from kqn_dist.model.saved import SavedModel
from kqn_dist.training import evaluation
from kqn_dist.training.baselines import baseline_aucs
from kqn_dist.training.trials import Trial
from kqn_dist.workflows.training_data import TrainingData

Aucs = dict[str, dict[str, float | None]]  # by model, then by valid_auc or test_auc


@dataclass(frozen=True)
class TrialResult:
    model: SavedModel | None  # of a KQN
    measures: dict[str, Any] | None  # on validation students; for a refit, on the test set if any

    @property
    def skill_vectors(self) -> torch.Tensor | None:
        return None if self.model is None else torch.tensor(self.model.skill_vectors)


def conclude(data: TrainingData, test: Dataset | None, trial: Trial, threads: int = 1) -> TrialResult:
    """Run a trial if it has not run, and measure it."""
    torch.set_num_threads(threads)
    if (outcome := trial.run()).status == "failed":
        raise DivergedError(f"Trial {trial.name} failed. {outcome.error}")
    students = trial.valid or (None if test is None else data.students(test))
    measures = evaluation.measure(trial.network(), trial.held_out(students)) if students else None
    return TrialResult(None if trial.dkt else data.model(trial), measures)


def baselines(data: TrainingData, test: Dataset | None) -> Aucs:
    """Each baseline's AUC on the students that the network is measured on."""
    train, valid = data.students(data.dataset, "train"), data.students(data.dataset, "valid")
    aucs = {"valid_auc": baseline_aucs(train, valid, len(data.skills))}
    if test is not None:
        aucs["test_auc"] = baseline_aucs(data.everyone, data.students(test), len(data.skills))
    return {name: {where: values[name] for where, values in aucs.items()} for name in aucs["valid_auc"]}
