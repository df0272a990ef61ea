"""Students to train or validate on, read a few shards at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from kqn_dist.core.batch import Histories

WINDOW = 2**24
"""The most responses held at once, at 7 to 31 bytes each. Larger data is streamed every epoch."""

CHUNK = 2**15
"""Responses per pass outside training: enough for every thread, yet their features stay in cache."""


def _mapped(
    read: Callable[[int], Histories], function: Callable[[Histories], Histories], shard: int
) -> Histories:
    return function(read(shard))


@dataclass(frozen=True)
class HistoryLoader:
    read: Callable[[int], Histories]
    sizes: Sequence[int]  # responses in each shard
    students: int

    @classmethod
    def of(cls, histories: Histories) -> HistoryLoader:
        return cls(lambda _: histories, [histories.responses], len(histories))

    def __iter__(self) -> Iterator[Histories]:
        """All students, in stored order, a chunk at a time."""
        if sum(self.sizes) <= WINDOW:
            yield from self._whole.chunks(CHUNK)
        else:
            for shard in range(len(self.sizes)):
                yield from self.read(shard).chunks(CHUNK)

    def map(self, function: Callable[[Histories], Histories]) -> HistoryLoader:
        return replace(self, read=partial(_mapped, self.read, function))

    def head(self, responses: int) -> Histories:
        """The first students, as far as about `responses` responses."""
        chunks, total = [], 0
        for chunk in self:
            chunks.append(chunk)
            if (total := total + chunk.responses) >= responses:
                break
        return Histories.join(chunks)

    def batches(self, size: int, rng: np.random.Generator) -> Iterator[Histories]:
        """One epoch, shuffled across and within shards, in batches of at most `size` students."""
        shards = rng.spawn(1)[0].permutation(len(self.sizes))
        for window in self.windows(shards.tolist()):
            if len(window):
                for students in np.array_split(rng.permutation(len(window)), -(-len(window) // size)):
                    yield window.take(students)

    @cached_property
    def _whole(self) -> Histories:
        return Histories.join([self.read(shard) for shard in range(len(self.sizes))])

    def windows(self, shards: Sequence[int] | None = None) -> Iterator[Histories]:
        """As many shards at a time as may be held, in this order or as stored."""
        shards = range(len(self.sizes)) if shards is None else shards
        if sum(self.sizes) <= WINDOW:
            yield self._whole
            return
        step = max(1, WINDOW // max(self.sizes))
        for first in range(0, len(shards), step):
            yield Histories.join([self.read(shard) for shard in shards[first : first + step]])
