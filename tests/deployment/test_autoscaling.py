"""Every command on a cluster that starts with no worker, under Ray's real autoscaler."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import kqn_dist
from kqn_dist.data import shards
from tests.deployment.autoscaling import AutoscalingCluster
from tests.deployment.manifests import rendered
from tests.deployment.site import require_loopback_only
from tests.helpers import (
    SMALL,
    assert_close,
    assert_same_measures,
    checked_refusal,
    cli,
    finish,
    start,
    table,
    wait_until,
)

pytestmark = [pytest.mark.ray, pytest.mark.services]
CPUS, WITH_GPUS = {"cpu": 2}, {"cpu": 2, "gpu": 1}


@pytest.fixture(scope="module")
def cluster():
    require_loopback_only()
    with (
        tempfile.TemporaryDirectory(prefix="kqn", ignore_cleanup_errors=True) as folder,  # a short path
        AutoscalingCluster(Path(folder), CPUS) as cluster,
    ):
        yield cluster


def on(cluster, *arguments, **env):
    return start(*arguments, "--json", "--address", cluster.address, env=cluster.client_env | env)


def test_every_command_starts_from_no_workers(cluster, store, home, log_file):
    cli("prepare", log_file, "--out=dataset")  # so that no reading wakes the cluster first
    cluster.empty(CPUS)
    grid = [*SMALL, "--set=dim=6,7,8", "--set=epochs=30", "--set=patience=0", "--checkpoint-seconds=0"]
    tune = ["tune", "dataset", *grid, "--name=first", "--resume"]
    process, used = on(cluster, *tune), set()

    def has_trained_on_two_nodes():
        assert process.poll() is None, process.stderr.read()
        used.update(cluster.training())
        return len(used) == 2 and list(home.glob("searches/*/trials/*/*"))

    wait_until(has_trained_on_two_nodes, 300)
    process.terminate()
    assert (process.communicate(timeout=120)[1].splitlines()[-1], process.returncode) == ("Interrupted.", 130)

    cluster.empty(CPUS)
    shutil.rmtree(home / "searches/first/trials/trial-003", ignore_errors=True)  # in case it had time to end
    assert [row["epochs"] for row in finish(on(cluster, *tune))["leaderboard"]] == [30] * 3

    cluster.empty(CPUS)
    finish(on(cluster, "score", "dataset", "--model=models:/kqn@champion", "--out=scores"))
    assert_close(table("scores", "mastery"), kqn_dist.load("models:/kqn@champion").mastery("dataset"))

    cluster.empty(CPUS)
    report = finish(on(cluster, "report", "--model=models:/kqn@champion", "--out=report", "--permutations=9"))
    assert len(report["clusters"]) == 12


def test_the_gpu_overlay_puts_trials_on_gpu_nodes(cluster, store, log_file):
    cluster.empty(WITH_GPUS)
    options = rendered("gpu")["ConfigMap", "kqn-settings"]["data"]["KQN_TUNE_OPTIONS"].split()

    def placed():
        assert process.poll() is None, process.stderr.read()
        return cluster.training()

    process = on(cluster, "tune", log_file, *SMALL, "--set=dim=6,7", *options)
    try:
        nodes = wait_until(placed, 300)
    finally:
        process.terminate()  # the GPU is only claimed, so no trial can finish
        process.communicate()
    for raylet in nodes:
        assert any(word.startswith("--static_resource_list") and "GPU,1" in word for word in raylet.cmdline())


def test_what_no_node_can_meet_is_refused(cluster, store, home, log_file):
    cluster.empty(CPUS)
    process = on(cluster, "tune", log_file, "--workers=3", "--name=wide")
    stdout, stderr = process.communicate(timeout=120)
    assert "cannot grow to hold 3 workers of 1 CPU each" in checked_refusal(
        process.returncode, stdout, stderr
    )
    assert not (home / "searches/wide").exists()


CLAIMED_GPUS = """
import json, os, pathlib, time
from kqn_dist.__main__ import main
from kqn_dist.data import shards
from kqn_dist.workflows import spreading

folder = pathlib.Path("actors").absolute()

def on_claimed_gpu(work, job):
    # The card is only claimed, so the back end of GPUs runs on the CPU.
    import ray, torch
    from kqn_dist.data import shards
    from kqn_dist.ops import recurrence, reference
    from kqn_dist.workflows import spreading

    shards.SHARD_RESPONSES = 2048
    spreading._gpu, recurrence.backend_for = lambda _: torch.device("cpu"), lambda _: reference
    context, run = ray.get_runtime_context(), spreading._on_gpu(work, job)
    with open(folder / "starts", "a") as starts:
        print(json.dumps([os.getpid(), context.get_node_id(), context.get_assigned_resources()]), file=starts)
    while len((folder / "starts").read_text().splitlines()) < 2:  # or one might do all the shards
        time.sleep(0.1)

    def run_or_die(shard):
        if shard == 2 and not (folder / "died").exists():
            (folder / "died").touch()
            os._exit(1)
        return run(shard)

    return run_or_die

folder.mkdir(exist_ok=True)
spreading._on_gpu, shards.SHARD_RESPONSES = on_claimed_gpu, 2048
main()
"""


def test_scoring_on_a_pool_of_gpus(cluster, store, models, log_file, monkeypatch):
    def refused(*command):
        process = on(cluster, *command)
        stdout, stderr = process.communicate(timeout=120)
        return checked_refusal(process.returncode, stdout, stderr)

    def on_claimed_gpus(*command):
        command = [sys.executable, "-c", CLAIMED_GPUS, *command, "--json", "--address", cluster.address]
        return json.loads(subprocess.check_output(command, env=os.environ | cluster.client_env, timeout=150))

    monkeypatch.setattr(shards, "SHARD_RESPONSES", 2048)
    cli("prepare", log_file, "--out=dataset")
    options = ["dataset", f"--model={models['gru']}", "--gpus-per-worker=0.5"]
    cluster.empty(CPUS)
    assert "no node with 1 CPU and 0.5 GPU, and cannot start one" in refused("evaluate", *options)

    cluster.empty({"gpu": 2})
    on_claimed_gpus("score", *options, "--out=scores")
    assert_close(table("scores", "mastery"), kqn_dist.load(models["gru"]).mastery("dataset"))
    pids, nodes, given = zip(*map(json.loads, Path("actors/starts").read_text().splitlines()), strict=True)
    assert len(set(pids)) == len(pids) <= 3  # each loads the model once, for eight shards
    assert (len(set(nodes)), Path("actors/died").exists()) == (2, True)
    assert all(resources == {"CPU": 1, "GPU": 0.5} for resources in given)
    expected = kqn_dist.load(models["gru"]).evaluate("dataset")
    assert_same_measures(on_claimed_gpus("evaluate", *options), expected, 1e-4)
    if not torch.cuda.is_available():
        assert "A GPU worker cannot meet --gpus-per-worker" in refused("evaluate", *options)


ASKING = """
import json, os, sys
from unittest.mock import patch
from kqn_dist.cluster.session import connect

with connect(sys.argv[1]):
    import ray, threading
    from kqn_dist.cluster.placement import Capacity, live_nodes

    def ask(trials, workers=1, cpus=None, cuda=False):
        try:
            with patch("torch.backends.cuda.is_built", lambda: cuda):
                placement = Capacity.obtain(trials, workers, cpus, None).place(trials, live_nodes())
        except Exception as error:
            return [error.exit_status, str(error)]
        return [placement.at_once, placement.gpus]

    found = {}
    with patch.dict(os.environ, KQN_DIST_NODE_SECONDS="0"):
        found["no node comes"] = ask(1)
    found["too many cpus"] = ask(1, cpus=2)
    found["pairs"] = ask(5, workers=2)
    found["cuda build"] = ask(1, cuda=True)
    # Another job holds two of the three CPUs for a while.
    other = ray.util.placement_group([{"CPU": 1}] * 2)
    ray.get(other.ready())
    threading.Timer(4, ray.util.remove_placement_group, [other]).start()
    found["busy"] = ask(2, workers=3)
    print(json.dumps(found))
"""


def test_what_the_autoscaler_is_asked(cluster):
    cluster.empty(WITH_GPUS)
    output = subprocess.check_output(
        [sys.executable, "-c", ASKING, cluster.address], env=os.environ | cluster.client_env, timeout=200
    )
    found = next(json.loads(line) for line in output.splitlines() if line.startswith(b'{"no node'))
    status, message = found.pop("no node comes")
    assert (status, message.startswith("No node with 1 CPU free joined")) == (1, True)
    status, message = found.pop("too many cpus")
    assert (status, "cannot grow to hold 1 worker of 2 CPU" in message) == (2, True)
    assert found == {"pairs": [1, 0], "cuda build": [1, 1], "busy": [1, 0]}
