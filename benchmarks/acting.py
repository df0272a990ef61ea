"""Statuses and recommendations from the first 60% of each history, judged on the rest.

    python -m benchmarks.acting QUESTIONS           on the test students
    python -m benchmarks.acting QUESTIONS --choose  on the validation students, for a range of settings

QUESTIONS holds assist2009_train.csv.gz and assist2009_test.csv.gz. The model is trained once, and kept.
"""

from dataclasses import replace
from itertools import product
from pathlib import Path

import polars as pl
import typer

import kqn_dist
from benchmarks.measuring import show
from kqn_dist.data.arrays import plain_frame
from kqn_dist.data.preparing import read_log
from kqn_dist.data.reading.options import ReadOptions
from kqn_dist.scoring.mastery import Block
from kqn_dist.scoring.practice import Thresholds
from kqn_dist.scoring.recommending import Recommender
from kqn_dist.scoring.scorer import Scorer, choose_skills

CELL = ["student_id", "skill_id"]
PICKS = 3


class Split:
    """Students as the model sees them at the cut and one answer later, and what they did after the cut."""

    def __init__(self, model: kqn_dist.Model, file: Path, validation: bool) -> None:
        rows = model.predict(file).select(*CELL, "item_id", "correct", "position")
        if validation:
            students = pl.concat(s.students.filter(s.is_validation()) for s in read_log(file, ReadOptions()))
            rows = rows.join(students, "student_id", "semi", maintain_order="left")
        cut = ((pl.col("position").max().over("student_id") + 1) * 0.6).floor()
        rows = rows.with_columns(after=pl.col("position") - cut).filter(cut > 0)
        self.past, self.future = rows.filter(pl.col("after") < 0), rows.filter(pl.col("after") >= 0)
        self.now, self.later = (_block(model, rows.filter(pl.col("after") < step)) for step in (0, 1))
        run = pl.col("correct").head(10).rolling_sum(3).max().fill_null(0) == 3
        outcomes = self.future.group_by(CELL).agg(next=pl.col("correct").first(), no_run=~run, left=pl.len())
        rule = self.past.group_by(CELL).agg(rule=pl.col("correct").tail(3).sum() == 3)
        self._cells = rule.join(outcomes, CELL)

    def cells(self, thresholds: Thresholds) -> pl.DataFrame:
        """Those practised both before and after the cut."""
        return self._cells.join(plain_frame(replace(self.now, thresholds=thresholds).mastery()), CELL)

    def mastered(self, thresholds: Thresholds) -> list[str]:
        cells = self.cells(thresholds)
        ours, rule = cells.filter(status="mastered"), cells.filter("rule")
        return [f"{len(ours):,}", f"{len(rule):,}", _share(ours["next"]), _share(rule["next"])]

    def stuck(self, thresholds: Thresholds) -> list[str]:
        """Over all cells, and over those with ten more attempts, where a run had every chance to come."""
        cells, found = self.cells(thresholds), []
        for some in (cells, cells.filter(pl.col("left") >= 10)):
            stuck = some.filter(status="stuck")
            found += [f"{len(stuck):,}", _share(stuck["no_run"]), _share(some["no_run"])]
        return found

    def recommended(self, recommender: Recommender) -> list[str]:
        now, later = (plain_frame(recommender.skills(block, PICKS)) for block in (self.now, self.later))
        practised = len(now.join(self.future, CELL, "semi")) / len(now)
        changed = 1 - now.join(later, CELL)["student_id"].n_unique() / now["student_id"].n_unique()
        return [f"{practised:.1%}", f"{changed:.1%}"]


def _block(model: kqn_dist.Model, rows: pl.DataFrame) -> Block:
    dataset = read_log(rows.select(*CELL, "item_id", "correct", attempt_id="position"), ReadOptions())
    scorer, shard = Scorer(model.saved, dataset.skills.ids), dataset.shard(0)
    cohort = scorer.cohort(shard, scorer.states(shard))
    (block,) = scorer.blocks(cohort, choose_skills(model.saved, None), Thresholds())
    return block


def _share(flags: pl.Series) -> str:
    return f"{flags.sum() / max(len(flags), 1):.1%}"


def main(questions: Path, choose: bool = False, out: Path = Path("benchmark-runs/acting")) -> None:
    train, test = (questions / f"assist2009_{part}.csv.gz" for part in ("train", "test"))
    if not out.exists():
        kqn_dist.fit(train).save(out)
    model, usual = kqn_dist.load(out), Thresholds()
    split, path = Split(model, train if choose else test, choose), Recommender(model.saved)
    mastered, stuck, paths = [usual], [usual], [path]
    if choose:
        mastered = [Thresholds(p, n) for n, p in product((1, 2, 3), (0.7, 0.725, 0.75, 0.775, 0.8))]
        stuck = [
            replace(usual, stuck_below=p, stuck_wrong=n) for n, p in product((2, 3, 5), (0.3, 0.35, 0.4, 0.5))
        ]
        paths = [replace(path, decay=d, stay=s) for d, s in product((0.4, 0.6, 0.8), (0.1, 0.2, 0.3, 0.5, 1))]
    show(
        f"`mastered`, and three right in a row: {len(split.now.probability):,} students",
        ["chance", "right answers", "cells", "the rule's cells", "next answer right", "the rule's"],
        [[str(t.mastered_above), t.mastered_correct, *split.mastered(t)] for t in mastered],
    )
    show(
        "`stuck`: no three in a row within ten attempts",
        ["chance", "wrong answers", "cells", "no run", "of all", "with ten more", "no run", "of all"],
        [[str(t.stuck_below), t.stuck_wrong, *split.stuck(t)] for t in stuck],
    )
    rows = [[f"decay {r.decay}, stay {r.stay}", *split.recommended(r)] for r in paths]
    rows.append(["nearest the target", *split.recommended(replace(path, nearest=True))])
    show(f"{PICKS} recommended skills", ["", "practised later", "all change after one answer"], rows)


if __name__ == "__main__":
    typer.run(main)
