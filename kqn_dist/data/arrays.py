"""Compiled loops over long columns, for the steps at which Arrow and NumPy take several times as long.

Indices are unsigned, which saves numba a test for negative ones. Nothing checks their bounds.
"""

from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from kqn_dist.core.batch import Codes, Ints
from kqn_dist.core.jit import compiled
from kqn_dist.data.intrinsics import copy, word

Bytes = NDArray[np.uint8]
Places = NDArray[np.uint32]

_ODD = np.uint64(0x9E3779B97F4A7C15)


def read_only[T: np.generic](array: NDArray[T]) -> NDArray[T]:
    """A view that numba compiles for once, whoever owns the memory."""
    view = array.view()
    view.flags.writeable = False
    return view


def text_buffers(texts: Any) -> tuple[Places, Bytes]:
    """Where each value of a `string` or `binary` array starts and ends, and the bytes."""
    _, offsets, data = texts.buffers()
    return (
        read_only(np.frombuffer(offsets or bytes(4), np.uint32)[texts.offset :][: len(texts) + 1]),
        read_only(np.frombuffer(data or b"", np.uint8)),
    )


def encode(texts: Any) -> tuple[Codes, Any]:
    """A `string` or `binary` array without nulls as codes into its values, in order of first appearance."""
    codes, firsts = _encode(*text_buffers(texts))
    return codes, texts.take(firsts)


def lookup[T: np.generic](
    table: NDArray[T], codes: Codes | Places, out: NDArray[T] | None = None
) -> NDArray[T]:
    """`table[codes]`, without NumPy's copy of the codes in 64 bits."""
    out = np.empty(len(codes), table.dtype) if out is None else out
    bits = f"u{table.itemsize}"  # one compiled loop for each size
    _lookup(read_only(table).view(bits), read_only(codes).view(np.uint32), out.view(bits))
    return out


def count(codes: Codes, size: int) -> Ints:
    """How often each of `size` codes occurs."""
    return _count(read_only(codes).view(np.uint32), size)


def scatter(column: Any, places: Places) -> Any:
    """A chunked array of numbers, flags or `string`s as one array, with each value moved to its place.

    Unlike `take`, it reads in order, so it stays in the cache while the places run up in a few streams.
    """
    kind, length = column.type, len(column)
    known = scatter(column.is_valid(), places).buffers()[1] if column.null_count else None
    if pa.types.is_string(kind):
        offsets, data = _scatter_texts(*text_buffers(whole(column)), places)
        return pa.Array.from_buffers(kind, length, [known, pa.py_buffer(offsets), pa.py_buffer(data)])
    out, first = np.empty(length, f"u{max(kind.bit_width // 8, 1)}"), 0
    for part in filter(len, column.chunks):
        values = np.frombuffer(part.buffers()[1], np.uint8)
        values = np.unpackbits(values, bitorder="little") if kind == pa.bool_() else values
        values = np.frombuffer(values, out.dtype, len(part), part.offset * out.itemsize)
        _scatter(read_only(values), places[first:], out)
        first += len(part)
    out = np.packbits(out, bitorder="little") if kind == pa.bool_() else out
    return pa.Array.from_buffers(kind, length, [known, pa.py_buffer(out)])


def narrowed(column: Any) -> Any:
    """A chunked array of signed integers in the smallest type that holds them. Others stay as they are."""
    if not pa.types.is_signed_integer(column.type) or column.null_count or not len(column):
        return column
    values = column.to_numpy()
    kind = np.min_scalar_type(min(int(values.min()), -1 - int(values.max()), -1))
    return pa.chunked_array([values.astype(kind, copy=False)])


def plain_frame(table: Any) -> pl.DataFrame:
    """An Arrow table as a Polars frame whose dictionary columns are ordinary text."""

    def plain(column: Any) -> pl.Series:
        if not pa.types.is_dictionary(column.type):
            return pl.Series(column)
        column = whole(column)
        return pl.Series(column.dictionary).gather(pl.Series(column.indices))

    return pl.DataFrame({name: plain(table[name]) for name in table.column_names})


def whole(column: Any) -> Any:
    """A column as one array, without a copy if it is one."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


@compiled()
def _lookup[T: np.generic](table: NDArray[T], codes: Places, out: NDArray[T]) -> None:
    for row in range(len(codes)):
        out[row] = table[codes[row]]


@compiled()
def _count(codes: Places, size: int) -> Ints:
    counts = np.zeros(size, np.int64)
    for row in range(len(codes)):
        counts[codes[row]] += 1
    return counts


@compiled()
def _scatter[T: np.generic](values: NDArray[T], places: Places, out: NDArray[T]) -> None:
    for row in range(len(values)):
        out[places[row]] = values[row]


@compiled()
def _scatter_texts(offsets: Places, data: Bytes, places: Places) -> tuple[Places, Bytes]:
    starts = np.empty(len(offsets), np.uint32)
    for row in range(len(places)):
        starts[places[row]] = offsets[row + 1] - offsets[row]
    total = np.uint32(0)
    for place in range(len(places)):
        starts[place], total = total, total + starts[place]
    starts[-1] = total
    out = np.empty(total, np.uint8)
    for row in range(len(places)):
        copy(out, starts[places[row]], data, offsets[row], offsets[row + 1] - offsets[row])
    return starts, out


@compiled()
def _encode(offsets: Places, data: Bytes) -> tuple[Codes, Places]:
    """Each row's code, and each code's first row, from a hash table that is at most a quarter full.

    A text of under eight bytes is its own key. A longer one has a hash for a key, so its bytes are compared.
    """
    codes = np.empty(len(offsets) - 1, np.int32)
    keys, firsts = np.empty(0, np.uint64), np.empty(0, np.uint32)
    row, found, bits = 0, 0, 10
    while row < len(codes):
        bits += 2
        slots, shift, mask = np.zeros(1 << bits, np.uint32), np.uint64(64 - bits), np.uint64((1 << bits) - 1)
        old_keys, old_firsts = keys, firsts
        keys, firsts = np.empty(len(slots) // 4, np.uint64), np.empty(len(slots) // 4, np.uint32)
        for code in range(found):
            keys[code], firsts[code] = old_keys[code], old_firsts[code]
            slot = keys[code] * _ODD >> shift
            while slots[slot]:
                slot = (slot + np.uint64(1)) & mask
            slots[slot] = code + 1
        while row < len(codes) and found < len(keys):
            start = np.int64(offsets[np.uint64(row)])
            length = np.int64(offsets[np.uint64(row + 1)]) - start
            if length < 8:
                if start + 8 <= len(data):
                    key = word(data, start) & ((np.uint64(1) << np.uint64(8 * length)) - np.uint64(1))
                else:
                    key = np.uint64(0)
                    for i in range(length):
                        key |= np.uint64(data[start + i]) << np.uint64(8 * i)
                key = key << np.uint64(8) | np.uint64(length)
            else:
                key = word(data, start + length - 8)
                for i in range(0, length - 8, 8):
                    key = (key ^ key >> np.uint64(32)) * _ODD + word(data, start + i)
                key = (key ^ key >> np.uint64(32)) * _ODD | np.uint64(8)
            slot = key * _ODD >> shift
            while slots[slot]:
                known = np.uint64(slots[slot] - 1)
                if keys[known] == key:
                    if length < 8:
                        break
                    other = np.int64(offsets[firsts[known]])
                    if offsets[firsts[known] + 1] - other == length:
                        differ = word(data, start + length - 8) ^ word(data, other + length - 8)
                        for i in range(0, length - 8, 8):
                            differ |= word(data, start + i) ^ word(data, other + i)
                        if not differ:
                            break
                slot = (slot + np.uint64(1)) & mask
            if not slots[slot]:
                keys[found], firsts[found], slots[slot] = key, row, found + 1
                found += 1
            codes[np.uint64(row)] = slots[slot] - 1
            row += 1
    return codes, firsts[:found]
