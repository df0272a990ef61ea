"""The result that a night carries on: reading its students, and handing on its layers."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from kqn_dist.core.batch import Flags, Ints, offsets_of
from kqn_dist.core.errors import InputError, KqnError
from kqn_dist.data import blocks, shards
from kqn_dist.data.dataset import codes_in, read_checked
from kqn_dist.data.migration import V1
from kqn_dist.data.reading.choices import Reading
from kqn_dist.data.shards import Shard
from kqn_dist.data.threads import in_threads
from kqn_dist.scoring.layers import Layer
from kqn_dist.scoring.merging import stacked
from kqn_dist.scoring.results import SCORES, Manifest
from kqn_dist.scoring.states import mark_of
from kqn_dist.storage.locations import Location, copy_files
from kqn_dist.storage.publishing import MANIFEST

Hashes = NDArray[np.uint64]

MOST_LAYERS = 16
MOST_GROWTH = 0.5
"""Layers are merged once the newer ones together are this share of the oldest one's size."""

_CELLS_AT_ONCE = 1024  # so many stay in the processor's cache


@dataclass(frozen=True)
class Stored:
    """Some students of an earlier result."""

    histories: Shard
    cells: Any  # of `recurrent_state`, if they were asked for
    in_order: Flags  # by student: whether the state took in the rows in the order that they now have


@dataclass(frozen=True, eq=False)
class Earlier:
    folder: Location
    manifest: Manifest
    reading: Reading
    vocabularies: list[list[str]]  # by layer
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
        texts = (read_checked(folder, manifest.checksums, layer.vocabulary) for layer in manifest.layers)
        return cls(folder, manifest, reading, [json.loads(text.to_pybytes()) for text in texts], v1)

    @property
    def skills(self) -> list[str]:
        """Those of all layers, and what the codes that `read` gives stand for."""
        return self.vocabularies[-1]

    @property
    def shards(self) -> int:
        """Into how many to cut all its students."""
        return self.manifest.layers[0].shards

    @property
    def inputs(self) -> list[str]:
        return [] if self.v1 else self.manifest.inputs

    @property
    def former_inputs(self) -> list[str]:
        return self.manifest.inputs if self.v1 else self.manifest.former_inputs

    def can_hand_on(self, out: Location, reading: Reading) -> bool:
        """Whether its layers may stay as they are, under one more that is read in that way."""
        sizes = self.manifest.sizes
        oldest, *newer = (sum(sizes.get(name, 0) for name in layer.files) for layer in self.manifest.layers)
        has_room = len(newer) + 1 < MOST_LAYERS and sum(newer) <= MOST_GROWTH * oldest
        is_current = self.v1 is None and reading.grouping == self.reading.grouping
        return has_room and is_current and out.root == self.folder.root

    def hand_on(self, draft: Location) -> dict[str, str]:
        """Make its layers the older ones of `draft`. Gives their files' checksums."""
        manifest, sizes, names = self.manifest, self.folder.sizes(), dict[str, str]()
        for number, layer in enumerate(manifest.layers):
            names.update(zip(layer.files, Layer(layer.shards, number).files, strict=True))
        for name in names:
            if sizes.get(name) != manifest.sizes.get(name):
                self._content(name)  # which says how it is damaged
        copy_files([(self.folder / name, draft / new) for name, new in names.items()])
        if (SCORES.read(self.folder) or {}).get("id") != manifest.id:
            raise KqnError(f"{self.folder.shown} (--from) was replaced meanwhile. Run the command again.")
        return {new: manifest.checksums[name] for name, new in names.items()}

    def read(
        self, buckets: range, reading: Reading, states: bool = False, hashes: Hashes | None = None
    ) -> Stored:
        """The students of `buckets`, or only those with these `hashes`. `reading` is tonight's."""
        stored, cells = self._students(buckets, states, hashes)
        if self.v1 is not None:
            shard = self.v1.upgrade(stored, reading)
        elif reading.grouping != self.reading.grouping:  # tonight is the first to list skills in a cell
            rows = stored.rows.with_columns(student=stored.owners.astype(np.int32))
            shard = Shard(stored.students, blocks.arrange(rows, reading).rows.drop("student"))
        else:
            return Stored(stored, cells, np.ones(len(stored), np.bool_))
        moved = (stored.rows["skill"] != shard.rows["skill"]) | (
            stored.rows["correct"] != shard.rows["correct"]
        )
        return Stored(shard, cells, np.diff(offsets_of(moved.to_numpy())[shard.offsets]) == 0)

    def _students(self, buckets: range, states: bool, hashes: Hashes | None) -> tuple[Shard, Any]:
        """Each from the newest layer that has them."""
        parts, chunks = list[Shard](), list[Any]()

        def read(layer: Layer, newer: pl.Series, index: int) -> tuple[Shard, list[Any]] | None:
            names = layer.files_of(index)
            is_shared = layer.shards < self.shards and len(buckets) * layer.shards < shards.BUCKETS
            whole = _latest_of(layer.number)(self, layer, index, states) if is_shared else None
            students = whole[0].students if whole else shards.read_students(self._content(names[0]))
            chosen = np.arange(len(students))[shards.places_of(students, buckets)]
            if hashes is not None:
                chosen = chosen[np.isin(students["hash"].to_numpy()[chosen], hashes)]
            if len(newer):
                chosen = chosen[~students["student_id"].gather(chosen).is_in(newer.implode()).to_numpy()]
            if whole:
                return whole[0].take(chosen), [whole[1].take(chosen)] if states else []
            if not len(chosen) and index > shards.overlapping(buckets, layer.shards).start:
                return None  # the first shard gives the columns, even if there is nobody
            part = Shard.read_some(students, self._content(names[1]), chosen)
            return part, self._cells(names[2], chosen) if states and len(chosen) else []

        for layer, skills in zip(self.manifest.layers[::-1], self.vocabularies[::-1], strict=True):
            newer = pl.concat([pl.Series(dtype=pl.String), *(part.students["student_id"] for part in parts)])
            found = in_threads(partial(read, layer, newer), shards.overlapping(buckets, layer.shards))
            for part, cells in filter(None, found):
                parts.append(part if skills == self.skills else part.recode(codes_in(skills, self.skills)))
                chunks += cells
        shard = Shard(pl.concat(part.students for part in parts), stacked(*(part.rows for part in parts)))
        cells = pa.chunked_array(chunks, pa.large_binary())
        if not self.manifest.older_shards:
            return shard, cells
        order = shard.students.select(pl.arg_sort_by("hash", "student_id").cast(pl.Int64)).to_series()
        return shard.take(order.to_numpy()), cells.take(order.to_numpy()) if states else cells

    def _whole(self, layer: Layer, index: int, states: bool) -> tuple[Shard, Any]:
        shard = Shard.read(lambda name: self._content(f"{layer.folder}/{name}"), index)
        cells = self._cells(layer.files_of(index)[2], np.arange(len(shard))) if states else []
        return shard, pa.chunked_array(cells, pa.large_binary()).combine_chunks()

    def _content(self, name: str) -> Any:
        return read_checked(self.folder, self.manifest.checksums, name)

    def _cells(self, name: str, chosen: Ints) -> list[Any]:
        file, chunks, first = pq.ParquetFile(pa.BufferReader(self._content(name))), [], 0
        for batch in file.iter_batches(_CELLS_AT_ONCE, columns=["recurrent_state"], use_threads=False):
            cells = batch.column(0).cast(pa.large_binary())
            low, high = np.searchsorted(chosen, [first, first + len(cells)])
            chunks.append(cells if high - low == len(cells) else cells.take(chosen[low:high] - first))
            first += len(cells)
        if self.v1 is None:
            return chunks
        mark, nothing = (
            pa.scalar(b, pa.large_binary()) for b in (mark_of(self.manifest.model_digest).tobytes(), b"")
        )
        return [pc.binary_join_element_wise(cells, mark, nothing) for cells in chunks]


@cache
def _latest_of(_layer: int | None) -> Callable[[Earlier, Layer, int, bool], tuple[Shard, Any]]:
    """A delta has few shards, so several shards of the population in a row draw on each of them."""
    return lru_cache(maxsize=1)(Earlier._whole)
