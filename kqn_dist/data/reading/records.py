"""Reading JSON Lines. A dotted name reaches into nested records."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TextIO

import polars as pl
import pyarrow as pa

from kqn_dist.core.errors import InputError
from kqn_dist.data.reading.layouts import plain

Path = tuple[str, ...]

_SURVEYED = 1000  # records whose keys make the header
_SEARCHED = 200_000  # records in which a column that the user named is looked for


class Records:
    def __init__(self, name: str, text: Callable[[], TextIO], wanted: Collection[str]) -> None:
        """In a stream of events, the `wanted` names may first appear a long way down."""
        self._name, self._text = name, text
        self._values: dict[Path, list[str]] = {}
        missing = set(map(plain, wanted))
        with text() as lines:
            for number, line in enumerate(lines, 1):
                if number > (_SEARCHED if missing else _SURVEYED):
                    break
                for path, value in _leaves(self._record(line, number), ()):
                    if path not in self._values:
                        self._values[path] = []
                        missing.discard(plain(".".join(path)))
                    if value is not None and len(self._values[path]) < 100:
                        self._values[path].append(str(value))
        self._paths = list(self._values)
        self.names = tuple(map(".".join, self._paths))

    def sample(self, position: int) -> list[str]:
        return self._values[self._paths[position]]

    def read(self, positions: Mapping[str, int]) -> Iterator[Any]:
        """Tables of text, in which a list is written as in JSON."""
        paths, first = {role: self._paths[i] for role, i in positions.items()}, 1
        with self._text() as text:
            while lines := text.readlines(2**23):
                flat = all(len(path) == 1 for path in paths.values())
                columns = (self._flat if flat else self._nested)(lines, first, paths)
                yield pa.table(columns | {"line": pa.arange(first, first + len(lines))})
                first += len(lines)

    def _flat(self, lines: list[str], first: int, paths: Mapping[str, Path]) -> dict[str, Any]:
        block = "".join("{}\n" if line.isspace() else line for line in lines)
        try:
            frame = pl.read_ndjson(block.encode(), schema={path[0]: pl.String for path in paths.values()})
        except pl.exceptions.PolarsError:
            return self._nested(lines, first, paths)  # slower, but it names the line
        return {role: frame[path[0]].to_arrow() for role, path in paths.items()}

    def _nested(self, lines: list[str], first: int, paths: Mapping[str, Path]) -> dict[str, Any]:
        """Events of different types have different shapes, which no one schema fits."""
        columns: dict[str, list[str | None]] = {role: [] for role in paths}
        for number, line in enumerate(lines, first):
            record = self._record(line, number)
            for role, path in paths.items():
                value = _reach(record, path)
                columns[role].append(value if value is None or isinstance(value, str) else json.dumps(value))
        return {role: pa.array(values, pa.string()) for role, values in columns.items()}

    def _record(self, line: str, number: int) -> dict[str, Any]:
        try:
            record = json.loads(line.strip() or "{}", parse_constant=lambda _: None)
        except ValueError, RecursionError:
            record = None
        if not isinstance(record, dict):
            raise InputError(
                f"{self._name}, line {number}: not one whole, valid JSON record. "
                "JSON Lines has a record a line."
            )
        return record


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(inner, (*path, key))
    elif isinstance(value, list) and any(isinstance(inner, dict) for inner in value):
        for inner in value:
            yield from _leaves(inner, path)
    else:
        yield path, value


def _reach(value: Any, path: Path) -> Any:
    """The value at `path`, or None. A path through a list of records gives a list."""
    for depth, key in enumerate(path):
        if isinstance(value, list):
            return [found for inner in value if (found := _reach(inner, path[depth:])) is not None]
        value = value.get(key) if isinstance(value, dict) else None
    return int(value) if isinstance(value, float) and value.is_integer() else value
