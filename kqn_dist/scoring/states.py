"""Students' states, and the bytes in which `states/` and `Student.state` carry them.

A state is little-endian float32: the RNN's state, a mark of the model that made it, and the student's record.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kqn_dist.core.batch import Flags, Floats, Ints, offsets_of
from kqn_dist.data.arrays import whole
from kqn_dist.model.records import Records

MARK_SIZE = 2


def mark_of(digest: str) -> Floats:
    """48 bits of a model's digest, as whole numbers that survive JSON."""
    return np.array([int(digest[:6], 16), int(digest[6:12], 16)], np.float32)


@dataclass(frozen=True)
class States:
    recurrent: Floats  # [students, the model's state size]
    records: Records

    @classmethod
    def blank(cls, students: int, size: int) -> Self:
        return cls(np.zeros((students, size), np.float32), Records.blank(students))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        offsets = offsets_of(np.concatenate([part.records.lengths for part in parts]))
        records = Records(offsets, np.concatenate([part.records.values for part in parts]))
        return cls(np.concatenate([part.recurrent for part in parts]), records)

    def __len__(self) -> int:
        return len(self.recurrent)

    def span(self, first: int, last: int) -> Self:
        return type(self)(self.recurrent[first:last], self.records.span(first, last))

    def take(self, students: Ints) -> Self:
        records = _cells(self.records.offsets, self.records.values).take(students)  # which copies in runs
        return type(self)(self.recurrent[students], Records(*_numbers(records)))

    def among(self, chosen: Flags) -> Self:
        """These as the states of the `chosen` students, with the starting state for the others."""
        recurrent = np.zeros((len(chosen), self.recurrent.shape[1]), np.float32)
        recurrent[chosen] = self.recurrent
        return type(self)(recurrent, Records(self.records.offsets[offsets_of(chosen)], self.records.values))

    def operands(self, hidden: int) -> tuple[Floats, Ints, Floats]:
        """`h` and the records, as `model.mastery` takes them."""
        return np.ascontiguousarray(self.recurrent[:, :hidden]), self.records.offsets, self.records.values

    def to_arrow(self, mark: Floats) -> Any:
        """A cell of bytes for each student."""
        recurrent = _cells(np.arange(len(self) + 1) * self.recurrent.shape[1], self.recurrent)
        between = pa.scalar(mark.tobytes(), pa.large_binary())
        return pc.binary_join_element_wise(
            recurrent, _cells(self.records.offsets, self.records.values), between
        )

    @classmethod
    def from_arrow(cls, cells: Any, size: int) -> Self:
        """From the cells of a model with this state size."""
        return cls(
            first_numbers(cells, size),
            Records(*_numbers(pc.binary_slice(cells, 4 * (size + MARK_SIZE), 2**31))),
        )


def first_numbers(cells: Any, count: int) -> Floats:
    """Students by the first `count` numbers of their cells."""
    return _numbers(pc.binary_slice(cells, 0, 4 * count))[1].reshape(-1, count)


def _cells(offsets: Ints, values: Floats) -> Any:
    buffers = [None, pa.py_buffer(4 * offsets), pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def _numbers(cells: Any) -> tuple[Ints, Floats]:
    """The reverse, for cells that Arrow has just computed: they start at the start of their buffers."""
    if not len(cells):
        return np.zeros(1, np.int64), np.empty(0, np.float32)
    _, offsets, values = whole(cells).buffers()
    offsets = np.frombuffer(offsets, np.int64, len(cells) + 1) // 4
    return offsets, np.frombuffer(values, "<f4", offsets[-1])
