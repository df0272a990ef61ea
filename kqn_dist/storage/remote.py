"""What S3 and Google Cloud Storage need beyond Arrow's file systems."""

import io
import os
import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs

from kqn_dist.core.errors import KqnError
from kqn_dist.storage import retries

# Arrow raises one type of error for all of these, and gives the store's code only in the message.
_OUTAGE = re.compile(
    r"AWS Error (NETWORK_CONNECTION|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|SLOW_DOWN|THROTTLING"
    r"|REQUEST_TIMEOUT|NO_SUCH_UPLOAD|UNKNOWN \(HTTP status (5|408|429))"
    r"|google::cloud::Status\((UNAVAILABLE|DEADLINE_EXCEEDED|INTERNAL|RESOURCE_EXHAUSTED|UNKNOWN)"
)

answered: set[str] = set()
"""The buckets that have answered. One that never has is more likely misnamed than down."""


def filesystem(bucket: str) -> Any:
    if not bucket.startswith("gs://"):
        return pafs.FileSystem.from_uri(f"{bucket}?allow_delayed_open=true")[0]  # a small file in one request
    # Google's client would retry for 15 minutes by itself, and seek credentials even for an emulator.
    emulated = "CLOUD_STORAGE_EMULATOR_ENDPOINT" in os.environ
    return pafs.GcsFileSystem(anonymous=emulated, retry_time_limit=timedelta(seconds=5))


def with_retries[T](bucket: str, action: Callable[[], T]) -> T:
    result = retries.with_retries(action, _is_outage, bucket, None if bucket in answered else 0)
    answered.add(bucket)
    return result


def _is_outage(error: BaseException) -> bool:
    return isinstance(error, OSError | pa.ArrowException) and bool(_OUTAGE.search(str(error)))


def children(folder: str, below: list[Any]) -> list[Any]:
    """What lies directly in `folder`, from a listing of everything `below` it."""
    found = {}
    for entry in below:
        name, _, deeper = entry.path[len(folder) + 1 :].partition("/")
        found[name] = pafs.FileInfo(f"{folder}/{name}", pafs.FileType.Directory) if deeper else entry
    return list(found.values())


class RemoteFile(io.RawIOBase):
    """An object whose reads wait out an outage.

    A failure of the store is a `KqnError`, so a parser's own errors always mean a damaged file.
    """

    def __init__(self, bucket: str, name: str, opener: Callable[[], Any]) -> None:
        self._bucket, self._name, self._opener = bucket, name, opener
        self._file = with_retries(bucket, opener)
        self._size, self._position = self._file.size(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = int(offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._position, 0)
        size = left if size < 0 else min(size, left)
        try:
            content = with_retries(self._bucket, lambda: self._read(size)) if size else b""
        except (OSError, pa.ArrowException) as error:
            raise KqnError(f"Cannot read {self._name}: {error}") from error
        self._position += size
        return content

    def close(self) -> None:
        self._file = None  # which ends its download
        super().close()

    def _read(self, size: int) -> bytes:
        file, self._file = self._file or self._opener(), None  # one that has failed may stay failed
        if file.tell() != self._position:
            file.seek(self._position)
        content: bytes = file.read(size)
        if file.size() != self._size or len(content) != size:
            raise KqnError(f"{self._name} changed while it was being read. Run again once it is complete.")
        self._file = file
        return content
