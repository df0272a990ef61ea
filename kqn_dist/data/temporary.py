"""A log that is needed for the length of one call, whatever its size."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kqn_dist.data.dataset import Dataset
from kqn_dist.data.preparing import as_names, open_prepared, prepare, read_log
from kqn_dist.data.reading.options import ReadOptions
from kqn_dist.data.reading.sources import find_sources
from kqn_dist.storage.locations import Location

_SMALL_BYTES = 2**22  # even when compressed, files of this size hold at most a few million rows


@contextmanager
def temporary_dataset(data: Any, options: ReadOptions) -> Iterator[Dataset]:
    """As `read_log`, but large files are prepared into a temporary folder, and not into memory."""
    names = as_names(data)
    sources = find_sources(names, options.lookup_files) if names and open_prepared(names) is None else []
    if sum(source.size for source in sources) <= _SMALL_BYTES:
        yield read_log(data, options)
        return
    with tempfile.TemporaryDirectory() as folder:
        yield prepare(names, Location.of(folder) / "dataset", options)
