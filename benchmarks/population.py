"""`score`, `forget` and `Student`, from a class to a million students, beside release 0.1.0."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl

import kqn_dist
from benchmarks.measuring import ROOT, Bench, Usage, kqn, python, show
from kqn_dist.data import simulation
from kqn_dist.tracking.models import publish
from kqn_dist.tracking.store import Store

SKILLS, QUESTIONS = 110, 10_000
LATER = 2_100_000_000  # a time after every simulated answer
_DELTAS = 10  # enough nights for one to merge the layers

_UNTRAINED = """import sys
from benchmarks.speed import untrained
from kqn_dist.storage import Location
untrained(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]))[2].save(Location.of(sys.argv[4]))"""

_ANSWERS = """import sys, timeit, kqn_dist
model = kqn_dist.load(sys.argv[1])
student, more = model.student(), ("q7", 1_700_000_000) if hasattr(model, "items") else ()
for skill in model.skill_ids[: int(sys.argv[2])]:
    student.update(skill, True)
step = "student.update('k7', True, *more); student.probabilities()"
print(min(timeit.repeat(step, number=500, repeat=300, globals=globals())) / 500 * 1e6)"""


def log_of(bench: Bench, students: int, suffix: str = "parquet") -> Path:
    shape = "--students", students, "--skills", SKILLS, "--questions", QUESTIONS, "--forgetting", 1
    return bench.simulated(f"learners-{students}.{suffix}", *shape)


def prepared(bench: Bench, students: int, source: Path = ROOT) -> Path:
    name = f"learners-{students}" + ("" if source == ROOT else f"-{source.name}")
    return bench.made(
        name, lambda path: kqn("prepare", log_of(bench, students), "--out", path, source=source)
    )


def default_model(bench: Bench) -> Path:
    """Trained on enough other students that nearly every question has a vector of its own."""

    def train(path: Path) -> None:
        log = simulation.simulate(30_000, SKILLS, first_student=10**7, questions=QUESTIONS, forgetting=1)
        kqn_dist.fit(pl.concat(log), epochs=1).save(path)

    return bench.made("learners-model", train)


def released_model(bench: Bench, rnn: str, size: int) -> Path:
    """A skill-only model, as 0.1.0 saves it."""
    return bench.made(
        f"learners-{rnn}{size}",
        lambda path: python("-c", _UNTRAINED, SKILLS, rnn, size, path, source=bench.baseline),
    )


def night_of(bench: Bench, students: int, number: int = 0) -> Path:
    """1% new responses: a session of ten answers each from a twentieth of the students."""

    def write(path: Path) -> None:
        rng = np.random.default_rng(number)
        active = np.repeat(rng.choice(students, students // 20, replace=False), 10)
        items = rng.integers(QUESTIONS, size=len(active))
        ids = {"student_id": ("s", active), "skill_id": ("k", items % SKILLS), "item_id": ("q", items)}
        columns = {
            name: prefix + pl.Series(codes + 1).cast(pl.String) for name, (prefix, codes) in ids.items()
        }
        times = LATER + number * len(active) + np.arange(len(active))
        answers = {"correct": rng.integers(2, size=len(active)), "timestamp": times}
        pl.DataFrame(columns | answers).write_parquet(path)

    return bench.made(f"learners-{students}-night{number}.parquet", write)


def population(bench: Bench, students: int = 1_000_000) -> None:
    out, night = bench.work / "learners-scores", night_of(bench, students)
    models = {ROOT: default_model(bench), bench.baseline: released_model(bench, "gru", 64)}

    def score(source: Path, log: Path | None, *options: object) -> Usage:
        if log is None:
            shutil.rmtree(out, ignore_errors=True)
        os.sync()  # or this run would wait for the disk to finish with the one before
        common = "--model", models[source], "--out", out, "--overwrite", *options
        return kqn("score", log or prepared(bench, students, source), *common, source=source)

    full, nights = {}, {}
    for name, source in (("0.1.0, skill-only GRU 64", bench.baseline), ("default model", ROOT)):
        full[name], nights[name] = score(source, None), score(source, night, "--from", out, "--changed-only")
    logs = [night_of(bench, students, number) for number in range(1, 1 + _DELTAS)]
    deltas = [score(ROOT, log, "--from", out, "--delta") for log in logs]
    full["default model, `--address local`"] = score(ROOT, None, "--address=local")
    shutil.rmtree(out)

    old, *jobs = full.values()
    show(
        f"`score`: {students:,} students, 50 responses each, {SKILLS} skills, {QUESTIONS:,} questions",
        ["", "command, s", "× 0.1.0's time", "job, s", "GB"],
        [
            [name, run.seconds, run.seconds / old.seconds, run.result["seconds"], run.total_gb]
            for name, run in full.items()
        ],
    )
    released, whole = nights.values()
    rows = []
    for name, runs, against in (
        ("0.1.0, `--changed-only`", [released], old),
        ("`--changed-only`", [whole], jobs[0]),
        ("`--delta`", deltas[:1], jobs[0]),
        (f"`--delta`, the mean of {_DELTAS} in a row", deltas, jobs[0]),
        ("`--delta`, the slowest of them", [max(deltas, key=lambda run: run.result["seconds"])], jobs[0]),
    ):
        command, job = np.mean([(run.seconds, run.result["seconds"]) for run in runs], 0)
        rows.append([name, command, job, f"{job / against.result['seconds']:.3f}"])
    show("A night with 1% new responses", ["", "command, s", "job, s", "× the full job"], rows)


def classroom(bench: Bench) -> None:
    """The best of five, in turns. Each `score` reads the CSV afresh, and finds its model in the registry."""
    store, out, log = Store(), bench.work / "learners-class", log_of(bench, 30, "csv")
    publish(store, store.run("class", "class", {}), kqn_dist.load(default_model(bench)).saved, "class", True)
    commands = [
        ["-m", "kqn_dist", "score", log, "--model", "models:/class@champion", "--out", out],
        ["-c", "import torch, mlflow"],
    ]

    def seconds(command: list[object]) -> float:
        for folder in (out, store.database.with_name("datasets")):
            shutil.rmtree(folder, ignore_errors=True)
        started = time.perf_counter()
        subprocess.run([sys.executable, *command], cwd=ROOT, check=True, capture_output=True)
        return time.perf_counter() - started

    ours, imports = np.min([[seconds(command) for command in commands] for _ in range(5)], 0)
    show(
        "`score` for a class of 30",
        ["s", "`import torch, mlflow`, s", "ratio"],
        [[ours, imports, ours / imports]],
    )


def student(bench: Bench) -> None:
    def microseconds(model: Path, practised: int, source: Path) -> float:
        return python("-c", _ANSWERS, model, practised, source=source).result

    bases = [
        microseconds(released_model(bench, *shape), 20, bench.baseline)
        for shape in (("gru", 64), ("lstm", 128))
    ]
    times = {practised: microseconds(default_model(bench), practised, ROOT) for practised in (20, SKILLS)}
    show(
        f"`Student.update` and {SKILLS} probabilities, with the default model",
        [
            "skills practised",
            "µs",
            f"× 0.1.0's GRU 64 ({bases[0]:.1f} µs)",
            f"× its LSTM 128 ({bases[1]:.1f} µs)",
        ],
        [[practised, ours, *(ours / base for base in bases)] for practised, ours in times.items()],
    )


def tables(bench: Bench) -> None:
    """What each further table adds to `score`, which always writes statuses."""
    out, groups, rows = bench.work / "learners-scores", bench.work / "learners-classes.csv", {}
    options = [
        [],
        ["--predictions"],
        ["--as-of", LATER],
        ["--recommend", 5],
        ["--recommend-items", 5],
        ["--groups", groups],
    ]
    for students in (30, 100_000):
        numbers = pl.int_range(students)
        pl.select(student_id="s" + (numbers + 1).cast(pl.String), group_id=numbers // 30).write_csv(groups)
        for option in options:
            shutil.rmtree(out, ignore_errors=True)
            usage = kqn(
                "score", prepared(bench, students), "--model", default_model(bench), "--out", out, *option
            )
            rows.setdefault(" ".join(["score", *option[:1]]), []).extend(
                [usage.seconds, usage.result["seconds"]]
            )
        rows.setdefault("forget", []).extend([kqn("forget", out, "--student=s1").seconds, None])
    shutil.rmtree(out)
    show(
        "The tables of `score`, and forgetting one student of the last result",
        ["", "30 students: command, s", "job, s", "100,000 students: command, s", "job, s"],
        [[f"`{name}`", *row] for name, row in rows.items()],
    )
