"""Writing the histories and states that later nights carry on from."""

import json
from dataclasses import dataclass

import polars as pl

from kqn_dist.data.dataset import write_files
from kqn_dist.data.shards import shard_count
from kqn_dist.scoring.earlier import Earlier
from kqn_dist.scoring.layers import Layer, states_bytes
from kqn_dist.scoring.night import Night
from kqn_dist.scoring.passes import Advanced, Students
from kqn_dist.scoring.results import Counts
from kqn_dist.scoring.scorer import Scorer
from kqn_dist.storage.locations import Location

_MOST_MERGED = 8  # shards of the history into one of a delta, since the active students may be the keenest


@dataclass(frozen=True)
class Carrier:
    """The newest layer gets everyone, unless the result `is_layered`. Then it gets the active students.

    The idle ones stay in the layers of the result that is `handed_on`, unread, or else go into one new layer.
    """

    night: Night
    is_layered: bool
    handed_on: Earlier | None

    @property
    def shards(self) -> int:
        night, summary = self.night, self.night.dataset.summary
        if self.handed_on is None:
            return shard_count(night.responses)
        before = self.handed_on.manifest.counts
        reopened = before.history_responses * summary.students // max(before.students, 1)
        likely = max(summary.responses + reopened, night.responses // _MOST_MERGED)
        return shard_count(min(likely, night.responses))

    @property
    def older_shards(self) -> list[int]:
        if self.handed_on is None:
            return [self.shards] * self.is_layered
        return [layer.shards for layer in self.handed_on.manifest.layers]

    def write_shard(
        self, draft: Location, index: int, scorer: Scorer, advanced: Advanced
    ) -> tuple[Counts, dict[str, str]]:
        """Gives the shard's share of the totals, and its files' checksums."""
        checksums: dict[str, str] = {}

        def write(layer: Layer, students: Students) -> Counts:
            (histories, cells), listed = students, _listed(scorer, students)
            contents = *histories.files(index).values(), states_bytes(listed, scorer.knowledge(cells), cells)
            checksums.update(write_files(dict(zip(layer.files_of(index), contents, strict=True)), draft))
            return _totals(listed)

        counts = write(Layer(self.shards), advanced.active if self.is_layered else advanced.everyone)
        if self.handed_on is not None:  # `finish` counts all its students as idle, those read here too
            idle, before = (_totals(_listed(scorer, some)) for some in (advanced.idle, advanced.work.before))
            counts += idle - before.at_rest
        elif self.is_layered:
            counts += write(Layer(self.shards, 0), advanced.idle)
        return counts, checksums

    def finish(self, draft: Location) -> tuple[Counts, dict[str, str]]:
        """Write what belongs to no shard. Gives the same as `write_shard`."""
        vocabulary = json.dumps(self.night.vocabulary).encode()
        checksums = write_files({Layer(self.shards).vocabulary: vocabulary}, draft)
        if self.handed_on is not None:
            return self.handed_on.manifest.counts.at_rest, checksums | self.handed_on.hand_on(draft)
        if self.is_layered:
            checksums |= write_files({Layer(self.shards, 0).vocabulary: vocabulary}, draft)
        return Counts(), checksums


def _listed(scorer: Scorer, students: Students) -> pl.DataFrame:
    """The columns of `states/` that need no state."""
    return scorer.students(students.histories).with_columns(responses=students.histories.lengths)


def _totals(listed: pl.DataFrame) -> Counts:
    blank, responses = (int(listed[name].sum()) for name in ("from_starting_state", "responses"))
    return Counts(students=len(listed), starting_state_students=blank, history_responses=responses)
