"""Questions, the student's record and breaks."""

import json
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import expit

import kqn_dist
from kqn_dist import InputError
from kqn_dist.core import loader
from kqn_dist.core.settings import Settings
from kqn_dist.data import model_input, shards, simulation
from kqn_dist.model import features
from kqn_dist.ops import recurrence, reference
from kqn_dist.storage.locations import Location
from kqn_dist.training.difficulty import estimate
from kqn_dist.workflows.training_data import TrainingData
from tests.helpers import ROOT, assert_close, cli, read, refusal, table, write

SMALL = {"rnn_hidden": 20, "dim": 12, "mlp_hidden": 16}
DAY = 86_400


def population(students, first=1, questions=240, **options):
    options |= {
        "concepts": 3,
        "mean_length": 40,
        "first_student": first,
        "questions": questions,
        "forgetting": 2,
    }
    return pl.concat(simulation.simulate(students, 12, **options))


@pytest.fixture(scope="module")
def train():
    """With a skill that few have tried, and some questions that are too rare for vectors of their own."""
    rare = (
        population(14, 9000)
        .unique("student_id", keep="first", maintain_order=True)
        .with_columns(skill_id=pl.lit("rare"), item_id=pl.lit("r"))
    )
    return pl.concat(
        [population(800), rare.with_columns(student_id="s" + pl.int_range(1, 15).cast(pl.String))]
    )


@pytest.fixture(scope="module")
def folder(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rich") / "model"
    kqn_dist.fit(train, epochs=8, **SMALL).save(folder)
    return folder


@pytest.fixture(scope="module")
def rich(folder):
    model = kqn_dist.load(folder)
    assert 10 < model.saved.questions.vectors < 230
    return model


@pytest.fixture(scope="module")
def held_out():
    return population(1500, 2000)


def awkward(students):
    """With retries, attempts of two skills, and questions and a skill that the model has not seen."""
    log = population(students, 5000, questions=300, skew=1.2).with_row_index("attempt_id")
    again = log.gather_every(4).with_columns(
        pl.col("timestamp") + 2, pl.col("attempt_id") + 10**6, correct=1 - pl.col("correct")
    )
    second = log.gather_every(3).with_columns(skill_id="k" + (pl.col("attempt_id") % 13 + 1).cast(pl.String))
    rows = pl.concat([log, again, second]).unique(["attempt_id", "skill_id"], maintain_order=True)
    return rows.sort("student_id", "timestamp", maintain_order=True)


def test_questions_and_breaks_each_improve_the_predictions(train, rich, held_out):
    full = rich.evaluate(held_out)["auc"]
    skills_only = kqn_dist.fit(train, epochs=8, features=False, **SMALL).evaluate(held_out)["auc"]
    assert full > skills_only + 0.04
    assert full > rich.evaluate(held_out, order_col="none")["auc"] + 0.005
    unseen = held_out.with_columns(item_id="new " + pl.col("item_id"))
    assert full - 0.03 > rich.evaluate(unseen)["auc"] > skills_only


def test_calibration_on_easy_and_hard_questions_first_answers_and_after_breaks(rich, held_out):
    gap = pl.col("timestamp").diff().over("student_id")
    rows = rich.predict(held_out).join(rich.items(), "item_id").sort("student_id", "position")
    low, high = (rich.items()["difficulty"].quantile(q) for q in (1 / 3, 2 / 3))
    slices = [pl.col("difficulty") < low, pl.col("difficulty") > high, gap > 7 * DAY]
    for which in [*slices, pl.struct("student_id", "skill_id").is_first_distinct()]:
        some = rows.filter(which)
        assert len(some) > 1000
        assert some["probability"].mean() == pytest.approx(some["correct"].mean(), abs=0.03)
    assert rows.filter(slices[0])["correct"].mean() > rows.filter(slices[1])["correct"].mean() + 0.3


def test_a_skill_with_few_answers_stays_near_its_prior(rich, held_out):
    mastery = rich.mastery(held_out).filter(attempts=0).group_by("skill_id")
    spread = dict(mastery.agg(pl.col("probability").max() - pl.col("probability").min()).rows())
    assert spread.pop("rare") < 0.1
    assert min(spread.values()) > 0.2


def test_items(rich, train):
    items = rich.items()
    assert items.columns == ["item_id", "skill_ids", "difficulty", "responses"]
    seen = train.filter(~pl.Series(model_input.item_hashes(train["student_id"]) % 5 == 0))
    counted = seen.group_by("item_id").agg(
        skill_ids=pl.col("skill_id").unique(), responses=pl.len().cast(pl.Int64)
    )
    assert items.drop("difficulty").sort("item_id").equals(counted.sort("item_id"))
    subject = np.random.default_rng(0)
    skills, questions = subject.normal(0, 1, 12), subject.normal(0, 1, 240)
    assert (
        np.corrcoef(
            np.tile(skills, 20) + questions,
            items.filter(pl.col("item_id") != "r").sort(pl.col("item_id").str.slice(1).cast(int))[
                "difficulty"
            ],
        )[0, 1]
        > 0.9
    )
    assert kqn_dist.load(ROOT / "tests/stored/v1/model").items().schema == items.schema


def test_student_equals_batch_scoring(rich):
    log = awkward(6)
    assert log.group_by("student_id").len()["len"].max() > features.RECENT
    for (name,), rows in rich.predict(log).group_by("student_id"):
        student = rich.student()
        for _, attempt in rows.group_by("position", maintain_order=True):
            first = attempt.row(0, named=True)
            asked = {"item": first["item_id"], "time": first["timestamp"]}
            assert student.probability(attempt["skill_id"], **asked) == pytest.approx(
                first["attempt_probability"], abs=1e-5
            )
            student.update(attempt["skill_id"], first["correct"], **asked)
            student = rich.student(json.loads(json.dumps(student.state.tolist())))
        own, later = log.filter(student_id=name), datetime.fromtimestamp(first["timestamp"] + 20 * DAY, UTC)
        np.testing.assert_allclose(student.probabilities(), rich.mastery(own)["probability"], atol=1e-5)
        np.testing.assert_allclose(
            student.probabilities(later), rich.mastery(own, as_of=later)["probability"], atol=1e-5
        )
        assert (
            student.probability("k1")
            == student.probability("k1", item="never seen")
            == pytest.approx(student.probabilities()[0])
        )


def test_a_state_does_not_grow_with_the_history_and_is_tied_to_its_model(rich, model):
    student, sizes = rich.student(), []
    for number in range(3000):
        student.update(f"k{number % 12 + 1}", number % 3 == 0, item=number, time=1_700_000_000 + number)
        sizes.append(len(student.state))
    assert sizes[11] == sizes[-1]
    with pytest.raises(InputError, match="another model"):
        model.student(student.state)
    for place, value in ((22, -5), (-9, 1e6), (-8, np.nan)):
        with pytest.raises(InputError, match="damaged"):
            rich.student(np.where(np.arange(sizes[-1]) == place % sizes[-1], value, student.state))
    with pytest.raises(InputError, match="time takes a time such as"):
        student.update("k1", True, time="soon")


def test_a_state_of_the_first_release_still_loads():
    stored = ROOT / "tests/stored/v1"
    model, states = kqn_dist.load(stored / "model"), table(stored / "scores", "states")
    expected = table(stored / "scores", "mastery").filter(student_id=states["student_id"][0])
    np.testing.assert_allclose(
        model.student(states["recurrent_state"][0]).probabilities(), expected["probability"], atol=1e-6
    )


@pytest.mark.usefixtures("store")
def test_nights_equal_one_run_and_states_carry_the_record(folder, rich, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_RESPONSES", 1500)
    monkeypatch.setattr("kqn_dist.scoring.scorer._CHUNK", 300)
    log, predictions = awkward(60), []
    for night in log.sort("timestamp", maintain_order=True).iter_slices(len(log) // 3 + 1):
        file = write("night.csv", night.write_csv())
        result = cli(
            "score", file, "--model", folder, "--from=out", "--out=out", "--overwrite", "--predictions"
        )
        predictions.append(table("out", "predictions"))
    assert min(result["continued_students"], result["idle_students"]) > 0
    assert_close(table("out", "mastery"), rich.mastery(log))
    keys = ["student_id", "position", "skill_id"]
    assert_close(
        pl.concat(predictions).select(*keys, "probability"),
        rich.predict(log).select(*keys, "probability"),
        keys,
    )
    for name, state in table("out", "states").select("student_id", "recurrent_state").head(9).rows():
        expected = table("out", "mastery").filter(student_id=name)["probability"]
        np.testing.assert_allclose(rich.student(state).probabilities(), expected, atol=1e-5)


@pytest.mark.usefixtures("store")
def test_as_of(folder, rich):
    log = population(40, 5000)
    file, latest = write("log.csv", log.write_csv()), log["timestamp"].max()
    later = datetime.fromtimestamp(latest + 60 * DAY, UTC).isoformat()
    cli("score", file, "--model", folder, "--out=out", "--as-of", later, "--skills=k3,k1")
    forgotten, now = table("out", "mastery"), rich.mastery(log, ["k3", "k1"])
    assert_close(
        forgotten,
        rich.mastery(log, as_of=(latest + 60 * DAY) * 1000).join(now, ["student_id", "skill_id"], "semi"),
    )
    assert (now["probability"] - forgotten["probability"]).filter(now["attempts"] > 0).mean() > 0.05
    untimed, old = write("bare.csv", log.drop("timestamp").write_csv()), ROOT / "tests/stored/v1/model"
    for arguments, message in [
        ([file, "--model", folder, "--as-of=2001-01-01"], "lies before an answer"),
        ([file, "--model", folder, "--as-of=next week"], "--as-of takes a time"),
        ([untimed, "--model", folder, "--as-of", later], "real times"),
        ([old.parent / "log.csv", "--model", old, "--as-of", later], "knows breaks"),
    ]:
        assert message in refusal("score", *arguments, "--out=none")
        assert not Path("none/manifest.json").exists()


def test_what_training_lacked_has_no_effect_later(train):
    log = population(20, 5000)
    model = kqn_dist.fit(train.head(4000).drop("timestamp", "item_id"), epochs=2, **SMALL)
    assert model.predict(log)["probability"].equals(
        model.predict(log.drop("timestamp", "item_id"))["probability"]
    )


def test_a_prediction_sees_neither_its_answer_nor_the_time_taken_over_it(rich):
    log = population(1, 5000, skew=0).with_columns(timestamp=1_700_000_000 + pl.int_range(pl.len()) * 700)
    expected = rich.predict(log)["probability"]
    for row in range(1, len(log), 3):
        after = pl.int_range(pl.len()) >= row
        changed = log.with_columns(
            pl.col("timestamp") + 1000 * after, pl.col("correct") ^ after.cast(pl.Int8)
        )
        found = rich.predict(changed)["probability"]
        np.testing.assert_allclose(found[: row + 1], expected[: row + 1], atol=1e-6)
        assert row + 1 == len(log) or abs(found[row + 1] - expected[row + 1]) > 1e-5


def coin_flips(seed, shape):
    rng, students, length = np.random.default_rng(seed), 500, 60
    correct = rng.integers(2, size=(students, length))
    taken = np.where(correct, rng.integers(5, 20, correct.shape), rng.integers(200, 1700, correct.shape))
    return pl.DataFrame(
        {
            "student_id": np.arange(students).repeat(length) + seed * students,
            "skill_id": rng.integers(5, size=correct.size),
            "item_id": rng.integers(20_000 if shape == "rare questions" else 30, size=correct.size),
            "correct": correct.ravel(),
            "timestamp": 1_700_000_000
            + (taken if shape == "telling times" else taken * 0 + 60).cumsum(1).ravel(),
        }
    )


@pytest.mark.parametrize("shape", ["rare questions", "telling times"])
def test_coin_flips_stay_coin_flips(shape):
    model = kqn_dist.fit(coin_flips(0, shape), epochs=4, patience=0, **SMALL)
    measures = model.evaluate(coin_flips(1, shape))
    assert measures["auc"] == pytest.approx(0.5, abs=0.02)
    assert measures["log_loss"] < np.log(2) + 0.01  # it has not learnt to trust the estimates either


def students_of(log):
    dataset = read(log)
    return model_input.loader(dataset, dataset.skills.ids, context=True)


def test_difficulties_are_the_rasch_models_and_each_fold_leaves_its_students_out():
    log = population(150, questions=60)
    batch, found = students_of(log).head(10**6), estimate(students_of(log), 12)
    owners, skills, questions, correct = (
        batch.owners,
        batch["skill"],
        found.find(batch["item"]) - 1,
        batch["correct"],
    )
    prior = np.log(correct.mean() / (1 - correct.mean()))

    def posterior(values):
        ability, skill, difficulty = np.split(values, [150, 162])
        logits = ability[owners] + prior + skill[skills] - difficulty[questions]
        errors, penalty = expit(logits) - correct, np.concatenate([ability, skill, 1.5 * difficulty])
        slopes = np.concatenate(
            [np.bincount(owners, errors), np.bincount(skills, errors), -np.bincount(questions, errors)]
        )
        return (np.logaddexp(0, logits) - correct * logits).sum() + penalty @ values / 2, slopes + penalty

    _, skill, difficulty = np.split(minimize(posterior, np.zeros(222), jac=True).x, [150, 162])
    ours = found.skill_logits[skills, -1] - found.difficulties[questions + 1, -1]
    np.testing.assert_allclose(ours, prior + skill[skills] - difficulty[questions], atol=0.1)

    flipped = batch.with_columns(correct=correct ^ ((batch["fold"] == 3) & (questions == 7)))
    moved = np.abs(estimate(loader.HistoryLoader.of(flipped), 12).difficulties[8] - found.difficulties[8])
    assert moved[3] < np.delete(moved, 3).min() / 10


def test_difficulties_stream_over_shards(train, monkeypatch):
    whole = estimate(students_of(train), 13)
    monkeypatch.setattr(shards, "SHARD_RESPONSES", 3000)
    monkeypatch.setattr(loader, "WINDOW", 5000)
    cli("prepare", write("log.csv", train.write_csv()), "--out=out")
    students = students_of("out")
    streamed = estimate(students, 13)
    assert len(students.sizes) > 8
    assert "_whole" not in vars(students)
    for name, values in vars(whole).items():
        np.testing.assert_allclose(getattr(streamed, name), values, atol=1e-5)


def test_continuing_keeps_the_questions_that_the_new_log_lacks(rich, held_out):
    month = (
        held_out.head(6000)
        .filter(pl.col("item_id") != "q1")
        .with_columns(pl.col("item_id").replace("q2", "brand new"))
    )
    data = TrainingData.of(read(month), rich.saved)
    trial = data.trial(Location.of("trial"), Settings.of(rich.settings | {"epochs": 1}))
    trial.run()
    continued = kqn_dist.Model(data.model(trial))
    both = rich.items().join(continued.items(), "item_id")
    assert (
        set(continued.items()["item_id"])
        == {*both["item_id"], "brand new"}
        == {*rich.items()["item_id"], "brand new"}
    )
    assert both.filter(item_id="q1")["difficulty_right"][0] == pytest.approx(
        both.filter(item_id="q1")["difficulty"][0], abs=0.1
    )
    later = held_out.tail(20_000)
    assert continued.evaluate(later)["auc"] > rich.evaluate(later)["auc"] - 0.005


@pytest.mark.parametrize("embedding", [0, 16])
def test_many_skills_and_questions_train_alike_on_both_back_ends_and_with_whole_tables(
    embedding, monkeypatch
):
    monkeypatch.setattr("kqn_dist.training.difficulty.VECTOR_RESPONSES", 1)
    log = pl.concat(simulation.simulate(150, 400, mean_length=20, questions=900, forgetting=1))

    def weights():
        return kqn_dist.fit(
            log, epochs=1, batch_size=15, learning_rate=0.002, embedding=embedding, **SMALL
        ).saved.network.state_dict()

    compact = weights()
    assert len(compact["context.question_rows"]) > 256
    monkeypatch.setattr("kqn_dist.training.vocabulary.SMALL_TABLE", 10**6)
    monkeypatch.setattr(recurrence, "backend_for", lambda _: reference)
    torch.testing.assert_close(weights(), compact, atol=3e-4, rtol=0)
