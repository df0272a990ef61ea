"""Every command and Python function, whole, on a small and a large input."""

import itertools
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import polars as pl

import kqn_dist
from benchmarks import serving
from benchmarks.measuring import KQN, Bench, Usage, best_time, in_process, kqn, measured, show

CHAMPION = "models:/kqn@champion"


def fit(file: str) -> None:
    kqn_dist.fit(file, epochs=2)


def ask(method: str, file: str) -> None:
    getattr(kqn_dist.load(CHAMPION), method)(file)


def commands(bench: Bench) -> None:
    out, model = bench.work / "out", f"--model={CHAMPION}"
    small, large = out / "small.csv", out / "large.csv"
    students = {small: 30, large: 100_000}
    steps: dict[str, Callable[[Path], Usage]] = {
        "`simulate`": lambda file: kqn(
            "simulate", "--students", students[file], "--skills=110", "--out", file, "--overwrite"
        ),
        "`prepare`": lambda file: kqn("prepare", file, "--out", out / "dataset", "--overwrite"),
        "`tune`, one point for 2 epochs": lambda file: kqn(
            "tune", file, "--set=rnn=gru", "--set=epochs=2", "--promote"
        ),
        "`score`": lambda file: kqn("score", file, model, "--out", out / "scores", "--overwrite"),
        "`evaluate`": lambda file: kqn("evaluate", file, model),
        "`trace`": lambda file: kqn("trace", file, model, "--student=s1", "--out", out / "trace.png"),
        "Python: `fit`, 2 epochs": partial(in_process, fit),
    }
    steps |= {
        f"Python: `load` and `{name}`": partial(in_process, ask, name)
        for name in ("predict", "mastery", "evaluate")
    }
    rows = [
        [name, *itertools.chain(*((usage.seconds, usage.total_gb) for usage in map(step, students)))]
        for name, step in steps.items()
    ]
    show("Whole commands and programs", ["", "30 students, s", "GB", "100,000 students, s", "GB"], rows)

    train, test = bench.paper("ASSIST2009"), bench.paper("ASSIST2009", "test")
    default = kqn("tune", train, "--test", test, "--register=assist")
    others = {
        f"`tune` on ASSIST2009, by default (test AUC {100 * default.result['test_auc']:.2f})": default,
        "`--help`": measured("sh", "-c", f'"{KQN}" --help >/dev/null'),
        "importing torch and MLflow, for comparison": measured(sys.executable, "-c", "import torch, mlflow"),
    }
    rows = [[name, usage.seconds, usage.total_gb] for name, usage in others.items()]
    show("Other commands", ["", "seconds", "GB"], [*rows, ["`ui`, until it answers", *serving.ui()]])
    serving.requests_to(CHAMPION, pl.read_csv(large))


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
