"""The two servers: the UI, and a model under `mlflow models serve`."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import polars as pl
import psutil
import requests

from benchmarks.measuring import KQN, best_time, show

PORT = 20099
URL = f"http://127.0.0.1:{PORT}"


@contextmanager
def _started(command: Sequence[str], env: dict[str, str]) -> Iterator[psutil.Process]:
    server = psutil.Popen(
        [*command, f"--port={PORT}"],
        env=os.environ | env,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        while not _answers():
            if server.poll() is not None:
                raise RuntimeError(f"{command} ended before it answered.")
            time.sleep(0.1)
        yield server
    finally:
        for process in (family := _family(server)):
            process.kill()
        psutil.wait_procs(family, 5)


def _answers() -> bool:
    try:
        return requests.get(f"{URL}/health").ok
    except requests.ConnectionError:
        return False


def _family(server: psutil.Process) -> list[psutil.Process]:
    return [*server.children(recursive=True), server] if server.is_running() else []


def _gb(server: psutil.Process) -> float:
    return sum(process.memory_full_info().pss for process in _family(server)) / 1e9


def ui() -> tuple[float, float]:
    """Seconds until it answers, and its GB then."""
    started = time.perf_counter()
    with _started([KQN, "ui"], {}) as server:
        return time.perf_counter() - started, _gb(server)


def requests_to(model: str, log: pl.DataFrame) -> None:
    from kqn_dist.tracking.store import Store

    command = [sys.executable, *f"-m mlflow models serve -m {model} --env-manager=local".split()]
    env = {"MLFLOW_TRACKING_URI": Store().uri, "PATH": f"{Path(KQN).parent}:{os.environ['PATH']}"}
    rows = []
    with _started(command, env) as server:
        for students in (1, 1000):
            some = log.filter(pl.col("student_id").rle_id() < students)
            body = {"dataframe_split": {"columns": some.columns, "data": some.rows()}}
            post = partial(requests.post, f"{URL}/invocations", json=body)
            post().raise_for_status()
            rows.append([students, len(some), 1000 * best_time(post), _gb(server)])
    show(
        "`mlflow models serve`: mastery of all skills", ["students", "responses", "ms", "GB afterwards"], rows
    )
