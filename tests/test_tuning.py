"""`tune` and `score` on a private local Ray cluster."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import psutil
import pytest
import requests
import torch

import kqn_dist
from kqn_dist.core.settings import Settings
from kqn_dist.data import shards, simulation
from kqn_dist.storage.locations import Location
from kqn_dist.tracking.store import Store
from kqn_dist.workflows.training_data import TrainingData
from kqn_dist.workflows.trial_results import conclude
from tests import tracing
from tests.deployment.site import require_loopback_only
from tests.helpers import (
    KQN,
    SMALL,
    Service,
    answers,
    assert_close,
    checked_refusal,
    cli,
    finish,
    free_port,
    listeners,
    multi_skill_log,
    program,
    read,
    refusal,
    run,
    start,
    table,
    titled,
    wait_until,
)

pytestmark = pytest.mark.ray


def family(process):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process.pid).children(recursive=True)
    return []


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process] * (process.status() != psutil.STATUS_ZOMBIE)
    return found


@pytest.fixture(scope="module")
def searched(log_file, tmp_path_factory):
    """One search, in a folder with an awkward name. One of its learning rates diverges."""
    folder = tmp_path_factory.mktemp("tuned") / "my runs 100%"
    folder.mkdir()
    simulation.write(
        simulation.simulate(100, 12, concepts=3, first_student=1000), Location.of(folder / "test.csv")
    )
    grid = ["--set=rnn=gru,lstm", "--set=learning_rate=0.01,1e30", "--set=epochs=4"]
    command = ["tune", log_file, "--test=test.csv", *SMALL, *grid, "--repeats=2", "--dkt"]
    result = run(*command, cwd=folder, env={"KQN_DIST_HOME": ""})
    return SimpleNamespace(folder=folder, command=command, result=result, home=str(folder / "kqn-runs"))


@pytest.fixture
def tuned(searched, monkeypatch):
    monkeypatch.setenv("KQN_DIST_HOME", searched.home)
    return searched.result


def test_the_search_is_in_mlflow(tuned, searched, log):
    board, store = tuned["leaderboard"], Store()
    assert (tuned["trials"], tuned["best"]["learning_rate"]) == (8, 0.01)
    assert tuned["valid_auc"] == max(row["valid_auc"] or 0 for row in board)
    assert ["non-finite" in (row["error"] or "") for row in board] == [False, False, True, True]
    assert tuned["test_auc"] > tuned["baselines"]["skill mean"]["test_auc"]
    assert (tuned["test_overlap"], tuned["test_held_out"]) == (0, True)
    assert 0 < tuned["test_auc_std"] < 0.05
    assert all(aucs["test_auc"] > 0.55 for aucs in tuned["baselines"].values())
    assert list(tuned["baselines"]) == ["skill mean", "PFA", "DKT", "DKT+KQN"]
    model = kqn_dist.load("models:/kqn@champion")
    assert model.saved.digest == kqn_dist.load(tuned["model"]).saved.digest
    assert model.evaluate(searched.folder / "test.csv")["auc"] == pytest.approx(
        tuned["test"]["auc"], abs=1e-6
    )
    assert sum(model.saved.skill_responses) == len(log)

    parent = store.client.get_run(tuned["run_id"])
    assert (parent.info.status, parent.data.params["fingerprint"]) == ("FINISHED", read(log).fingerprint)
    children = store.client.search_runs(
        [store.experiment],
        f"tags.mlflow.parentRunId = '{tuned['run_id']}' "
        "and params.network = 'KQN' and tags.kqn.kind = 'trial'",
    )
    assert sorted(child.info.status for child in children) == ["FAILED"] * 4 + ["FINISHED"] * 4
    good = next(child for child in children if child.info.status == "FINISHED")
    curve = store.client.get_metric_history(good.info.run_id, "epoch_valid_auc")
    curve.sort(key=lambda point: point.step)
    assert [point.step for point in curve] == [1, 2, 3, 4]
    assert good.data.metrics["valid_auc"] == max(point.value for point in curve)
    times = [parent.info.start_time, good.info.start_time, *(point.timestamp for point in curve)]
    assert times == sorted(set(times))
    assert times[-1] <= good.info.end_time <= parent.info.end_time
    assert not [path for path in Path(searched.home).rglob("*") if path.suffix in (".pkl", ".pt", ".pth")]


def test_runs_and_the_model_say_what_they_are(tuned):
    store, best = Store(), f"rnn={tuned['best']['rnn']} learning_rate=0.01"
    runs = store.client.search_runs([store.experiment], f"tags.mlflow.parentRunId = '{tuned['run_id']}'")
    named = {run.info.run_name: run for run in runs}
    assert len(named) == len(runs)
    assert {"DKT", "refit: DKT+KQN", "rnn=gru learning_rate=1e+30 seed=1"} < named.keys()
    winners = {name for name, run in named.items() if "kqn.winner" in run.data.tags}
    assert winners == {f"winner: {best} seed={seed}" for seed in (0, 1)}
    assert {named[name].data.metrics["mean_valid_auc"] for name in winners} == {tuned["valid_auc"]}
    refit = named[f"refit: {best} seed=0"]
    assert refit.info.end_time - refit.info.start_time >= 1000 * refit.data.metrics["seconds"] - 2
    assert {each.dataset.name for run in runs for each in run.inputs.dataset_inputs} == {"log.csv"}

    model = store.client.get_logged_model(tuned["model"].removeprefix("models:/"))
    assert model.name == f"kqn-{tuned['name']}"
    assert json.loads(model.tags["mlflow.modelVersions"]) == [{"name": "kqn", "version": 1}]
    measured = {point.key: (point.value, point.dataset_name) for point in model.metrics}
    assert measured["valid_auc"] == (tuned["valid_auc"], "log.csv")
    assert measured["test_auc"] == (tuned["test_auc"], "test.csv")


def test_reports_compare_the_best_trials(tuned):
    result = cli(
        "report",
        "--model=models:/kqn@champion",
        "--tune-run",
        tuned["run_id"],
        "--out=report",
        "--permutations=99",
    )
    assert len({(test["a"], test["b"]) for test in result["mantel"]}) == 3
    assert "report/report.html" in [
        file.path for file in Store().client.list_artifacts(tuned["run_id"], "report")
    ]
    assert "No model" in refusal("evaluate", "x.csv", "--model=models:/kqn@nobody")
    assert "No run" in refusal("report", "--tune-run=nothing", "--out=other")


def test_the_logged_model_is_served(tuned, log):
    import mlflow

    store, model, port = Store(), kqn_dist.load(tuned["model"]), free_port()
    rows = log.head(60).reverse()
    folder = store.client.get_logged_model(tuned["model"].removeprefix("models:/")).artifact_location
    loaded = mlflow.pyfunc.load_model(folder)
    assert set(loaded.input_example["student_id"]) == {"example"}
    assert_close(pl.from_pandas(loaded.predict(rows.to_pandas())), model.mastery(rows))
    command = [
        sys.executable,
        *f"-m mlflow models serve -m models:/kqn@champion --env-manager=local -p {port}".split(),
    ]
    env = {"MLFLOW_TRACKING_URI": store.uri, "PATH": f"{Path(KQN).parent}:{os.environ['PATH']}"}
    with Service(command, "serve", env, ready=lambda: answers(f"http://127.0.0.1:{port}/ping") == 200):
        body = {"dataframe_records": rows.to_dicts(), "params": {"output": "predictions"}}
        served = requests.post(f"http://127.0.0.1:{port}/invocations", json=body).json()["predictions"]
    assert [row["probability"] for row in served] == pytest.approx(
        model.predict(rows)["probability"], abs=1e-5
    )


def look_around(address, tuned, night):
    """The pages that a newcomer opens, each with what it must say."""
    from playwright.sync_api import sync_playwright

    search, model = f"runs/{tuned['run_id']}", tuned["model"].removeprefix("models:/")
    pages = {
        search: ["winner: rnn=", "Winner:", "log.csv ("],
        f"models/{model}": [f"kqn-{tuned['name']}", "v1", "Metrics (8)"],
        f"{search}/artifacts/skill_vectors.csv": ["Previewing the first 12 rows"],
        f"runs/{night}": ["test.csv, kqn v1"],
    }
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        page.set_default_timeout(90_000)
        for path, texts in pages.items():
            page.goto(f"{address}/#/experiments/{Store().experiment}/{path}")
            for text in texts:
                page.get_by_text(text).first.wait_for(state="attached")
        link = page.get_by_role("link", name="kqn v1", exact=True).last.get_attribute("href")
        page.goto(f"{address}/{link}")
        page.get_by_text(f"{tuned['test_auc']:.4f}").first.wait_for(state="attached")


@pytest.mark.services
def test_the_ui_serves_the_store_on_loopback(tuned, searched):
    port = free_port()
    night = cli("score", searched.folder / "test.csv", "--model=models:/kqn/1", "--out=out")["run_id"]
    inputs = Store().client.get_run(night).inputs
    assert [f"models:/{model.model_id}" for model in inputs.model_inputs] == [tuned["model"]]
    with Service(
        [KQN, "ui", f"--port={port}"], "ui", ready=lambda: answers(f"http://127.0.0.1:{port}/health") == 200
    ) as ui:
        assert (
            tuned["name"]
            in requests.get(f"http://127.0.0.1:{port}/api/2.0/mlflow/runs/get?run_id={tuned['run_id']}").text
        )
        look_around(f"http://127.0.0.1:{port}", tuned, night)
        processes = ui.tree()
        assert listeners(processes) == {("127.0.0.1", port)}
        assert "in use" in refusal("ui", f"--port={port}")
        ui.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not alive(processes))


def test_promote_and_register_act_on_a_finished_search(tuned, searched, models, monkeypatch):
    from kqn_dist.tracking.models import publish

    store = Store()
    publish(store, store.run("rival", "rival", {}), kqn_dist.load(models["gru"]).saved, "kqn", True)
    monkeypatch.chdir(searched.folder)
    monkeypatch.setattr("kqn_dist.cluster.session.connect", None)  # it needs no cluster
    result = cli(*searched.command, "--resume", "--promote")
    assert result["registered"] == {"name": "kqn", "version": 1, "champion": True}
    assert cli(*searched.command, "--resume", "--register=other")["registered"]["name"] == "other"
    digests = {kqn_dist.load(f"models:/{name}@champion").saved.digest for name in ("kqn", "other")}
    assert digests == {kqn_dist.load(tuned["model"]).saved.digest}


def test_two_workers_equal_one_and_nothing_leaves_the_machine(store, tmp_path):
    require_loopback_only()
    # One student outweighs the rest of their batch, and with batches of one a worker has nobody.
    simulate = partial(simulation.simulate, skills=12, concepts=3, questions=24, forgetting=1)
    long = simulate(1, mean_length=900, skew=0, first_student=998)
    pl.concat([*simulate(99, mean_length=30), *long]).write_csv("log.csv")
    settings = {"rnn_hidden": 16, "dim": 8, "mlp_hidden": 8, "epochs": 2, "learning_rate": 0.002}
    options = [*(f"--set={k}={v}" for k, v in settings.items()), "--set=batch_size=1,13", "--workers=2"]
    process = subprocess.Popen(
        [*tracing.traced(tmp_path / "trace"), KQN, "tune", "log.csv", *options, "--json"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    addresses, most = set(), 0
    while process.poll() is None:
        addresses |= listeners([psutil.Process(process.pid), *family(process)])
        most = max(most, len(titled(family(process), "ray::RayTrainWorker")))
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.3)
    result = finish(process)
    assert most >= 2
    assert {ip for ip, _ in addresses} - {"::1"} == {"127.0.0.1"}
    assert {"127.0.0.1"} <= tracing.destinations(tmp_path / "trace") <= tracing.OWN
    questions = pl.read_csv(store.client.download_artifacts(result["run_id"], "questions.csv", str(tmp_path)))
    assert (len(questions), questions.columns) == (24, ["item_id", "skill_ids", "difficulty", "responses"])
    for row in result["leaderboard"]:
        alone = kqn_dist.fit("log.csv", **settings, batch_size=row["settings"]["batch_size"])
        together = kqn_dist.load(f"runs:/{child_run(store, row['trial'])}/kqn")
        assert row["valid_auc"] == pytest.approx(alone.valid_auc, abs=1e-4)
        torch.testing.assert_close(
            together.saved.network.state_dict(), alone.saved.network.state_dict(), atol=2e-4, rtol=0
        )


def test_the_trace_shows_where_a_descendant_sends(tmp_path):
    """The control of the test above, with other loopback addresses standing for the outside."""
    with socket.create_server(("127.0.0.2", 0)) as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.3", 0))
        code = f"import socket as s; s.create_connection({tcp.getsockname()}); "
        code += f"s.socket(type=s.SOCK_DGRAM).sendto(b'x', {udp.getsockname()})"
        in_background = ["sh", "-c", 'setsid "$@" &', "sh", sys.executable, "-c", code]
        subprocess.run([*tracing.traced(tmp_path / "trace"), *in_background], check=True)
    assert tracing.destinations(tmp_path / "trace") - tracing.OWN == {"127.0.0.2", "127.0.0.3"}


def child_run(store, name):
    return store.client.search_runs([store.experiment], f"tags.kqn.trial = '{name}'")[0].info.run_id


def test_plain_tune_registers_the_winner_trained_on_all_students(store, log, log_file, tmp_path, request):
    result = run("tune", log_file, "--cpus-per-worker=1")
    board = result["leaderboard"]
    assert sorted(row["settings"]["learning_rate"] for row in board) == [0.007, 0.014]
    assert result["valid"]["auc"] == pytest.approx(max(row["valid_auc"] for row in board), abs=1e-5)
    data, settings = (
        TrainingData.of(read(log)),
        Settings.of(result["best"] | {"epochs": result["best_epoch"]}),
    )
    refit = replace(data.trial(Location.of(tmp_path / "refit"), settings), train=data.everyone, valid=None)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    expected = conclude(data, None, refit, threads=1).model.network.state_dict()
    torch.testing.assert_close(kqn_dist.load(result["model"]).saved.network.state_dict(), expected)


def test_asha_stops_poor_trials_of_a_demo_that_registers_apart(store):
    rates = "--set=learning_rate=0.02,1e-4,1e-5,1e-6,1e-7,1e-8,0.01"
    result = run("tune", *SMALL, rates, "--set=epochs=6", "--set=weight_decay=0", "--asha")
    stopped = [row for row in result["leaderboard"] if row["status"] == "stopped"]
    assert stopped
    assert all(row["epochs"] < 6 for row in stopped)
    assert result["best"]["learning_rate"] >= 0.01
    assert [model.name for model in store.client.search_registered_models()] == ["kqn-demo"]


def has_checkpoint_since(home, moment):
    return any(
        file.stat().st_mtime > moment for file in home.glob("searches/*/trials/*/checkpoint.safetensors")
    )


def test_ctrl_c_and_sigterm_leave_no_process_and_the_search_resumes(store, home):
    multi_skill_log(400, 30).write_csv("coin.csv")
    multi_skill_log(400, 30, seed=1).write_csv("test.csv")
    arguments = [
        "tune",
        "coin.csv",
        "--test=test.csv",
        *SMALL,
        "--set=epochs=25",
        "--set=patience=0",
        "--checkpoint-seconds=0",
    ]
    for number, (send, sent) in enumerate([(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)]):
        process = start(
            *arguments,
            *["--resume"] * number,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        wait_until(partial(has_checkpoint_since, home, time.time()))
        processes = family(process)
        send(process.pid, sent)
        _, stderr = process.communicate(timeout=60)
        assert (process.returncode, stderr.splitlines()[-1]) == (130, "Interrupted.")
        assert len(processes) > 3
        wait_until(lambda processes=processes: not alive(processes), 3)
        assert "RUNNING" not in [found.info.status for found in store.client.search_runs([store.experiment])]
    result = run(*arguments, "--resume")
    assert len(list(home.glob("searches/*"))) == 1
    assert result["test_auc"] == pytest.approx(0.5, abs=0.02)  # attempts spread over rows do not leak


def test_too_many_workers_are_refused(store, log_file):
    process = start("tune", log_file, "--workers=9999")
    stdout, stderr = process.communicate(timeout=90)
    assert "can hold" in checked_refusal(process.returncode, stdout, stderr)


def test_scoring_on_ray_equals_in_process_and_survives_kills(store, models, model):
    log = pl.concat(simulation.simulate(45_000, 12, concepts=3, mean_length=100))
    log.write_parquet("log.parquet")
    count = shards.shard_count(len(log))
    cli("prepare", "log.parquet", "--out=dataset")
    arguments = ["score", "dataset", "--model", models["lstm"], "--out=out", "--address=local", "--json"]

    def receipts():
        return len(list(Path("out").glob(".work/*/scratch/*.json")))

    process = start(*arguments)
    wait_until(receipts)
    processes = family(process)
    process.kill()
    wait_until(lambda: not alive(processes))
    done = receipts()
    assert 0 < done < count
    assert not Path("out/mastery").exists()
    process = start(*arguments)
    wait_until(lambda: titled(family(process), "ray::Map"))[0].kill()
    assert finish(process)["resumed_shards"] == done
    assert table("out", "states")["student_id"].is_unique().all()
    assert_close(table("out", "mastery"), model.mastery("dataset"))
