"""Fail at every storage operation in turn, and then run the same command again.

A reader must find the old result, the new one or no manifest, and the rerun must end with the result
of an undisturbed run. A kill stops all later operations, and an error only one. `KQN_TEST_SWEEP=all`
adds the sweeps that take minutes, such as errors on S3.
"""

import hashlib
import json
import os
import re
import shutil
from contextlib import ExitStack, contextmanager, nullcontext, suppress

import pyarrow.fs as pafs
import pytest

from kqn_dist.core.errors import InputError
from kqn_dist.data import shards
from kqn_dist.data.reading.options import ReadOptions
from kqn_dist.scoring import forgetting
from kqn_dist.scoring.options import ScoreOptions
from kqn_dist.storage import locations, locks
from kqn_dist.storage.locations import Location
from kqn_dist.storage.publishing import is_unfinished
from kqn_dist.workflows import scoring
from kqn_dist.workflows.context import Context
from tests.helpers import write
from tests.object_stores import BUCKET, S3, pointed_at

pytestmark = pytest.mark.slow
THOROUGH = os.environ.get("KQN_TEST_SWEEP") == "all"


class Killed(BaseException):
    pass


class Faults:
    """Counts the operations below `folder`. Number `at` fails, and after a kill so do all later ones."""

    def __init__(self, folder, at=None, kill=False, reads=True):
        self.folder, self.at, self.kill, self.reads, self.count = folder, at, kill, reads, 0

    def step(self, path, changes=True):
        if not str(path).startswith(self.folder.path):
            return
        if self.kill and self.count > self.at:
            raise Killed
        if changes or self.reads:
            self.count += 1
            if self.count - 1 == self.at:
                raise Killed if self.kill else OSError("injected")

    @contextmanager
    def injected(self):
        real = locations._filesystem

        def stepping(function):
            return lambda path, *rest, **options: (self.step(path), function(path, *rest, **options))[1]

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(locations, "_filesystem", lambda root: FaultyFiles(real(root), self))
            patch.setattr(os, "replace", stepping(os.replace))
            patch.setattr(os, "makedirs", stepping(os.makedirs))
            # A sync changes nothing that a rerun sees, so it only has to be able to fail.
            patch.setattr(Location, "_sync", lambda file: file.is_local and self.step(file.path, False))
            yield


class FaultyFiles:
    def __init__(self, real, faults):
        self.real, self.faults = real, faults

    def __getattr__(self, name):
        def operation(path, *rest, **options):
            self.faults.step(getattr(path, "base_dir", path), name in ("copy_file", "delete_file"))
            return getattr(self.real, name)(path, *rest, **options)

        return operation

    @contextmanager
    def open_output_stream(self, path, **options):
        self.faults.step(path)
        with self.real.open_output_stream(path, **options) as stream:
            yield stream
            if isinstance(self.real, pafs.LocalFileSystem):  # an upload has no halfway point
                self.faults.step(path)

    def delete_dir(self, path):
        """A file at a time, in an order that puts a shard's tables before its receipt."""
        entries = self.real.get_file_info(pafs.FileSelector(path, recursive=True))
        for name in sorted(entry.path for entry in entries if entry.is_file):
            self.delete_file(name)
        self.faults.step(path)
        self.real.delete_dir(path)


def visible(folder):
    """What a reader finds: None without a manifest, else the manifest and every visible file's digest."""
    names = [name for name in folder.files() if not name.startswith(".")]
    if "manifest.json" not in names:
        return None
    content = {name: (folder / name).read() for name in names}
    manifest = json.loads(content.pop("manifest.json"))
    assert sorted(content) == manifest["files"]
    return manifest | {"id": ""}, {name: hashlib.md5(data).hexdigest() for name, data in content.items()}


def copy(source, target):
    if source.is_local and source.exists():
        shutil.copytree(source.path, target.path)
    for name in [] if source.is_local else source.files():
        source.filesystem.copy_file((source / name).path, (target / name).path)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with ExitStack() as stack:
        yield S3(stack, tmp_path_factory.mktemp("s3"))


@pytest.fixture
def root(request, tmp_path):
    if request.param == "disk":
        yield Location.of(tmp_path / "results")
    else:
        with pointed_at(request.getfixturevalue("s3").env):
            yield Location.of(f"s3://{BUCKET}/{tmp_path.name}")


@pytest.fixture
def commands(models, log, monkeypatch):
    """For each kind: the command that wrote the old result, if there is one, and the one that fails."""
    monkeypatch.setattr(shards, "SHARD_RESPONSES", 64)  # two shards
    monkeypatch.setattr(locks, "LEASE_SECONDS", 600)  # no renewal changes the number of operations
    claim = locks.Lease._claim

    def claim_at_once(lease):
        """Every other claim is a dead run's, and has lapsed. test_storage.py waits for that."""
        for name in lease._claims.files() if claim(lease) else ():
            if not name.startswith(lease._owner):
                (lease._claims / name).remove()
        return {}

    monkeypatch.setattr(locks.Lease, "_claim", claim_at_once)
    for module in ("scoring.threads", "data.preparing"):
        monkeypatch.setattr(f"kqn_dist.{module}.in_threads", map)
    monkeypatch.setattr("kqn_dist.workflows.scoring.log_or_defer", lambda *_: ("run", []))
    rows = log.group_by("student_id", maintain_order=True).head(5).head(100).sort("timestamp")
    first, second = write("first.csv", rows[:70].write_csv()), write("second.csv", rows[30:].write_csv())

    def prepare(file, overwrite=True):
        return lambda out: Context().dataset([file], ReadOptions(), out, overwrite)

    def score(file, night=False, overwrite=True, **options):
        def run(out):
            earlier, wanted = str(out) if night else None, ScoreOptions(**options)
            request = scoring.Request(
                [file], ReadOptions(), str(models["gru"]), str(out), wanted, earlier, overwrite
            )
            scoring.score(request, Context())

        return run

    return {
        "prepare": (prepare(first), prepare(second)),
        "score": (score(first, recommend=1), score(second)),
        "night": (score(first), score(second, night=True, predictions=True, changed_only=True)),
        "delta": (score(first), score(second, night=True, changed_only=True, delta=True)),
        "forget": (score(first), lambda out: forgetting.forget(out, rows["student_id"][:1].to_list())),
        "first prepare": (None, prepare(second, overwrite=False)),
        "first score": (None, score(second, overwrite=False)),
    }


_BRIEFLY = ("delta", "forget", "first prepare", "first score")
SWEEPS = [
    pytest.param(root, kind, failure, marks=[pytest.mark.services] * (root == "s3"))
    for root in ("disk", "s3")
    for kind in ("prepare", "score", "night", *_BRIEFLY)
    for failure in ("kill", "error")
    if THOROUGH
    or ((root, failure) == ("disk", "kill") if kind in _BRIEFLY else root == "disk" or failure == "kill")
]


@pytest.mark.parametrize(("root", "kind", "failure"), SWEEPS, indirect=["root"])
def test_a_failure_at_any_operation_loses_nothing(root, commands, kind, failure):
    before, command = commands[kind]
    if before:
        before(root / "old")
    old, out = visible(root / "old"), root / "undisturbed"
    copy(root / "old", out)
    # A kill before a read leaves what a kill before the next change leaves.
    reads = THOROUGH or failure == "error"
    with (counting := Faults(out, reads=reads)).injected():
        command(out)
    new, seen, repaired = visible(out), [], set()
    assert new not in (None, old)

    for at in range(counting.count):
        out = root / f"out{at}"
        copy(root / "old", out)
        with (
            (faults := Faults(out, at, failure == "kill", reads)).injected(),
            suppress(Killed, OSError, InputError),
        ):
            command(out)
        assert faults.count > at
        seen.append(visible(out))
        assert seen[-1] in (old, new, None), at
        (out / locks.LOCK).remove()  # claims differ by name alone
        state = re.sub("[0-9a-f]{32}", "", str(sorted(out.sizes().items())))
        if state not in repaired:
            repaired.add(state)
            ended = seen[-1] == new and not is_unfinished(out)
            with pytest.raises(InputError, match="--overwrite") if ended and not before else nullcontext():
                command(out)
            assert visible(out) == new, at
            assert not is_unfinished(out), at
    assert (seen[0], None in seen, new in seen) == (old, True, True)
