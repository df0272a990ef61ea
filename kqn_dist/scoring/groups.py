"""Mastery by class. Classes span shards, so each shard leaves sums that are added at the end."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa
import safetensors.numpy
import torch

from kqn_dist.core.batch import ranges
from kqn_dist.core.errors import InputError
from kqn_dist.data.shards import part_name
from kqn_dist.scoring.mastery import Block, Columns, coded
from kqn_dist.scoring.practice import NOT_STARTED, STATUSES
from kqn_dist.storage.locations import Location, parquet_bytes

COUNTS = [status.replace(" ", "_") for status in STATUSES]


@dataclass(frozen=True)
class Groups:
    names: pl.Series  # in order
    members: pl.DataFrame  # student_id, group_id, and `group`: its place among the names

    @classmethod
    def of(cls, members: pl.DataFrame) -> Self:
        names = members["group_id"].unique().sort()
        return cls(
            names, members.join(names.to_frame().with_row_index("group"), "group_id", maintain_order="left")
        )

    def members_among(self, students: pl.DataFrame) -> pl.DataFrame:
        """Some of `members`, in the order of their `row` in `students`."""
        rows = students.select("student_id").with_row_index("row")
        return self.members.join(rows, "student_id").sort("row", "group")

    def means(self, scratch: Location, shards: int, columns: Columns) -> Any:
        """The `groups` table, from every shard's `write_sums`."""
        students, width = np.zeros(len(self.names), np.int64), len(columns.codes)
        total, started_total = np.zeros((len(students), width)), np.zeros(len(students) * width)
        counts = np.zeros((total.size, len(STATUSES)), np.int32)
        for index in range(shards):
            sums = safetensors.numpy.load(_file(scratch, index).read())
            students[sums["groups"]] += sums["students"]
            total[sums["groups"]] += sums["total"]
            np.add.at(started_total, sums["cells"], sums["probability"].astype(np.float64))
            np.add.at(counts.ravel(), sums["cells"] * len(STATUSES) + sums["status"], np.int32(1))
        if not len(scored := np.flatnonzero(students)):
            raise InputError("No student of --groups is among the scored students. Are the ids the same?")
        groups, cells = np.repeat(scored, width), ranges(scored * width, np.full(len(scored), width))
        counts, students, skills = counts[cells].astype(np.int64), students[groups], cells % width
        started, labels = counts.sum(1), columns.labels(skills.astype(np.int32))
        counts[:, NOT_STARTED] = students - started
        started_mean = started_total[cells] / np.maximum(started, 1)
        return pa.table(
            {
                "group_id": coded(groups, self.names.to_arrow()),
                "skill_id": labels["skill_id"],
                "probability": (total.take(cells) / students).astype(np.float32),
                "students": students,
                "skill_name": labels["skill_name"],
                **dict(zip(COUNTS, counts.T, strict=True)),
                "started_probability": pa.array(started_mean.astype(np.float32), mask=started == 0),
                "rare_skill": columns.rare[skills],
            }
        )


def _file(scratch: Location, index: int) -> Location:
    return scratch / f"{part_name(index)}.groups.safetensors"


def write_members(draft: Location, index: int, members: pl.DataFrame) -> str:
    """Whom a shard's sums count, so that they can be taken out again. Gives the name of the file."""
    name = f"history/{part_name(index)}.groups.parquet"
    (draft / name).write(parquet_bytes(members.select("student_id", "group_id").to_arrow()))
    return name


def write_sums(scratch: Location, index: int, members: pl.DataFrame, blocks: Iterable[Block]) -> str:
    """`members` are `members_among` the students of `blocks`. Gives the name of the file in `scratch`.

    A shard has only a few students of each class, so their practised cells are listed and not summed.
    """
    rows, group = (members[name].cast(pl.Int64).to_numpy(writable=True) for name in ("row", "group"))
    groups, places, students = np.unique(group, return_inverse=True, return_counts=True)
    total, practised, first = torch.empty(0), [], 0
    for block in blocks:
        count, width = block.probability.shape
        total = total if first else torch.zeros(len(groups), width, dtype=torch.float64)
        some = slice(*np.searchsorted(rows, [first, first + count]))
        own, first = rows[some] - first, first + count
        total.index_add_(0, torch.from_numpy(places[some]), torch.from_numpy(block.probability[own]).double())
        assert block.practised is not None
        starts, ends = (
            np.searchsorted(block.practised.cells // width, own, side) for side in ("left", "right")
        )
        listed = ranges(starts, ends - starts)
        cells = block.practised.cells[listed]
        in_groups = np.repeat((group[some] - own) * width, ends - starts) + cells
        practised.append((in_groups, block.practised.status[listed], block.probability.take(cells)))
    cells, status, probability = map(np.concatenate, zip(*practised, strict=True))
    sums = {"groups": groups, "students": students, "total": total.float().numpy()}
    file = _file(scratch, index)
    file.write(safetensors.numpy.save(sums | {"cells": cells, "status": status, "probability": probability}))
    return file.name
