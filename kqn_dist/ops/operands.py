"""What the recurrence takes, for state size H and G = 3H or 4H gates.

Whatever has a gradient is a tensor, on any device. The arrays that say who answered what stay on the
host, like the lengths of a packed sequence, so that planning never waits for the device.
"""

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from kqn_dist.core.batch import Codes, Floats, Ints


class Cell(Enum):
    """A cell's value is the starting bias of each of its gates, in PyTorch's order: set to remember."""

    GRU = (1.0, 1.0, 0.0)
    LSTM = (0.0, 1.0, 0.0, 0.0)

    @classmethod
    def of(cls, recurrent: Tensor) -> Cell:
        gates, hidden = recurrent.shape
        return cls.LSTM if gates == 4 * hidden else cls.GRU

    @property
    def state_blocks(self) -> int:
        """A state is `h` for a GRU, and `h` then `c` for an LSTM."""
        return 2 if self is Cell.LSTM else 1


class Weights(NamedTuple):
    inputs: Tensor  # the table of `Inputs`: [rows, G], or [rows, E] with a projection
    recurrent: Tensor  # [G, H]
    candidate_bias: Tensor  # [H]: the GRU's bias inside the reset gate; an LSTM ignores it
    readout: Tensor  # the table of `Reads`: [rows, H]
    readout_bias: Tensor  # [rows]
    projection: Tensor | None = None  # [E, G]

    @property
    def hidden(self) -> int:
        return self.recurrent.shape[1]

    @property
    def cell(self) -> Cell:
        return Cell.of(self.recurrent)

    @property
    def state_size(self) -> int:
        return self.hidden * self.cell.state_blocks

    def projected(self) -> Self:
        """The same weights, with the projection applied to each row of the table."""
        if self.projection is None:
            return self
        return self._replace(inputs=self.inputs @ self.projection, projection=None)


class Inputs(NamedTuple):
    """Response `r` gives the RNN a weighted sum of the table rows `rows[r]`, as in `EmbeddingBag`."""

    offsets: Ints  # student `i` gave responses `offsets[i]` to `offsets[i + 1]`
    rows: Codes  # [responses, K]
    coefficients: Floats | None = None  # [responses, K]. None for K = 1: that row as it is


class Dropout(NamedTuple):
    """Read `q` multiplies `h` by the window of `masks` from `starts[q]` on.

    Drawing one number a read, not one a unit, makes dropout almost free.
    """

    starts: Codes
    masks: Floats


class Reads(NamedTuple):
    """Read `q` is `h · (readout[rows[q]] + its own vector) + readout_bias[rows[q]]`, in state `states[q]`.

    The state before response `r` of student `i` has the index `r + i`.
    """

    states: Ints
    rows: Codes
    dropout: Dropout | None = None
    vectors: Tensor | None = None  # [some reads, H]
    vector_of: Codes | None = None  # by read: its row of `vectors`, or -1 if it has none

    def with_vectors(self, reads: Ints, vectors: Tensor) -> Self:
        vector_of = np.full(len(self.states), -1, np.int32)
        vector_of[reads] = np.arange(len(reads))
        return self._replace(vectors=vectors, vector_of=vector_of)


Backward = Callable[[Tensor, Tensor | None], list[Tensor | None]]
"""From the gradients of the reads and the final states: those of `Reads.vectors`, the starting states and
each of `Weights`. It may be called once."""
