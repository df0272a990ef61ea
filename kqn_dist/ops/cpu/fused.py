"""The fused CPU back end of the recurrence: PyTorch's view of `kernels`. Weights have no projection here.

It works on NumPy views: with short histories, each PyTorch call is a measurable share of a step.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kqn_dist.core.batch import Floats
from kqn_dist.ops.cpu import kernels
from kqn_dist.ops.cpu.buffers import NO_ROWS, NOTHING, aligned, gradient_rows
from kqn_dist.ops.cpu.kernels import LANES, MARGIN
from kqn_dist.ops.cpu.matmul import PANEL, pack
from kqn_dist.ops.cpu.planning import Work, schedule
from kqn_dist.ops.cpu.simd import LINE
from kqn_dist.ops.cpu.threads import launch, threads_for
from kqn_dist.ops.operands import Backward, Inputs, Reads, Weights

_WORK_PER_THREAD = 2**13  # responses times state size: below this, waking a thread costs more than it saves
_spare_tapes: list[Floats] = []  # touching fresh pages would cost a fifth of a training step


def run(
    weights: Weights, inputs: Inputs, reads: Reads, state: Tensor | None, final: bool
) -> tuple[Tensor, Tensor]:
    """See `recurrence.Backend`."""
    model = _Padded(weights)
    values, last, _ = model.forward(model.plan(inputs, reads, state is None, final), state, NOTHING)
    return torch.from_numpy(values), model.trimmed(last)


def record(
    weights: Weights, inputs: Inputs, reads: Reads, state: Tensor | None, final: bool
) -> tuple[Tensor, Tensor, Backward]:
    """See `recurrence.Backend`."""
    model, responses = _Padded(weights), len(inputs.rows)
    work = model.plan(inputs, reads, state is None, final)
    floats = responses * model.stride
    memory = _spare_tapes.pop() if _spare_tapes else NOTHING
    if memory.size <= floats:
        memory = aligned(floats * 5 // 4)
    tape = memory[:floats].reshape(responses, model.stride)
    values, last, lanes = model.forward(work, state, tape)

    def backward(d_values: Tensor, d_final: Tensor | None) -> list[Tensor | None]:
        d_state = model.states(d_final, len(last))
        d_vectors = aligned(work.vectors.size).reshape(work.vectors.shape)
        out, gradients = gradient_rows(model.arrays, len(lanes))
        packed = model.packed(transposed=False)
        arguments = (packed, work, last, d_state, _array(d_values), d_vectors, tape, lanes, out)
        launch(kernels.backward, kernels.backward_threads, len(lanes), *arguments)
        _spare_tapes[:] = [memory]
        return [
            None if reads.vectors is None else model.trimmed(d_vectors),
            None if state is None else model.trimmed(d_state),
            *_resize(list(map(torch.from_numpy, gradients)), model.size, model.hidden),
            None,
        ]

    return torch.from_numpy(values), model.trimmed(last), backward


class Stepper:
    """What advancing one student at a time needs, with the weights packed once."""

    def __init__(self, weights: Weights) -> None:
        self._model = _Padded(weights)
        self.operands = self._model.packed(transposed=True)[:3]
        """The first arguments of `kernels.step`."""

    def new_row(self) -> tuple[Floats, Floats]:
        """Working memory for a new student, and a view of the state in it, one block a line."""
        row = np.zeros((10, self._model.size), np.float32)
        return row, row[4 : 4 + self._model.blocks, : self._model.hidden]


class _Padded:
    """Weights whose state size is rounded up to whole panels. The extra units stay zero."""

    def __init__(self, weights: Weights) -> None:
        self.hidden, self.blocks = weights.hidden, weights.cell.state_blocks
        self.size = -(-self.hidden // PANEL) * PANEL
        self.stride = 6 * self.size + LINE  # an odd number of cache lines, or rows would evict each other
        self.arrays = [_array(tensor) for tensor in _resize(list(weights[:5]), self.hidden, self.size)]

    def packed(self, transposed: bool) -> kernels.Packed:
        return kernels.Packed(self.arrays[0], pack(self.arrays[1], transposed), *self.arrays[2:])

    def padded(self, tensor: Tensor) -> Floats:
        return _array(_resize_blocks(tensor, self.hidden, self.size))

    def trimmed(self, array: Floats) -> Tensor:
        return _resize_blocks(torch.from_numpy(array), self.size, self.hidden)

    def states(self, given: Tensor | None, students: int) -> Floats:
        """A copy that the kernels may change."""
        if given is None:
            return np.zeros((students, self.blocks * self.size), np.float32)
        return self.padded(given).copy()

    def plan(self, inputs: Inputs, reads: Reads, from_zero: bool, to_the_end: bool) -> Work:
        busy = len(inputs.rows) * self.size // _WORK_PER_THREAD
        threads = threads_for(min(len(inputs.offsets) - 1, busy))
        if reads.dropout is None:
            mask_starts, masks = np.zeros(len(reads.rows), np.int32), np.ones(self.size, np.float32)
        else:
            mask_starts = reads.dropout.starts
            masks = np.concatenate([reads.dropout.masks, np.zeros(PANEL, np.float32)])
        return Work(
            inputs.offsets,
            inputs.rows,
            NOTHING if inputs.coefficients is None else inputs.coefficients,
            reads.rows if reads.rows.flags.writeable else reads.rows.copy(),  # one type for numba
            NOTHING if reads.vectors is None else self.padded(reads.vectors),
            NO_ROWS if reads.vector_of is None else reads.vector_of,
            mask_starts,
            masks,
            from_zero,
            *schedule(inputs.offsets, reads.states, threads, to_the_end),
        )

    def forward(self, work: Work, state: Tensor | None, tape: Floats) -> tuple[Floats, Floats, Floats]:
        """The reads' values, the final states, and the threads' working memory."""
        final, values = self.states(state, len(work.steps)), np.empty(len(work.read_rows), np.float32)
        threads = len(work.bounds) - 1
        lanes = aligned(threads * (LANES + 2 * MARGIN) * self.stride).reshape(threads, -1, self.stride)
        arguments = (self.packed(transposed=True), work, final, values, tape, lanes)
        launch(kernels.forward, kernels.forward_threads, threads, *arguments)
        return values, final, lanes


def _resize(weights: list[Tensor], old: int, new: int) -> list[Tensor]:
    """Pad or trim the state size of the first five of `Weights`."""
    if new == old:
        return weights
    inputs, recurrent, candidate_bias, readout = (_resize_blocks(tensor, old, new) for tensor in weights[:4])
    return [inputs, _resize_blocks(recurrent.T, old, new).T, candidate_bias, readout, weights[4]]


def _resize_blocks(tensor: Tensor, old: int, new: int) -> Tensor:
    """Pad or trim each block of `old` numbers along the last axis."""
    if new == old:
        return tensor
    return pad(tensor.unflatten(-1, (-1, old)), (0, new - old)).flatten(-2)


def _array(tensor: Tensor) -> Floats:
    return np.ascontiguousarray(tensor.numpy())
