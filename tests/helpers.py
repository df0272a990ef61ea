import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl
import psutil
import pytest
import requests
from polars.testing import assert_frame_equal
from typer.testing import CliRunner

from kqn_dist.cli.app import app
from kqn_dist.data.preparing import read_log
from kqn_dist.data.reading.options import ReadOptions

ROOT = Path(__file__).parent.parent
KQN = str(Path(sys.executable).with_name("kqn-dist"))
SMALL = ["--set=rnn_hidden=16", "--set=dim=8", "--set=mlp_hidden=8"]


def cli(*arguments):
    """Run a command that needs no Ray in this process, and give its JSON result."""
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def refusal(*arguments):
    """The one line with which a command refuses."""
    result = CliRunner().invoke(app, list(map(str, arguments)))
    return checked_refusal(result.exit_code, result.stdout, result.stderr)


def checked_refusal(status, stdout, stderr):
    assert (status, stdout) == (2, ""), stderr
    assert "Traceback" not in stderr
    assert stderr.splitlines()[-1].startswith("Error: ")
    return stderr.splitlines()[-1]


def start(*arguments, **options):
    """A command in a process of its own, as Ray needs."""
    options["env"] = os.environ | options.get("env", {})
    return subprocess.Popen(
        [KQN, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def finish(process, timeout=400):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.terminate()
    log = stderr.rpartition("The full log is in ")[2].strip()
    assert process.returncode == 0, (
        stdout + stderr + (Path(log).read_text()[-6000:] if os.path.isfile(log) else "")
    )
    return json.loads(stdout)


def run(*arguments, **options):
    return finish(start(*arguments, "--json", **options))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def write(name, content, encoding="utf-8"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return str(path)


def read(data, **options):
    return read_log(data, ReadOptions(**options))


def attempts(data, **options):
    """Each student's attempts in order, as text such as "a+b:1 c:0|d:1". A bar joins those of one block."""
    dataset, found = read(data, **options), {}
    for shard in dataset:
        students = shard.students["student_id"].gather(shard.histories.owners)
        for student, (skill, correct, start, block) in zip(
            students, shard.rows.select("skill", "correct", "start", "block").rows(), strict=True
        ):
            mine = found.setdefault(student, [])
            mine += [(" " if block else "|", [], int(correct))] * start
            mine[-1][1].append(dataset.skills.ids[skill])
    return {
        student: "".join(f"{mark}{'+'.join(skills)}:{correct}" for mark, skills, correct in mine)[1:]
        for student, mine in found.items()
    }


def table(folder, name):
    return pl.read_parquet(f"{folder}/{name}/*.parquet")


def assert_same_measures(actual, expected, tolerance):
    for key, value in expected.items():
        if key in ("calibration", "by_history", "by_skill"):
            assert actual[key] == [pytest.approx(row, abs=tolerance) for row in value]
        else:
            assert actual[key] == pytest.approx(value, abs=tolerance), key


def assert_close(actual, expected, keys=("student_id", "skill_id")):
    assert_frame_equal(actual.sort(keys), expected.sort(keys), rel_tol=0, abs_tol=1e-5)


def multi_skill_log(students, length, seed=0, skills=12):
    """Coin-flip answers, each spread over 2 or 3 skill rows."""
    rng = np.random.default_rng(seed)
    rows = []
    for student in range(students):
        for step in range(length):
            shared = (
                int(rng.integers(2)),
                1_700_000_000 + 7 * step,
                f"q{rng.integers(99)}",
                f"{student}-{step}",
            )
            rows += [
                (f"s{seed}-{student}", f"k{k + 1}", *shared)
                for k in rng.permutation(skills)[: rng.integers(2, 4)]
            ]
    return pl.DataFrame(
        rows, ["student_id", "skill_id", "correct", "timestamp", "item_id", "attempt_id"], orient="row"
    )


def program(name):
    """A program that some tests need, from KQN_TEST_PROGRAMS or the PATH."""
    path = shutil.which(
        name, path=os.pathsep.join([os.environ.get("KQN_TEST_PROGRAMS", ""), os.environ["PATH"]])
    )
    if path is None:
        pytest.skip(f"{name} is not installed")
    return path


def free_port():
    """Below the range from which the system hands out ports, so that nothing else takes it meanwhile."""
    for port in _ports:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)):
                return port
    raise AssertionError("no free port")


_first_port = 20_100 + 900 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 2)
_ports = iter(range(_first_port, _first_port + 900))


def answers(url):
    try:
        return requests.get(url, timeout=5).status_code
    except requests.RequestException:
        return None


class Service:
    """A server in a process tree of its own, with its output in a file."""

    def __init__(self, command, folder, env=None, ready=lambda: True, **options):
        self.command, self.folder, self.ready, self.options = (
            list(map(str, command)),
            Path(folder),
            ready,
            options,
        )
        self.env, self.log = os.environ | (env or {}), self.folder / "service.log"
        self.folder.mkdir(parents=True, exist_ok=True)

    def start(self):
        with open(self.log, "ab") as log:
            self.process = psutil.Popen(
                self.command,
                cwd=self.folder,
                env=self.env,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self.options,
            )
        try:
            wait_until(lambda: self.process.poll() is not None or self.ready())
        finally:
            assert self.process.poll() is None, self.log.read_text()[-4000:]
        return self

    __enter__ = start

    def tree(self):
        try:
            return [self.process, *self.process.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def kill(self, *_):
        for process in self.tree():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    __exit__ = kill


def listeners(processes):
    """The addresses on which these processes listen."""
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found |= {
                (c.laddr.ip.removeprefix("::ffff:"), c.laddr.port)
                for c in process.net_connections()
                if c.status == "LISTEN"
            }
    return found


def titled(processes, title):
    """Those Ray workers whose process title begins so."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found += [process] * "".join(process.cmdline()).startswith(title)
    return found
