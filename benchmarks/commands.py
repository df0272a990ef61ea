"""Every command and Python function, whole, on a small and a large input."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import polars as pl

import kqn_dist
from benchmarks import serving
from benchmarks.measuring import KQN, ROOT, Bench, Usage, best_time, in_process, kqn, measured, show

STUDENTS = (30, 20_000)


def fit(file: str) -> None:
    kqn_dist.fit(file, epochs=1)


def ask(model: str, file: str) -> None:
    loaded = kqn_dist.load(model)
    loaded.predict(file), loaded.mastery(file), loaded.evaluate(file)


def commands(bench: Bench) -> None:
    with tempfile.TemporaryDirectory(dir=bench.work) as scratch:
        small, large = (dict(_session(Path(scratch) / f"{count}", count)) for count in STUDENTS)
        show(
            "Whole commands and programs",
            ["", *(title for count in STUDENTS for title in (f"{count:,} students, s", "GB"))],
            (
                [name, one.seconds, one.total_gb, large[name].seconds, large[name].total_gb]
                for name, one in small.items()
            ),
        )
        name = f"kqn-{STUDENTS[-1]}"
        others = {
            "`models list`": kqn("models", "list", "--name", name),
            "`models promote`": kqn("models", "promote", 1, "--name", name),
            "`--help`": measured("sh", "-c", f'"{KQN}" --help >/dev/null'),
            "importing torch and MLflow": measured(sys.executable, "-c", "import torch, mlflow"),
        }
        rows = [[title, usage.seconds, usage.total_gb] for title, usage in others.items()]
        show("Other commands", ["", "seconds", "GB"], [*rows, ["`ui`, until it answers", *serving.ui()]])
        serving.requests_to(f"models:/{name}@champion", pl.read_csv(f"{scratch}/{STUDENTS[-1]}/log.csv"))


def _session(folder: Path, students: int) -> Iterator[tuple[str, Usage]]:
    """Each command in the order of use, on a simulated log with questions and breaks."""
    folder.mkdir()
    log, scores, name = folder / "log.csv", folder / "scores", f"kqn-{students}"
    subject = ["--skills=110", "--questions=2000", "--forgetting=1"]
    yield "`simulate`", kqn("simulate", "--students", students, *subject, "--out", log)
    yield "`prepare`", kqn("prepare", log, "--out", folder / "dataset")

    rows = pl.read_csv(log, columns=["student_id", "timestamp"])
    since, classes = int(rows["timestamp"].quantile(0.9)), folder / "classes.csv"
    rows.select(pl.col("student_id").unique()).with_columns(group_id=pl.int_range(pl.len()) // 30).write_csv(
        classes
    )
    tune = ["tune", log, "--set=rnn=gru", "--set=epochs=1", f"--test-since={since}", f"--register={name}"]
    first, second = f"models:/{name}/1", f"models:/{name}/2"
    yield "`tune --test-since`, one point for an epoch", kqn(*tune)
    yield "that with `--promote-if-better`", kqn(*tune, "--set=seed=1", "--promote-if-better")

    yield "`score`", kqn("score", log, "--model", first, "--out", folder / "plain")
    extras = ["--recommend=3", "--recommend-items=3", "--groups", classes, "--out", scores]
    yield "that with recommendations and groups", kqn("score", log, "--model", first, *extras)
    yield "`evaluate`", kqn("evaluate", log, "--model", first)
    comparing = ["--model", second, "--against", first, f"--since={since}"]
    yield "that with `--against` and `--since`", kqn("evaluate", log, *comparing)
    yield "`trace`", kqn("trace", log, "--model", first, "--student=s1", "--out", folder / "trace.png")
    yield "`report`", kqn("report", "--model", first, "--min-responses=1", "--out", folder / "report")
    folds = ["--folds=2", "--set=epochs=1", "--out", folder / "folds"]
    yield "`cross-validate`, 2 folds for an epoch", kqn("cross-validate", log, *folds)
    yield "`forget`", kqn("forget", scores, "--student=s1")
    yield "Python: `fit`, an epoch", in_process(fit, log)
    yield "Python: `load`, `predict`, `mastery` and `evaluate`", in_process(ask, first, log)


def plain_tune(bench: Bench) -> None:
    """The better of two runs, each with no dataset cache and no MLflow store, but with its kernels compiled.

    Memory is not watched here: trials fill the cores, so that would take time from them.
    """

    def tune(source: Path, *options: str) -> tuple[float, dict[str, Any]]:
        data = [bench.questions("assist2009"), "--test", bench.questions("assist2009", "test")]
        command = [sys.executable, "-m", "kqn_dist", "tune", *data, *options, "--json"]
        with tempfile.TemporaryDirectory(dir=bench.work) as home:
            env, started = (
                os.environ | {"PYTHONPATH": str(source), "KQN_DIST_HOME": home},
                time.perf_counter(),
            )
            done = subprocess.run(command, cwd=source, env=env, check=True, capture_output=True)
            return time.perf_counter() - started, json.loads(done.stdout)

    def compile_baseline(mark: Path) -> None:
        tune(bench.baseline, "--set=epochs=1")
        mark.touch()

    bench.made(f"{bench.baseline.name}/compiled-for-tune", compile_baseline)
    tune(ROOT, "--set=epochs=1")
    turns = zip(*([tune(bench.baseline), tune(ROOT)] for _ in range(2)), strict=True)
    runs = dict(zip(("0.1.0", "this release"), (min(side, key=itemgetter(0)) for side in turns), strict=True))
    show(
        "Plain `tune` on the raw assist2009 file",
        ["", "seconds", "of 0.1.0's time", "trials", "validation AUC", "test AUC"],
        (
            [name, seconds, seconds / runs["0.1.0"][0], result["trials"]]
            + [f"{100 * result[key]:.2f}" for key in ("valid_auc", "test_auc")]
            for name, (seconds, result) in runs.items()
        ),
    )


def models(bench: Bench) -> None:
    from benchmarks.speed import untrained  # the programs that `commands` times import this module

    def save(model: kqn_dist.Model) -> None:
        model.save(tempfile.mkdtemp(dir=scratch))

    rows = []
    for skills in (110, 20_000):
        with tempfile.TemporaryDirectory(dir=bench.work) as scratch:
            model = kqn_dist.Model(untrained(skills, "lstm", 128)[2])
            model.save(f"{scratch}/model")
            calls = (
                partial(save, model),
                partial(kqn_dist.load, f"{scratch}/model"),
                model.skill_vectors,
                lambda model=model: kqn_dist.Model(model.saved).student(),
            )
            rows.append([skills, *(1000 * best_time(call) for call in calls)])
    show(
        "Milliseconds for a model (LSTM 128)",
        ["skills", "`save`", "`load`", "`skill_vectors`", "the first `student`"],
        rows,
    )
