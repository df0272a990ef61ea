"""Prepared datasets under KQN_DIST_HOME, reused while the input's bytes and the options stay the same."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict

import xxhash

from kqn_dist.core.errors import InputError
from kqn_dist.data.cache_entries import Entry, entries, holding
from kqn_dist.data.dataset import DATASET, Dataset
from kqn_dist.data.preparing import write_dataset
from kqn_dist.data.reading.options import ReadOptions
from kqn_dist.data.reading.reader import reading
from kqn_dist.data.reading.sources import Source, file_digest, find_sources, in_tasks
from kqn_dist.data.threads import Spread, in_threads
from kqn_dist.storage.publishing import MANIFEST

_READER_VERSION = 2  # raise it when the same bytes would be read differently


def prepare_cached(
    inputs: Sequence[str], options: ReadOptions, holds: ExitStack, spread: Spread | None = None
) -> Dataset:
    """The dataset of `inputs`, reused if these very bytes were prepared in this way before.

    It stays in the cache at least until `holds` is closed.
    """
    sources = find_sources(inputs, options.lookup_files)

    def stamps() -> list[tuple[int, int]]:
        return [(info.size, info.mtime_ns) for info in (source.location.info() for source in sources)]

    before = stamps()
    digests = [
        *(spread or in_threads)(_digests, in_tasks(sources)),
        *(file_digest(file) for file in options.lookup_files if file.is_file()),
    ]
    recipe = json.dumps([_READER_VERSION, asdict(options), [source.label for source in sources], digests])
    out = holds.enter_context(holding(xxhash.xxh3_128_hexdigest(recipe.encode())))

    def check_unchanged() -> None:
        if stamps() != before:
            raise InputError("An input changed while it was being read. Run again once it is complete.")

    with DATASET.drafting(out, wait=True) as transaction:
        if (cached := Dataset.open(out)) is not None:
            return cached
        return write_dataset(transaction, sources, options, spread, check_unchanged)


def fingerprint_of(entry: Entry) -> str | None:
    """As its own format has it, or None if the entry is not whole."""
    try:
        return (entry.folder / MANIFEST).read_json().get("fingerprint")
    except InputError, FileNotFoundError:
        return None


@contextmanager
def find(fingerprint: str) -> Iterator[Dataset | None]:
    """The cached dataset with this fingerprint, if there is one."""
    if (entry := next((e for e in entries() if fingerprint_of(e) == fingerprint), None)) is None:
        yield None
        return
    with holding(entry.key) as folder:
        yield Dataset.open(folder)


def _digests(sources: Sequence[Source]) -> list[str]:
    digests = []
    for source in sources:
        with reading(source.location):
            digests.append(file_digest(source.location))
    return digests
