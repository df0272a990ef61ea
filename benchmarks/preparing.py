"""Preparing large logs, against pandas and a bare Polars scan."""

import time
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.measuring import Bench, in_process, kqn, show
from kqn_dist.data import simulation


def unsorted_log(path: Path, students: int) -> None:
    """About 100 responses a student, in random order."""
    log = pl.concat(
        chunk.cast({"skill_id": pl.Categorical})
        for chunk in simulation.simulate(students, 110, mean_length=100)
    )
    order, aside = np.random.default_rng(0).permutation(len(log)), path.with_suffix(".part")
    log = log.rechunk()
    with open(aside, "wb") as file:
        for first in range(0, len(log), 2**22):
            log[order[first : first + 2**22]].write_csv(file, include_header=first == 0)
    aside.rename(path)


def with_pandas(file: str) -> float:
    import pandas as pd

    started = time.perf_counter()
    log = pd.read_csv(file).sort_values(["student_id", "timestamp"], kind="stable")
    histories = [
        (student, rows["skill_id"].tolist(), rows["correct"].tolist())
        for student, rows in log.groupby("student_id")
    ]
    assert histories
    return time.perf_counter() - started


def bare_scan(file: str) -> float:
    started = time.perf_counter()
    for _ in pl.scan_csv(file).collect_batches():
        pass
    return time.perf_counter() - started


def one_epoch(dataset: str) -> None:
    import kqn_dist

    kqn_dist.fit(dataset, rnn_hidden=32, epochs=1)


def long_history(responses: str) -> None:
    import kqn_dist

    log = pl.concat(
        [
            *simulation.simulate(1, mean_length=int(responses), skew=0),
            *simulation.simulate(100, first_student=2),
        ]
    )
    kqn_dist.fit(log, rnn="lstm", rnn_hidden=128, epochs=1).predict(log)


def small_files(folder: Path) -> None:
    folder.mkdir()
    for chunk in simulation.simulate(100_000, mean_length=20):
        for (student,), rows in chunk.group_by("student_id"):
            rows.write_csv(folder / f"{student}.csv")


def prepare(bench: Bench) -> None:
    rows = []
    for students in (100_000, 1_000_000):
        file = bench.made(f"unsorted-{students}.csv", lambda path, n=students: unsorted_log(path, n))
        scan = min(in_process(bare_scan, file).result for _ in range(2))
        ours = kqn("prepare", file, "--out", bench.work / "unsorted", "--overwrite")
        count = ours.result["responses"]
        if not rows:
            pandas = in_process(with_pandas, file).result / count
        rows.append([count, ours.seconds, ours.total_gb, ours.seconds / scan, pandas * count / ours.seconds])
    show(
        "`prepare` on an unsorted CSV",
        ["rows", "seconds", "GB", "× a bare Polars scan's time", "× pandas' speed"],
        rows,
    )


def extremes(bench: Bench) -> None:
    """Run `prepare` first."""
    runs = {
        "`prepare`, 100,000 files": kqn(
            "prepare", bench.made("small-files", small_files), "--out", bench.work / "small", "--overwrite"
        ),
        "`fit`, an epoch on the 100 million rows (GRU 32)": in_process(one_epoch, bench.work / "unsorted"),
        "`fit` and `predict` with a history of a million responses (LSTM 128)": in_process(
            long_history, 10**6
        ),
    }
    show(
        "Extreme inputs",
        ["", "seconds", "GB"],
        ([name, usage.seconds, usage.total_gb] for name, usage in runs.items()),
    )
