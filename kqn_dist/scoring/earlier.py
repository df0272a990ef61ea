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
from numpy.typing import NDArray

from kqn_dist.core.batch import Flags, offsets_of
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
from kqn_dist.scoring.stored_shards import StoredShard
from kqn_dist.storage.locations import Location, copy_files
from kqn_dist.storage.publishing import MANIFEST

Hashes = NDArray[np.uint64]

MOST_LAYERS = 16
MOST_GROWTH = 0.5
"""Layers are merged once the newer ones together are this share of the oldest one's size."""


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
            is_shared = layer.shards < self.shards and len(buckets) * layer.shards < shards.BUCKETS
            shard = (_latest_of(layer.number) if is_shared else Earlier._shard)(self, layer, index)
            listed = shard.students
            chosen = np.arange(len(listed))[shards.places_of(listed, buckets)]
            if hashes is not None:
                chosen = chosen[np.isin(listed["hash"].to_numpy()[chosen], hashes)]
            if len(newer):
                chosen = chosen[~listed["student_id"].gather(chosen).is_in(newer.implode()).to_numpy()]
            return (shard.histories(chosen), shard.cells(chosen) if states else []) if len(chosen) else None

        layers = self.manifest.layers
        for layer, skills in zip(layers[::-1], self.vocabularies[::-1], strict=True):
            newer = pl.concat([pl.Series(dtype=pl.String), *(part.students["student_id"] for part in parts)])
            found = in_threads(partial(read, layer, newer), shards.overlapping(buckets, layer.shards))
            for part, cells in filter(None, found):
                parts.append(part if skills == self.skills else part.recode(codes_in(skills, self.skills)))
                chunks += cells
        parts = parts or [self._shard(layers[0], 0).histories(np.empty(0, np.int64))]  # for the columns
        shard = Shard(pl.concat(part.students for part in parts), stacked(*(part.rows for part in parts)))
        cells = pa.chunked_array(map(self._marked, chunks) if self.v1 else chunks, pa.large_binary())
        if len(layers) == 1:
            return shard, cells
        order = shard.students.select(pl.arg_sort_by("hash", "student_id").cast(pl.Int64)).to_series()
        return shard.take(order.to_numpy()), cells.take(order.to_numpy()) if states else cells

    def _shard(self, layer: Layer, index: int) -> StoredShard:
        return StoredShard(self._content, layer.files_of(index))

    def _content(self, name: str) -> Any:
        return read_checked(self.folder, self.manifest.checksums, name)

    def _marked(self, cells: Any) -> Any:
        """Cells of format 1, with the mark of their model."""
        mark = pa.scalar(mark_of(self.manifest.model_digest).tobytes(), cells.type)
        return pc.binary_join_element_wise(cells, mark, pa.scalar(b"", cells.type))


@cache
def _latest_of(_layer: int | None) -> Callable[[Earlier, Layer, int], StoredShard]:
    """A delta has few shards, so several shards of the population in a row draw on each of them."""
    return lru_cache(maxsize=1)(Earlier._shard)
