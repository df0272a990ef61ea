"""Polars, pandas and Arrow tables, as Arrow tables without nested records."""

import json
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from kqn_dist.core.errors import InputError
from kqn_dist.data.reading import cells

SAMPLE_ROWS = 100


def as_arrow(data: Any) -> Any:
    if isinstance(data, pl.LazyFrame):
        data = data.collect()
    try:
        if hasattr(data, "iloc"):
            data = _typed(data)
        return flattened(data.to_arrow() if isinstance(data, pl.DataFrame) else pa.table(data))
    except (TypeError, ValueError) as error:
        raise InputError(f"Expected a path, or a Polars, pandas or Arrow table: {error}") from None


def flattened(table: Any) -> Any:
    """With a column `a.b` for each field `b` of a struct `a`."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def sample(table: Any, position: int) -> list[str]:
    """The first values of a column, as text."""
    column = table.column(position).slice(0, SAMPLE_ROWS).drop_null()
    if pa.types.is_duration(column.type):
        lengths = column.cast(pa.duration("us"), safe=False).to_pylist()
        return [str(length.total_seconds()) for length in lengths]
    if pa.types.is_integer(column.type) and len(column):  # its ends tell as much, and sooner
        values = column.to_numpy()
        return [str(values.min()), str(values.max())]
    if cells.is_list(column):
        return []
    return list(
        map(str, (column.cast(pa.string()) if pa.types.is_temporal(column.type) else column).to_pylist())
    )


def _typed(frame: Any) -> Any:
    """A pandas frame without object columns, which may mix numbers, text, lists and records."""
    import pandas as pd

    objects = frame.columns[frame.dtypes == "object"]
    if not len(objects):
        return frame
    frame = frame.copy(deep=False)
    for name in objects:
        column = frame[name]
        if pd.api.types.infer_dtype(column) in ("string", "integer", "boolean"):
            frame[name] = column.astype("string")
        elif any(isinstance(cell, dict) for cell in column):
            inner = pd.json_normalize([cell if isinstance(cell, dict) else {} for cell in column])
            frame = frame.drop(columns=name)
            for key, values in _typed(inner).items():
                frame[f"{name}.{key}"] = values.array
        else:
            frame[name] = pd.array([_written(cell) for cell in column], "string")
    return frame


def _written(cell: Any) -> Any:
    """A list as JSON writes it, and a whole number without the `.0` that pandas may have given it."""
    if isinstance(cell, list | tuple | set | frozenset | np.ndarray):
        return json.dumps([str(_written(entry)) for entry in cell if entry is not None])
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell
