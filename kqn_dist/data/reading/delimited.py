"""Reading CSV and TSV a block of whole records at a time.

Arrow's reader is not used. It cannot see a stray quote swallow rows, and it takes three times as long.
"""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from kqn_dist.core.errors import InputError
from kqn_dist.data.reading import cells
from kqn_dist.data.reading.fields import Fields
from kqn_dist.data.threads import in_threads

_BLOCK_BYTES = 2**20  # its fields stay in a core's own cache
_LONGEST_RECORD = 2**27


def fields(line: str, delimiter: str) -> tuple[str, ...]:
    return tuple(next(csv.reader([line.rstrip("\n")[:100_000]], delimiter=delimiter), ()))


def row_shape(lines: Sequence[str], delimiter: str) -> tuple[int, int]:
    """A row's number of fields, and of those before the first named one. `lines` begin at the header."""
    header, rest = fields(lines[0], delimiter), (fields(line, delimiter) for line in lines[1:])
    rows = [next((row for row in rest if any(row)), header)]
    if len(rows[0]) == len(header):
        return len(header), 0
    rows += filter(any, rest)
    # Some exporters end only the header, or only the rows, with a delimiter.
    if abs(len(rows[0]) - len(header)) == 1 and not max(header, rows[0], key=len)[-1]:
        return len(rows[0]), 0
    # R's write.table begins each row with a name that has no heading.
    named = all(len(row) == len(header) + 1 for row in rows) and len({row[0] for row in rows}) == len(rows)
    if named and (all(row[0].isdecimal() for row in rows) or all(line[:1] == '"' for line in lines)):
        return len(header) + 1, 1
    return len(header), 0


@dataclass(frozen=True)
class Delimited:
    name: str
    delimiter: str
    width: int
    positions: Mapping[str, int]
    may_be_unquoted: bool  # as tab-separated exports are, whose cells may then begin with a quote

    def read(self, stream: Any, skip: int) -> Iterator[Any]:
        """Tables of the `positions`' roles and `line`, from UTF-8 bytes after `skip` lines.

        Text is left as bytes, so that only the cells in use have to decode. A bare missing marker is blank.
        """
        return in_threads(self._table, self._blocks(stream, skip))

    def _blocks(self, stream: Any, skip: int) -> Iterator[tuple[Fields, int]]:
        """Whole records, with the line of the first."""
        rest, last, line = b"", False, skip + 1
        while not last:
            try:
                more = stream.read_buffer(max(_BLOCK_BYTES, len(rest)))
            except (pa.ArrowInvalid, OSError) as error:
                raise InputError(f"{self.name} is damaged after line {line - 1}: {error}") from None
            data, last, first = b"".join((rest, more)), not more, 0
            if not data:
                return
            if skip:
                above = re.match(rb"(?:[^\r\n]*(?:\r\n|\r|\n)){%d}" % skip, data)
                if above is None:
                    rest = data
                    continue
                first, skip = above.end(), 0
            block = self._cut(data, first, last, line)
            self._check_widths(block, line)
            if len(block):
                yield block, line
            rest, line = data[first + block.start(len(block)) :], line + len(block)

    def _cut(self, data: bytes, first: int, last: bool, line: int) -> Fields:
        """The whole records of `data` from byte `first` on."""
        end = len(data) if last else data.rfind(b"\n", first) + 1 or data.rfind(b"\r", first, -1) + 1
        view = np.frombuffer(data, np.uint8)[first:end]
        block = Fields.of(view, self.delimiter, quoted=True)
        suspects = (record for record, later in block.swallowed.tolist() if later >= self.width - 1)
        stray = next((record for record in suspects if self._holds_rows(block.record(record))), None)
        if stray is None and block.is_open and (last or len(data) > _LONGEST_RECORD):
            stray = len(block) - 1
        if stray is None:
            return replace(block, firsts=block.firsts[:-1]) if block.is_open else block
        if self.may_be_unquoted:
            block = Fields.of(view, self.delimiter, quoted=False)
            if np.isin(np.diff(block.firsts), (1, self.width)).all():
                return block
        raise InputError(
            f"{self.name}, line {line + stray}: a quote opens and is not closed on that line, "
            "so it swallows the next rows."
        )

    def _holds_rows(self, record: bytes) -> bool:
        """Whether a further line of a record is a row of its own, and not the text of a quoted cell."""
        first, *rows = (line.decode(errors="replace") for line in record.splitlines())
        if first.count(self.delimiter) < self.width - 1:
            return False
        whole = [row for line in rows if len(row := fields(line, self.delimiter)) == self.width]
        if "correct" not in self.positions:
            return bool(whole) and len(whole) == len(rows)
        answers = pa.array([row[self.positions["correct"]].strip(' "') for row in whole], pa.string())
        return bool(np.isin(cells.answers(answers, None), (cells.WRONG, cells.RIGHT)).any())

    def _check_widths(self, block: Fields, line: int) -> None:
        """Only a row without any value may have more or fewer fields than the header."""
        for record in block.misfits(self.width).tolist():
            if block.record(record).decode(errors="replace").strip().strip(self.delimiter + ' "'):
                raise InputError(
                    f"{self.name}, line {line + record}: {block.firsts[record + 1] - block.firsts[record]} "
                    f"fields where the header has {self.width}. "
                    "The file is cut short, or a delimiter or quote is astray."
                )

    def _table(self, numbered: tuple[Fields, int]) -> Any:
        block, line = numbered
        columns = [block.column(position, self.width) for position in self.positions.values()]
        lines = pa.array(np.arange(line, line + len(block), dtype=np.uint32))
        return pa.Table.from_arrays([*columns, lines], [*self.positions, "line"])
