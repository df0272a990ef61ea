"""Preparing a log: in memory, or on disk in two passes that each hold about a million rows at a time.

The first pass cleans chunks of the input and spills them, bucketed by student. The second gathers each
range of buckets into a shard. Both are made of plain functions that a cluster can run as tasks.
"""

import json
import os
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from kqn_dist.core.errors import InputError
from kqn_dist.data.building import Built, build_shard, describe
from kqn_dist.data.dataset import DATASET, SKILLS_FILE, Dataset, checksum, write_files
from kqn_dist.data.profile import InputProfile
from kqn_dist.data.reading import reader
from kqn_dist.data.reading.cleaning import clean
from kqn_dist.data.reading.items import ItemSkills, item_skills
from kqn_dist.data.reading.options import ReadOptions
from kqn_dist.data.reading.sources import Source, find_sources, in_tasks
from kqn_dist.data.shards import buckets_of_shard, shard_count
from kqn_dist.data.sorting import Trend
from kqn_dist.data.spilling import Spill, spill
from kqn_dist.data.threads import Spread, in_threads
from kqn_dist.storage.locations import Location
from kqn_dist.storage.manifests import to_json
from kqn_dist.storage.publishing import Transaction

_Unstored = tuple[dict[str, Any], Built]  # a shard's files, by name


def read_log(data: Any, options: ReadOptions) -> Dataset:
    """A log, prepared in memory, from paths or from a Polars, pandas or Arrow table."""
    if names := as_names(data):
        if (prepared := open_prepared(names)) is not None:
            return prepared
        sources = find_sources(names, options.lookup_files)
        chunks, labels = reader.read_files(sources, options), [source.label for source in sources]
    else:
        chunks, labels = reader.read_table(data, options), [reader.TABLE]
    cleaned = list(in_threads(partial(clean, options=options, items=_items(options)), chunks))
    profile = InputProfile.of([findings for _, findings in cleaned], options, labels)
    tables = [rows for rows, _ in cleaned]
    profile, [(shard, built)] = _build_all(profile, lambda profile: [build_shard(profile, tables)])
    return Dataset(*describe(profile, [built], labels), shard)


def as_names(data: Any) -> list[str]:
    """`data` as a list of paths. Empty if it is something else."""
    parts = data if isinstance(data, list | tuple) else [data]
    return [os.fspath(part) for part in parts] if all(isinstance(p, str | os.PathLike) for p in parts) else []


def open_prepared(inputs: Sequence[str]) -> Dataset | None:
    """The dataset that `inputs` names, if it is one."""
    found = [Dataset.open(Location.of(name)) for name in inputs[:100]]
    if any(dataset is not None for dataset in found) and len(inputs) > 1:
        raise InputError("A prepared dataset must be the only input. Prepare the raw files together.")
    return found[0]


def prepare(
    inputs: Sequence[str],
    out: Location,
    options: ReadOptions,
    overwrite: bool = False,
    spread: Spread | None = None,
) -> Dataset:
    """Write the dataset of `inputs` to `out`. With `spread`, files are read by its tasks."""
    if open_prepared(inputs) is not None:
        raise InputError(f"{inputs[0]} is a prepared dataset already.")
    sources = find_sources(inputs, options.lookup_files)
    DATASET.check_target(out, overwrite)
    with DATASET.drafting(out, overwrite) as transaction:
        return write_dataset(transaction, sources, options, spread, lambda: None)


def write_dataset(
    transaction: Transaction,
    sources: list[Source],
    options: ReadOptions,
    spread: Spread | None,
    verify: Callable[[], None],
) -> Dataset:
    """`verify` is called just before the commit, and may raise to prevent it."""
    key = uuid.uuid4().hex
    draft, scratch = transaction.open(key)
    try:
        scan = partial(spill, options, _items(options), scratch)
        spills = [s for part in spread(scan, in_tasks(sources)) for s in part] if spread else scan(sources)
        where = [source.location.shown for source in sources]
        profile = InputProfile.of([findings for findings, _ in spills], options, where)
        count = shard_count(profile.findings.rows)

        def write_shards(profile: InputProfile) -> list[tuple[dict[str, str], Built]]:
            build = partial(_shard_files, profile, [spill for _, spill in spills], count)
            if spread:
                return list(spread(partial(_build_and_store, build, draft), range(count)))
            # Storing waits for the disk, so it has threads of its own.
            return list(in_threads(partial(_store, draft), in_threads(build, range(count))))

        profile, results = _build_all(profile, write_shards)
        summary, skills = describe(profile, [built for _, built in results], [s.label for s in sources])
        vocabulary = json.dumps(vars(skills)).encode()
        (draft / SKILLS_FILE).write(vocabulary)
        checksums = {name: value for written, _ in results for name, value in written.items()}
        verify()
        summary = replace(summary, id=key, checksums={SKILLS_FILE: checksum(vocabulary)} | checksums)
        transaction.commit(draft, summary.shown() | to_json(summary))
        return Dataset(summary, skills, transaction.out)
    except BaseException:
        transaction.discard()
        raise


def _items(options: ReadOptions) -> ItemSkills | None:
    return item_skills(options.item_skills, options) if options.item_skills else None


def _build_all[R](
    profile: InputProfile, build: Callable[[InputProfile], list[tuple[R, Built]]]
) -> tuple[InputProfile, list[tuple[R, Built]]]:
    """Build the shards, and again if students' rows, seen together, show that the order runs otherwise."""
    results = build(profile)
    revised = profile.revised(sum((built.trend for _, built in results), Trend()))
    same = revised.reading.order == profile.reading.order and (
        revised.reading.newest_first == profile.reading.newest_first
        or not any(built.has_ties for _, built in results)
    )
    return revised, results if same else build(revised)


def _shard_files(profile: InputProfile, spills: list[Spill], count: int, index: int) -> _Unstored:
    shard, built = build_shard(profile, [spill.read(buckets_of_shard(index, count)) for spill in spills])
    return {f"shards/{name}": content for name, content in shard.files(index).items()}, built


def _store(draft: Location, shard: _Unstored) -> tuple[dict[str, str], Built]:
    return write_files(shard[0], draft), shard[1]


def _build_and_store(
    build: Callable[[int], _Unstored], draft: Location, index: int
) -> tuple[dict[str, str], Built]:
    return _store(draft, build(index))
