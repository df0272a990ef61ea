"""Datasets and score histories of format 1, which joined rows by their answers and had no blocks."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl
import pyarrow as pa

from kqn_dist.data import blocks, counting
from kqn_dist.data.reading import cells, layouts, units
from kqn_dist.data.reading.choices import BY_RUNS, OrderKind, Reading
from kqn_dist.data.shards import Shard, joint_fingerprint
from kqn_dist.data.sorting import changes, time_columns
from kqn_dist.data.summary import Summary
from kqn_dist.storage.manifests import from_json

_BY_ITEM = "same item and answer on adjacent rows"


@dataclass(frozen=True)
class _Evidence:
    row_is_attempt: bool
    has_item: bool
    is_counter: bool
    low: int
    high: int


@dataclass(frozen=True)
class _Shape:
    order: OrderKind | None = None
    attempt: bool = False


@dataclass(frozen=True)
class V1:
    """A manifest of format 1. That of a score result has only `evidence`, `shape`, `id` and `checksums`."""

    evidence: _Evidence
    id: str
    checksums: dict[str, str]
    shape: _Shape = _Shape()
    layout: str = ""
    columns: dict[str, str] = field(default_factory=dict)
    order: OrderKind | None = None
    fingerprint: str = ""
    sources: list[str] = field(default_factory=list)
    joined: dict[str, int] = field(default_factory=dict)
    dropped: dict[str, int] = field(default_factory=dict)
    dropped_examples: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, manifest: Mapping[str, object]) -> V1:
        return from_json(cls, manifest, "A manifest of format 1")

    def reading(self) -> Reading:
        """The reading choices, as far as the manifest shows them."""
        evidence, order = self.evidence, self.order or self.shape.order
        stated = layouts.LAYOUTS[self.layout].time_unit if self.layout else None
        unit = None
        if order == "number" and not evidence.is_counter:
            unit = stated or (units.epoch_unit(evidence.low) and units.epoch_unit(evidence.high))
        if order == "number" and not unit and evidence.low == evidence.high == 0:
            order = None
        present = {"item": evidence.has_item, "attempt": self.shape.attempt, "order": bool(order)}
        columns = {role: "" for role, has in present.items() if has} | self.columns
        return Reading(
            layout=self.layout,
            columns={role: name for role, name in columns.items() if order or role != "order"},
            order="time" if unit else order,
            is_counter=order == "number" and evidence.is_counter,
            time_unit=unit,
            unit_is_stated=bool(stated),
            row_is_answer=evidence.row_is_attempt,
            v1_ids=True,
        )

    def upgrade(self, shard: Shard, reading: Reading) -> Shard:
        """A stored shard with blocks, and with its times in seconds.

        `reading` is `self.reading()`, or that of a later night which followed it.
        """
        rows = shard.rows.with_columns(student=shard.owners.astype(np.int32))
        if not reading.is_ordered:
            rows = rows.drop("order", "nanos", strict=False)
        elif reading.order == "time" and (self.order or self.shape.order) == "number":
            rows = units.to_seconds(rows, self._unit(reading))
        if "line" not in rows:
            rows = rows.drop("unit", strict=False)
        if self._lacks_row_order(reading):
            return Shard(shard.students, rows.with_columns(block=pl.col("start")).drop("student"))
        if not self.evidence.row_is_attempt:
            rows = rows.drop("start")
            rows = rows.sort("student", "source", "line", maintain_order=True) if "line" in rows else rows
        return Shard(shard.students, blocks.arrange(rows, reading).rows.drop("student"))

    def notices(self, reading: Reading) -> list[str]:
        """Where `upgrade` cannot rebuild the blocks."""
        if "bundle" in reading.columns or self.layout in ("riiid", "ednet"):
            lack = "bundles"
        elif self._lacks_row_order(reading):
            lack = "the order in which an item's rows came"
        else:
            return []
        return [
            f"Rows that kqn-dist 0.1 stored keep their stored grouping, because it did not store {lack}. "
            "That can inflate AUC. To rebuild their blocks, start again from the original log."
        ]

    def summary(self, shards: Iterable[Shard], skills: Sequence[str]) -> Summary:
        """The summary of a stored dataset, counted anew from its stored `shards`."""
        reading, hashes, tallies = self.reading(), cells.stable_hash(pa.array(skills)), []
        for shard in shards:
            reading = replace(reading, fractions="nanos" in shard.rows)
            tallies.append(counting.Tally.of(self.upgrade(shard, reading), hashes, reading))
        causes = self.joined if self._lacks_row_order(reading) else (blocks.BY_ID, blocks.BY_CELL)
        summary = counting.summarise(
            tallies,
            reading,
            skills,
            sources=self.sources,
            joined={cause: count for cause, count in self.joined.items() if cause in causes},
            dropped=self.dropped,
            dropped_examples=self.dropped_examples,
            notices=self.notices(reading),
        )
        return replace(summary, id=self.id, checksums=self.checksums)

    def _unit(self, reading: Reading) -> str | None:
        """The unit of the stored numbers, or None if nights differed in theirs."""
        if reading.unit_is_stated:
            return reading.time_unit
        low, high = map(units.epoch_unit, (self.evidence.low, self.evidence.high))
        return low if low == high else None

    def _lacks_row_order(self, reading: Reading) -> bool:
        """Whether joining adjacent rows by their answers lost what the cuts in a run of one item rest on.

        It sorted their skills, which only line numbers can undo, and gave them their first row's counter.
        """
        if reading.grouping != BY_RUNS:
            return False
        if not self.layout:  # a score result, which kept neither lines nor a count of joined rows
            return True
        return _BY_ITEM in self.joined and (reading.is_ordered or self.layout in ("four-line", "pykt"))


def former_fingerprints(shards: Iterable[Shard], skills: Sequence[str], reading: Reading) -> list[str]:
    """The fingerprints that format 1 may have given the log of these shards.

    It chose among its rules for joining rows by shares of the whole input, so there is one for each rule.
    """
    hashes = cells.stable_hash(pa.array(skills, pa.string()))
    sums: dict[tuple[bool, str], list[tuple[int, int]]] = {}
    for shard in shards:
        ids = shard.students["student_id"].to_arrow()
        students = shard.students.with_columns(hash=cells.stable_hash(ids))
        rows = shard.rows.with_columns(student=shard.owners)
        if "step" in reading.columns:
            rows = rows.drop("item")
        for by_time in {reading.is_ordered, False}:  # the order column may have been unknown to it
            ordered = _in_former_order(rows if by_time else rows.drop("order", "nanos", strict=False))
            rules = ["none"] + ["time"] * by_time + ["adjacent"] * ("item" in rows)
            for rule in ["none"] if reading.row_is_answer and not reading.is_ordered else rules:
                joined = ordered if rule == "none" else _joined_by_answer(ordered, rule)
                former = Shard(students, joined.select("skill", "correct", "start", block=False))
                sums.setdefault((by_time, rule), []).append(former.fingerprint(hashes))
    return sorted({joint_fingerprint(parts) for parts in sums.values()})


def _in_former_order(rows: pl.DataFrame) -> pl.DataFrame:
    """By time and then down the files, with each attempt kept whole."""
    place = pl.col("source").cast(pl.Int64) * 2**32 + pl.col("line")
    rows = rows.with_columns(place=place.min().over(pl.col("start").cum_sum()))
    return rows.sort("student", *time_columns(rows), "place", maintain_order=True)


def _joined_by_answer(rows: pl.DataFrame, rule: str) -> pl.DataFrame:
    """Rows of one item and answer, at one time or adjacent, as one attempt until a skill recurs."""
    rows = rows.with_columns(index=np.arange(len(rows)))
    loose = rows.filter(pl.col("attempt") == "") if "attempt" in rows else rows
    alike = ["run", "correct", *["item"] * ("item" in rows)]
    keys = loose.select("student", *(time_columns(rows) if rule == "time" else ["item", "correct"]))
    loose = loose.with_columns(run=np.cumsum(changes(keys.hash_rows().to_numpy())))
    loose = loose.filter(pl.col("item") != "") if "item" in rows else loose
    loose = loose.with_columns(turn=pl.col("index").cum_count().over(*alike, "skill"))
    loose = loose.select("index", leader=pl.col("index").min().over(*alike, "turn"))
    leaders = np.maximum.accumulate(np.where(rows["start"].to_numpy(), rows["index"].to_numpy(), 0))
    leaders[loose["index"].to_numpy()] = loose["leader"].to_numpy()
    rows = rows.with_columns(leader=leaders).sort("leader", "skill", maintain_order=True)
    return rows.with_columns(start=changes(rows["leader"].to_numpy()))
