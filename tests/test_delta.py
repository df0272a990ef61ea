"""`--delta` nights, whose results keep idle students in older layers. test_cuttings.py has them too."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import kqn_dist
from kqn_dist.core.errors import KqnError
from kqn_dist.data import shards
from kqn_dist.scoring import earlier
from kqn_dist.scoring.results import SCORES, Manifest
from kqn_dist.storage.locations import Location, copy_files
from tests.helpers import ROOT, assert_close, cli, refusal, table, write
from tests.test_forgetting import traces

TOTALS = ("students", "history_responses", "starting_state_students")


@pytest.fixture(autouse=True)
def small_shards_and_no_mlflow(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_RESPONSES", 1024)
    monkeypatch.setattr("kqn_dist.workflows.scoring.log_or_defer", lambda *_: ("run", []))


def manifest(name="out"):
    folder = Location.of(name)
    return Manifest.of(SCORES.read(folder), folder)


class School:
    """A result in `out`, and every row that went into it."""

    def __init__(self, model, log):
        self.model, self.log = model, log.clear()
        self.score(log)

    def score(self, rows, *options):
        self.log = pl.concat([self.log, rows])
        file = write("night.csv", rows.write_csv())
        return cli("score", file, "--model", self.model, "--from=out", "--out=out", "--overwrite", *options)

    def night(self, students, *options, skill="k1"):
        time = self.log["timestamp"].max() + 100
        rows = pl.DataFrame({"student_id": students, "skill_id": skill, "correct": 1, "timestamp": time})
        return self.score(rows.cast(dict(self.log.schema)), "--delta", *options)

    def assert_whole(self):
        """The totals are those of one run, and an empty night without --delta gives that run's tables."""
        totals = vars(manifest().counts)
        once = cli("score", write("all.csv", self.log.write_csv()), "--model", self.model, "--out=once")
        assert [totals[key] for key in TOTALS] == [once[key] for key in TOTALS]
        assert manifest().is_intact(Location.of("out"))
        assert self.score(self.log.clear())["idle_students"] == once["students"]
        assert not list(Path("out/history").glob("layer-*"))
        assert_close(table("out", "mastery"), table("once", "mastery"))
        ours, theirs = (table(folder, "states") for folder in ("out", "once"))
        assert ours.select("student_id", "responses").equals(theirs.select("student_id", "responses"))
        assert np.allclose(ours["knowledge_state"], theirs["knowledge_state"], atol=1e-5)


@pytest.fixture
def school(models, log):
    return School(models["gru"], log.select("student_id", "skill_id", "correct", "timestamp").head(3000))


def test_a_night_writes_only_who_changed_and_keeps_everyone(school):
    first = Path("out/states/part-00001.parquet").stat().st_ino
    school.night(["s1", "s2", "blank"], skill="a skill that sorts first, and that the model lacks")
    school.night(["s2", "s3", "new"])
    result = school.night(["s1", "blank", "new"])
    assert (result["continued_students"], result["idle_students"]) == (3, result["students"] - 3)
    for name in ("mastery", "states"):
        assert set(table("out", name)["student_id"]) == {"s1", "blank", "new"}
    assert Path("out/history/layer-0/part-00001.states.parquet").stat().st_ino == first
    assert manifest().older_shards == [4, 1, 1]
    school.assert_whole()


@pytest.mark.parametrize(("limit", "value"), [("MOST_LAYERS", 3), ("MOST_GROWTH", 0.4)])
def test_layers_are_merged_at_either_limit(school, monkeypatch, limit, value):
    monkeypatch.setattr(earlier, "MOST_GROWTH", 99)
    monkeypatch.setattr(earlier, limit, value)
    depths, students = [], [f"s{number}" for number in range(1, 26)]
    for _ in range(3):
        school.night(students)
        assert sorted(table("out", "states")["student_id"]) == sorted(students)
        depths.append(len(manifest().layers))
    assert depths == [2, 3, 2]
    school.assert_whole()


def test_a_new_model_changes_everyone(school, models):
    school.night(["s1"])
    school.model = models["lstm"]
    result = school.night(["s2"])
    assert result["rescored_students"] == result["students"] == len(table("out", "states"))
    school.assert_whole()


@pytest.mark.parametrize("grouped", [False, True])
def test_forget_reaches_every_layer(school, grouped):
    classes = write("classes.csv", "student_id,class\nsecret idle,a\nsecret keen,a\ns1,a\ns2,a\n")
    school.night(["secret idle", "secret keen"], skill="unknown")
    school.night(["secret keen"])
    school.night(["secret keen", "s1"], *["--groups", classes] * grouped)
    if grouped:
        assert set(table("out", "groups")["students"]) == {4}
    assert cli("forget", "out", "--student=secret idle", "--student=secret keen")["students"] == 2
    assert traces("secret", "out") == []
    school.log = school.log.filter(~pl.col("student_id").str.contains("secret"))
    school.assert_whole()


def test_a_lost_file_is_refused_even_if_no_student_of_it_answers(school):
    Path("out/states/part-00003.parquet").unlink()
    empty = write("empty.csv", school.log.clear().write_csv())
    line = refusal("score", empty, "--model", school.model, "--from=out", "--out=next", "--delta")
    assert "states/part-00003.parquet is missing" in line
    assert "--delta needs --from" in refusal("score", empty, "--model", school.model, "--out=next", "--delta")


def test_layers_are_not_taken_from_a_result_that_was_replaced(school):
    opened = earlier.Earlier.open(Location.of("out"))
    school.score(school.log.clear(), "--recommend=1")
    with pytest.raises(KqnError, match="replaced meanwhile"):
        opened.hand_on(Location.of("draft"))


@pytest.mark.parametrize("links", [True, False])
def test_copying_again_keeps_the_source(monkeypatch, links):
    pair = Location.of(write("source", "kept")), Location.of("draft/copy")
    copy_files([pair])
    if not links:
        monkeypatch.setattr("os.link", lambda *_: open("no/such/folder"))  # noqa: SIM115
    copy_files([pair])
    assert [file.read() for file in pair] == [b"kept", b"kept"]


@pytest.mark.parametrize("sample", ["v1/scores", "v2/scores", "v2/layered"])
def test_stored_results_take_a_delta(sample):
    stored = ROOT / "tests/stored" / sample
    log, model = pl.read_csv(stored.parent / "log.csv"), stored.parent / "model"
    shutil.copytree(stored, "out")
    new = log.tail(1).with_columns(pl.col("timestamp") + 10**7)
    for rows, options in ((new, ["--delta"]), (new.clear(), [])):
        file = write("night.csv", rows.write_csv())
        cli("score", file, "--model", model, "--from=out", "--out=out", "--overwrite", *options)
    assert_close(table("out", "mastery"), kqn_dist.load(model).mastery(pl.concat([log, new])))
