"""Result tables as Parquet or CSV files."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from kqn_dist.data.arrays import plain_frame
from kqn_dist.storage.locations import Location

SPREADSHEET_ROWS = 1_048_575


def csv_bytes(frame: pl.DataFrame) -> bytes:
    """CSV that a spreadsheet shows as it is: marked as UTF-8, with ' before would-be formulas."""
    formula = r"^([=+\-@\t\r])"
    frame = frame.with_columns(pl.col(pl.String).str.replace(formula, "'$1"))
    frame.columns = pl.Series(frame.columns).str.replace(formula, "'$1").to_list()
    return frame.write_csv().encode("utf-8-sig")


def write_table(file: Location, tables: Callable[[], Iterator[Any]]) -> None:
    """Write one or more Arrow tables as one file, holding one at a time where that is Parquet."""
    if file.name.endswith(".csv"):
        file.write(csv_bytes(pl.concat([plain_frame(table) for table in tables()])))
        return

    def write() -> None:
        first = next(rest := tables())
        floats = [field.name for field in first.schema if pa.types.is_floating(field.type)]
        options = {
            "compression": {name: "none" if name in floats else "lz4" for name in first.column_names},
            # Hashing numbers takes three times as long as compressing them.
            "use_dictionary": [field.name for field in first.schema if not pa.types.is_primitive(field.type)],
            "write_statistics": False,
            "write_batch_size": 2**14,
            "store_schema": False,  # readers then see a dictionary column as the text it stands for
        }
        with file.writer() as stream, pq.ParquetWriter(stream, first.schema, **options) as writer:
            for table in itertools.chain([first], rest):
                writer.write_table(table)

    file.with_retries(write)
