"""Carrying searches on, those that 0.1.0 left included."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from kqn_dist.cli.app import app
from kqn_dist.workflows.searches import Search, Subject
from kqn_dist.workflows.spec import Spec
from tests.helpers import ROOT, cli, read, refusal, run

V1 = ROOT / "tests/stored/v1"
V1_COMMAND = [
    "tune",
    V1 / "log.csv",
    f"--test={V1 / 'log.csv'}",
    *(f"--set={axis}" for axis in ["rnn_hidden=4", "mlp_hidden=4", "dim=2,3,4", "epochs=30", "patience=0"]),
    "--resume",
]


def stored(home, name):
    return shutil.copytree(V1 / "search" / name, home / "searches" / name)


def aucs(result):
    return {row["trial"]: row["valid_auc"] for row in result["leaderboard"]}


@pytest.mark.ray
def test_a_version_1_search_resumes_and_a_leaky_test_set_is_named(store, home):
    folder = stored(home, "interrupted")
    result = run(*V1_COMMAND)
    assert result["name"] == "interrupted"
    before = V1 / "search/interrupted/trials"
    assert (folder / "trials/trial-001/outcome.json").read_text() == (
        before / "trial-001/outcome.json"
    ).read_text()
    first_epoch = json.loads((folder / "trials/trial-002/outcome.json").read_text())["curve"][0]
    assert repr(first_epoch["seconds"]).encode() in (before / "trial-002/checkpoint.safetensors").read_bytes()
    as_finished_then = json.loads((V1 / "search/finished/result.json").read_text())
    assert aucs(result) == pytest.approx(aucs(as_finished_then), abs=0.01)

    assert (result["test_overlap"], result["test_held_out"]) == (188, False)
    metrics = store.client.get_run(result["run_id"]).data.metrics
    assert (metrics["test_overlap"], metrics["not_held_out_auc"]) == (188, result["test_auc"])
    assert [name for name in metrics if "test" in name] == ["test_overlap"]


def test_a_finished_version_1_search_gives_its_result(home):
    expected = json.loads((stored(home, "finished") / "result.json").read_text())
    result = cli(*V1_COMMAND)
    assert {key: result[key] for key in expected} == expected
    assert result["test_held_out"] is False
    shown = CliRunner().invoke(app, list(map(str, V1_COMMAND))).stdout
    assert "188 of the test answers also stand in the training data" in shown
    assert "not held out" in shown
    assert "test AUC" not in shown


def test_the_default_grid_lies_under_what_is_set():
    def points(*assignments):
        found = Spec().overridden(assignments).points()
        return [(one.rnn_hidden, one.learning_rate, one.min_delta) for (one,) in found]

    assert points() == points("epochs=3") == [(64, 0.007, 0.002), (64, 0.014, 0.002)]
    assert points("learning_rate=0.1", "min_delta=0") == [(64, 0.1, 0)]
    assert points("rnn_hidden=8") == [(8, 0.007, 0)]
    assert points("recipe=paper") == [(64, 0.001, 0), (128, 0.001, 0)]


def test_a_search_with_the_default_grid_of_version_1_keeps_it(home, log):
    def subject(*assignments):
        return Subject(read(log), None, Spec().overridden(assignments), False, None)

    former = subject("rnn=gru,lstm", "rnn_hidden=64,128")
    Search.find(former, "old", False).begin(former)
    stored_spec = Search.find(subject(), "old", True).record.identity.spec
    assert subject().with_grid_of(stored_spec).spec.grid() == former.spec.grid()


def test_a_changed_search_is_refused(home):
    record = stored(home, "interrupted") / "search.json"
    assert "its spec changed" in refusal(*V1_COMMAND, "--set=dropout=0.1")
    assert "its spec changed" in refusal(*V1_COMMAND, "--repeats=2")
    assert "its test set changed" in refusal(*(word for word in V1_COMMAND if "--test" not in str(word)))
    assert "exists" in refusal(*V1_COMMAND[:-1], "--name=interrupted")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"identity": []}))
    assert "interrupted is damaged" in refusal(*V1_COMMAND)
