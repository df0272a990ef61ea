"""The folder that `score` writes, as far as the next run reads it."""

import json
from dataclasses import astuple, dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from kqn_dist.core.batch import Flags, Floats, offsets_of
from kqn_dist.core.errors import InputError
from kqn_dist.data import blocks, shards
from kqn_dist.data.dataset import read_checked
from kqn_dist.data.migration import V1
from kqn_dist.data.reading.choices import Reading
from kqn_dist.data.shards import Shard, part_name
from kqn_dist.scoring.continuation import Restarts
from kqn_dist.scoring.states import mark_of
from kqn_dist.storage.locations import Location, parquet_bytes
from kqn_dist.storage.manifests import from_json
from kqn_dist.storage.publishing import MANIFEST, Format, Json

SCORES = Format("score result", 2)
VOCABULARY = "history/skills.json"


@dataclass(frozen=True)
class Counts:
    """See docs/scoring.md. Those of shards add up."""

    students: int = 0
    responses: int = 0
    unknown_skill_responses: int = 0
    new_students: int = 0
    continued_students: int = 0
    idle_students: int = 0
    late_students: int = 0
    rescored_students: int = 0
    replayed_responses: int = 0
    corrected_responses: int = 0
    starting_state_students: int = 0
    history_responses: int = 0

    def __add__(self, other: Counts) -> Counts:
        return Counts(*map(sum, zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Origin:
    """Digests of what a result was made from, by which a repeat of its run is known."""

    request: str = ""  # the input's content, the model and the options
    layout: str = ""  # where in the input's files each row stands
    earlier: str | None = None  # the id of the result that it carries on


@dataclass(frozen=True)
class Manifest:
    """Format 1 lacks the fields that have defaults, but for `files`."""

    id: str
    model: str
    model_digest: str
    counts: Counts
    auc: float | None
    changed_only: bool
    shards: int
    has_student_ids: bool
    inputs: list[str]  # digests of the content of every input so far
    checksums: dict[str, str]
    reading: Reading | None = None
    restarts: Restarts = Restarts()  # noqa: RUF009
    origin: Origin = Origin()
    former_inputs: list[str] = field(default_factory=list)  # `inputs`, as long as the format was 1
    unknown_skills: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, stored: Json, folder: Location) -> Manifest:
        return from_json(cls, stored, (folder / MANIFEST).shown)

    def is_intact(self, folder: Location) -> bool:
        """Whether every file is still there, and as it was written."""
        if not self.sizes.items() <= folder.sizes().items():
            return False
        try:
            for name in self.checksums:
                read_checked(folder, self.checksums, name)
        except InputError:
            return False
        return True


def states_name(index: int) -> str:
    return f"states/{part_name(index)}.parquet"


def states_bytes(students: pl.DataFrame, knowledge: Floats, carried: Any) -> Any:
    """The recurrent state is opaque bytes: Parquet copies those far faster than lists of numbers."""
    number = pa.field("element", pa.float32(), nullable=False)
    vectors = pa.FixedSizeListArray.from_arrays(knowledge.ravel(), type=pa.list_(number, knowledge.shape[1]))
    table = students.to_arrow().append_column(
        pa.field("knowledge_state", vectors.type, nullable=False), vectors
    )
    table = table.append_column(pa.field("recurrent_state", carried.type, nullable=False), carried)
    return parquet_bytes(table, compression="none", use_dictionary=False, write_statistics=False)


@dataclass(frozen=True, eq=False)
class Earlier:
    """The result that a night carries on."""

    folder: Location
    manifest: Manifest
    reading: Reading
    skills: list[str]
    v1: V1 | None

    @classmethod
    def open(cls, folder: Location) -> Earlier | None:
        if (stored := SCORES.read(folder)) is None:
            return None
        manifest = Manifest.of(stored, folder)
        if not manifest.has_student_ids:
            raise InputError(f"{folder.shown} (--from) comes from a log without student ids.")
        v1 = V1.of(stored) if stored["format"] == 1 else None
        if (reading := v1.reading() if v1 else manifest.reading) is None:
            raise InputError(f"{(folder / MANIFEST).shown} is damaged: it does not say how the log was read.")
        skills = json.loads(read_checked(folder, manifest.checksums, VOCABULARY).to_pybytes())
        return cls(folder, manifest, reading, skills, v1)

    @property
    def inputs(self) -> list[str]:
        return [] if self.v1 else self.manifest.inputs

    @property
    def former_inputs(self) -> list[str]:
        return self.manifest.inputs if self.v1 else self.manifest.former_inputs

    def read(self, buckets: range, reading: Reading, states: bool = False) -> Stored:
        """The students of `buckets`. `reading` is tonight's, which follows this result's."""
        parts, cells = [], list[Any]()
        for index in shards.overlapping(buckets, self.manifest.shards):
            shard, places = shards.within(_history(self, index), buckets)
            parts.append(shard)
            cells += self._cells(index)[places].chunks if states else []
        stored, state = Shard.join(parts), pa.chunked_array(cells, pa.large_binary())
        if self.v1 is not None:
            shard = self.v1.upgrade(stored, reading)
        elif reading.grouping != self.reading.grouping:  # tonight is the first to list skills in a cell
            rows = stored.rows.with_columns(student=stored.owners.astype(np.int32))
            shard = Shard(stored.students, blocks.arrange(rows, reading).rows.drop("student"))
        else:
            return Stored(stored, state, np.ones(len(stored), np.bool_))
        moved = (stored.rows["skill"] != shard.rows["skill"]) | (
            stored.rows["correct"] != shard.rows["correct"]
        )
        return Stored(shard, state, np.diff(offsets_of(moved.to_numpy())[shard.offsets]) == 0)

    def content(self, name: str) -> Any:
        return read_checked(self.folder, self.manifest.checksums, name)

    def _cells(self, index: int) -> Any:
        file = pq.ParquetFile(pa.BufferReader(self.content(states_name(index))))
        cells = file.read(["recurrent_state"], use_threads=False).column(0).cast(pa.large_binary())
        if self.v1 is None:
            return cells
        mark, nothing = (
            pa.scalar(b, cells.type) for b in (mark_of(self.manifest.model_digest).tobytes(), b"")
        )
        return pc.binary_join_element_wise(cells, mark, nothing)


@dataclass(frozen=True)
class Stored:
    """Some students of an earlier result."""

    histories: Shard
    cells: Any  # of `recurrent_state`, if they were asked for
    in_order: Flags  # by student: whether the state took in the rows in the order that they now have


@lru_cache(maxsize=1)
def _history(earlier: Earlier, index: int) -> Shard:
    """The shard from which a night takes its sample is the first that it scores."""
    return Shard.read(lambda name: earlier.content(f"history/{name}"), index)
