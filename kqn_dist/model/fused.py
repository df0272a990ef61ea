"""The fused CPU back end of the recurrence: PyTorch's view of `kernels`."""

import threading
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from kqn_dist.model import kernels
from kqn_dist.model.batch import Ints, Queries, Weights
from kqn_dist.model.kernels import Floats
from kqn_dist.model.matmul import PANEL

_RESPONSES_PER_THREAD = 256  # below this, waking a thread costs more than it saves
_launch = threading.Lock()  # numba's fallback thread pool aborts on concurrent launches
_spare_tapes: list[Floats] = []  # touching fresh pages would cost a fifth of a training step


def recur(
    weights: Weights, tokens: NDArray[np.int32], offsets: Ints, queries: Queries, state: Tensor
) -> tuple[Tensor, Tensor]:
    """See `recurrence.run`."""
    hidden, padded = weights.hidden, _padded(weights)
    work = _plan(tokens, offsets, queries, padded.hidden)
    state = _resize_blocks(state, hidden, padded.hidden)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (state, *padded)):
        logits, final = _Recurrence.apply(work, state, *padded)  # type: ignore[no-untyped-call]
    else:
        arrays = [_array(tensor) for tensor in padded]
        logits, final = map(torch.from_numpy, _forward(arrays, work, state, _empty(0, 0))[:2])
    return logits, _resize_blocks(final, padded.hidden, hidden)


class Stepper:
    """Advances one student at a time, with the weights packed once."""

    def __init__(self, weights: Weights) -> None:
        self._hidden, padded = weights.hidden, _padded(weights)
        self._blocks = weights.state_size // weights.hidden
        arrays = [_array(tensor) for tensor in padded]
        self._packed = _pack(arrays, arrays[1].T)

    def new_row(self) -> tuple[Floats, Floats]:
        """Working memory for a new student, and a view of the state in it, one block a line."""
        row = np.zeros((6, len(self._packed.candidate_bias)), np.float32)
        return row, row[4 : 4 + self._blocks, : self._hidden]

    def step(self, row: Floats, token: int) -> None:
        packed = self._packed
        kernels.step(packed.inputs, packed.panels, packed.candidate_bias, row, token)


class _Recurrence(torch.autograd.Function):
    """It works on NumPy views: with short histories, each PyTorch call is a measurable share of a step."""

    @staticmethod
    def forward(ctx: Any, work: kernels.Work, state: Tensor, *tensors: Tensor) -> Any:
        arrays = [_array(tensor) for tensor in tensors]
        rows, stride = len(work.tokens), _row_size(len(arrays[2]))
        spare = _spare_tapes.pop() if _spare_tapes else _empty(0)
        memory = spare if len(spare) >= rows * stride else _empty(rows * stride * 5 // 4)
        tape = memory[: rows * stride].reshape(rows, stride)
        logits, final, lanes = _forward(arrays, work, state, tape)
        ctx.recorded = (work, arrays, final, lanes, tape, memory)
        return torch.from_numpy(logits), torch.from_numpy(final.copy())

    @staticmethod
    def backward(ctx: Any, d_logits: Tensor, d_final: Tensor) -> Any:
        if ctx.recorded is None:
            raise RuntimeError("The fused recurrence allows one backward pass per forward pass.")
        (work, arrays, final, lanes, tape, memory), ctx.recorded = ctx.recorded, None
        inputs, recurrent, *rest = arrays
        copies = [_empty(len(lanes), *array.shape) for array in (inputs, recurrent.T, *rest)]
        d_state, out = _array(d_final).copy(), kernels.Gradients(*copies)
        arguments = (_pack(arrays, recurrent), work, final, d_state, _array(d_logits), tape, lanes, out)
        _run((kernels.backward, kernels.backward_threads), len(lanes), *arguments)
        _spare_tapes[:] = [memory]
        for copy in copies:
            for other in copy[1:]:
                copy[0] += other
        inputs, recurrent, *rest = (copy[0] for copy in copies)
        return None, *map(torch.from_numpy, (d_state, inputs, recurrent.T, *rest))


def _forward(
    arrays: list[Floats], work: kernels.Work, state: Tensor, tape: Floats
) -> tuple[Floats, Floats, Floats]:
    """The logits, the final states, and the threads' working memory."""
    final, logits = _array(state).copy(), np.empty(len(work.skills), np.float32)
    lanes = _empty(len(work.bounds) - 1, kernels.LANES, _row_size(len(arrays[2])))
    arguments = (_pack(arrays, arrays[1].T), work, final, logits, tape, lanes)
    _run((kernels.forward, kernels.forward_threads), len(lanes), *arguments)
    return logits, final, lanes


def _run(variants: tuple[Any, Any], threads: int, *arguments: object) -> None:
    serial, parallel = variants
    if threads == 1:
        serial(0, *arguments)
        return
    with _launch:
        allowed = torch.get_num_threads()
        numba.set_num_threads(min(allowed, numba.config.NUMBA_NUM_THREADS))
        if torch.get_num_threads() != allowed:  # numba's first call resets the OpenMP pool they share
            torch.set_num_threads(allowed)
        parallel(*arguments)


def _plan(tokens: NDArray[np.int32], offsets: Ints, queries: Queries, hidden: int) -> kernels.Work:
    students = len(offsets) - 1
    threads = min(torch.get_num_threads(), students, len(tokens) // _RESPONSES_PER_THREAD)
    if queries.masks is None or queries.mask_starts is None:
        mask_starts, masks = np.zeros_like(queries.skills), np.ones(hidden, np.float32)
    else:
        mask_starts = queries.mask_starts
        masks = np.concatenate([queries.masks, np.zeros(PANEL, np.float32)])
    return kernels.Work(
        tokens,
        offsets,
        *kernels.deal(offsets, max(threads, 1)),
        *kernels.chain(queries.states, len(tokens) + students),
        queries.skills,
        mask_starts,
        masks,
    )


def _padded(weights: Weights) -> Weights:
    """Round the state size up to whole panels. The extra units have no weights and stay zero."""
    old = weights.hidden
    new = -(-old // PANEL) * PANEL
    if new == old:
        return weights
    return Weights(
        _resize_blocks(weights.inputs, old, new),
        _resize_blocks(_resize_blocks(weights.recurrent, old, new).T, old, new).T,
        _resize_blocks(weights.candidate_bias, old, new),
        _resize_blocks(weights.readout, old, new),
        weights.readout_bias,
    )


def _resize_blocks(tensor: Tensor, old: int, new: int) -> Tensor:
    """Pad or trim each block of `old` numbers along the last axis."""
    if new == old:
        return tensor
    return pad(tensor.unflatten(-1, (-1, old)), (0, new - old)).flatten(-2)


def _pack(arrays: list[Floats], matrix: Floats) -> kernels.Packed:
    """The arrays of `Weights`, with `matrix` packed in place of the recurrent one."""
    panels = _empty(matrix.shape[1] // PANEL, matrix.shape[0], PANEL)
    kernels.pack(matrix, panels)
    return kernels.Packed(arrays[0], panels, *arrays[2:])


def _row_size(hidden: int) -> int:
    return 6 * hidden + 16  # an odd number of cache lines, or rows would evict each other


def _array(tensor: Tensor) -> Floats:
    return np.ascontiguousarray(tensor.numpy(force=True))


def _empty(*shape: int) -> Floats:
    return torch.empty(shape, dtype=torch.float32).numpy()  # aligned to a cache line, unlike NumPy's
