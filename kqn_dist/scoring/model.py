"""A trained model in Python: `kqn_dist.fit` and `kqn_dist.load` give one."""

import os
from collections.abc import Sequence
from dataclasses import fields
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from kqn_dist.core.errors import InputError
from kqn_dist.core.forking import claim_threads
from kqn_dist.data import model_input, moments
from kqn_dist.data.arrays import plain_frame
from kqn_dist.data.dataset import Dataset
from kqn_dist.data.preparing import read_log
from kqn_dist.data.reading.options import ReadOptions
from kqn_dist.data.temporary import temporary_dataset
from kqn_dist.model.saved import SavedModel
from kqn_dist.scoring import measuring
from kqn_dist.scoring.practice import Thresholds
from kqn_dist.scoring.questions import QuestionBank
from kqn_dist.scoring.scorer import Scorer, choose_skills
from kqn_dist.scoring.student import LiveModel, Student
from kqn_dist.storage.locations import Location


class Model:
    """`data` is a path, a list of paths, or a Polars, pandas or Arrow table, in any known layout.

    `options` are the reading options of the command line, such as `student_col="learner"`.
    """

    def __init__(self, saved: SavedModel, valid_auc: float | None = None) -> None:
        self.saved = saved
        self.valid_auc = valid_auc  # known after `fit`

    def __repr__(self) -> str:
        shape = ", ".join(f"{key}={self.settings.get(key)!r}" for key in ("rnn", "rnn_hidden", "dim"))
        return f"Model({len(self.skill_ids)} skills, {shape})"

    @property
    def skill_ids(self) -> list[str]:
        return self.saved.skill_ids

    @property
    def settings(self) -> dict[str, Any]:
        return self.saved.settings

    def mastery(
        self,
        data: Any,
        skills: Sequence[str] | None = None,
        as_of: moments.Moment | None = None,
        **options: Any,
    ) -> pl.DataFrame:
        """Each student's chance on a typical question of each skill: after their last answer, or `as_of`.

        `options` may also hold the thresholds of the statuses, such as `mastered_above=0.8`.
        """
        thresholds = Thresholds(
            **{f.name: options.pop(f.name) for f in fields(Thresholds) if f.name in options}
        )
        dataset, scorer = self._read(
            data, options, None if as_of is None else moments.to_seconds(as_of, "as_of")
        )
        chosen = choose_skills(self.saved, None if skills is None else [str(skill) for skill in skills])
        frames = []
        for shard in dataset:
            blocks = scorer.blocks(scorer.cohort(shard, scorer.states(shard)), chosen, thresholds)
            frames += [plain_frame(block.mastery()) for block in blocks]
        return pl.concat(frames)

    def predict(self, data: Any, **options: Any) -> pl.DataFrame:
        """Each response's probability, from the student's state before its block."""
        dataset, scorer = self._read(data, options)
        return pl.concat(
            plain_frame(scorer.predictions(s, scorer.logits(s), dataset.summary)) for s in dataset
        )

    def evaluate(self, data: Any, **options: Any) -> dict[str, Any]:
        claim_threads()
        with temporary_dataset(data, ReadOptions.of(options)) as dataset:
            return measuring.evaluate(self.saved, dataset)

    def skill_vectors(self) -> pl.DataFrame:
        return pl.DataFrame({"skill_id": self.skill_ids, "vector": self.saved.skill_vectors})

    def items(self) -> pl.DataFrame:
        """The questions that training saw: `item_id`, `skill_ids`, `difficulty` and `responses`."""
        return pl.DataFrame(self.saved.items)

    def student(self, state: NDArray[np.float32] | bytes | None = None) -> Student:
        """A new student, or one carried on from `Student.state` or a `recurrent_state` cell."""
        return Student(self._live, state)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a model folder, which `kqn_dist.load` and `--model` take."""
        location = Location.of(folder)
        if location.is_file() or location.entries():
            raise InputError(f"{location.shown} exists. Save the model to a new or empty folder.")
        self.saved.save(location)

    @cached_property
    def question_bank(self) -> QuestionBank:
        return QuestionBank(self.saved)

    @cached_property
    def _live(self) -> LiveModel:
        return LiveModel(self.saved)

    def _read(self, data: Any, options: dict[str, Any], as_of: int | None = None) -> tuple[Dataset, Scorer]:
        claim_threads()
        dataset = read_log(data, ReadOptions.of(options))
        if dataset.summary.students > 1:  # one student may well know only unknown skills
            dataset.unknown_responses(self.skill_ids)
        return dataset, Scorer(self.saved, dataset.skills.ids, model_input.is_timed(dataset), as_of)
