"""Adding tonight's rows to the histories that were scored before.

The result is what preparing both logs together would give, with every replayed row counted once.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from kqn_dist.core.batch import Flags, Ints, offsets_of, ranges
from kqn_dist.data import blocks
from kqn_dist.data.reading.choices import Reading
from kqn_dist.data.shards import LOG_COLUMNS, Shard
from kqn_dist.scoring import matching
from kqn_dist.scoring.continuation import MINUTE, Continuation
from kqn_dist.scoring.matching import ATTEMPT_NUMBER, HAS_ID, present


@dataclass(frozen=True)
class Merged:
    """All students of both sides. The arrays have an entry for each."""

    shard: Shard
    earlier: Ints  # the student's place among the earlier ones, or -1
    news: Shard  # the ends of the histories that may have changed, with the column `fresh`
    added: Ints  # how many fresh responses
    intact: Flags  # whether the earlier history is still the beginning, in whole blocks
    corrected: int  # new rows that changed the answer of a scored one


def line_up(old: Shard, new: Shard) -> tuple[pl.DataFrame, Ints, Ints]:
    """The students of both shards, and the place of each in `old` and in `new`, or -1."""
    seen = pl.col("student_id").str.normalize("NFC").str.replace_all("\u00a0", " ", literal=True)
    sides = [
        shard.students.select("hash", "student_id", seen=seen).with_row_index(name)
        for shard, name in ((old, "old"), (new, "new"))
    ]
    students = sides[0].join(sides[1], ["hash", "seen"], "full", coalesce=True).sort("hash", "seen")
    earlier, tonight = (students[name].cast(pl.Int64).fill_null(-1).to_numpy() for name in ("old", "new"))
    return students.select(pl.coalesce("student_id", "student_id_right"), "hash"), earlier, tonight


def numbered(shard: Shard, places: Ints) -> pl.DataFrame:
    """A shard's rows with `student`: the index at which `places`, from `line_up`, names their owner."""
    here = np.flatnonzero(places >= 0)
    numbers = np.empty(len(shard), np.int32)
    numbers[places[here]] = here
    return shard.rows.with_columns(student=np.repeat(numbers, shard.lengths))


def merge(old: Shard, new: Shard, reading: Reading, continuation: Continuation) -> Merged:
    """Both shards must number skills alike."""
    students, earlier, tonight = line_up(old, new)
    old_starts, old_lengths = old.offsets[earlier], np.append(old.lengths, 0)[earlier]
    is_active = tonight >= 0
    kept = np.where(is_active, 0, old_lengths)
    returning = np.flatnonzero(is_active & (old_lengths > 0))
    kept[returning] = _untouched(old, new, earlier[returning], tonight[returning], reading, continuation)
    open_lengths = old_lengths - kept
    reopened = old.rows[ranges(old_starts + kept, open_lengths)].with_columns(
        student=np.repeat(np.arange(len(students), dtype=np.int32), open_lengths), fresh=False
    )

    rows = numbered(new, tonight).with_columns(fresh=True)
    ends, corrected = _combine(reopened, rows, reading, continuation) if len(rows) else (reopened, 0)
    owners = ends["student"].to_numpy()
    end_lengths = np.bincount(owners, minlength=len(students))
    added = np.bincount(owners[ends["fresh"].to_numpy()], minlength=len(students))

    # The earlier state still serves if the reopened rows come first, unchanged, and a block follows.
    places, intact = offsets_of(end_lengths)[:-1], np.ones(len(students), np.bool_)
    same_place = ends[ranges(places, open_lengths)]
    moved = same_place["fresh"]
    for name in present(reopened, "skill", "correct", "start", "block", "order", "item"):
        moved = moved | same_place[name].ne_missing(reopened[name])
    intact[reopened["student"].filter(moved).to_numpy()] = False
    grown = np.flatnonzero(added)
    intact[grown] &= ends["block"].to_numpy()[(places + open_lengths)[grown]]

    stored = ends.drop("student", "fresh", "given_order", *LOG_COLUMNS, strict=False)
    pieces = ranges(
        np.stack([old_starts, len(old.rows) + places], 1).ravel(), np.stack([kept, end_lengths], 1).ravel()
    )
    whole = stacked(old.rows, stored)[pieces]
    if "given_order" in ends:
        ends = ends.with_columns(order="given_order")
    if not len(rows):  # predictions take their columns from the news
        ends = pl.concat([ends, rows], how="diagonal_relaxed")
    return Merged(
        Shard(students.with_columns(responses=kept + end_lengths), whole),
        earlier,
        Shard(students.with_columns(responses=end_lengths), ends.drop("student")),
        added,
        intact,
        corrected,
    )


def spliced(old: Shard, kept: Flags, changed: Shard) -> tuple[Shard, Ints]:
    """The `kept` students of `old` and the `changed` ones, in the order of their hashes.

    Also gives each one's place among the students of `old` and then of `changed`.
    """
    places = np.append(np.flatnonzero(kept), len(old) + np.arange(len(changed)))
    students = pl.concat([old.students, changed.students], how="diagonal_relaxed")
    places = places[np.argsort(students["hash"].to_numpy()[places], kind="stable")]
    return Shard(students, stacked(old.rows, changed.rows)).take(places), places


def stacked(*parts: pl.DataFrame) -> pl.DataFrame:
    """Rows of several nights, of which only some may have had fractions of a second."""
    rows = pl.concat(parts, how="diagonal", rechunk=True)
    return rows.with_columns(pl.col(name).fill_null(0) for name in present(rows, "nanos"))


def _untouched(
    old: Shard, new: Shard, earlier: Ints, tonight: Ints, reading: Reading, continuation: Continuation
) -> Ints:
    """For these students of both shards, how many first rows tonight's can neither repeat nor join."""
    spans_times = "bundle" in new.rows or ("item" in new.rows and reading.is_counter)
    if continuation.step is None or spans_times or not len(earlier):
        return np.zeros(len(earlier), np.int64)
    lengths = old.lengths[earlier]
    rows, offsets = ranges(old.offsets[earlier], lengths), offsets_of(lengths)
    times = old.rows["order"].to_numpy()[rows]
    first = new.rows["order"].to_numpy()[new.offsets[tonight]] - continuation.step
    if "attempt" in new.rows:
        reused = old.rows["attempt"].gather(rows).is_in(new.rows.filter(HAS_ID)["attempt"].implode())
        reused_times = np.where(reused.fill_null(False).to_numpy(), times, np.iinfo(np.int64).max)
        first = np.minimum(first, np.minimum.reduceat(reused_times, offsets[:-1]))
    return np.diff(offsets_of(times < np.repeat(first, lengths))[offsets])


def _combine(
    old: pl.DataFrame, new: pl.DataFrame, reading: Reading, continuation: Continuation
) -> tuple[pl.DataFrame, int]:
    """The old rows and the new ones that do not replay them, in blocks, and the number of corrections."""
    has_ids = "attempt" in new
    if continuation.positions_restart:
        lasts = old.group_by("student").agg(pl.col("order").max())
        last = pl.col("student").replace_strict(lasts["student"], lasts["order"], default=None)
        shift = (last + 1 - pl.col("order").min().over("student")).clip(0).fill_null(0)
        new = new.with_columns(given_order="order", order=pl.col("order") + shift)
    # `group` numbers the attempts of both sides, and `place` their rows.
    old = old.with_row_index("place").with_columns(group=ATTEMPT_NUMBER)
    new = new.with_row_index("place", len(old)).with_columns(group=ATTEMPT_NUMBER + len(old))
    corrected, pairs = 0, [pl.DataFrame(schema={"place": pl.UInt32, "place_old": pl.UInt32})]
    if has_ids and len(old):
        old, new, corrected, by_id = _match_ids(old, new, reading, continuation)
        pairs.append(by_id)
    if continuation.step is not None and len(old):
        pairs += _match_rows(old, new, pl.concat(pairs), continuation)
    rows = pl.concat([old, new], how="diagonal")
    if len(replays := pl.concat(pairs)):
        rows = _without_replays(rows, replays)
    if not has_ids:
        return blocks.arrange(rows.drop("place", "group"), reading).rows, corrected
    # An id may have served several attempts, so their numbers stand in for it.
    number = pl.when(HAS_ID).then(pl.col("group").cast(pl.String)).otherwise(pl.lit(""))
    rows = blocks.arrange(rows.with_columns(given_id="attempt", attempt=number), reading).rows
    return rows.with_columns(attempt="given_id").drop("given_id", "place", "group"), corrected


def _match_ids(
    old: pl.DataFrame, new: pl.DataFrame, reading: Reading, continuation: Continuation
) -> tuple[pl.DataFrame, pl.DataFrame, int, pl.DataFrame]:
    """Put tonight's rows of a scored attempt in its group, and give the attempt tonight's answer.

    Gives both sides, the number of corrections, and the pairs of rows that are the same.
    """
    same = matching.shared_ids(old, new, continuation.step, reading.order == "time")
    same = same.filter(continuation.same_attempt()).sort(pl.col("gap").abs(), "number_old", "number")
    same = same.unique("number", keep="first", maintain_order=True).unique("number_old", keep="first")
    if len(same):
        new = new.with_columns(pl.col("group").replace(same["number"] + len(old), same["number_old"]))
    pairs = new.join(old.select("group", "skill", "place", "correct"), ["group", "skill"], suffix="_old")
    if len(regrades := same.filter(~pl.col("same_answer"))):
        old = old.with_columns(pl.col("correct") ^ pl.col("group").is_in(regrades["number_old"].implode()))
    return old, new, int((pairs["correct"] != pairs["correct_old"]).sum()), pairs.select("place", "place_old")


def _match_rows(
    old: pl.DataFrame, new: pl.DataFrame, matched: pl.DataFrame, continuation: Continuation
) -> list[pl.DataFrame]:
    """Pairs of rows that no attempt id tells apart, and that have the same time, item, skill and answer."""
    step, pairs = continuation.step or 0, [matched]
    identity = ["student", "moment", "fraction", "skill", "correct", *present(new, "item")]
    if not continuation.overlaps:
        if "counter" not in new or "counter" not in old:
            return []
        identity.append("counter")
    if "attempt" in new and not continuation.ids_restart:
        old, new = old.filter(~HAS_ID), new.filter(~HAS_ID)
    # An export that drops fractions of a second may cut them off, or round them.
    for rounded in (False, True) if 0 < step < MINUTE and ("nanos" in old or "nanos" in new) else (False,):
        old, new = (
            rows.filter(~pl.col("place").is_in(pairs[-1][side].implode())).with_columns(
                matching.moment(rows, step, rounded)
            )
            for rows, side in ((old, "place_old"), (new, "place"))
        )
        pairs.append(matching.twins(old, new, identity))
    return pairs[1:]


def _without_replays(rows: pl.DataFrame, replays: pl.DataFrame) -> pl.DataFrame:
    """A further skill of a replayed attempt joins the scored attempt."""
    places = replays["place"]
    twin = pl.repeat(None, len(rows), dtype=pl.UInt32, eager=True).scatter(places, replays["place_old"])
    rows = rows.with_columns(twin=twin).with_columns(anchor=pl.col("twin").max().over("group"))
    joins = pl.col("fresh") & pl.col("anchor").is_not_null()
    rows = rows.filter(pl.col("twin").is_null())
    if rows.select(joins.any()).item():
        shared = [
            pl.when(joins)
            .then(pl.col(name).gather(pl.col("anchor").fill_null(0)))
            .otherwise(name)
            .alias(name)
            for name in present(rows, "group", "place", "order", "nanos", "counter")
        ]
        rows = rows.with_columns(*shared, start=pl.col("start") & ~joins).sort("place", maintain_order=True)
    return rows.drop("twin", "anchor")
