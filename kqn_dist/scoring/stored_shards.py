"""Reading some students from one shard of a result's layer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from kqn_dist.core.batch import Ints, offsets_of, rows_of
from kqn_dist.data.arrays import plain_frame
from kqn_dist.data.shards import CODED, Shard, read_students

_CELLS_AT_ONCE = 1024  # so many stay in the processor's cache


@dataclass(frozen=True)
class StoredShard:
    """Each file is read when it is first needed. `chosen` students are given by place, in order."""

    content: Callable[[str], Any]
    names: tuple[str, str, str]  # as `Layer.files_of` gives them

    @cached_property
    def students(self) -> pl.DataFrame:
        return read_students(self.content(self.names[0]))

    def histories(self, chosen: Ints) -> Shard:
        if len(chosen) == len(self.students):
            return Shard(self.students, plain_frame(self._rows))
        _, rows = rows_of(offsets_of(self.students["responses"].to_numpy()), chosen)
        return Shard(self.students[chosen], plain_frame(self._rows.take(rows)))

    def cells(self, chosen: Ints) -> list[Any]:
        """Their `recurrent_state`, in chunks."""
        file, chunks, first = pq.ParquetFile(pa.BufferReader(self._states)), [], 0
        for batch in file.iter_batches(_CELLS_AT_ONCE, columns=["recurrent_state"], use_threads=False):
            cells = batch.column(0).cast(pa.large_binary())
            low, high = np.searchsorted(chosen, [first, first + len(cells)])
            chunks.append(cells if high - low == len(cells) else cells.take(chosen[low:high] - first))
            if high == len(chosen):
                break
            first += len(cells)
        return chunks

    @cached_property
    def _rows(self) -> Any:
        """Ids stay coded, so that only those of chosen students become text."""
        content = self.content(self.names[1])
        coded = [name for name in pq.read_schema(pa.BufferReader(content)).names if name in CODED]
        return pq.ParquetFile(pa.BufferReader(content), read_dictionary=coded).read(use_threads=False)

    @cached_property
    def _states(self) -> Any:
        return self.content(self.names[2])
