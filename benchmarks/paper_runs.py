"""The training runs behind the paper's tables. Each keeps its result in a folder, and so resumes."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kqn_dist.core.batch import Histories
from kqn_dist.core.loader import HistoryLoader
from kqn_dist.core.settings import Settings
from kqn_dist.data.dataset import Dataset
from kqn_dist.data.preparing import read_log
from kqn_dist.data.reading.options import ReadOptions
from kqn_dist.model.saved import SavedModel
from kqn_dist.storage.locations import Location
from kqn_dist.training import evaluation
from kqn_dist.training.trials import Outcome, Trial
from kqn_dist.workflows.training_data import TrainingData
from kqn_dist.workflows.trial_results import baselines, conclude


@dataclass(frozen=True)
class Split:
    """One of the paper's data sets, or one version of Synthetic-5."""

    folder: Location  # for its results
    train: Path
    test: Path
    names: Path | None = None
    clusters: Path | None = None

    def read(self) -> tuple[TrainingData, Dataset]:
        names = ReadOptions(skill_names=str(self.names) if self.names else None)
        return TrainingData.of(read_log(self.train, names)), read_log(self.test, ReadOptions())

    def baselines(self) -> dict[str, Any]:
        file = self.folder / "baselines.json"
        if not file.exists():
            file.write_json(baselines(*self.read()))
        return file.read_json()


@dataclass(frozen=True)
class Run:
    """Choose the epoch on validation students, refit on all, and only then look at the test set."""

    split: Split
    settings: Settings
    dkt: bool = False
    vectors_of: Run | None = None  # for DKT+KQN
    labels: tuple[int, ...] = ()  # each skill's cluster, to train on in its place

    @property
    def folder(self) -> Location:
        s = self.settings
        kind = (
            "kqn" if not self.dkt else "dkt-kqn" if self.vectors_of else f"dkt{len(set(self.labels)) or ''}"
        )
        return (
            self.split.folder
            / f"{kind}-{s.recipe}-{s.rnn}-{s.rnn_hidden}-{s.mlp_hidden}-{s.dim}-seed{s.seed}"
        )

    def validate(self) -> Outcome:
        torch.set_num_threads(1)
        return self._trial(self.split.read()[0]).run()

    def test(self) -> dict[str, Any]:
        file = self.folder / "test.json"
        if not file.exists():
            self.validate()
            training, test = self.split.read()
            refit = self._trial(training).refit(self._relabelled(training.everyone))
            if self.vectors_of:
                refit = replace(refit, input_vectors=torch.tensor(self.vectors_of.model().skill_vectors))
            if model := conclude(training, None, refit).model:
                model.save(self.folder / "model")
            students = refit.held_out(self._relabelled(training.students(test)))
            file.write_json(evaluation.measure(refit.network(), students))
        return file.read_json()

    def epoch_seconds(self) -> float:
        """Timed afresh on one core: the recorded times are those of a machine that ran other work."""
        torch.set_num_threads(1)
        trial = self._trial(self.split.read()[0])
        trainer = trial.trainer()
        return min(trainer.run_epoch().seconds for _ in range(2))

    def model(self) -> SavedModel:
        return SavedModel.load(self.folder / "model")

    def _trial(self, training: TrainingData) -> Trial:
        trial = training.trial(self.folder / "trial", self.settings)
        assert trial.valid is not None
        vectors = (
            self.vectors_of._trial(training).network().skill_vectors().detach() if self.vectors_of else None
        )
        return replace(
            trial,
            train=self._relabelled(trial.train),
            valid=self._relabelled(trial.valid),
            skills=len(set(self.labels)) or trial.skills,
            dkt=self.dkt,
            input_vectors=vectors,
        )

    def _relabelled(self, loader: HistoryLoader) -> HistoryLoader:
        return replace(loader, read=partial(_relabel, loader, self.labels)) if self.labels else loader


def _relabel(loader: HistoryLoader, labels: tuple[int, ...], shard: int) -> Histories:
    return loader.read(shard).recode(np.array(labels, np.int32) - 1)
