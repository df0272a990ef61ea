"""The tables that say where students stand and what they should do next, as some options ask for them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kqn_dist.scoring import questions
from kqn_dist.scoring.mastery import Block, Cohort, Columns
from kqn_dist.scoring.options import ScoreOptions
from kqn_dist.scoring.questions import QuestionBank
from kqn_dist.scoring.recommending import TARGET, Recommender
from kqn_dist.scoring.scorer import Scorer, choose_skills


class Tables:
    """For batch scoring and the served model alike. Options that the model cannot serve are refused here."""

    def __init__(self, scorer: Scorer, options: ScoreOptions, bank: QuestionBank | None = None) -> None:
        model, target = scorer.model, options.target
        self._scorer, self._options = scorer, options
        self._skills = choose_skills(model, options.skills)
        self._candidates = choose_skills(
            model, options.skills if options.candidates is None else options.candidates
        )
        nearest = target is not None or options.candidates is not None
        recommender = Recommender(model, TARGET if target is None else target, nearest)
        self._makers: dict[str, Callable[[Block], Any]] = {"mastery": Block.mastery}
        if options.recommend:
            self._makers["recommendations"] = lambda block: recommender.skills(block, options.recommend)
        if options.recommend_items:
            known, skills = bank or QuestionBank(model), options.recommend or questions.SKILLS
            self._makers["item_recommendations"] = lambda block: known.recommend(
                block, recommender, options.recommend_items, skills, options.as_of
            )

    @property
    def names(self) -> list[str]:
        return list(self._makers)

    @property
    def columns(self) -> Columns:
        """Those of `mastery`."""
        return Columns.of(self._scorer.model, self._skills, self._options.thresholds)

    @property
    def notices(self) -> list[str]:
        """Says so if rare skills leave too few to recommend, or are among the candidates."""
        options = self._options
        columns = Columns.of(self._scorer.model, self._candidates, options.thresholds)
        rare = np.flatnonzero(columns.rare)
        short = len(self._candidates) - len(rare) < max(options.recommend, options.recommend_items > 0)
        if not len(rare) or not (short or options.candidates):
            return []
        return [
            f"{len(rare):,} of {len(self._candidates):,} skills, such as '{columns.ids[rare[0]]}', are never "
            f"recommended: they had under {options.thresholds.rare_below:,} training answers (--rare-below)."
        ]

    def blocks(self, cohort: Cohort, name: str = "mastery") -> Iterator[Block]:
        skills = self._skills if name == "mastery" else self._candidates
        return self._scorer.blocks(cohort, skills, self._options.thresholds)

    def parts(self, name: str, cohort: Cohort) -> Iterator[Any]:
        """One table, as Arrow tables of consecutive students."""
        return map(self._makers[name], self.blocks(cohort, name))
