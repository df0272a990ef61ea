"""Timing functions and whole commands, and printing the figures as Markdown."""

import compileall
import gc
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
import timeit
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

KQN = str(Path(sys.executable).with_name("kqn-dist"))
ROOT = Path(__file__).parents[1]
BASELINE = "ac56888"
"""The commit of release 0.1.0, which some suites time beside this code."""
PAPER_SETS = {
    "ASSIST2009": "assist2009_updated/assist2009_updated_{}.csv",
    "ASSIST2015": "assist2015/assist2015_{}.csv",
    "Statics2011": "STATICS/STATICS_{}.csv",
    "Synthetic-5": "synthetic/naive_c5_q50_s4000_v0_{}.csv",
}


@dataclass(frozen=True)
class Bench:
    data: Path  # with the folders `paper`, `questions` and `logs`: see docs/benchmarks.md
    work: Path  # keeps large inputs from run to run
    pykt: Path | None = None  # a clone of pyKT's repository

    def questions(self, name: str, part: str = "train") -> Path:
        return self.data / "questions" / f"{name}_{part}.csv.gz"

    def paper(self, name: str, part: str = "train") -> Path:
        return self.data / "paper" / PAPER_SETS[name].format(part)

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        if not (self.work / name).exists():
            make(self.work / name)
        return self.work / name

    def simulated(self, name: str, *options: object) -> Path:
        return self.made(name, lambda path: kqn("simulate", *options, "--out", path))

    @property
    def baseline(self) -> Path:
        """The source of 0.1.0, for the `source` of `kqn` and `python`."""
        return self.made(BASELINE, _check_out_baseline)


def _check_out_baseline(folder: Path) -> None:
    archive = subprocess.run(["git", "archive", BASELINE], cwd=ROOT, check=True, capture_output=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    compileall.compile_dir(folder / "kqn_dist", quiet=1)


def best_time(function: Callable[[], object], repeats: int = 3) -> float:
    return min(timeit.repeat(function, "gc.enable()", number=1, repeat=repeats, globals={"gc": gc}))


def best_times(*functions: Callable[[], object], repeats: int = 3) -> list[float]:
    """The functions take turns, so that a slow spell of the machine does not fall on one alone."""
    rounds = [[best_time(function, 1) for function in functions] for _ in range(repeats)]
    return [min(times) for times in zip(*rounds, strict=True)]


@dataclass(frozen=True)
class Usage:
    seconds: float
    total_gb: float  # the peak, over time, of all its processes' proportional set sizes together
    largest_gb: float  # the peak resident size of any one of them
    result: Any  # the JSON that it printed last


def measured(*command: object, env: dict[str, str] | None = None, cwd: Path = ROOT) -> Usage:
    total = largest = 0
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = psutil.Popen(
            list(map(str, command)), stdout=out, stderr=errors, env=os.environ | (env or {}), cwd=cwd
        )
        while True:
            with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                process.wait(min(2, 0.1 + (time.perf_counter() - started) / 20))
                break
            now = 0
            for member in (process, *process.children(recursive=True)):
                with suppress(psutil.Error, OSError, TypeError):
                    status = Path(f"/proc/{member.pid}/status").read_text()
                    largest = max(largest, 1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1]))
                    now += member.memory_full_info().pss
            total = max(total, now)
        seconds = time.perf_counter() - started
        out.seek(0), errors.seek(0)
        if process.returncode:
            raise RuntimeError(f"{command} failed:\n{errors.read()[-3000:]}")
        return Usage(
            seconds,
            max(total, largest) / 1e9,
            largest / 1e9,
            json.loads(("null\n" + out.read()).splitlines()[-1]),
        )


def python(*arguments: object, source: Path = ROOT, env: dict[str, str] | None = None) -> Usage:
    """Run Python on the packages in `source`. Each source has its own cache and MLflow store."""
    env = {"PYTHONPATH": str(source), **(env or {})}
    if source != ROOT:
        env["KQN_DIST_HOME"] = f"{os.environ['KQN_DIST_HOME']}/{source.name}"
    return measured(sys.executable, *arguments, env=env, cwd=source)


def kqn(*arguments: object, source: Path = ROOT) -> Usage:
    return python("-m", "kqn_dist", *arguments, "--json", source=source)


def in_process(
    function: Callable[..., object], *arguments: object, env: dict[str, str] | None = None
) -> Usage:
    """Call a module-level function in a process of its own, with its arguments as text."""
    code = f"import json, sys; from {function.__module__} import {function.__name__} as f\n"
    code += "print(json.dumps(f(*sys.argv[1:])))"
    return python("-c", code, *arguments, env=env)


def markdown(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def cell(value: object) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 3 else f"{value:.2f}"
        return "" if value is None else f"{value:,}" if type(value) is int else str(value)

    lines = [header, ["---"] * len(header), *rows]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(map(cell, line))} |\n" for line in lines)


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(markdown(title, header, rows), flush=True)
