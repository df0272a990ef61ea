"""Preparing logs, against release 0.1.0, pandas and a bare Polars scan."""

import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.measuring import ROOT, Bench, Usage, in_process, kqn, python, show
from kqn_dist.data import simulation

COLUMNS = ["rows", "seconds", "GB", "0.1.0, seconds", "GB", "× its speed"]
READ_LOG = """
import sys, timeit
from kqn_dist.data.preparing import ReadOptions, read_log
print(1000 * min(timeit.repeat(lambda: read_log(sys.argv[1], ReadOptions()), number=1, repeat=10)))
"""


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


def history(**options: int) -> Iterator[pl.DataFrame]:
    """About 10 million responses, student by student."""
    return simulation.simulate(200_000, 300, seed=1, **options)


def sorted_log(path: Path) -> None:
    pl.concat(history()).write_csv(path)


def events() -> pl.DataFrame:
    """Answers to 20,000 items as an app logs them: by time, in milliseconds."""
    log = pl.concat(history(questions=20_000))
    milliseconds = 1000 * pl.col("timestamp") + np.random.default_rng(0).integers(1000, size=len(log))
    return log.with_columns(timestamp=milliseconds).sort("timestamp", maintain_order=True)


def export(path: Path) -> None:
    """As a database exports them: long ids, ISO times, quotes, and columns that are not needed."""
    events().with_columns(
        student_id=pl.col("student_id").str.pad_start(16, "0").str.encode("hex"),
        timestamp=pl.from_epoch("timestamp", "ms"),
        seconds=pl.col("timestamp") % 97,
        device=pl.lit("tablet, shared"),
    ).write_csv(path, quote_style="non_numeric")


def several_skills(path: Path) -> None:
    """A third of the items have a second skill, in the same cell."""
    item = pl.col("item_id").str.strip_prefix("q").cast(pl.Int32)
    both = pl.format("{}+k{}", "skill_id", item % 7 + 301)
    events().with_columns(skill_id=pl.when(item % 3 == 0).then(both).otherwise("skill_id")).write_csv(path)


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


def small_files(folder: Path, students: int) -> None:
    folder.mkdir()
    for chunk in simulation.simulate(students, mean_length=20):
        for (student,), rows in chunk.group_by("student_id"):
            rows.write_csv(folder / f"{student}.csv")


def beside_baseline(bench: Bench, out: str, *arguments: object, repeats: int = 1) -> tuple[Usage, Usage]:
    """The best `prepare` of this code and of 0.1.0, which take turns."""
    sources = {ROOT: bench.work / out, bench.baseline: bench.work / f"{out}-0.1.0"}
    runs = []
    for _ in range(repeats):
        for source, folder in sources.items():
            shutil.rmtree(folder, ignore_errors=True)
            os.sync()  # or this run would wait for the writes of the one before
            runs.append(kqn("prepare", *arguments, "--out", folder, source=source))
    ours, old = (min(runs[first::2], key=lambda usage: usage.seconds) for first in (0, 1))
    assert ours.result["responses"] == old.result["responses"]
    return ours, old


def compile_readers(bench: Bench) -> None:
    """So that numba's first compilation is not timed."""
    beside_baseline(bench, "shape", bench.made("unsorted-1000.csv", lambda path: unsorted_log(path, 1000)))


def prepare(bench: Bench) -> None:
    compile_readers(bench)
    rows = []
    for students in (100_000, 1_000_000):
        file = bench.made(f"unsorted-{students}.csv", lambda path, n=students: unsorted_log(path, n))
        scan = min(in_process(bare_scan, file).result for _ in range(2))
        ours, old = beside_baseline(bench, "unsorted", file, repeats=3)
        count, seconds = ours.result["responses"], ours.seconds
        if not rows:
            pandas = in_process(with_pandas, file).result / count
        ratios = [old.seconds / seconds, seconds / scan, pandas * count / seconds]
        rows.append([count, seconds, ours.total_gb, old.seconds, old.total_gb, *ratios])
    show(
        "`prepare` on an unsorted CSV",
        [*COLUMNS, "× a bare Polars scan's time", "× pandas' speed"],
        rows,
    )


def shapes(bench: Bench) -> None:
    compile_readers(bench)
    logs = {
        "sorted by student": [bench.made("sorted.csv", sorted_log)],
        "items, milliseconds": [bench.made("events.csv", lambda path: events().write_csv(path))],
        "the same in Parquet": [bench.made("events.parquet", lambda path: events().write_parquet(path))],
        "items, ISO times, long ids, quotes": [bench.made("export.csv", export)],
        "items, several skills": [bench.made("several-skills.csv", several_skills), "--skill-separator=+"],
        "1,000 files": [bench.made("files-1000", lambda path: small_files(path, 1000))],
        "10,000 files": [bench.made("files-10000", lambda path: small_files(path, 10_000))],
    }
    rows = []
    for name, arguments in logs.items():
        ours, old = beside_baseline(bench, "shape", *arguments)
        figures = [ours.seconds, ours.total_gb, old.seconds, old.total_gb, old.seconds / ours.seconds]
        rows.append([name, ours.result["responses"], *figures])
    show("`prepare` on other logs", ["", *COLUMNS], rows)

    rows = []
    for name, file in {
        "a class of 30": bench.simulated("class-of-30.csv", "--students=30", "--questions=500"),
        "ASSIST2009 with questions": bench.questions("assist2009"),
    }.items():
        ours, old = (python("-c", READ_LOG, file, source=source).result for source in (ROOT, bench.baseline))
        rows.append([name, ours, old, old / ours])
    show("Reading a small log in Python, after the first time", ["", "ms", "0.1.0, ms", "× its speed"], rows)


def extremes(bench: Bench) -> None:
    """Run `prepare` first."""
    runs = {
        "`prepare`, 100,000 files": kqn(
            "prepare",
            bench.made("small-files", lambda path: small_files(path, 100_000)),
            "--out",
            bench.work / "small",
            "--overwrite",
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
