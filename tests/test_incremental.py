"""Nights as exports really come. test_cuttings.py has the general property."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import kqn_dist
from kqn_dist.data import shards
from tests.helpers import ROOT, assert_close, cli, refusal, table, write

HEADER = "student_id,skill_id,correct,timestamp\n"
T = 1_700_000_001


@pytest.fixture(autouse=True)
def no_mlflow(monkeypatch):
    monkeypatch.setattr("kqn_dist.workflows.scoring.log_or_defer", lambda *_: ("run", []))


def command(model, content, *options, name="night.csv"):
    file = write(name, content if isinstance(content, str) else content.write_csv())
    return [
        "score",
        file,
        "--model",
        model,
        "--from=out",
        "--out=out",
        "--overwrite",
        "--predictions",
        *options,
    ]


def night(model, content, *options, name="night.csv"):
    return cli(*command(model, content, *options, name=name))


def files(folder="out"):
    return {file: file.read_bytes() for file in Path(folder).rglob("[!.]*") if file.is_file()}


def assert_scored(model, log):
    assert_close(table("out", "mastery"), model.mastery(log))


@pytest.fixture(scope="module")
def days():
    """Three days' answers of six students, with every column that a log may have."""
    rng, rows = np.random.default_rng(0), []
    for day, student, step in np.ndindex(3, 6, 5):
        answer = (f"k{rng.integers(1, 5)}", int(rng.random() < 0.7), str(rng.integers(9)))
        rows.append((day, str(student + 5), *answer, T + 86_400 * day + 97 * step + student))
    log = pl.DataFrame(
        rows, ["day", "student_id", "skill_id", "correct", "item_id", "timestamp"], orient="row"
    )
    return log.with_columns(attempt_id=pl.int_range(pl.len()).cast(pl.String))


ANSWER = ["student_id", "skill_id", "correct"]


def test_each_kind_of_student_is_counted_and_changed_only_keeps_all_states(models):
    names = ("idle", "active", "late", "again", "twice")
    night(models["gru"], HEADER + "".join(f"{name},k1,1,{T}\n{name},k2,0,{T + 9}\n" for name in names))
    rows = [
        f"active,k3,1,{T + 10}",
        f"late,k3,1,{T + 5}",
        f"again,k2,0,{T + 9}",
        f"new,k1,1,{T}",
        *[f"twice,k2,0,{T + 9}"] * 2,
    ]
    result = night(models["gru"], HEADER + "\n".join(rows), "--changed-only")
    expected = {
        "new_students": 1,
        "continued_students": 1,
        "idle_students": 2,
        "late_students": 2,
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
    assert night(models["gru"], HEADER + "\n".join(rows[1:]), "--changed-only")["responses"] == 0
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
    assert "student ids" in refused(write("three.csv", "2\nk1,k2\n1,0\n"), "next")
    assert "order column" in refused(write("bare.csv", log.drop("timestamp").write_csv()))
    for pattern in ("states/*", "history/*responses*"):
        file = next(Path("out").glob(pattern))
        whole = file.read_bytes()
        for broken in (whole[:-50], whole[:999] + bytes([whole[999] ^ 4]) + whole[1000:]):
            file.write_bytes(broken)
            assert "damaged" in refused(log_file)
            assert not Path("next/mastery").exists()
        file.write_bytes(whole)


@pytest.mark.parametrize("options", [[], ["--changed-only"]])
def test_a_repeat_of_the_last_night_leaves_its_result(models, days, options):
    first, second = (days.filter(day=day).drop("day") for day in (0, 1))
    night(models["gru"], first)
    result, before = night(models["gru"], second, *options), files()
    again = night(models["gru"], second.sort("timestamp"), *options, name="retry.csv")
    assert files() == before
    assert (again["repeated"], again["responses"], again["auc"]) == (True, len(second), result["auc"])
    assert "left as it is" in again["notices"][0]
    older = night(models["gru"], first, *options)
    assert (older["repeated"], older["responses"], older["replayed_responses"]) == (False, 0, len(first))


def test_a_full_run_is_repeated_only_where_its_files_would_differ(models, days):
    def score(log, name):
        file = write(name, log.drop("day").write_csv())
        return cli("score", file, "--model", models["gru"], "--out=out", "--overwrite", "--predictions")

    score(days, "a.csv")
    assert score(days, "b.csv")["repeated"]
    Path("out/mastery/part-00000.parquet").unlink()
    assert not score(days, "a.csv")["repeated"]
    assert not score(days.sort("timestamp"), "a.csv")["repeated"]  # predictions name other lines


@pytest.mark.parametrize("order", [["timestamp"], []], ids=["times", "no order"])
def test_a_regrade_wins_for_its_whole_attempt(models, model, days, order):
    second_skill = days.head(1).with_columns(skill_id=pl.lit("k9"))
    log = pl.concat([second_skill, days]).select(*ANSWER, "attempt_id", *order)
    night(models["lstm"], log)
    regraded = log.with_columns(pl.col("correct") ^ pl.col("attempt_id").is_in(["0", "40"]).cast(pl.Int64))
    result = night(models["lstm"], regraded[[0, 41, 50]])
    counts = [
        result[key] for key in ("corrected_responses", "replayed_responses", "responses", "late_students")
    ]
    assert counts == [2, 1, 0, 2]
    assert_scored(model, regraded)
    night(models["lstm"], log)  # the first export, run again by mistake, is not a later one
    assert_scored(model, regraded)


@pytest.mark.parametrize("numbering", ["by student", "by export"])
@pytest.mark.parametrize(
    ("restarting", "others"),
    [
        ("attempt_id", ["timestamp"]),
        ("attempt_id", ["timestamp", "item_id"]),
        ("attempt_id", ["item_id"]),
        ("attempt_id", []),
        ("position", []),
        ("position", ["item_id"]),
        ("position", ["attempt_id"]),
    ],
    ids=str,
)
def test_numbers_that_restart_in_each_export_drop_no_row(models, model, days, restarting, others, numbering):
    number = pl.int_range(1, pl.len() + 1)
    for day in range(3):
        export = days.filter(day=day).sort("student_id", descending=bool(day % 2), maintain_order=True)
        export = export.filter(pl.col("student_id") != "5") if day == 1 else export
        export = export.select(
            *ANSWER,
            *others,
            (number.over("student_id") if "student" in numbering else number).alias(restarting),
        )
        result = night(models["lstm"], export)
        assert (result["responses"], result["corrected_responses"]) == (len(export), 0)
    assert "starts again" in result["notices"][0]
    log = days.filter((pl.col("day") != 1) | (pl.col("student_id") != "5"))
    assert_scored(model, log.select(*ANSWER, *{"attempt_id", *others}))
    given = table("out", "predictions")[restarting.replace("position", "log_position")]
    assert sorted(given.cast(pl.Int64)) == sorted(export[restarting])


@pytest.mark.parametrize("repeats", [False, True])
def test_a_quiz_that_goes_on_is_a_repeat_only_if_the_export_covers_its_moment(models, model, repeats):
    def quiz(student, answers):
        return [(student, f"k{skill}", int(correct), T) for skill, correct in answers.split()]

    def log(rows):
        return pl.DataFrame(rows, [*ANSWER, "timestamp"], orient="row")

    begun, other = quiz("a", "21 11"), quiz("b", "10 10 21 30 31 20")
    rest = quiz("a", "30 11 21 30 20 10 10 11")  # which holds the first two answers by chance
    night(models["lstm"], log(begun + other))
    result = night(models["lstm"], log(rest + other * repeats))
    assert result["replayed_responses"] == (8 if repeats else 0)
    if not repeats:
        assert_scored(model, log(begun + other + rest))


def test_renumbered_exports_may_overlap_where_times_are_to_the_second(models, model, days):
    for window in ([0], [0, 1], [1, 2]):
        export = days.filter(pl.col("day").is_in(window)).sort("student_id", "timestamp")
        result = night(models["lstm"], export.select(*ANSWER, "timestamp", attempt_id=pl.int_range(pl.len())))
        assert result["responses"] == 30
    assert_scored(model, days.drop("day"))


def test_positions_that_go_on_may_overlap_and_come_late(models, model, days):
    log = days.select(*ANSWER, position=pl.int_range(pl.len()).over("student_id"))
    position = pl.col("position")
    for rows in (position.is_in([0, 2, 3, 4]), position < 8, position == 8, position > 6):
        assert night(models["lstm"], log.filter(rows))["notices"] == []
    assert_scored(model, log)


def test_new_attempt_ids_are_new_answers_without_an_order(models):
    for attempt in "ab":
        result = night(models["gru"], f"student_id,skill_id,correct,attempt_id\ns,k1,1,{attempt}\n")
    assert (result["responses"], result["history_responses"]) == (1, 2)


def test_attempts_that_move_in_time_are_refused_until_the_user_says_what_they_are(models, model, days):
    log = days.drop("day")
    night(models["lstm"], log[:60])
    before, shifted = files(), log[30:].with_columns(pl.col("timestamp") + 3600)
    assert "time zone" in refusal(*command(models["lstm"], shifted))
    assert files() == before
    shutil.copytree("out", "copy")
    assert night(models["lstm"], shifted, "--restarts=neither")["responses"] == 30
    assert_scored(model, pl.concat([log[:60], shifted[30:]]))
    assert night(models["lstm"], shifted, "--restarts=attempt-ids", "--from=copy")["responses"] == 60


TIMES = {
    "s": pl.col("timestamp"),
    "ms": pl.col("timestamp") * 1000 + 250,
    "ms that round up": pl.col("timestamp") * 1000 - 250,
    "text": pl.from_epoch("timestamp").dt.strftime("%Y-%m-%d %H:%M:%S"),
    "minutes": pl.from_epoch("timestamp").dt.strftime("%Y-%m-%d %H:%M"),
}


@pytest.mark.parametrize("ids", [[], ["attempt_id"]], ids=str)
@pytest.mark.parametrize(
    "spellings", [("ms", "s", "ms"), ("s", "ms that round up", "s"), ("text", "minutes", "ms")], ids=str
)
def test_times_may_change_their_unit_and_precision(models, model, days, spellings, ids):
    for day, spelling in enumerate(spellings):
        export = days.filter(pl.col("day").is_between(day - 1, day))
        result = night(models["lstm"], export.select(*ANSWER, *ids, TIMES[spelling]))
        assert (result["responses"], result["late_students"]) == (30, 0)
    scored, expected = table("out", "mastery"), model.mastery(days.select(*ANSWER, "timestamp"))
    assert_close(scored.drop("last_answered_at"), expected.drop("last_answered_at"))
    assert (scored["last_answered_at"] - expected["last_answered_at"]).dt.total_seconds().abs().max() < 60


@pytest.mark.parametrize(("first", "later"), [("{}", "{}.0"), ("{}.0", "{}"), ("{:0>3}", "{}")])
def test_numeric_ids_keep_the_historys_spelling(models, model, days, monkeypatch, first, later):
    monkeypatch.setattr(shards, "SHARD_RESPONSES", 40)

    def spelled(log, form):
        names = ("student_id", "item_id", "attempt_id")
        return log.drop("day").with_columns(pl.Series(name, map(form.format, log[name])) for name in names)

    night(models["lstm"], spelled(days[:60], first))
    result = night(models["lstm"], pl.concat([spelled(days[30:77], later), spelled(days[77:], first)]))
    assert (result["students"], result["responses"], result["replayed_responses"]) == (6, 30, 30)
    assert "student and item and attempt ids" in result["notices"][0]
    assert_scored(model, spelled(days, first))
    assert set(table("out", "predictions")["item_id"]) <= set(spelled(days, first)["item_id"])


def test_a_first_day_exported_again_with_one_more_row_is_not_doubled(models):
    rows = HEADER + "s,k1,1,2024-03-04\ns,k1,1,2024-03-04\nt,k2,0,2024-03-04\n"
    night(models["gru"], rows)
    assert night(models["gru"], rows + "s,k1,1,2024-03-04\n")["history_responses"] == 4
    assert night(models["gru"], HEADER + "s,k1,1,2024-03-04\nt,k1,0,2024-03-04\n")["history_responses"] == 6


def test_a_rolling_window_of_dates_is_not_doubled(models, model, days):
    log = days.select("day", *ANSWER, date=pl.from_epoch("timestamp").dt.date())
    for rows in (log[:18], log[:47], log[30:]):
        night(models["lstm"], rows.drop("day"))
    assert_scored(model, log.drop("day"))


def test_how_the_log_was_read_is_remembered(models):
    header = "who,what,how,when\n"
    options = ["--student-col=who", "--skill-col=what", "--correct-col=how", "--order-col=when"]
    night(models["gru"], header + "s,k1,1,25/03/2024\n", *options)
    night(models["gru"], header + "s,k2,1,03/04/2024\n")
    assert str(table("out", "predictions")["when"][0]) == "2024-04-03 00:00:00"
    assert "04/25/2024" in refusal(*command(models["gru"], header + "s,k2,1,04/25/2024\n"))


@pytest.mark.parametrize(
    "holiday", [HEADER, "", HEADER + f"s,k1,,{T}\n"], ids=["header", "empty", "no answer"]
)
def test_a_holiday_carries_everyone_over(models, model, days, holiday):
    log = days.select(*ANSWER, "timestamp")
    night(models["lstm"], log[:60])
    columns = table("out", "predictions").schema
    result = night(models["lstm"], holiday, "--recommend=1")
    assert (result["responses"], result["idle_students"], result["auc"]) == (0, 6, None)
    assert (len(table("out", "predictions")), table("out", "predictions").schema) == (0, columns)
    assert_scored(model, log[:60])
    assert night(models["lstm"], log[60:])["continued_students"] == 6
    assert_scored(model, log)


def test_a_new_unit_is_named_and_kept_for_a_later_model(models, days):
    log = days.select(*ANSWER, "timestamp")
    unit = log[60:].with_columns(skill_id="new " + pl.col("skill_id"))
    night(models["lstm"], log[:60])
    before = table("out", "mastery")
    result = night(models["lstm"], unit)
    assert (result["unknown_skill_responses"], set(result["unknown_skills"])) == (30, set(unit["skill_id"]))
    assert "'new k1'" in result["notices"][0]
    assert_close(table("out", "mastery"), before)
    small = {"rnn_hidden": 8, "dim": 8, "mlp_hidden": 8, "epochs": 1}
    kqn_dist.fit(log.with_columns(skill_id="other " + pl.col("skill_id")), **small).save("other")
    assert "wrong model" in refusal(*command("other", HEADER))
    (later := kqn_dist.fit(pl.concat([log[:60], unit]), **small)).save("later")
    assert night("later", HEADER)["rescored_students"] == 6
    assert_scored(later, pl.concat([log[:60], unit]))


def test_the_input_of_a_format_1_result_is_not_scored_twice():
    stored = ROOT / "tests/stored/v1"
    shutil.copytree(stored / "scores", "out")
    result = night(stored / "model", (stored / "log.csv").read_text())
    assert (result["responses"], result["idle_students"]) == (0, result["students"])
    expected = table(stored / "scores", "mastery")
    assert_close(table("out", "mastery").select(expected.columns), expected)
    assert json.loads(Path("out/manifest.json").read_text())["format"] == 2
