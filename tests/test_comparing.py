"""Holding out the latest answers, comparing two models, and choosing the champion."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

import kqn_dist
from kqn_dist.cli.app import app
from kqn_dist.core.errors import InputError
from kqn_dist.data import model_input, shards, simulation, splitting
from kqn_dist.data.provenance import Provenance
from kqn_dist.tracking import registry
from kqn_dist.tracking.models import publish
from kqn_dist.tracking.store import metrics_at
from kqn_dist.training.baselines import baseline_aucs
from kqn_dist.training.comparison import paired_interval
from kqn_dist.workflows.cautions import cautions
from kqn_dist.workflows.promotion import Challenge
from kqn_dist.workflows.search_results import Findings, PointResult
from tests.helpers import ROOT, SMALL, assert_close, cli, read, refusal, run, table

TINY = {"rnn_hidden": 16, "dim": 8, "mlp_hidden": 8}
V1 = ROOT / "tests/stored/v1"
DAY = 86_400
CUT = 1_700_000_000 + 20 * DAY
BEFORE = pl.col("timestamp") < CUT


def simulated(students, **options):
    return pl.concat(simulation.simulate(students, skills=12, concepts=3, mean_length=30, **options))


@pytest.fixture(scope="module")
def rivals(log, tmp_path_factory):
    """Two models of the time before the cut. The weak one has hardly learnt, and lacks a skill."""
    folder, early = tmp_path_factory.mktemp("rivals"), log.filter(BEFORE)
    kqn_dist.fit(early, epochs=6, **TINY).save(folder / "good")
    weak = early.filter(pl.col("skill_id") != "k1")
    kqn_dist.fit(weak, epochs=1, learning_rate=1e-6, **TINY).save(folder / "weak")
    return folder / "good", folder / "weak"


def register(store, folder, **params):
    run_id = store.run(folder.name, folder.name, {})
    store.log(run_id, params, metrics_at(1, {"valid_auc": 0.7}))
    return publish(store, run_id, kqn_dist.load(folder).saved, "kqn", False)[0]


def test_the_earlier_part_is_the_log_as_it_stood_at_the_cut(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_RESPONSES", 512)
    log = simulated(60, questions=40)
    log = log.with_columns(pl.when(BEFORE).then("skill_id").otherwise(pl.col("skill_id") + "new"))
    log.write_csv("log.csv")
    cli("prepare", "log.csv", "--out=dataset")
    earlier, then = splitting.earlier(splitting.latest(read("dataset"), CUT, "")), read(log.filter(BEFORE))
    assert len(earlier) > 1
    assert (earlier.fingerprint, earlier.summary.students) == (then.fingerprint, then.summary.students)
    used = {skill: n for skill, n in zip(earlier.skills.ids, earlier.skills.responses, strict=True) if n}
    assert used == dict(zip(then.skills.ids, then.skills.responses, strict=True))
    assert set(model_input.item_skills(earlier, "all").rows()) == set(
        model_input.item_skills(then, "all").rows()
    )


def test_a_block_that_spans_the_cut_is_held_out_whole():
    log = pl.DataFrame(
        {
            "student_id": "s",
            "skill_id": "k",
            "correct": [1, 0, 1, 0],
            "quiz": ["a", "b", "b", "c"],
            "timestamp": [CUT - 9, CUT - 1, CUT, CUT + 9],
        }
    )
    latest = splitting.latest(read(log, bundle_col="quiz"), CUT, "--since")
    assert latest.shard(0).rows["held_out"].to_list() == [False, True, True, True]
    assert splitting.earlier(latest).summary.responses == 1


def test_a_cut_that_cannot_work_is_refused(log):
    with pytest.raises(InputError, match="--since needs a log with real times"):
        splitting.latest(read(log.drop("timestamp")), CUT, "--since")
    with pytest.raises(InputError, match="The log ends at 2023-12"):
        splitting.latest(read(log), 2 * CUT, "--since")
    with pytest.raises(InputError, match="no answer before"):
        splitting.earlier(splitting.latest(read(log), 0, "--since"))


def test_baselines_are_measured_on_the_held_out_answers(log):
    latest = splitting.latest(read(log), CUT, "")
    train, test = (
        model_input.loader(part, latest.skills.ids) for part in (splitting.earlier(latest), latest)
    )
    means = log.filter(BEFORE).group_by("skill_id").agg(mean=pl.col("correct").mean())
    rows = log.filter(~BEFORE, pl.int_range(pl.len()).over("student_id") > 0).join(means, "skill_id")
    assert baseline_aucs(train, test, 12)["skill mean"] == pytest.approx(
        roc_auc_score(rows["correct"], rows["mean"]), abs=1e-3
    )


@pytest.mark.parametrize("dropped", [[], ["timestamp"]])
def test_training_answers_are_known_in_other_exports(dropped):
    log = simulated(1500)
    known = Provenance.of(read(log.filter(BEFORE).drop(dropped)))

    def shared(rows, since=None):
        return known.shared_with(read(rows.drop(dropped)), since)

    assert shared(log.filter(BEFORE)) == known.responses
    assert shared(log) == pytest.approx(known.responses, rel=0.4)
    assert shared(log.filter(pl.col("student_id") != "s1"))
    assert shared(log.head(len(log) // 4))
    assert not shared(simulated(1500, first_student=5000))
    assert not shared(simulated(1500, seed=1))  # other people under the same ids
    assert not shared(log.filter(~BEFORE))
    if not dropped:
        assert shared(log.filter(pl.col("timestamp") > CUT - 3 * DAY))
        assert shared(log, CUT - 3600)
        assert not shared(log, CUT)


def test_two_classes_that_pass_one_quiz_are_not_taken_for_the_same():
    def quiz(seed):
        correct = np.random.default_rng(seed).random(5000) < 0.95
        rows = {"student_id": np.arange(5000) // 5, "skill_id": np.arange(5000) % 5, "correct": correct}
        return read(pl.DataFrame(rows))

    assert not Provenance.of(quiz(0)).shared_with(quiz(1))


def test_the_interval_covers_a_true_difference_of_zero_as_often_as_it_says():
    rng, students, covered = np.random.default_rng(0), np.repeat(np.arange(40, dtype=np.int32), 25), 0
    for _ in range(400):
        truth = rng.normal(size=40)[students] + rng.normal(size=1000)
        correct = rng.logistic(size=1000) < truth
        # Each model misjudges whole students, so that answers are far from independent.
        first, second = ((truth + rng.normal(size=40)[students]).astype(np.float32) for _ in range(2))
        low, high = paired_interval(first, second, correct, students)
        covered += low < 0 < high
    assert 0.92 < covered / 400 < 0.98
    assert (low + high) / 2 == pytest.approx(roc_auc_score(correct, first) - roc_auc_score(correct, second))
    assert paired_interval(first, second, correct, students % 3) is None


@pytest.mark.slow
def test_two_models_are_compared_on_the_same_latest_answers(store, rivals, log, log_file):
    good, weak = rivals
    command = ["evaluate", log_file, f"--model={good}", f"--against={weak}", f"--since={CUT}"]
    result = cli(*command)
    rows = log.with_columns(position=pl.int_range(pl.len(), dtype=pl.Int64).over("student_id"))
    for folder in rivals:
        predicted = kqn_dist.load(folder).predict(log)
        rows = rows.join(
            predicted.select("student_id", "position", pl.col("probability").alias(folder.name)),
            ["student_id", "position"],
        )
    known_before = pl.col("weak").is_not_null().cum_sum().over("student_id", order_by="position") > 1
    rows = rows.with_columns(shared=known_before & pl.col("weak").is_not_null())
    rows = rows.filter(~BEFORE, pl.col("position") > 0)
    assert result["targets"] == len(rows)
    assert result["auc"] == pytest.approx(roc_auc_score(rows["correct"], rows["good"]), abs=1e-4)
    against, shared = result["against"], rows.filter("shared")
    own, other = (roc_auc_score(shared["correct"], shared[name]) for name in ("good", "weak"))
    assert (against["auc"], against["difference"]) == pytest.approx((other, own - other), abs=1e-3)
    assert 0 < against["interval"][0] < against["difference"] < against["interval"][1]
    assert against["targets"] == len(shared)
    assert list(against["left_out"].values()) == [0, len(rows) - len(shared), 0]
    shown = CliRunner().invoke(app, list(map(str, command))).stdout
    assert f"Left out: {len(rows) - len(shared)} answers" in shown


@pytest.mark.slow
def test_a_comparison_on_training_answers_is_refused(store, rivals, log_file):
    command = ["evaluate", f"--model={rivals[0]}", f"--against={rivals[1]}"]
    assert "has trained on" in refusal(*command, log_file)
    assert "A fair test needs --since '2023-12-0" in refusal(*command, log_file, f"--since={CUT - DAY}")
    assert "has trained on" in cli(*command[:2], log_file)["notices"][0]
    simulated(50, first_student=1000).write_csv("others.csv")
    assert cli(*command, "others.csv")["against"]["held_out_checked"]


@pytest.mark.slow
def test_a_version_1_model_is_known_by_its_run(store, rivals):
    fingerprint = read(V1 / "dataset").former_fingerprints()[0]
    uri = register(store, V1 / "model", fingerprint=fingerprint)
    assert "has trained on" in refusal(
        "evaluate", V1 / "log.csv", f"--model={uri}", f"--against={V1 / 'model'}"
    )
    unknown = cli("evaluate", V1 / "log.csv", f"--model={V1 / 'model'}", f"--against={V1 / 'model'}")
    assert (unknown["against"]["difference"], unknown["against"]["held_out_checked"]) == (0, False)


@pytest.mark.slow
def test_only_a_better_challenger_is_promoted(store, rivals, log, log_file):
    good, weak = (kqn_dist.load(folder).saved for folder in rivals)

    def judge(model, policy, since=CUT, overlap=0):
        test = splitting.latest(read(log), since, "")
        return Challenge(store, "kqn", policy, test, overlap).judge(model, "new")

    register(store, rivals[1])
    assert judge(good, "if better").promote
    assert not judge(weak, "if better").promote  # a tie
    plain = judge(good, "never")
    assert (plain.promote, plain.against.better) == (False, True)
    assert "new model trains on 5" in judge(good, "if better", overlap=5).not_compared
    unfair = judge(good, "if better", CUT - DAY)
    assert (unfair.promote, unfair.against) == (False, None)
    assert "The champion, models:/kqn/1, has trained on" in unfair.not_compared

    register(store, rivals[0])
    registry.promote(store, "kqn", 2)
    assert not judge(weak, "if better").promote
    assert judge(weak, "always").promote
    tune = ["tune", log_file, "--promote-if-better"]
    assert "The champion" in refusal(*tune, f"--test-since={CUT - DAY}")
    assert "new model trains on" in refusal(*tune, f"--test={log_file}")
    assert "--init" in refusal(*tune, f"--test-since={CUT - DAY}", f"--init={rivals[0]}", "--register=other")
    assert "needs answers to compare on" in refusal(*tune)


@pytest.mark.slow
def test_versions_are_listed_and_promoted(store, rivals):
    def champions():
        return [(row["version"], row["champion"]) for row in cli("models", "list")["versions"]]

    assert champions() == []
    uris = [register(store, folder, fingerprint=folder.name) for folder in rivals]
    first = cli("models", "list")["versions"][0]
    assert (first["data"], first["valid_auc"], first["test_auc"]) == ("good", 0.7, None)
    for model, version in (("2", 2), ("models:/kqn/1", 1), (uris[1], 2)):
        assert cli("models", "promote", model) == {"name": "kqn", "version": version, "previous": 3 - version}
        assert champions() == [(1, version == 1), (2, version == 2)]
    assert "No model" in refusal("models", "promote", "3")
    assert "no registered version" in refusal("models", "promote", rivals[0])
    assert "2 champion" in CliRunner().invoke(app, ["models", "list"]).stdout


def test_a_search_says_when_its_figure_is_weak():
    def said(students=200, interval=(0.78, 0.82), baseline=0.7, epochs=9):
        row = PointResult("trial", {}, 0.8, None, 5, 5, 1.0, "finished", None)
        findings = Findings(
            name="",
            trials=1,
            best={"epochs": epochs},
            best_epoch=5,
            valid_auc=0.8,
            valid_auc_std=None,
            valid={"auc_interval": interval},
            baselines={"PFA": {"valid_auc": baseline}},
            leaderboard=[row],
        )
        return " ".join(cautions(findings, students))

    assert said() == ""
    assert "Too few validation students (3)" in said(students=3)
    assert "Too few" in said(interval=(0.7, 0.9))
    assert "PFA is as good" in said(baseline=0.7995)
    assert "best epoch was the last" in said(epochs=5)


@pytest.mark.ray
def test_a_retraining_with_a_new_skill_is_promoted_and_rolled_back(store, rivals, log):
    register(store, rivals[1])
    month = simulated(200, first_student=1000).with_columns(
        pl.col("timestamp") + 35 * DAY, pl.col("skill_id").replace("k2", "new")
    )
    (both := pl.concat([log, month])).write_csv("log.csv")
    since = CUT + 35 * DAY
    result = run("tune", "log.csv", f"--test-since={since}", "--promote-if-better", *SMALL, "--set=epochs=5")
    assert result["registered"] == {"name": "kqn", "version": 2, "champion": True}
    assert result["against"]["left_out"]["unknown_to_against"] > 0
    assert sum(kqn_dist.load(result["model"]).saved.skill_responses) == both["timestamp"].lt(since).sum()
    evaluated = cli("evaluate", "log.csv", "--model=models:/kqn/2", f"--since={since}")
    assert (evaluated["auc"], evaluated["notices"]) == (pytest.approx(result["test_auc"], abs=1e-6), [])

    night = [
        "score",
        "log.csv",
        "--model=models:/kqn@champion",
        "--from=scores",
        "--out=scores",
        "--overwrite",
    ]
    cli(*night)
    cli("models", "promote", 1)
    cli(*night)
    assert_close(table("scores", "mastery"), kqn_dist.load(rivals[1]).mastery("log.csv"))
