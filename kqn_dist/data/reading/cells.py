"""What single cells mean. Columns with few distinct values are interpreted once per value."""

import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kqn_dist.core.errors import InputError
from kqn_dist.core.hashing import mix
from kqn_dist.core.jit import compiled
from kqn_dist.data.arrays import Bytes, Places, encode, lookup, text_buffers, whole

LIST_SEPARATOR = "\x1f"
"""Joins the entries of a list cell in Parquet or JSON, so that it splits like a text cell."""

MISSING = ("NA", "NULL", "\\N", "nan", "NaN", "<NA>", "#N/A")
"""What R, databases, pandas and Excel write for no value. Other spellings, such as `Na`, may be ids."""

WRONG, RIGHT, BLANK, PARTIAL, ABOVE_ONE, UNREADABLE = range(6)
NOTHING = ("", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>", "\\n", ".", "-")
_WORDS = dict.fromkeys(["true", "correct", "yes", "right", "t", "y"], RIGHT) | dict.fromkeys(
    ["false", "incorrect", "no", "wrong", "f", "n", "hint"], WRONG
)


def is_list(column: Any) -> bool:
    return hasattr(column.type, "value_field")


def text(column: Any) -> Any:
    """Any column as trimmed text, with "" for nothing. Bytes that are not UTF-8 raise UnicodeError.

    `MISSING` markers are nothing, except in bytes: those come from CSV, where only bare ones are.
    """
    column = whole(column)
    if pa.types.is_dictionary(column.type):
        return text(column.dictionary).take(column.indices).fill_null("")
    may_be_marked = not pa.types.is_binary(column.type)
    if is_list(column):
        sizes = pc.list_value_length(column).fill_null(0).to_numpy()
        offsets = np.append(0, np.cumsum(sizes)).astype(np.int32)
        column = pc.binary_join(pa.ListArray.from_arrays(offsets, text(column.flatten())), LIST_SEPARATOR)
        column = pc.utf8_trim(column, LIST_SEPARATOR)
    elif pa.types.is_floating(column.type):  # pandas turns whole ids into floats beside a blank
        values = pl.Series(column).fill_nan(None)
        integer = values.cast(pl.Int64, strict=False)
        written = pl.when(integer == values).then(integer.cast(pl.String)).otherwise(values.cast(pl.String))
        column = pl.select(written).to_series().to_arrow()
    try:
        is_ascii = pa.types.is_binary(column.type) and is_plain(column)  # quicker to see than UTF-8
        column = column.view(pa.string()) if is_ascii else column.cast(pa.string())
    except pa.ArrowNotImplementedError:
        raise InputError(f"A column of type {column.type} cannot be read as ids or answers.") from None
    except pa.ArrowInvalid:
        for value in column.drop_null().to_pylist():
            value.decode()
        raise
    if column.null_count:
        column = column.fill_null("")
    padded, short_word = _inspect(*text_buffers(column))
    if padded:
        column = pc.utf8_trim_whitespace(column)
    if may_be_marked and (padded or short_word):
        column = pc.if_else(pc.is_in(column, pa.array(MISSING)), "", column)
    return column


def distinct(column: Any) -> tuple[NDArray[np.int32], Any]:
    """A column as codes into its values, which are `text` and may repeat once trimmed."""
    column = whole(column)
    if pa.types.is_primitive(column.type) and not pa.types.is_null(column.type):
        encoded = column.dictionary_encode(null_encoding="encode")
        return encoded.indices.to_numpy(), text(encoded.dictionary)
    if column.type not in (pa.binary(), pa.string()):
        column = text(column)
    codes, values = encode(column.fill_null("") if column.null_count else column)
    return codes, text(values)


def answers(values: Any, threshold: float | None) -> NDArray[np.int8]:
    """What each of a `text` array's values says about an answer."""
    meanings = []
    for value in values.to_pylist():
        word = (value if value.isascii() else unicodedata.normalize("NFKC", value)).casefold()
        try:
            score = float(word.removesuffix("%").replace(",", ".")) / (100 if "%" in word else 1)
        except ValueError:
            score = None
        if word in NOTHING or (score is not None and score < 0):
            meanings.append(BLANK)
        elif score is None or not np.isfinite(score):
            meanings.append(_WORDS.get(word.removesuffix("."), UNREADABLE))
        elif threshold is not None:
            meanings.append(RIGHT if score >= threshold else WRONG)
        else:
            meanings.append({0.0: WRONG, 1.0: RIGHT}.get(score, PARTIAL if score < 1 else ABOVE_ONE))
    return np.array(meanings, np.int8)


def is_blank(texts: Any) -> NDArray[np.bool_]:
    offsets, _ = text_buffers(texts)
    return np.asarray(offsets[1:] == offsets[:-1])


def as_seen(name: str) -> str:
    """Without what a reader cannot see: no-break spaces, and how an accent is encoded."""
    return name if name.isascii() else unicodedata.normalize("NFC", name.replace("\u00a0", " "))


def plainest_spellings(names: Iterable[str]) -> dict[str, str]:
    """For each name `as_seen`, the given spelling that stands for all that look the same."""
    seen = {name: as_seen(name) for name in sorted(set(names))}
    return {plain: name for name, plain in seen.items()} | {p: p for name, p in seen.items() if name == p}


def is_plain(texts: Any) -> bool:
    """Whether `texts` are all ASCII."""
    offsets, data = text_buffers(texts)
    return bool(data[offsets[0] : offsets[-1]].max(initial=0) < 128)


def student_hash(ids: Any, exact: bool = False) -> NDArray[np.uint64]:
    """The `stable_hash` of ids `as_seen`, or with `exact` as they are spelled."""
    ids = ids.cast(pa.string())
    if exact or is_plain(ids):
        return stable_hash(ids)
    codes, spellings = encode(ids)
    return lookup(stable_hash(pa.array(map(as_seen, spellings.to_pylist()), pa.string())), codes)


def stable_hash(texts: Any) -> NDArray[np.uint64]:
    """FNV-1a of the UTF-8 bytes, mixed. Shards, splits and fingerprints rest on it: never change it."""
    return _hash(*text_buffers(texts.cast(pa.string())))


@compiled()
def _inspect(offsets: Places, data: Bytes) -> tuple[bool, bool]:
    """Whether some text may need trimming, and whether some may be a `MISSING` marker."""
    short_word = False
    for row in range(len(offsets) - 1):
        low, high = offsets[row], offsets[row + 1]
        if low < high and not (32 < data[low] < 128 and 32 < data[np.uint64(high - 1)] < 128):
            return True, True
        if 2 <= high - low <= 4:  # each marker has an N among its first two characters
            short_word |= data[low] | 32 == 110 or data[low + 1] | 32 == 110
    return False, short_word


@compiled()
def _hash(offsets: Places, data: Bytes) -> NDArray[np.uint64]:
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for row in range(len(hashes)):
        value = np.uint64(0xCBF29CE484222325)
        for i in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            value = (value ^ np.uint64(data[i])) * np.uint64(0x100000001B3)
        hashes[row] = mix(value)
    return hashes
