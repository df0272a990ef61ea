"""Ordering rows and grouping them into attempts and blocks, by the rules of docs/inputs.md.

An attempt is one answer. A block is a run of attempts that are all predicted from the state before it.
Neither may depend on the answers, or a prediction could read its answer from how rows are grouped.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from kqn_dist.core.batch import Flags
from kqn_dist.core.errors import InputError
from kqn_dist.core.jit import compiled
from kqn_dist.data.arrays import Places
from kqn_dist.data.reading.choices import Reading
from kqn_dist.data.sorting import changes, in_order, moments, sort_order, time_columns

BY_ID = "attempt id"
BY_CELL = "skills in one cell"


@dataclass(frozen=True)
class Arranged:
    rows: pl.DataFrame  # in order, with `start` and `block`, and each attempt's skills ascending
    duplicates: pl.DataFrame  # left out: they repeat an attempt id and skill
    regraded: pl.DataFrame  # the same with another answer, which replaced the earlier one
    joined: dict[str, int]  # by cause: rows that joined an attempt opened by another


def arrange(rows: pl.DataFrame, reading: Reading) -> Arranged:
    """Order and group the rows of whole students, given in their order of arrival.

    Rows have integer `student` and `skill`, `correct`, and where known `order`, `nanos`, `counter`, `item`,
    `attempt` and `bundle`. A false `start` keeps a row in the attempt of the row before. Arranging earlier
    results with new rows after them gives the same as arranging all the rows at once.
    """
    if "nanos" in rows and rows["nanos"].has_nulls():
        rows = rows.with_columns(pl.col("nanos").fill_null(0))
    arranged = _attempts(in_order(rows))
    return Arranged(_blocks(arranged.rows, reading), arranged.duplicates, arranged.regraded, arranged.joined)


def _with(rows: pl.DataFrame, name: str, flags: Flags | pl.Series) -> pl.DataFrame:
    """`with_columns` without a query plan, which would be much of the time that a small table takes."""
    return (rows.drop(name) if name in rows else rows).hstack([pl.Series(name, flags)])


def _filled(rows: pl.DataFrame, name: str) -> Flags:
    """Whether each row has a value in a text column."""
    return (_texts(rows, name) != "").to_numpy() if name in rows else np.zeros(len(rows), np.bool_)


def _texts(rows: pl.DataFrame, name: str) -> pl.Series:
    return rows[name].fill_null("") if rows[name].has_nulls() else rows[name]


def _attempts(rows: pl.DataFrame) -> Arranged:
    """Join rows that are in order. An attempt stands where its first row stood."""
    none = rows.clear()
    if "start" not in rows and "attempt" not in rows:
        return Arranged(_with(rows, "start", np.ones(len(rows), np.bool_)), none, none, {})
    index, has_id = np.arange(len(rows)), _filled(rows, "attempt")
    leaders, keep, duplicates, regraded = index.copy(), np.ones(len(rows), np.bool_), none, none
    if "start" in rows:
        opens = rows["start"].fill_null(True).to_numpy() | has_id | moments(rows)
        leaders = np.maximum.accumulate(np.where(opens, index, 0))
    if has_id.any() and len(shared := _by_id(rows.with_columns(index=index).filter(has_id))):
        places = shared["index"].to_numpy()
        leaders[places], keep[places] = shared["leader"].to_numpy(), ~shared["repeated"].to_numpy()
        regrades = shared["regraded"].to_numpy()
        duplicates, regraded = rows[places[~keep[places] & ~regrades]], rows[places[regrades]]
        if regrades.any():
            rows = rows.with_columns(rows["correct"].clone().scatter(places, shared["final"]))
    follows = (leaders != index) & keep
    counts = {BY_ID: follows & has_id, BY_CELL: follows & ~has_id}
    joined = {cause: int(np.count_nonzero(flags)) for cause, flags in counts.items() if flags.any()}
    if not joined and keep.all():
        return Arranged(_with(rows, "start", np.ones(len(rows), np.bool_)), none, none, {})
    places = index[keep][sort_order(leaders[keep], rows["skill"].to_numpy()[keep])]
    shared_columns = [name for name in ("order", "nanos", "counter", "bundle") if name in rows]
    of_leader = [rows[name].gather(leaders[places]) for name in shared_columns]
    rows = rows[places].with_columns(*of_leader, start=changes(leaders[places]))
    return Arranged(rows, duplicates, regraded, joined)


def _by_id(rows: pl.DataFrame) -> pl.DataFrame:
    """The rows that share their attempt id, with their `leader` and their `final` answer.

    Those that repeat a skill of their attempt are `repeated`, and `regraded` if they change its answer.
    """
    keys = rows.select("student", "attempt").hash_rows()  # quicker to compare; `over` below is exact
    shared = rows.filter(keys.is_duplicated())
    if shared.is_empty():
        return shared
    shared = shared.with_columns(leader=pl.col("index").min().over("student", "attempt"))
    leaders, skills = (shared[name].to_numpy().astype(np.int64) for name in ("leader", "skill"))
    places = sort_order(leaders, skills)
    shared, follows = shared[places], ~changes(leaders[places])
    repeated, correct = ~changes(leaders[places], skills[places]), shared["correct"].to_numpy()
    regraded = repeated & changes(correct)
    final = correct[np.append(~repeated[1:], True)][np.cumsum(~repeated) - 1]
    clashes = {"answers": follows & changes(final)}
    for name in time_columns(rows):  # another answer at another time is another try
        clashes["answers"] |= regraded & changes(shared[name].to_numpy())
    if "item" in rows:
        clashes["items"] = follows & shared["item"].ne_missing(shared["item"].shift()).to_numpy()
    for what, clash in clashes.items():
        if clash.any():
            raise not_one_answer(shared.filter(clash), what)
    return shared.select("index", "leader", repeated=repeated, regraded=regraded, final=final)


def not_one_answer(rows: pl.DataFrame, what: str) -> InputError:
    line = next(iter(rows["line"].drop_nulls()), None) if "line" in rows else None
    return InputError(
        f"Attempt id '{rows['attempt'][0]}' has different {what}{f' (see line {line})' if line else ''}, "
        "so that column does not identify one answer. Ignore it with --attempt-col none, "
        "and name it with --bundle-col if it stands for a quiz."
    )


def _blocks(rows: pl.DataFrame, reading: Reading) -> pl.DataFrame:
    """Rows in attempts, with `block`. A row without the log's bundle or attempt id takes the next rule."""
    has_items, ordered = "item" in rows, "order" in rows
    by_runs = has_items and (not ordered or reading.is_counter)
    bundled = _filled(rows, "bundle")
    alone = ~bundled & (reading.row_is_answer or _filled(rows, "attempt"))
    if not ordered:
        alone |= ~bundled & ~_filled(rows, "item")
    opens = moments(rows)
    if alone.all() or (ordered and not by_runs and not bundled.any() and opens.all()):
        return _with(rows, "block", rows["start"])

    # Rows of one block have one label: a hash of their bundle or item, or the number of their attempt.
    start = rows["start"].to_numpy()
    labels = _texts(rows, "item").hash().to_numpy() if has_items else np.zeros(len(rows), np.uint64)
    if alone.any():
        labels = np.where(alone, np.cumsum(start, dtype=np.uint64), labels)
    if bundled.any():
        labels = np.where(bundled, rows["bundle"].hash(1).to_numpy(), labels)
    if ordered and (places := _gathered(opens, labels)) is not None:
        rows, start, labels = rows[places], start[places], labels[places]
        bundled, alone = bundled[places], alone[places]

    block = changes(rows["student"].to_numpy(), labels)
    runs = ~bundled & ~alone & _filled(rows, "item") if by_runs else np.zeros(len(rows), np.bool_)
    if by_runs:
        _cut_runs(block, runs, ~opens & ordered, rows["skill"].to_numpy().astype(np.int32))
    if ordered:
        block |= opens & ~bundled & ~runs
    return _with(rows, "block", block & start)


def _gathered(opens: Flags, labels: NDArray[np.uint64]) -> Places | None:
    """The order that brings together a moment's rows of one label, or None if they are together."""
    moment = np.cumsum(opens) - 1
    stretches = np.flatnonzero(opens | changes(labels))
    crowded = stretches[np.bincount(moment[stretches])[moment[stretches]] > 2]
    frame = pl.DataFrame({"moment": moment[crowded], "label": labels[crowded], "first": crowded})
    firsts = frame.select(pl.col("first").min().over("moment", "label")).to_series().to_numpy()
    if (firsts == crowded).all():
        return None
    leaders = np.arange(len(labels))
    leaders[crowded] = firsts
    return sort_order(np.repeat(leaders[stretches], np.diff(stretches, append=len(labels))))


@compiled()
def _cut_runs(block: Flags, runs: Flags, tied: Flags, skills: NDArray[np.int32]) -> None:
    """Cut each run of one item's rows where its whole list of skills repeats.

    Where rows of a run are `tied` in a counter, that counter numbers the answers, and makes the cuts.
    """
    first = 0
    for end in range(1, len(block) + 1):
        if end < len(block) and not block[end]:
            continue
        if runs[first] and end - first > 1:
            if tied[first + 1 : end].any():
                for row in range(first + 1, end):
                    block[row] = not tied[row]
            else:
                block[first : end : _period(skills[first:end])] = True
        first = end


@compiled()
def _period(values: NDArray[np.int32]) -> int:
    """The length of the shortest list of which `values` is a whole number of copies."""
    for length in range(1, len(values) // 2 + 1):
        if len(values) % length == 0:
            row = length
            while row < len(values) and values[row] == values[row - length]:
                row += 1
            if row == len(values):
                return length
    return len(values)
