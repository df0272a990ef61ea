"""Where a result keeps histories and states: in one layer or, after `--delta` nights, in several.

A layer has some students' whole histories and their states. A student counts in the newest that has them.
"""

from typing import Any, NamedTuple

import polars as pl
import pyarrow as pa

from kqn_dist.core.batch import Floats
from kqn_dist.data.shards import Shard, part_name
from kqn_dist.storage.locations import parquet_bytes

OLDER = "history/layer-"


class Layer(NamedTuple):
    shards: int
    number: int | None = None  # from 0, the oldest. None for the newest, whose states are `states/`

    @property
    def folder(self) -> str:
        return "history" if self.number is None else f"{OLDER}{self.number}"

    @property
    def vocabulary(self) -> str:
        return f"{self.folder}/skills.json"

    def files_of(self, index: int) -> tuple[str, str, str]:
        """The names of a shard's students, responses and states."""
        students, responses = (f"{self.folder}/{name}" for name in Shard.file_names(index))
        part = part_name(index)
        states = f"states/{part}" if self.number is None else f"{self.folder}/{part}.states"
        return students, responses, f"{states}.parquet"

    @property
    def files(self) -> list[str]:
        return [self.vocabulary, *(name for index in range(self.shards) for name in self.files_of(index))]


def states_bytes(students: pl.DataFrame, knowledge: Floats, carried: Any) -> Any:
    """The recurrent state is opaque bytes: Parquet copies those far faster than lists of numbers."""
    number = pa.field("element", pa.float32(), nullable=False)
    vectors = pa.FixedSizeListArray.from_arrays(knowledge.ravel(), type=pa.list_(number, knowledge.shape[1]))
    table = students.to_arrow().append_column(
        pa.field("knowledge_state", vectors.type, nullable=False), vectors
    )
    table = table.append_column(pa.field("recurrent_state", carried.type, nullable=False), carried)
    return parquet_bytes(table, compression="none", use_dictionary=False, write_statistics=False)
