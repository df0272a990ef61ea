"""Every command, whole, on a small and a large input; the served model; and Mantel's test."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import psutil
import requests
from scipy.spatial.distance import pdist, squareform

import kqn_dist
from benchmarks.measuring import KQN, Bench, best_time, in_process, kqn, measured, show
from benchmarks.speed import untrained
from kqn_dist.storage import Location

MODEL = "--model=models:/kqn@champion"


def fit(file: str) -> None:
    kqn_dist.fit(file, epochs=2)


def commands(bench: Bench) -> None:
    out, rows = bench.work / "out", []
    default = kqn(
        "tune", bench.paper("ASSIST2009"), "--test", bench.paper("ASSIST2009", "test"), "--register=assist"
    )
    rows.append(
        [
            f"`tune` on ASSIST2009, by default (test AUC {100 * default.result['test_auc']:.2f})",
            default.seconds,
            default.total_gb,
            None,
            None,
        ]
    )
    small, large = out / "small.csv", out / "large.csv"
    steps = {
        "`simulate`": lambda file: kqn(
            "simulate",
            "--students",
            30 if file == small else 100_000,
            "--skills=110",
            "--out",
            file,
            "--overwrite",
        ),
        "`prepare`": lambda file: kqn("prepare", file, "--out", out / "dataset", "--overwrite"),
        "`tune`, one point for 2 epochs": lambda file: kqn(
            "tune", file, "--set=rnn=gru", "--set=epochs=2", "--promote"
        ),
        "`kqn_dist.fit`, 2 epochs": lambda file: in_process(fit, file),
        "`score`": lambda file: kqn("score", file, MODEL, "--out", out / "scores", "--overwrite"),
        "`evaluate`": lambda file: kqn("evaluate", file, MODEL),
        "`trace`": lambda file: kqn("trace", file, MODEL, "--student=s1", "--out", out / "trace.png"),
    }
    for name, step in steps.items():
        rows.append(
            [
                name,
                *(value for usage in map(step, (small, large)) for value in (usage.seconds, usage.total_gb)),
            ]
        )
    for name, usage in {
        "`--help`": measured("sh", "-c", f'"{KQN}" --help >/dev/null'),
        "importing torch and MLflow, for comparison": measured(sys.executable, "-c", "import torch, mlflow"),
    }.items():
        rows.append([name, usage.seconds, usage.total_gb, None, None])
    show("Whole commands", ["", "30 students, s", "GB", "100,000 students, s", "GB"], rows)
    _served(pl.read_csv(large))


def _served(log: pl.DataFrame, port: int = 20099) -> None:
    from kqn_dist.tracking.store import Store

    command = [
        sys.executable,
        "-m",
        "mlflow",
        "models",
        "serve",
        "-m",
        "models:/kqn@champion",
        "--env-manager=local",
        f"--port={port}",
    ]
    env = os.environ | {
        "MLFLOW_TRACKING_URI": Store().uri,
        "PATH": f"{Path(KQN).parent}:{os.environ['PATH']}",
    }
    server, url = (
        psutil.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL),
        f"http://127.0.0.1:{port}",
    )
    try:
        for _ in range(120):
            time.sleep(0.5)
            with suppress(requests.ConnectionError):
                requests.get(f"{url}/ping")
                break
        rows = []
        for students in (1, 1000):
            some = log.filter(pl.col("student_id").rle_id() < students)
            body = {"dataframe_split": {"columns": some.columns, "data": some.rows()}}
            post = partial(requests.post, f"{url}/invocations", json=body)
            post().raise_for_status()
            rows.append([students, len(some), 1000 * best_time(post)])
    finally:
        for process in (*server.children(recursive=True), server):
            process.kill()
    show("`mlflow models serve`: mastery of all skills", ["students", "responses", "ms"], rows)


def distance_matrices(size: int) -> list[np.ndarray]:
    return [squareform(pdist(np.random.default_rng(seed).random((size, 8)))) for seed in (0, 1)]


def large_mantel(size: str) -> None:
    kqn_dist.mantel(*distance_matrices(int(size)))


def save_untrained(skills: int, size: int, folder: Path) -> None:
    untrained(skills, "gru", size)[2].save(Location.of(folder))


def mantel(bench: Bench) -> None:
    from skbio.stats.distance import DistanceMatrix
    from skbio.stats.distance import mantel as their_mantel

    a, b = distance_matrices(1223)
    theirs = best_time(lambda: their_mantel(DistanceMatrix(a), DistanceMatrix(b), permutations=999))
    ours = best_time(lambda: kqn_dist.mantel(a, b))
    show(
        "Mantel's test, 1,223 skills, 999 permutations",
        ["ours, s", "scikit-bio, s", "ratio"],
        [[ours, theirs, theirs / ours]],
    )


def reports(bench: Bench) -> None:
    usage = in_process(large_mantel, 10_000)
    rows = [["`kqn_dist.mantel`, 10,000 skills (the two matrices are 1.6 GB)", usage.seconds, usage.total_gb]]
    for skills, permutations in ((50, 999), (1223, 999), (10_000, 99)):
        first, second = (
            bench.made(f"skills{skills}-{size}", partial(save_untrained, skills, size)) for size in (64, 32)
        )
        usage = kqn(
            "report",
            "--model",
            first,
            "--compare",
            second,
            "--min-responses=0",
            "--permutations",
            permutations,
            "--out",
            bench.work / "report",
            "--overwrite",
        )
        rows.append(
            [
                f"`report --compare`, {skills:,} skills, {permutations} permutations",
                usage.seconds,
                usage.total_gb,
            ]
        )
    show("Reports", ["", "seconds", "GB"], rows)
