"""Any cutting of a log into nights equals one full run over the same rows, in their order of arrival."""

import os

import numpy as np
import polars as pl
import pytest

import kqn_dist
from kqn_dist.data import shards
from kqn_dist.data.reading.options import ReadOptions
from kqn_dist.scoring.options import ScoreOptions
from kqn_dist.workflows import scoring
from kqn_dist.workflows.context import Context
from tests.helpers import assert_close, table, write

SEEDS = int(os.environ.get("KQN_TEST_SEEDS", "1"))
UNITS = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400}
START = 1_700_006_400  # a midnight
PREDICTED = ["student_id", "position", "skill_id", "correct", "probability", "attempt_probability"]


def generated_log(rng, unit):
    """Single answers, answers with several skills and quizzes, in the order of their times."""
    rows, skills = [], rng.choice([3, 13])  # the model lacks the 13th
    for student in range(rng.integers(8, 25)):
        time = START + unit * int(rng.integers(4))
        for attempt in range(rng.integers(1, 30)):
            time += unit * int(rng.choice([0, 0, 1, 3]))
            answer = (int(rng.random() < 0.65), time, f"q{rng.integers(8)}", f"{student}-{attempt}")
            chosen = rng.permutation(skills)[: rng.choice([1, 1, 2, 3])]
            rows += [(f"s{student}", f"k{skill + 1}", *answer) for skill in chosen]
    columns = ["student_id", "skill_id", "correct", "timestamp", "item_id", "attempt_id"]
    return (
        pl.DataFrame(rows, columns, orient="row").sort("timestamp", maintain_order=True).with_row_index("row")
    )


def exports(rng, log, overlaps, regrades):
    """Each night's export, and every row so far, once, with its latest answer."""
    progress = pl.int_range(pl.len()) / pl.len()
    progress = progress.over("student_id") if rng.random() < 0.5 else progress
    due = log.select(progress).to_series().to_numpy() * 4  # cuts fall inside attempts and quizzes
    late = (rng.random(len(log)) < 0.04) * rng.integers(1, 3, len(log))
    log = log.with_columns(night=due.astype(int) + late)
    log = log.with_columns(night=pl.col("night") + (pl.col("night") >= rng.integers(1, 4)))  # a holiday
    for night in range(log["night"].max() + 1):
        export, earlier = log.filter(night=night), log.filter(pl.col("night") < night)
        if overlaps and len(export):
            since = earlier["timestamp"].quantile(rng.random()) or 0
            # A row that looks like a scored one is new only if the export also holds that one.
            touched = pl.struct("student_id", "timestamp")
            again = (pl.col("timestamp") >= since) | touched.is_in(
                export.select(touched).to_series().implode()
            )
            export = pl.concat([earlier.sort("night", "row").filter(again), export])
        if regrades and len(earlier):
            chosen = earlier["attempt_id"].gather(rng.integers(len(earlier), size=3)).implode()
            changed = pl.col("attempt_id").is_in(chosen)
            log = log.with_columns(pl.col("correct") ^ changed.cast(pl.Int64))
            rows = pl.concat([export["row"], earlier.filter(changed)["row"]]).unique(maintain_order=True)
            export = log[rows]
        yield export, log.filter(pl.col("night") <= night).sort("night", "row")


SHAPES = [
    (unit, extra, repeats)
    for unit in UNITS
    for extra in ("", "item_id", "attempt_id", "item_id attempt_id")
    for repeats in ("", "overlaps", "overlaps regrades")
    if "attempt_id" in extra or not repeats or (unit, repeats) == ("second", "overlaps")
]


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "extra", "repeats"), SHAPES)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_nights_equal_one_run(models, monkeypatch, seed, unit, extra, repeats):
    rng = np.random.default_rng([seed, SHAPES.index((unit, extra, repeats))])
    monkeypatch.setattr(shards, "SHARD_RESPONSES", int(rng.choice([200, 9999])))  # it may outgrow them
    monkeypatch.setattr(scoring, "log_or_defer", lambda *_: ("run", []))
    log, before = generated_log(rng, UNITS[unit]), pl.DataFrame()
    time = pl.col("timestamp") if rng.random() < 0.5 else pl.from_epoch("timestamp")
    columns, change = ["student_id", "skill_id", "correct", time, *extra.split()], rng.integers(1, 9)
    deltas, mastery = rng.choice([0, 0.8]), None
    monkeypatch.setattr("kqn_dist.scoring.earlier.MOST_GROWTH", rng.choice([1, 99]))
    for night, (export, seen) in enumerate(exports(rng, log, "overlaps" in repeats, "regrades" in repeats)):
        folder = models["lstm" if night < change else "gru"]
        file, delta = write("night.csv", export.select(columns).write_csv()), bool(rng.random() < deltas)
        options = ScoreOptions(predictions=True, changed_only=delta, delta=delta)
        request = scoring.Request([file], ReadOptions(), str(folder), "out", options, "out", overwrite=True)
        result, model = scoring.score(request, Context()), kqn_dist.load(folder)
        if result.repeated:  # one holiday after another
            continue

        regraded = len(before) and len(
            seen.join(before, "row").filter(pl.col("correct") != pl.col("correct_right"))
        )
        counts = result.counts
        assert (counts.responses, counts.corrected_responses) == (len(seen) - len(before), regraded)
        assert counts.replayed_responses == len(export) - counts.responses - regraded
        kinds = ("new", "continued", "idle", "late", "rescored")
        assert sum(getattr(counts, f"{kind}_students") for kind in kinds) == seen["student_id"].n_unique()
        whole = write("whole.csv", seen.select(columns).write_csv())
        assert counts.history_responses == len(seen)
        tables = [table("out", "mastery"), *([mastery] if delta and night else [])]
        mastery = pl.concat(tables).unique(["student_id", "skill_id"], keep="first")
        assert_close(mastery, model.mastery(whole))
        fresh = model.predict(whole).filter(pl.col("line") - 2 >= len(before))
        assert_close(table("out", "predictions").select(PREDICTED), fresh.select(PREDICTED), PREDICTED[:3])
        before = seen
