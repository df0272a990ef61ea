"""Night after night equals all at once."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

import kqn_dist
from kqn_dist.data import shards
from tests.helpers import assert_close, cli, multi_skill_log, refusal, table, write

pytestmark = pytest.mark.usefixtures("store")
HEADER = "student_id,skill_id,correct,timestamp\n"
T = 1_700_000_001


def night(model, content, *options):
    file = write("night.csv", content if isinstance(content, str) else content.write_csv())
    return cli(
        "score", file, "--model", model, "--from=out", "--out=out", "--overwrite", "--predictions", *options
    )


@pytest.mark.parametrize(
    "columns", [["timestamp"], ["timestamp", "item_id"], ["timestamp", "attempt_id"]], ids="-".join
)
@pytest.mark.parametrize(("first", "second"), [("lstm", "gru"), ("gru", "lstm")])
def test_incremental_equals_full(models, first, second, columns, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_RESPONSES", 600)  # the population outgrows its shards
    log = multi_skill_log(60, 25, skills=13).with_row_index("row")  # the model lacks the 13th
    log = log.with_columns(pl.col("timestamp") // 14 * 14)  # attempts share their time in pairs
    log = log.unique(["student_id", "skill_id", "correct", "timestamp"], keep="first", maintain_order=True)
    rng, student = np.random.default_rng(0), pl.col("student_id").str.slice(3).cast(pl.Int64)
    step = pl.int_range(pl.len()).over("student_id")
    due = (step + 3 * student % 11) // (12 + student % 9) + (student > 50) * 2  # nights cut attempts apart
    log = log.with_columns(night=due + pl.Series(rng.random(len(log)) < 0.01))  # some rows come late
    totals, seen, predicted = {}, log.clear(), 0
    for number in range(log["night"].max() + 1):
        moments = log.filter(night=number).select("student_id", "timestamp")
        # An export repeats last night's rows, or at least those of a moment that it adds to.
        overlap = log.filter(pl.col("night") < number).join(moments, ["student_id", "timestamp"], "semi")
        tonight = (
            pl.concat([log.filter(pl.col("night").is_in([number, number - number % 2])), overlap])
            .unique("row")
            .sort("row")
        )
        seen = log.filter(pl.col("night") <= number)
        name = first if number < 3 else second
        keep = ["student_id", "skill_id", "correct", *columns]
        result, model = night(models[name], tonight.select(keep)), kqn_dist.load(models[name])
        assert_close(table("out", "mastery"), model.mastery(seen.select(keep)))
        assert result["responses"] == len(log.filter(night=number))
        assert result["replayed_responses"] == len(tonight) - result["responses"]
        kinds = [key for key in result if key.endswith("_students") and key != "starting_state_students"]
        assert sum(result[key] for key in kinds) == result["students"] == seen["student_id"].n_unique()
        shared = ["student_id", "position", "skill_id", "correct", "probability", "attempt_probability"]
        fresh = table("out", "predictions").select(shared)
        assert_close(
            fresh, model.predict(seen.select(keep)).select(shared).join(fresh, shared[:3], "semi"), shared[:3]
        )
        predicted += len(fresh)
        totals = {key: totals.get(key, 0) + result[key] for key in [*kinds, "replayed_responses"]}
    assert predicted == len(log)
    assert all(totals.values()), totals


def test_each_kind_of_student_is_counted_and_changed_only_keeps_all_states(models):
    names = ("idle", "active", "late", "again", "twice")
    night(models["gru"], HEADER + "".join(f"{name},k1,1,{T}\n{name},k2,0,{T + 9}\n" for name in names))
    rows = [
        f"active,k3,1,{T + 9}",
        f"late,k3,1,{T + 5}",
        f"again,k2,0,{T + 9}",
        f"new,k1,1,{T}",
        *[f"twice,k2,0,{T + 9}"] * 2,
    ]
    result = night(models["gru"], HEADER + "\n".join(rows), "--changed-only")
    expected = {
        "new_students": 1,
        "continued_students": 2,
        "idle_students": 2,
        "late_students": 1,
        "replayed_responses": 2,
        "responses": 4,
    }
    assert {key: result[key] for key in expected} == expected
    assert set(table("out", "mastery")["student_id"]) == {"active", "late", "new", "twice"}
    assert dict(table("out", "states").select("student_id", "responses").rows()) == {
        "idle": 2,
        "active": 3,
        "late": 3,
        "again": 2,
        "twice": 3,
        "new": 1,
    }
    assert night(models["gru"], HEADER + "\n".join(rows), "--changed-only")["responses"] == 0
    assert table("out", "mastery").is_empty()


def test_without_an_order_rows_are_appended_and_replays_are_caught(models, model, log):
    log = log.with_columns(step=pl.int_range(pl.len()).over("student_id")).drop("timestamp")
    early, late = (log.filter((pl.col("step") < 10) == flag).drop("step") for flag in (True, False))
    night(models["lstm"], early)
    assert "no order column" in refusal(
        "score",
        write("all.csv", log.drop("step").write_csv()),
        "--model",
        models["lstm"],
        "--from=out",
        "--out=other",
    )
    night(models["lstm"], late)
    assert night(models["lstm"], early)["replayed_responses"] == len(early)
    assert_close(table("out", "mastery"), model.mastery(log.drop("step")))


def test_refusals(models, log_file, log):
    def refused(file, earlier="out"):
        return refusal("score", file, "--model", models["gru"], "--from", earlier, "--out=next")

    cli("score", log_file, "--model", models["gru"], "--out=out")
    assert "no finished score result" in refused(log_file, "nowhere")
    assert "student ids" in refused(write("three.csv", "2\nk1,k2\n1,0\n"))
    assert "order column" in refused(write("bare.csv", log.drop("timestamp").write_csv()))
    for pattern in ("states/*", "history/*responses*"):
        file = next(Path("out").glob(pattern))
        whole = file.read_bytes()
        for broken in (whole[:-50], whole[:999] + bytes([whole[999] ^ 4]) + whole[1000:]):
            file.write_bytes(broken)
            assert "damaged" in refused(log_file)
            assert not Path("next/mastery").exists()
        file.write_bytes(whole)
