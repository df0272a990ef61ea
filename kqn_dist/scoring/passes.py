"""One shard's students on one night, before and after the network has seen their new rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from kqn_dist.core.batch import Flags, Ints
from kqn_dist.data.shards import Shard
from kqn_dist.scoring.merging import spliced
from kqn_dist.scoring.results import Counts
from kqn_dist.scoring.states import States


class Students(NamedTuple):
    histories: Shard  # whole ones
    cells: Any  # of `recurrent_state`


@dataclass(frozen=True)
class Pass:
    """What one shard's students need tonight."""

    active: Shard  # the whole histories of the students whose state will change
    start: States | None  # of the active students, unless all start afresh
    done: Ints  # by active student: rows that their state has seen, which end a block
    news: Shard  # the ends of the active students' histories, which hold every `fresh` row
    counts: Counts
    before: Students  # those who were read from the earlier result. With another model, they have no cells
    is_idle: Flags  # by student of `before`


@dataclass(frozen=True)
class Advanced:
    """The students of a pass, once the active ones have their new `cells`."""

    work: Pass
    cells: Any

    @property
    def active(self) -> Students:
        return Students(self.work.active, self.cells)

    @property
    def idle(self) -> Students:
        (histories, cells), places = self.work.before, np.flatnonzero(self.work.is_idle)
        return Students(histories.take(places), cells.take(places))

    @cached_property
    def everyone(self) -> Students:
        if not self.work.is_idle.any():
            return self.active
        histories, cells = self.work.before
        shard, places = spliced(histories, self.work.is_idle, self.work.active)
        return Students(shard, pa.chunked_array([*cells.chunks, self.cells]).take(places))
