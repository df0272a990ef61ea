"""`score`, `evaluate` and the Python model, in this process."""

import csv
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import kqn_dist
from kqn_dist import InputError
from kqn_dist.data import shards
from kqn_dist.scoring.job import Job
from kqn_dist.scoring.results import SCORES
from kqn_dist.storage.locations import Location
from tests.helpers import assert_close, cli, multi_skill_log, refusal, table, write

pytestmark = pytest.mark.usefixtures("store")


@pytest.fixture
def score(models):
    return lambda *arguments: ["score", *arguments, "--model", models["lstm"]]


def test_tables_equal_the_python_model(score, model, log, log_file, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_RESPONSES", 2000)
    result = cli(*score(log_file, "--out=out", "--predictions"))
    assert (result["students"], result["responses"], result["unknown_skill_responses"]) == (300, len(log), 0)
    assert result["shards"] > 2
    assert result["auc"] == pytest.approx(model.evaluate(log)["auc"], abs=1e-4)
    mastery = table("out", "mastery")
    assert_close(mastery, model.mastery(log))
    assert_close(table("out", "predictions"), model.predict(log_file), ["student_id", "position"])
    counted = log.group_by("student_id", "skill_id").agg(attempts=pl.len().cast(pl.Int32))
    assert_close(mastery.filter(pl.col("attempts") > 0).select(counted.columns), counted)
    states = table("out", "states")
    resumed = model.student(states["recurrent_state"][0])
    np.testing.assert_allclose(resumed.probabilities(), mastery["probability"][:12], atol=1e-5)


def test_without_features_mastery_is_the_knowledge_state_times_the_skill_vector(log, log_file):
    kqn_dist.fit(log, recipe="paper", epochs=2).save("model")
    cli("score", log_file, "--model=model", "--out=out")
    vectors = kqn_dist.load("model").skill_vectors()["vector"].to_numpy()
    logits = np.array(table("out", "states")["knowledge_state"].to_list()) @ vectors.T
    np.testing.assert_allclose(
        1 / (1 + np.exp(-logits.ravel())), table("out", "mastery")["probability"], atol=1e-5
    )
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)


@pytest.mark.parametrize("rnn", ["lstm", "gru"])
def test_answer_by_answer_equals_the_batch(models, rnn):
    model, log = kqn_dist.load(models[rnn]), multi_skill_log(1, 25)
    predicted, student = model.predict(log), model.student()
    for (position,), rows in predicted.group_by("position", maintain_order=True):
        assert student.probability(rows["skill_id"]) == pytest.approx(
            rows["attempt_probability"][0], abs=1e-5
        )
        assert [student.probability(skill) for skill in rows["skill_id"]] == pytest.approx(
            rows["probability"], abs=1e-5
        )
        student = model.student(student.state)
        assert student.update([*rows["skill_id"].reverse(), "unheard of"], rows["correct"][0]) == len(rows)
        assert rows["attempt_id"].to_list() == [f"0-{position}"] * len(rows)
    np.testing.assert_allclose(student.probabilities(), model.mastery(log)["probability"], atol=1e-5)
    with pytest.raises(InputError, match="damaged"):
        model.student(student.state.tobytes()[:-4])


def test_predictions_join_back_by_the_users_keys(model):
    log = multi_skill_log(5, 6).rename({"item_id": "problem_id"}).with_row_index("row_id")
    log = log.with_columns(
        pl.from_epoch("timestamp").dt.cast_time_unit("us"), pl.col("row_id").cast(pl.String)
    ).sample(fraction=1, shuffle=True, seed=0)
    log.write_csv("log.csv")
    predicted = model.predict("log.csv").sort("line")
    assert predicted["line"].to_list() == list(range(2, len(log) + 2))
    assert predicted.select(log.columns).equals(log)


def test_unknown_skills_are_skipped_and_counted(score, model, log):
    odd = pl.DataFrame(
        {
            "student_id": ["s1", "lost", "single"],
            "skill_id": ["?", "?", "k1"],
            "correct": 1,
            "timestamp": 10**9,
        }
    ).cast(log.schema)
    pl.concat([log, odd]).write_csv("log.csv")
    result = cli(*score("log.csv", "--out=out", "--predictions"))
    assert (result["students"], result["unknown_skill_responses"], result["starting_state_students"]) == (
        302,
        2,
        1,
    )
    predictions, mastery = table("out", "predictions"), table("out", "mastery")
    assert predictions.filter(pl.col("probability").is_null())["skill_id"].to_list() == ["?", "?"]
    assert predictions.filter(student_id="s1")["position"].to_list() == list(
        range(len(log.filter(student_id="s1")) + 1)
    )
    assert_close(mastery.filter(student_id="s1"), model.mastery(log.filter(student_id="s1")))
    lost = mastery.filter("from_starting_state")
    assert set(lost["student_id"]) == {"lost"}
    np.testing.assert_allclose(lost["probability"], model.student().probabilities(), atol=1e-6)
    log.with_columns(skill_id="x" + pl.col("skill_id")).write_csv("other.csv")
    assert "wrong model" in refusal(*score("other.csv", "--out=none"))
    assert not os.path.exists("none")


def test_skills_recommendations_and_groups(score, model, log, log_file, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_RESPONSES", 3000)
    classes = pl.DataFrame(
        {"student_id": [f"s{i}" for i in (*range(1, 400), 1)], "class": [f"c{i % 7}" for i in range(400)]}
    )
    classes.write_csv("classes.csv")
    options = [
        "--skills=k1,k2",
        "--skills=k3",
        "--recommend=2",
        "--target=0.6",
        "--candidates",
        write("c.txt", "k3\nk4\nk5\nk6\n"),
    ]
    cli(*score(log_file, "--out=out", "--groups=classes.csv", *options))
    full = model.mastery(log)
    mastery = full.filter(pl.col("skill_id").is_in(["k1", "k2", "k3"]))
    assert_close(table("out", "mastery"), mastery)
    ranked = full.filter(pl.col("skill_id").is_in(["k3", "k4", "k5", "k6"])).with_columns(
        rank=(pl.col("probability") - 0.6).abs().rank("ordinal").over("student_id").cast(pl.Int32)
    )
    assert_close(
        table("out", "recommendations").drop("skill_name", "reason"),
        ranked.filter(pl.col("rank") <= 2).select("student_id", "rank", "skill_id", "probability"),
    )
    means = mastery.join(classes.unique(), "student_id").group_by(
        pl.col("class").alias("group_id"), "skill_id"
    )
    statuses = ("not started", "learning", "mastered", "stuck")
    assert_close(
        table("out", "groups"),
        means.agg(
            pl.col("probability").mean(),
            pl.len().cast(pl.Int64).alias("students"),
            pl.col("skill_name").first(),
            *((pl.col("status") == s).sum().cast(pl.Int64).alias(s.replace(" ", "_")) for s in statuses),
            pl.col("probability").filter(pl.col("attempts") > 0).mean().alias("started_probability"),
            pl.col("rare_skill").first(),
        ),
        ["group_id", "skill_id"],
    )
    assert "no skill 'k99'" in refusal(*score(log_file, "--out=none", "--skills=k99"))
    assert "--groups" in refusal(
        *score(log_file, "--out=none", "--groups", write("g.csv", "student_id,class\nnobody,a\n"))
    )


def test_skills_go_by_name_as_well_as_by_id(models, log_file):
    saved = kqn_dist.load(models["gru"]).saved
    names = ["Mean, Median, Mode", "Fractions", "Fractions", "k1", "Área", *[""] * 7]
    replace(saved, skill_names=names).save(Location.of("named"))

    def chosen(*options):
        cli("score", log_file, "--model=named", "--out=out", "--overwrite", "--recommend=9", *options)
        return [
            " ".join(sorted(set(table("out", name)["skill_id"]))) for name in ("mastery", "recommendations")
        ]

    assert chosen("--skills=mean, median, mode,k9", "--candidates=FRACTIONS") == ["k1 k9", "k2 k3"]
    assert chosen("--skills=k1", "--candidates", write("c.txt", "A\u0301rea\nk7\n")) == ["k1", "k5 k7"]
    assert "Did you mean 'Fractions'" in refusal(
        "score", log_file, "--model=named", "--out=no", "--skills=Fraction"
    )


def test_csv_is_safe_in_a_spreadsheet(score):
    names = ["=1+1", "@SUM(A1)", "-2", "+x", "Zoë"]
    pl.DataFrame({"student_id": names, "skill_id": "k1", "correct": 1}).write_csv("log.csv")
    cli(*score("log.csv", "--out=out", "--format=csv"))
    content = Path("out/mastery/part-00000.csv").read_bytes()
    assert content.startswith(b"\xef\xbb\xbf")
    assert {row["student_id"] for row in csv.DictReader(content.decode("utf-8-sig").splitlines())} == {
        "Zoë",
        *(f"'{n}" for n in names[:4]),
    }


def test_out_is_never_mixed_or_lost(score, log_file):
    write("mine/mastery/old.parquet", "keep")
    assert "holds mastery" in refusal(*score(log_file, "--out=mine", "--overwrite"))
    cli(*score(log_file, "--out=out", "--predictions"))
    assert "--overwrite" in refusal(*score(log_file, "--out=out"))
    cli(*score(log_file, "--out=out", "--overwrite"))
    assert not os.path.exists("out/predictions")
    write("out/mastery/notes.txt", "keep")
    assert "notes.txt" in refusal(*score(log_file, "--out=out", "--overwrite"))
    with SCORES.drafting(Location.of("busy")):
        assert "Another run" in refusal(*score(log_file, "--out=busy"))


def test_a_full_disk_keeps_the_earlier_result_and_the_finished_shards(score, log, log_file, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_RESPONSES", 2000)
    log.head(100).write_csv("few.csv")
    cli(*score("few.csv", "--out=out"))
    before, real, scored = table("out", "mastery"), Job.score_shard, []

    def until_full(job, draft, scratch, index):
        scored.append(index)
        if len(scored) == 4:
            (draft / "mastery/.torn.part").write(b"x")
            with open("/dev/full", "wb", 0) as full:
                full.write(b"x")
        return real(job, draft, scratch, index)

    monkeypatch.setattr(Job, "score_shard", until_full)
    monkeypatch.setattr("kqn_dist.scoring.threads.in_threads", map)
    with pytest.raises(AssertionError, match="No space left"):
        cli(*score(log_file, "--out=out", "--overwrite"))
    assert table("out", "mastery").equals(before)
    result = cli(*score(log_file, "--out=out", "--overwrite"))
    assert (result["resumed_shards"], scored[3:]) == (3, [3, *range(3, result["shards"])])
    assert table("out", "states")["student_id"].sort().equals(log["student_id"].unique().sort())
    assert sorted(os.listdir("out/mastery")) == [f"part-{i:05}.parquet" for i in range(result["shards"])]


@pytest.mark.parametrize("name", ["weights.safetensors", "skill_vectors.parquet", "model.json"])
@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:]], ids=["cut", "bit"]
)
def test_a_damaged_model_never_scores(models, log_file, name, damage):
    file = Path(shutil.copytree(models["gru"], "copy")) / name
    file.write_bytes(damage(file.read_bytes()))
    assert "damaged" in refusal("score", log_file, "--model=copy", "--out=out")
    assert not os.path.exists("out")


def test_runs_are_logged_without_students(score, models, store, log, log_file):
    run = store.client.get_run(cli(*score(log_file, "--out=out"))["run_id"])
    assert run.data.params["model"] == str(models["lstm"])
    assert (run.data.metrics["responses"], run.data.metrics["unknown_skill_share"]) == (len(log), 0)
    assert run.data.metrics["auc"] > 0.6
    assert run.data.metrics["responses_per_second"] > 0
    assert "s17" not in json.dumps(run.to_dictionary(), default=str)
    assert store.client.list_artifacts(run.info.run_id) == []


def test_evaluate(models, store, log, log_file):
    result = cli("evaluate", log_file, "--model", models["gru"])
    assert result["targets"] == len(log) - 300
    assert result["auc_interval"][0] < result["auc"] < result["auc_interval"][1]
    assert result["later_auc"] > 0.55
    assert result["by_history"][0]["targets"] == 300
    for slices in ("by_history", "by_skill"):
        assert sum(row["targets"] for row in result[slices]) == len(log)
    assert "calibration.png" in [file.path for file in store.client.list_artifacts(result["run_id"])]
    log.with_columns(correct=1).write_csv("right.csv")
    assert "all correct" in refusal("evaluate", "right.csv", "--model", models["gru"])
