"""The AUC of any number of answers, in bounded memory and from parts that can be merged.

A histogram counts the right and the wrong answers at each distinct logit, so at first it is exact. Once it
has too many counts, neighbouring logits are pooled into bins of about equal size. The bins follow the
ranks, as the AUC does, so the scale of the logits does not matter, and a logit that many answers share
keeps a bin to itself. The order of the answers that are pooled is counted first. All that is lost is their
order against answers that come later and fall in the same bin.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Any, Self

import numpy as np
from numpy.typing import NDArray

from kqn_dist.core.batch import Codes, Flags, Floats, Ints
from kqn_dist.core.jit import compiled

_BINS, _GROUP_BINS = 2**16, 2**13  # of all answers, and of each of several groups

_GROUP = 33  # a cell is its group, then 32 bits that sort as its logit does, then 1 for a correct answer
_PENDING = 2**20  # answers that are sorted in at once
_HELD_GROUPS = 128  # whose cells take at most 64 MB


class Histogram:
    """Answers by logit, in each of some `groups`, such as skills."""

    def __init__(self, groups: int = 1) -> None:
        self._bins = _BINS if groups == 1 else _GROUP_BINS
        # Of one group. Two neighbouring bins hold over 1 / bins of its answers, and a bin has two cells.
        self.most_cells = 4 * self._bins + 2
        self.cells, self.counts = np.empty(0, np.int64), np.empty(0, np.int64)  # ascending, once settled
        self.surplus = np.zeros(groups)  # pairs in order within bins, beyond the half that ties count for
        self._pending: list[Ints] = []
        self._waiting = 0

    def add(self, logits: Floats, correct: Flags, groups: Codes | None = None) -> None:
        bits = np.add(logits, 0, dtype=np.float32).view(np.int32)  # the sum turns -0.0 into 0.0
        cells = _cells(bits, correct)
        self._pending.append(cells if groups is None else cells | groups.astype(np.int64) << _GROUP)
        self._waiting += len(cells)
        if self._waiting >= max(_PENDING, len(self.cells) // 2):
            self.settle()

    def settle(self) -> Self:
        """Count the answers that have been added."""
        if self._pending:
            cells = np.concatenate(self._pending)
            self._pending, self._waiting = [], 0
            cells.sort()
            self.add_counts(cells, np.ones_like(cells))
        return self

    def add_counts(self, cells: Ints, counts: Ints) -> None:
        """Take in the ascending `cells` of another histogram."""
        cells, counts = _merge(self.cells, self.counts, cells, counts)
        length = _pool(cells, counts, self.surplus, self._bins, self.most_cells)
        self.cells, self.counts = cells[:length], counts[:length]

    def merge(self, other: Histogram) -> None:
        self.add_counts(other.settle().cells, other.counts)
        self.surplus += other.surplus

    def aucs(self) -> list[float | None]:
        """Each group's. It is None unless the group has both right and wrong answers."""
        sums = np.zeros((len(self.surplus), 3))
        for cells, counts in self._parts():
            _count_pairs(cells, counts, sums)
        sums[:, 0] += self.surplus
        return [pairs / right / wrong if right and wrong else None for pairs, wrong, right in sums.tolist()]

    def _parts(self) -> Iterator[tuple[Ints, Ints]]:
        """Cells and counts, with each group in one part."""
        yield self.settle().cells, self.counts


class SpillingHistogram(Histogram):
    """Merges the histograms of more groups than memory may hold, by way of a temporary file."""

    def __init__(self, groups: int) -> None:
        super().__init__(groups)
        self._file: IO[bytes] | None = None
        self._places: dict[int, list[int]] = defaultdict(list)  # in the file, for each range of groups

    def merge(self, other: Histogram) -> None:
        super().merge(other)
        if len(self.cells) > _HELD_GROUPS * self.most_cells:
            self._spill()

    def _spill(self) -> None:
        self._file = file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        firsts = np.searchsorted(self.cells, np.arange(0, len(self.surplus), _HELD_GROUPS) << _GROUP)
        for number, (low, high) in enumerate(zip(firsts, [*firsts[1:], None], strict=True)):
            self._places[number].append(file.tell())
            np.save(file, np.stack([self.cells[low:high], self.counts[low:high]]))
        self.cells, self.counts = np.empty(0, np.int64), np.empty(0, np.int64)

    def _parts(self) -> Iterator[tuple[Ints, Ints]]:
        if self._file is None:
            yield from super()._parts()
            return
        self.settle()._spill()
        with self._file as file:
            for places in self._places.values():
                part = Histogram(len(self.surplus))
                for place in places:
                    file.seek(place)
                    part.add_counts(*np.load(file))
                self.surplus += part.surplus
                yield part.cells, part.counts


@compiled()
def _cells(bits: NDArray[np.int32], correct: Flags) -> Ints:
    cells = np.empty(len(bits), np.int64)
    for row in range(len(bits)):
        rank = bits[row] ^ ((bits[row] >> 31) & 0x7FFFFFFF)  # the bits of negative floats run backwards
        cells[row] = 2 * (rank + 2**31) + correct[row]
    return cells


@compiled()
def _merge(cells: Ints, counts: Ints, more_cells: Ints, more_counts: Ints) -> tuple[Ints, Ints]:
    """Two ascending lists as one, in which no cell is repeated."""
    most = len(cells) + len(more_cells)
    merged, totals = np.empty(most, np.int64), np.empty(most, np.int64)
    one = two = length = 0
    for _ in range(most):
        if two == len(more_cells) or (one < len(cells) and cells[one] <= more_cells[two]):
            cell, count, one = cells[one], counts[one], one + 1
        else:
            cell, count, two = more_cells[two], more_counts[two], two + 1
        if length and merged[length - 1] == cell:
            totals[length - 1] += count
        else:
            merged[length], totals[length], length = cell, count, length + 1
    return merged[:length], totals[:length]


@compiled()
def _pairs(cells: Ints, counts: Ints, low: int, high: int) -> tuple[float, float, float]:
    """Of some cells: the pairs with the right answer higher, a tie being half; the wrong; the right."""
    pairs = wrong = right = 0.0
    for place in range(low, high):
        correct, count = cells[place] & 1, float(counts[place])
        tied = counts[place - 1] if place > low and cells[place - 1] >> 1 == cells[place] >> 1 else 0
        pairs += correct * count * (wrong - tied / 2)
        right += correct * count
        wrong += (1 - correct) * count
    return pairs, wrong, right


@compiled()
def _end_of_group(cells: Ints, counts: Ints, low: int) -> tuple[int, int]:
    """Where the group that starts at `low` ends, and its number of answers."""
    high, total = low, 0
    while high < len(cells) and cells[high] >> _GROUP == cells[low] >> _GROUP:
        high, total = high + 1, total + counts[high]
    return high, total


@compiled()
def _count_pairs(cells: Ints, counts: Ints, sums: NDArray[Any]) -> None:
    low = 0
    while low < len(cells):
        high, group = _end_of_group(cells, counts, low)[0], cells[low] >> _GROUP
        sums[group, 0], sums[group, 1], sums[group, 2] = _pairs(cells, counts, low, high)
        low = high


@compiled()
def _pool(cells: Ints, counts: Ints, surplus: NDArray[Any], bins: int, most: int) -> int:
    """In place, move the answers of each group with over `most` cells to the medians of their bins.

    Gives the number of cells that are left.
    """
    low = length = 0
    while low < len(cells):
        end, total = _end_of_group(cells, counts, low)
        if end - low <= most:
            for place in range(low, end):
                cells[length], counts[length], length = cells[place], counts[place], length + 1
            low = end
        while low < end:
            high, size, full = low, 0, total // bins
            while high < end:
                both = high + 1 < end and cells[high + 1] >> 1 == cells[high] >> 1
                more = counts[high] + (counts[high + 1] if both else 0)
                if size and size + more > full:
                    break
                high, size = high + 1 + both, size + more
            median, below = low, counts[low]
            while 2 * below < size:
                median, below = median + 1, below + counts[median + 1]
            pairs, wrong, right = _pairs(cells, counts, low, high)
            surplus[cells[low] >> _GROUP] += pairs - wrong * right / 2
            cell = cells[median] & ~1
            if wrong:
                cells[length], counts[length], length = cell, int(wrong), length + 1
            if right:
                cells[length], counts[length], length = cell + 1, int(right), length + 1
            low = high
    return length
