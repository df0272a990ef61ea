"""The first pass over a log on disk: cleaning chunks, and spilling their rows bucketed by student."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kqn_dist.core.batch import Ints, offsets_of
from kqn_dist.core.jit import compiled
from kqn_dist.data import arrays
from kqn_dist.data.arrays import Places
from kqn_dist.data.limits import check_history, check_skill_count
from kqn_dist.data.reading import cells, reader
from kqn_dist.data.reading.cleaning import Findings, clean
from kqn_dist.data.reading.items import ItemSkills
from kqn_dist.data.reading.options import ReadOptions
from kqn_dist.data.reading.sources import Source
from kqn_dist.data.shards import BUCKETS
from kqn_dist.data.threads import in_threads
from kqn_dist.storage.locations import Location

_GROUPS = 2**16  # of students, by the top bits of their hash; a bucket is a range of these


@dataclass(frozen=True)
class Spill:
    """A chunk's rows on disk: an Arrow batch for each bucket that has any, with the rows in their order.

    Integers have the smallest type that holds them.
    """

    file: Location
    schema: Any
    offsets: Ints  # where each bucket's bytes begin

    def read(self, buckets: range) -> Any:
        first, end = self.offsets[[buckets.start, buckets.stop]].tolist()

        def read() -> Any:
            with self.file.open() as stream:
                stream.seek(first)
                return stream.read_buffer(end - first)

        messages = pa.ipc.MessageReader.open_stream(self.file.with_retries(read)) if first < end else ()
        return pa.Table.from_batches(
            [pa.ipc.read_record_batch(m, self.schema) for m in messages], self.schema
        )


def spill(
    options: ReadOptions, items: ItemSkills | None, scratch: Location, sources: Sequence[Source]
) -> list[tuple[Findings, Spill]]:
    """Read `sources` into `scratch`. An input that passes a limit is refused as soon as that shows."""
    spills: list[tuple[Findings, Spill]] = []
    skills: set[str] = set()
    crowding = np.zeros(_GROUPS, np.int64)

    def spill_chunk(chunk: reader.Chunk) -> tuple[Findings, Spill, Any]:
        rows, findings = clean(chunk, options, items)
        check_skill_count(len(findings.skills), findings.match.names)
        places, crowd = _by_bucket(cells.student_hash(arrays.whole(rows["student"]), options.keeps_v1_ids))
        columns = [arrays.scatter(arrays.narrowed(column), places) for column in rows.columns]
        batch = pa.record_batch(columns, rows.column_names)
        file, sizes = scratch / f"{uuid.uuid4().hex}.arrow", crowd.reshape(BUCKETS, -1).sum(1)
        return (
            findings,
            Spill(file, batch.schema, file.with_retries(lambda: _write(file, batch, sizes))),
            crowd,
        )

    for findings, done, crowd in in_threads(spill_chunk, reader.read_files(sources, options)):
        spills.append((findings, done))
        skills.update(findings.skills)
        crowding += crowd
        check_skill_count(len(skills), findings.match.names)
        check_history(int(crowding.max() - 2 * crowding.mean()))
    return spills


def _write(file: Location, batch: Any, sizes: Ints) -> Ints:
    written = np.zeros(BUCKETS, np.int64)
    with file.writer(durable=False) as stream:
        for bucket, (first, size) in enumerate(zip(offsets_of(sizes).tolist(), sizes.tolist(), strict=False)):
            if size:
                written[bucket] = stream.write(batch.slice(first, size).serialize())
    return offsets_of(written)


@compiled()
def _by_bucket(hashes: NDArray[np.uint64]) -> tuple[Places, NDArray[np.uint32]]:
    """Each row's place once rows are sorted by bucket, and the number of rows in each of the `_GROUPS`."""
    crowd, places = np.zeros(_GROUPS, np.uint32), np.empty(len(hashes), np.uint32)
    for row in range(len(hashes)):
        crowd[hashes[row] >> np.uint64(48)] += 1
    free = np.zeros(BUCKETS + 1, np.uint32)
    for group in range(_GROUPS):
        free[group // (_GROUPS // BUCKETS) + 1] += crowd[group]
    for bucket in range(BUCKETS):
        free[bucket + 1] += free[bucket]
    for row in range(len(hashes)):
        bucket = hashes[row] >> np.uint64(56)
        places[row] = free[bucket]
        free[bucket] += 1
    return places, crowd
