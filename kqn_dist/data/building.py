"""The second pass over a log: from the cleaned rows of some students to their shard."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kqn_dist.data import arrays, blocks, counting
from kqn_dist.data.counting import Tally
from kqn_dist.data.dataset import Skills
from kqn_dist.data.limits import check_history
from kqn_dist.data.profile import InputProfile
from kqn_dist.data.reading import cells, lookups, units
from kqn_dist.data.reading.cleaning import Drop, add_drops
from kqn_dist.data.shards import Shard
from kqn_dist.data.sorting import Trend, moments, sort_order, take
from kqn_dist.data.summary import Summary

_REGRADED_SHARE = 0.2  # more "regrades" than this within one file are separate answers under one id
_INTEGERS = dict.fromkeys(("source", "skill", "nanos", "second_nanos"), pa.int32())
_INTEGERS |= dict.fromkeys(("order", "second_order", "counter"), pa.int64())


@dataclass(frozen=True)
class Built:
    """What was learnt while building one shard."""

    tally: Tally
    drops: dict[str, Drop]
    joined: dict[str, int]
    regraded: pl.DataFrame  # the first such row, if there is one
    trend: Trend
    has_ties: bool


def build_shard(profile: InputProfile, tables: Sequence[Any]) -> tuple[Shard, Built]:
    """The shard of some students, from their cleaned rows in each chunk of the input."""
    reading = profile.reading
    rows, students = _numbered(profile, tables)
    del tables  # frees those that were read for this shard
    rows, timeless = _with_order(profile, rows)
    trend = Trend.of(rows, profile.may_restart) if reading.is_ordered else Trend()
    if reading.newest_first:  # by line and not by row, so that the skills of a cell stay behind its first
        rows = take(rows, sort_order(rows["source"].to_numpy(), -rows["line"].to_numpy().astype(np.int64)))
    arranged = blocks.arrange(rows, reading)

    # Only with ties, or attempts of several rows, does the direction of a file change the result.
    has_ties = reading.is_ordered and (len(arranged.rows) < len(rows) or not moments(arranged.rows).all())
    edges = np.arange(len(students) + 1, dtype=np.int32)
    lengths = np.diff(np.searchsorted(arranged.rows.drop_in_place("student").to_numpy(), edges))
    check_history(lengths.max(initial=0))
    students, rows = students.append_column("responses", [lengths]), arranged.rows
    if reading.time_unit and not profile.mixes_units:  # only now, since one column sorts faster than two
        rows = units.to_seconds(rows, reading.time_unit)
    shard = Shard(
        pl.DataFrame(students if lengths.all() else students.filter(lengths > 0)),
        rows,
    )
    left_out = {"no time": timeless, "duplicate": arranged.duplicates, "regraded": arranged.regraded}
    return shard, Built(
        Tally.of(shard, cells.stable_hash(pa.array(profile.findings.skills, pa.string())), reading),
        {reason: _drop(rows) for reason, rows in left_out.items() if len(rows)},
        arranged.joined,
        arranged.regraded.head(1),
        trend,
        has_ties,
    )


def describe(profile: InputProfile, built: Sequence[Built], labels: Sequence[str]) -> tuple[Summary, Skills]:
    """The summary and skills of a dataset whose shards were all built. `labels` names each source."""
    findings, options, tallies = profile.findings, profile.options, [part.tally for part in built]
    drops, joined = add_drops([findings.drops, *(part.drops for part in built)]), Counter[str]()
    if len(labels) == 1 and "regraded" in drops and drops["regraded"].rows > _REGRADED_SHARE * findings.rows:
        raise blocks.not_one_answer(next(part.regraded for part in built if len(part.regraded)), "answers")
    for part in built:
        joined.update(part.joined)
    names = findings.names
    if options.skill_names and findings.skills:
        names = names | lookups.skill_names(options.skill_names, options.encoding, set(findings.skills))
    summary = counting.summarise(
        tallies,
        profile.reading,
        findings.skills,
        sources=labels,
        joined=dict(sorted(joined.items())),
        dropped={reason: drop.rows for reason, drop in drops.items()},
        dropped_examples={reason: drop.where(labels) for reason, drop in drops.items()},
        notices=findings.notices,
    )
    responses = counting.skill_responses(tallies).tolist()
    return summary, Skills(findings.skills, [names.get(skill, "") for skill in findings.skills], responses)


def _numbered(profile: InputProfile, tables: Sequence[Any]) -> tuple[pl.DataFrame, Any]:
    """The rows with codes for `student` and `skill`, and the students, whose order is that of their hash."""
    tables = tables if profile.findings.rows else [_no_rows(profile)]
    table = pa.concat_tables(tables, promote_options="permissive")
    columns = {name: _widened(name, arrays.whole(table[name])) for name in table.column_names}
    skills, first = np.empty(len(table), np.int32), 0
    chunk_codes = columns.pop("skill").to_numpy()
    for recoding, size in zip(profile.recodings, map(len, tables), strict=False):
        arrays.lookup(recoding, chunk_codes[first : first + size], skills[first : first + size])
        first += size
    codes, ids = arrays.encode(columns.pop("student"))
    exact = profile.reading.v1_ids
    if not exact and not cells.is_plain(ids):
        codes, ids = _one_spelling(codes, ids)
    students = pa.table({"student_id": ids, "hash": cells.student_hash(ids, exact)})
    order = pc.sort_indices(students, [("hash", "ascending"), ("student_id", "ascending")]).to_numpy()
    rank = np.argsort(order).astype(np.int32)
    numbers = [pl.Series("student", arrays.lookup(rank, codes)), pl.Series("skill", skills)]
    return pl.DataFrame(pa.table(columns)).hstack(numbers), students.take(order)


def _widened(name: str, column: Any) -> Any:
    """A column with the type that it had before it was spilled."""
    kind = _INTEGERS.get(name, column.type)
    return column if column.type == kind else column.cast(kind)


def _one_spelling(codes: NDArray[np.int32], ids: Any) -> tuple[NDArray[np.int32], Any]:
    spellings = ids.to_pylist()
    plainest = cells.plainest_spellings(spellings)
    merged = pa.array([plainest[cells.as_seen(spelling)] for spelling in spellings]).dictionary_encode()
    return arrays.lookup(merged.indices.to_numpy(), codes), merged.dictionary


def _no_rows(profile: InputProfile) -> Any:
    """A table with the columns that a night with rows would have."""
    roles = profile.reading.columns
    types = {"source": pa.int32(), "line": pa.uint32(), "student": pa.string()}
    types |= {role: pa.string() for role in ("item", "attempt", "bundle", "row_key") if role in roles}
    types |= {"skill": pa.int32(), "correct": pa.bool_()}
    return pa.schema(
        types | {role: pa.int64() for role in ("order", "counter") if role in roles}
    ).empty_table()


def _with_order(profile: InputProfile, rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Rows with the order as the whole input settled it, and the rows that have none."""
    reading, clock = profile.reading, profile.findings.clock
    if profile.second_reading and "second_order" in rows:
        rows = rows.with_columns(
            pl.coalesce(f"second_{name}", name).alias(name) for name in ("order", "nanos")
        )
    unused = {"second_order", "second_nanos"} | ({"nanos"} if not clock.fractions else set())
    if not reading.is_ordered:
        unused |= {"order", "nanos", "counter"}
    if unused := unused.intersection(rows.columns):
        rows = rows.drop(unused)
    timeless = rows.clear()
    if not reading.is_ordered:
        return rows, timeless
    if rows["order"].has_nulls():
        rows, timeless = rows.drop_nulls("order"), rows.filter(pl.col("order").is_null())
    if clock.fractions:
        nanos = pl.col("nanos").fill_null(0) if "nanos" in rows else pl.lit(0, pl.Int32)
        rows = rows.with_columns(nanos=nanos)
    if profile.mixes_units:
        rows = units.to_seconds(rows, None)
    return rows, timeless


def _drop(rows: pl.DataFrame) -> Drop:
    places = rows.select("source", "line").unique()
    return Drop.of(places["source"].to_numpy(), places["line"].to_numpy())
