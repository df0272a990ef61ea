"""Whole searches on ASSIST2009: Ray's overhead, ASHA, and two workers."""

import os
import statistics
import subprocess

from benchmarks.measuring import KQN, Bench, kqn, show
from kqn_dist.storage.locations import home

_GRID = ("recipe=paper", "rnn=lstm,gru", "rnn_hidden=32", "dim=32,64", "learning_rate=0.001,0.003,0.01")


def grid(bench: Bench) -> None:
    def row(name: str, *options: str) -> list[object]:
        data = [bench.paper("ASSIST2009"), "--test", bench.paper("ASSIST2009", "test")]
        usage = kqn("tune", *data, *(f"--set={axis}" for axis in (*_GRID, "epochs=20")), *options)
        training = sum(point["seconds"] for point in usage.result["leaderboard"])
        overhead = usage.seconds * len(os.sched_getaffinity(0)) / training
        aucs = [f"{100 * usage.result[key]:.2f}" for key in ("valid_auc", "test_auc")]
        return [name, usage.seconds, training, overhead, *aucs]

    show(
        "A grid of 12 points with the paper's recipe",
        ["", "whole command, s", "sum of trials, s", "over that sum per core", "validation AUC", "test AUC"],
        [row("20 epochs each", "--set=patience=0"), row("with `--asha`", "--asha")],
    )


def workers(bench: Bench) -> None:
    """Memory is not watched here: that would take time from the two workers, but not from the one."""
    settings = ("recipe=paper", "rnn=lstm", "rnn_hidden=128", "mlp_hidden=128", "dim=128", "epochs=8")
    curves = []
    for count in (1, 2):
        command = [KQN, "tune", bench.paper("ASSIST2009"), *(f"--set={text}" for text in settings)]
        command += ["--cpus-per-worker=1", f"--workers={count}", f"--name=workers-{count}"]
        subprocess.run(command, check=True, capture_output=True)
        outcome = (home() / f"searches/workers-{count}/trials/trial-001/outcome.json").read_json()
        curves.append([epoch["seconds"] for epoch in outcome["curve"]])
    rows = {
        "the median epoch": [statistics.median(curve) for curve in curves],
        "the first, which loads the kernels": [curve[0] for curve in curves],
    }
    show(
        "Seconds an epoch with a core a worker (LSTM 128, batch 128)",
        ["", "one worker", "two Ray Train workers", "ratio"],
        ([name, one, two, one / two] for name, (one, two) in rows.items()),
    )
