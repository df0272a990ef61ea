"""From a dataset to trials, and from a finished trial to a model."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
import polars as pl
import torch

from kqn_dist.core.loader import HistoryLoader
from kqn_dist.core.settings import Settings
from kqn_dist.data import model_input, provenance
from kqn_dist.data.dataset import Dataset, Part, codes_in
from kqn_dist.model.kqn import KQN
from kqn_dist.model.questions import Questions, annotated
from kqn_dist.model.saved import NO_ITEMS, NO_NEXT_SKILLS, SavedModel
from kqn_dist.model.targets import Queries
from kqn_dist.scoring.next_skills import count_next_skills
from kqn_dist.storage.locations import Location
from kqn_dist.training.residuals import count_pairs
from kqn_dist.training.trials import Trial
from kqn_dist.workflows.training_checks import training_skills

_MOMENT_RESPONSES = 2**21


@dataclass(frozen=True)
class TrainingData:
    """A dataset that can be trained on, with the vocabulary of the models it will give."""

    dataset: Dataset
    skills: list[str]
    init: SavedModel | None = None

    @classmethod
    def of(cls, dataset: Dataset, init: SavedModel | None = None) -> TrainingData:
        return cls(dataset, training_skills(dataset, init.skill_ids if init else []), init)

    @property
    def everyone(self) -> HistoryLoader:
        return self.students(self.dataset)

    def students(self, dataset: Dataset, part: Part = "all") -> HistoryLoader:
        return model_input.loader(dataset, self.skills, part, context=True)

    def trial(self, folder: Location, settings: Settings) -> Trial:
        train, valid = self.students(self.dataset, "train"), self.students(self.dataset, "valid")
        trial = Trial(
            folder,
            settings.suited_to(train.students),
            train,
            valid,
            len(self.skills),
            self.dataset.fingerprint,
        )
        if self.init is None:
            return trial
        return replace(trial, start=self.init.network.state_dict(), earlier=self.init.questions)

    @torch.no_grad()
    def model(self, trial: Trial) -> SavedModel:
        """The saved form of a trial that has ended."""
        network, settings = trial.network(), trial.settings
        assert isinstance(network, KQN)
        questions = trial.questions and trial.questions.of_all_students()
        _, state = network(
            annotated(trial.train.head(_MOMENT_RESPONSES), questions), Queries.none(), final=True
        )
        knowledge = network.knowledge(state.recurrent[:, : settings.rnn_hidden])
        names, responses = [""] * len(self.skills), np.zeros(len(self.skills), np.int64)
        known = [(self.init.skill_ids, self.init.skill_names, self.init.skill_responses)] if self.init else []
        for ids, labels, counts in (*known, vars(self.dataset.skills).values()):
            for code, label, count in zip(codes_in(ids, self.skills), labels, counts, strict=True):
                if code >= 0:
                    names[code] = label or names[code]
                    responses[code] += count
        covariance = torch.atleast_2d(knowledge.T.cov()).contiguous()
        model = SavedModel(
            network, settings.as_dict(), self.skills, names, responses.tolist(), knowledge.mean(0), covariance
        )
        earlier = self.init.next_skills if self.init else NO_NEXT_SKILLS
        model = replace(
            model,
            next_skills=count_next_skills(trial.train.windows(), len(self.skills), earlier),
            trained_on=[*(self.init.trained_on if self.init else ()), provenance.describe(self.dataset)],
            skill_pairs=count_pairs(
                self.everyone, len(self.skills), questions, self.init.skill_pairs if self.init else None
            ),
            origin={
                "date": datetime.now(UTC).date().isoformat(),
                "students": self.dataset.summary.students,
                "responses": self.dataset.summary.responses,
                "fingerprint": self.dataset.fingerprint,
            },
        )
        if questions is None:
            return model
        return replace(
            model, questions=questions, items=self._items(questions, "train" if trial.valid else "all")
        )

    def _items(self, questions: Questions, part: Part) -> Any:
        """The table of `Model.items`. A difficulty is minus the logit that an average student has."""
        pairs = model_input.item_skills(self.dataset, part)
        if self.init is not None:
            known = pl.DataFrame(self.init.items).select("item_id", skill_id="skill_ids")
            pairs = pl.concat([known.explode("skill_id").drop_nulls(), pairs])
        if pairs.is_empty():
            return NO_ITEMS
        numbers = questions.find(model_input.item_hashes(pairs["item_id"]))
        skill_ids = pairs["skill_id"].unique().to_list()
        codes = (
            pairs["skill_id"]
            .replace_strict(skill_ids, codes_in(skill_ids, self.skills), return_dtype=pl.Int32)
            .to_numpy()
        )
        pairs = pairs.with_columns(
            number=numbers,
            code=codes,
            difficulty=questions.difficulties[numbers, -1] - questions.skill_logits[codes, -1],
            responses=questions.responses[numbers, -1].astype(np.int64),
        )
        items = (
            pairs.sort("code", "item_id")
            .unique(["number", "code"], keep="first", maintain_order=True)
            .group_by("number")
            .agg(
                pl.col("item_id").first(),
                pl.col("skill_id").alias("skill_ids"),
                pl.col("difficulty").mean(),
                pl.col("responses").first(),
            )
        )
        return (
            items.drop("number")
            .sort(pl.col("item_id").str.len_chars(), "item_id")
            .to_arrow()
            .cast(NO_ITEMS.schema)
        )
