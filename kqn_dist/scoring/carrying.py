"""Writing the histories and states that later nights carry on from."""

import json
from dataclasses import dataclass
from typing import Any

from kqn_dist.data.dataset import write_files
from kqn_dist.data.shards import Shard, shard_count
from kqn_dist.scoring.earlier import Earlier
from kqn_dist.scoring.layers import Layer, states_bytes
from kqn_dist.scoring.night import Night, Pass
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
        self, draft: Location, index: int, scorer: Scorer, work: Pass, advanced: Any
    ) -> tuple[Counts, dict[str, str]]:
        """Given the active students' new cells. Gives the shard's share of the totals, and its checksums."""

        def write(layer: Layer, students: Shard, cells: Any) -> dict[str, str]:
            listed = scorer.students(students).with_columns(responses=students.lengths)
            contents = *students.files(index).values(), states_bytes(listed, scorer.knowledge(cells), cells)
            return write_files(dict(zip(layer.files_of(index), contents, strict=True)), draft)

        newest, counts = Layer(self.shards), _totals(scorer, work.shard)
        if not self.is_layered:
            return counts, write(newest, work.shard, work.cells(advanced))
        checksums = write(newest, work.active, advanced)
        if self.handed_on is None:
            return counts, checksums | write(Layer(self.shards, 0), *work.idle())
        assert work.before is not None
        return counts - _totals(scorer, work.before).at_rest, checksums  # `finish` counts them, as idle

    def finish(self, draft: Location) -> tuple[Counts, dict[str, str]]:
        """Write what belongs to no shard. Gives the same as `write_shard`."""
        vocabulary = json.dumps(self.night.vocabulary).encode()
        checksums = write_files({Layer(self.shards).vocabulary: vocabulary}, draft)
        if self.handed_on is not None:
            return self.handed_on.manifest.counts.at_rest, checksums | self.handed_on.hand_on(draft)
        if self.is_layered:
            checksums |= write_files({Layer(self.shards, 0).vocabulary: vocabulary}, draft)
        return Counts(), checksums


def _totals(scorer: Scorer, shard: Shard) -> Counts:
    blank = int(scorer.students(shard)["from_starting_state"].sum())
    return Counts(students=len(shard), starting_state_students=blank, history_responses=len(shard.rows))
