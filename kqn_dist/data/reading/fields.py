"""Finding the fields of CSV bytes, and copying out those of one column.

A record ends at LF, CRLF or CR. A field that begins with a quote runs to the closing one, over delimiters
and line breaks, and has two quotes for one. Any other quote is an ordinary character.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numba.cpython.unsafe.numbers import trailing_zeros

from kqn_dist.core.batch import Ints
from kqn_dist.core.jit import compiled
from kqn_dist.data.arrays import Bytes, Places
from kqn_dist.data.intrinsics import LANES, copy, matches
from kqn_dist.data.reading.cells import MISSING

_QUOTE, _NEWLINE, _RETURN = b'"\n\r'
_SHORT = 16  # bytes that one instruction copies

_MARKERS = [
    f"{before}{marker}{after}".encode() for marker in MISSING for before in ("", " ") for after in ("", " ")
]
_LONGEST_MARKER = max(map(len, _MARKERS))
_MARKER_KEYS = np.array([int.from_bytes(b"\x01" + marker) for marker in _MARKERS])
_OPENS_MARKER = np.isin(np.arange(256), [marker[0] for marker in _MARKERS])


@dataclass(frozen=True)
class Fields:
    data: Bytes
    quoted: bool  # False where every quote is an ordinary character
    starts: Places  # of each field, and of the one that would follow the last
    firsts: Places  # the first field of each record, and of the one that would follow the last
    swallowed: Ints  # [records with a quoted line break, 2]: its number, and its delimiters after that break
    is_open: bool  # the last record stops inside quotes

    @classmethod
    def of(cls, data: Bytes, delimiter: str, quoted: bool) -> Fields:
        return cls(data, quoted, *_scan(data, ord(delimiter), quoted))

    def __len__(self) -> int:
        return len(self.firsts) - 1

    def start(self, record: int) -> int:
        return min(int(self.starts[self.firsts[record]]), len(self.data))

    def record(self, number: int) -> bytes:
        return self.data[self.start(number) : self.start(number + 1)].tobytes()

    def misfits(self, width: int) -> Ints:
        """The records that have another number of fields, apart from empty lines."""
        records = np.flatnonzero(self.firsts[1:] - self.firsts[:-1] != width)
        openings = self.data[self.starts[self.firsts[records]]]
        return np.compress((openings != _NEWLINE) & (openings != _RETURN), records)

    def column(self, position: int, width: int) -> Any:
        """A `binary` array, which is blank for a bare `MISSING` marker and for a record of another width."""
        if not 0 <= position < width:
            return pa.repeat(b"", len(self))
        offsets, values = _column(self.data, self.starts, self.firsts, position, width, self.quoted)
        return pa.Array.from_buffers(pa.binary(), len(self), [None, *map(pa.py_buffer, (offsets, values))])


@compiled()
def _scan(data: Bytes, delimiter: int, quoted: bool) -> tuple[Places, Places, Ints, bool]:
    delimiters = breaks = np.uint32(0)
    for place in range(len(data)):
        delimiters = np.uint32(delimiters + (data[place] == np.uint8(delimiter)))
        breaks = np.uint32(breaks + (data[place] <= _RETURN))
    starts, firsts = np.empty(delimiters + breaks + 2, np.uint32), np.empty(breaks + 2, np.uint32)
    swallowed = np.empty((breaks + 1, 2), np.int64)
    starts[0] = firsts[0] = 0
    field = record = broken = 0
    opening, later, inside = 0, -1, False  # a quote at `opening` opens; `later` counts after a quoted break
    for base in range(0, len(data), LANES):
        if base + LANES <= len(data):
            marks = matches(data, base, delimiter) | matches(data, base, _QUOTE)
            marks |= matches(data, base, _NEWLINE) | matches(data, base, _RETURN)
        else:
            marks = (np.uint64(1) << np.uint64(len(data) - base)) - np.uint64(1)
        while marks:
            place = base + int(np.int64(trailing_zeros(marks)))
            byte, marks = data[np.uint64(place)], marks & (marks - np.uint64(1))
            if byte == delimiter:
                later += later >= 0
                if not inside:
                    field, opening = field + 1, place + 1
                    starts[np.uint64(field)] = opening
            elif byte == _QUOTE:
                if inside:  # it closes, unless the next byte is a quote too
                    inside, opening = False, place + 1
                else:
                    inside = quoted and place == opening
            elif byte == _NEWLINE or (
                byte == _RETURN and (place + 1 == len(data) or data[place + 1] != _NEWLINE)
            ):
                if inside:
                    later = max(later, 0)
                    continue
                if later >= 0:
                    swallowed[broken, 0], swallowed[broken, 1] = record, later
                    broken, later = broken + 1, -1
                field, record, opening = field + 1, record + 1, place + 1
                starts[np.uint64(field)], firsts[np.uint64(record)] = opening, field
    if starts[firsts[record]] < len(data):  # a last record without its line break
        if later >= 0:
            swallowed[broken, 0], swallowed[broken, 1] = record, later
            broken += 1
        field, record = field + 1, record + 1
        starts[field], firsts[record] = len(data) + 1, field
    return starts[: field + 1], firsts[: record + 1], swallowed[:broken].copy(), inside


@compiled()
def _column(
    data: Bytes, starts: Places, firsts: Places, position: int, width: int, quoted: bool
) -> tuple[Places, Bytes]:
    offsets, values, size = np.empty(len(firsts), np.uint32), np.empty(len(data) + _SHORT, np.uint8), 0
    for record in range(len(firsts) - 1):
        offsets[record] = size
        if firsts[record + 1] - firsts[record] != width:
            continue
        field = np.uint64(firsts[record] + position)
        low, high = int(np.int64(starts[field])), int(np.int64(starts[field + np.uint64(1)])) - 1
        if low == high:
            continue
        if data[np.uint64(high - 1)] == _RETURN:
            high -= 1
        first = data[np.uint64(low)]
        if first == _QUOTE and quoted:
            inside, opening = True, low
            for place in range(low + 1, high):
                byte = data[np.uint64(place)]
                if byte == _QUOTE and inside:
                    inside, opening = False, place + 1
                else:
                    inside |= byte == _QUOTE and place == opening
                    values[np.uint64(size)], size = byte, size + 1
            continue
        if _OPENS_MARKER[first] and high - low <= _LONGEST_MARKER:
            key, is_marker = 1, False
            for place in range(low, high):
                key = key << 8 | data[place]
            for marker in range(len(_MARKER_KEYS)):
                is_marker |= _MARKER_KEYS[marker] == key
            if is_marker:
                continue
        has_room = low + _SHORT <= len(data)
        if has_room:
            copy(values, size, data, low, _SHORT)
        if high - low > _SHORT or not has_room:  # as an `else`, both copies would become one call of memcpy
            copy(values, size, data, low, high - low)
        size += high - low
    offsets[-1] = size
    exact = np.empty(size, np.uint8)
    copy(exact, 0, values, 0, size)
    return offsets, exact
