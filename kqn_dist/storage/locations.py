"""Files on a local or shared disk, or in an object store, behind one name."""

import errno
import json
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs

from kqn_dist.core.errors import InputError, KqnError
from kqn_dist.storage import remote
from kqn_dist.storage.retries import without_waiting

fences: dict[Location, Callable[[], None]] = {}
"""For each folder that this process has leased, a check that comes before every change below it."""


@cache
def _filesystem(root: str) -> Any:
    return remote.filesystem(root) if root else pafs.LocalFileSystem()


@dataclass(frozen=True)
class Location:
    """A path or URI. It holds only text, so it can be sent to a worker."""

    root: str  # "" for a disk, else such as "s3://bucket"
    path: str

    @classmethod
    def of(cls, name: str | os.PathLike[str] | Location) -> Location:
        if isinstance(name, Location):
            return name
        scheme, found, rest = os.fspath(name).removeprefix("file://").partition("://")
        if not found:
            return cls("", os.path.abspath(os.path.expanduser(scheme)))
        if scheme not in ("s3", "gs"):
            raise InputError(f"Cannot use {scheme}:// locations. Give a path, an s3:// or a gs:// URI.")
        bucket = rest.split("/")[0]
        if ":" in bucket or "@" in bucket:
            raise InputError(
                f"Credentials inside an {scheme}:// URI would end up in logs. "
                "Put them in the environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        return cls(f"{scheme}://{bucket}", rest.rstrip("/"))

    def __setstate__(self, state: dict[str, str]) -> None:
        vars(self).update(state)
        remote.answered.add(self.root)  # it answered the driver, so a worker should wait for it

    def __truediv__(self, name: str) -> Location:
        return Location(self.root, f"{self.path.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return f"{self.root.split('://')[0]}://{self.path}" if self.root else self.path

    @property
    def shown(self) -> str:
        """The name for messages: relative, where it lies below the working folder."""
        return str(self).removeprefix(os.getcwd() + os.sep)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        return Location(self.root, self.path.rpartition("/")[0] or "/")

    @property
    def is_local(self) -> bool:
        return not self.root

    @property
    def filesystem(self) -> Any:
        return _filesystem(self.root)

    def with_retries[T](self, action: Callable[[], T]) -> T:
        """Run `action`, again and again while an object store that has answered before is down."""
        return action() if self.is_local else remote.with_retries(self.root, action)

    def _change(self, action: Callable[[], object]) -> None:
        """As `with_retries`, but a run that lost its lease while it waited does not go on."""

        def fenced() -> None:
            for folder, confirm in list(fences.items()):
                if self.path.startswith(f"{folder.path}/") and self.root == folder.root:
                    confirm()
            action()

        self.with_retries(fenced)

    def info(self) -> Any:
        return self.with_retries(lambda: self.filesystem.get_file_info(self.path))

    def exists(self) -> bool:
        return bool(self.info().type != pafs.FileType.NotFound)

    def is_file(self) -> bool:
        return bool(self.info().is_file)

    def entries(self, recursive: bool = False) -> list[Any]:
        if not recursive and self.root.startswith("gs://"):
            # There Arrow's flat listing leaves out every folder that has no marker object.
            return remote.children(self.path, self.entries(True))
        selector = pafs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        return self.with_retries(lambda: list(self.filesystem.get_file_info(selector)))

    def sizes(self) -> dict[str, int]:
        """The size of each file below this folder, by its relative name."""
        return {e.path[len(self.path) :].lstrip("/"): e.size for e in self.entries(True) if e.is_file}

    def files(self) -> list[str]:
        return sorted(self.sizes())

    def open(self) -> Any:
        """The file, for random access. Reads wait out an outage, and raise `OutageError` if it lasts."""
        opener = partial(self.filesystem.open_input_file, self.path)
        if self.is_local:
            return opener()
        return pa.PythonFile(remote.RemoteFile(self.root, str(self), opener), "r")

    def read_buffer(self) -> Any:
        def read() -> Any:
            with self.filesystem.open_input_file(self.path) as file:
                return file.read_buffer()

        return self.with_retries(read)

    def read(self) -> bytes:
        return bytes(self.read_buffer().to_pybytes())

    def read_json(self) -> dict[str, Any]:
        with suppress(ValueError):
            if isinstance(value := json.loads(self.read()), dict):
                return value
        raise InputError(f"{self.shown} is damaged: it is not a JSON object.")

    @contextmanager
    def writer(self, durable: bool = True) -> Iterator[Any]:
        """A stream whose file appears whole when the block ends, or not at all.

        A `durable` file also outlasts a power cut.
        """
        if self.is_local:
            self.parent.make_folder()
        aside = self.parent / f".{self.name}.{uuid.uuid4().hex}.part"
        try:
            with self.filesystem.open_output_stream(aside.path, compression=None) as stream:
                yield stream
            if durable:
                aside._sync()
            aside.move_to(self, durable)
        except BaseException:
            with suppress(OSError, KqnError), without_waiting():
                aside._delete_file()
            raise

    def write(self, content: Any) -> None:
        """Write bytes or an Arrow buffer, whole or not at all."""

        def put() -> None:  # an upload is atomic by itself
            with self.filesystem.open_output_stream(self.path, compression=None) as stream:
                stream.write(content)

        if self.is_local:
            with self.writer() as stream:
                stream.write(content)
        else:
            self._change(put)

    def write_json(self, value: object, indent: int | None = 1) -> None:
        self.write(json.dumps(value, indent=indent, allow_nan=False).encode())

    def make_folder(self) -> None:
        """On a disk, make this folder and those above it, durably."""
        if not os.path.isdir(self.path):
            self.parent.make_folder()
            os.makedirs(self.path, exist_ok=True)
            self.parent._sync()

    def move_to(self, target: Location, durable: bool = True) -> None:
        """Rename a file or folder. In an object store, a folder moves a file at a time."""
        if self.is_local:
            os.replace(self.path, target.path)
            for folder in dict.fromkeys([target.parent, self.parent] if durable else []):
                folder._sync()
        elif self.is_file():
            self._move_object(target)
        else:
            for name in self.files():
                (self / name)._move_object(target / name)

    def _copy_to(self, target: Location) -> None:
        if not self.is_local:
            target._change(lambda: self.filesystem.copy_file(self.path, target.path))
            return
        target.parent.make_folder()
        target._delete_file()  # it may be a link to this very file, which a copy would empty
        try:
            os.link(self.path, target.path)
        except OSError:  # some mounts have no hard links
            self.filesystem.copy_file(self.path, target.path)
            target._sync()

    def remove(self) -> None:
        """Delete a file or a folder, if it is there."""
        if (kind := self.info().type) == pafs.FileType.File:
            self._delete_file()
        elif kind != pafs.FileType.NotFound:
            with suppress(FileNotFoundError):  # in Google's store, the folder's marker object
                self._change(lambda: self.filesystem.delete_dir(self.path))

    def _move_object(self, target: Location) -> None:
        # As two steps, each is safe to repeat when its answer gets lost.
        self._copy_to(target)
        self._delete_file()

    def _delete_file(self) -> None:
        with suppress(FileNotFoundError):
            self._change(lambda: self.filesystem.delete_file(self.path))

    def _sync(self) -> None:
        """Wait until a disk holds this file's content, or this folder's list of names."""
        if not self.is_local:
            return
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            # Some mounts cannot sync a folder, and a folder that may be written need not be readable.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
                raise


def copy_files(pairs: Sequence[tuple[Location, Location]]) -> None:
    """Copy files that are never changed in place, on disks or within one bucket. A disk only links them."""
    for source, target in pairs:
        source._copy_to(target)
    for folder in dict.fromkeys(target.parent for _, target in pairs):
        folder._sync()


def home() -> Location:
    """Where prepared datasets, searches and the embedded MLflow store live."""
    return Location.of(os.environ.get("KQN_DIST_HOME") or "kqn-runs")


def parquet_bytes(table: Any, **options: Any) -> Any:
    """An Arrow table as a Parquet file in memory."""
    import pyarrow.parquet as pq

    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, **options)
    return sink.getvalue()
