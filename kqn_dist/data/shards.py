"""The canonical table, for a set of whole students."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from kqn_dist.core.batch import Codes, Histories, Ints, Ragged, offsets_of
from kqn_dist.core.hashing import mix
from kqn_dist.core.jit import compiled
from kqn_dist.data.reading import cells
from kqn_dist.storage.locations import parquet_bytes

BUCKETS = 256
"""Students go by the top byte of their id's hash. A shard is a range of those, so that a population
has one order however many shards it is cut into."""

SHARD_RESPONSES = 2**20

LOG_COLUMNS = ("source", "line", "row_key", "unit")
"""The columns that only lead back to the log's files."""

CODED = ["item", "bundle"]
"""The columns that are stored as dictionaries."""


def shard_count(responses: int) -> int:
    return min(BUCKETS, 1 << (max(responses - 1, 0) // SHARD_RESPONSES).bit_length())


def bucket_of(hashes: NDArray[np.uint64]) -> NDArray[np.uint8]:
    return (hashes >> np.uint64(56)).astype(np.uint8)


def buckets_of_shard(index: int, count: int) -> range:
    return range(index * BUCKETS // count, (index + 1) * BUCKETS // count)


def part_name(index: int) -> str:
    return f"part-{index:05}"


@dataclass(frozen=True)
class Shard(Ragged):
    students: pl.DataFrame  # student_id, hash, responses; ordered by hash
    rows: pl.DataFrame  # student by student, in order: see docs/formats.md

    @cached_property
    def offsets(self) -> Ints:  # type: ignore[override]
        return offsets_of(self.students["responses"].to_numpy())

    @cached_property
    def histories(self) -> Histories:
        names = ("skill", "correct", "start", "block")
        return Histories(self.offsets, {name: self.rows[name].to_numpy() for name in names})

    def is_validation(self) -> NDArray[np.bool_]:
        return np.asarray(self.students["hash"].to_numpy() % np.uint64(5) == 0)

    def _select(self, students: Ints | slice, offsets: Ints, rows: Ints | slice) -> Self:
        return type(self)(self.students[students].with_columns(responses=np.diff(offsets)), self.rows[rows])

    def fingerprint(self, skill_hashes: NDArray[np.uint64]) -> tuple[int, int]:
        """Two sums over students of a hash of their rows, items and times. Sums ignore the sharding."""
        histories, rows = self.histories, self.rows
        further = (
            cells.stable_hash(rows["item"].to_arrow()) if "item" in rows else np.zeros(len(rows), np.uint64)
        )
        for name, factor in (("order", 0x9E3779B97F4A7C15), ("nanos", 0xBF58476D1CE4E5B9)):
            if name in rows:
                further += np.multiply(rows[name].to_numpy(), factor, dtype=np.uint64, casting="unsafe")
        hashes = self.students["hash"].to_numpy().copy()
        _absorb(
            hashes,
            self.offsets,
            histories.tokens,
            histories["start"],
            histories["block"],
            further,
            skill_hashes,
        )
        return int(hashes.sum()), int(mix(hashes).sum())

    def files(self, index: int) -> dict[str, Any]:
        """The content of this shard's two Parquet files, by name."""
        rows = self.rows.to_arrow()
        required = [field.with_nullable(bool(rows[field.name].null_count)) for field in rows.schema]
        numbers = [field.name for field in rows.schema if pa.types.is_integer(field.type)]
        responses = parquet_bytes(
            rows.cast(pa.schema(required)),
            compression="lz4",
            use_dictionary=CODED,
            column_encoding=dict.fromkeys(numbers, "BYTE_STREAM_SPLIT"),
            write_batch_size=2**14,
            write_statistics=False,
        )
        students = parquet_bytes(self.students.to_arrow(), compression="lz4", use_dictionary=False)
        return dict(zip(self.file_names(index), (students, responses), strict=True))

    @staticmethod
    def file_names(index: int) -> tuple[str, str]:
        return f"{part_name(index)}.students.parquet", f"{part_name(index)}.responses.parquet"

    @classmethod
    def read(cls, content: Callable[[str], Any], index: int, columns: list[str] | None = None) -> Shard:
        students, rows = map(content, cls.file_names(index))
        responses = pq.ParquetFile(pa.BufferReader(rows))
        if columns is not None:
            columns = [name for name in columns if name in responses.schema_arrow.names]
        return cls(read_students(students), pl.DataFrame(responses.read(columns, use_threads=False)))

    def recode(self, skills: Codes) -> Shard:
        """Rename skill `k` to `skills[k]`."""
        return Shard(self.students, self.rows.with_columns(skill=skills[self.rows["skill"].to_numpy()]))

    @classmethod
    def join(cls, parts: Sequence[Shard]) -> Shard:
        rows = pl.concat([part.rows for part in parts], how="diagonal")
        return cls(pl.concat([part.students for part in parts]), rows)


def joint_fingerprint(parts: Sequence[tuple[int, int]]) -> str:
    """The fingerprint of a dataset, from those of its shards."""
    return "".join(f"{sum(part[i] for part in parts) % 2**64:016x}" for i in (0, 1))


def overlapping(buckets: range, count: int) -> range:
    """Which of `count` shards hold students of `buckets`."""
    return range(buckets.start * count // BUCKETS, (buckets.stop - 1) * count // BUCKETS + 1)


def read_students(content: Any) -> pl.DataFrame:
    return pl.DataFrame(pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False))


def places_of(students: pl.DataFrame, buckets: range) -> slice:
    """Where the students of `buckets` stand among those of a shard."""
    return slice(*np.searchsorted(bucket_of(students["hash"].to_numpy()), [buckets.start, buckets.stop]))


def within(shard: Shard, buckets: range) -> Shard:
    places = places_of(shard.students, buckets)
    return shard.span(places.start, places.stop)


@compiled()
def _absorb(
    hashes: NDArray[np.uint64],
    offsets: NDArray[np.int64],
    tokens: NDArray[np.int32],
    starts: NDArray[np.bool_],
    blocks: NDArray[np.bool_],
    further: NDArray[np.uint64],
    skill_hashes: NDArray[np.uint64],
) -> None:
    """With no blocks and nothing `further`, this gives the fingerprint of format 1."""
    for student in range(len(hashes)):
        for row in range(offsets[student], offsets[student + 1]):
            flags = np.uint64(4 * blocks[row] + 2 * starts[row] + (tokens[row] & 1)) + further[
                row
            ] * np.uint64(9)
            hashes[student] = mix(hashes[student] ^ (skill_hashes[tokens[row] >> 1] + flags))
