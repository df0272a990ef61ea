"""The fused time loop: recurrence, dropout and read-out for a group of students, on one thread.

Students never interact, so threads share nothing and meet once a batch. A thread takes its students
longest first, `LANES` at a time, and steps those whose history has not ended yet.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import prange
from numpy.typing import NDArray

from kqn_dist.model.cells import gru_backward, gru_forward, lstm_backward, lstm_forward
from kqn_dist.model.jit import compiled
from kqn_dist.model.matmul import PANEL, matmul
from kqn_dist.model.simd import WIDTH, at, load, pointer, splat, store, total

LANES = 48
_GRADIENT_ROWS = 96  # tape rows per update of the recurrent gradient: they are still in cache

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]


class Packed(NamedTuple):
    """`Weights`, with the state size padded to whole panels and the recurrent matrix packed."""

    inputs: Floats
    panels: Floats
    candidate_bias: Floats
    readout: Floats
    readout_bias: Floats


class Work(NamedTuple):
    """A batch, with its students dealt to threads and its queries chained by the state they read."""

    tokens: NDArray[np.int32]
    offsets: Ints
    students: Ints  # thread by thread, longest first
    bounds: Ints  # each thread's range of `students`
    tape_starts: Ints  # each thread's first tape row
    first_query: NDArray[np.int32]  # by state; -1 for none
    next_query: NDArray[np.int32]
    skills: NDArray[np.int32]
    mask_starts: NDArray[np.int32]
    masks: Floats


class Gradients(NamedTuple):
    """The gradients of `Weights`, with one copy per thread. The recurrent one is transposed."""

    inputs: Floats
    recurrent: Floats
    candidate_bias: Floats
    readout: Floats
    readout_bias: Floats


@compiled()
def deal(offsets: Ints, hands: int) -> tuple[Ints, Ints, Ints]:
    """Deal students to `hands` of about equal work: `students`, `bounds` and `tape_starts`."""
    lengths = offsets[1:] - offsets[:-1]
    longest_first = np.argsort(-lengths, kind="mergesort")
    loads = np.zeros(hands + 1, np.int64)
    counts = np.zeros(hands + 1, np.int64)
    hand_of = np.empty(len(lengths), np.int64)
    for student in longest_first:
        hand = np.argmin(loads[1:])
        hand_of[student] = hand
        loads[hand + 1] += lengths[student]
        counts[hand + 1] += 1
    bounds = np.cumsum(counts)
    students, free = np.empty_like(hand_of), bounds.copy()
    for student in longest_first:
        students[free[hand_of[student]]] = student
        free[hand_of[student]] += 1
    return students, bounds, np.cumsum(loads)


@compiled()
def chain(states: Ints, count: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Link the queries that read each of `count` states: `first_query` and `next_query`."""
    first = np.full(count, -1, np.int32)
    following = np.empty(len(states), np.int32)
    for query in range(len(states)):
        following[query] = first[states[query]]
        first[states[query]] = query
    return first, following


@compiled()
def pack(matrix: Floats, panels: Floats) -> None:
    """Lay `matrix` out as `matmul` reads its right side fastest."""
    for panel in range(panels.shape[0]):
        for k in range(matrix.shape[0]):
            for j in range(PANEL):
                panels[panel, k, j] = matrix[k, panel * PANEL + j]


@compiled(forceinline=True)
def _copy(source: Any, target: Any, count: int) -> None:
    for j in range(0, count, WIDTH):
        store(target, j, load(source, j))


@compiled(forceinline=True)
def _cell(n: int, gates: int, row: Any, token: Any, bias: Any, tape: Any, record: bool) -> None:
    if gates == 4 * n:
        lstm_forward(n, row, token, tape, record)
    else:
        gru_forward(n, row, token, bias, tape, record)


@compiled(inline="always")
def _answer(weights: Packed, work: Work, state: int, h: Any, logits: Floats) -> None:
    n = weights.readout.shape[1]
    query = work.first_query[state]
    while query >= 0:
        skill = work.skills[query]
        readout = at(pointer(weights.readout), skill * n)
        mask = at(pointer(work.masks), work.mask_starts[query])
        products = splat(0.0)
        for j in range(0, n, WIDTH):
            products = products + load(h, j) * load(mask, j) * load(readout, j)
        logits[query] = total(products) + weights.readout_bias[skill]
        query = work.next_query[query]


@compiled(inline="always")
def _answer_backward(
    weights: Packed, work: Work, state: int, h: Any, d_logits: Floats, d_h: Any, out: Any
) -> None:
    n = weights.readout.shape[1]
    d_readouts, d_biases = out
    query = work.first_query[state]
    while query >= 0:
        skill = work.skills[query]
        readout, d_readout = at(pointer(weights.readout), skill * n), at(d_readouts, skill * n)
        mask = at(pointer(work.masks), work.mask_starts[query])
        d_logit = splat(d_logits[query])
        for j in range(0, n, WIDTH):
            scaled = d_logit * load(mask, j)
            store(d_h, j, load(d_h, j) + scaled * load(readout, j))
            store(d_readout, j, load(d_readout, j) + scaled * load(h, j))
        d_biases[skill] += d_logits[query]
        query = work.next_query[query]


# `_nrt=False`: these loops allocate nothing, and counting references to shared arrays from several
# threads would cost more than the gates.
@compiled(_nrt=False)
def forward(
    thread: int, weights: Packed, work: Work, state: Floats, logits: Floats, tape: Floats, lanes: Floats
) -> None:
    """Advance `state` through one thread's students and answer their queries into `logits`.

    An empty `tape` means that no backward pass follows.
    """
    n, gates = weights.readout.shape[1], weights.inputs.shape[1]
    width, stride, record = state.shape[1], lanes.shape[2], len(tape) > 0
    rows = at(pointer(lanes), thread * LANES * stride)
    inputs, bias = pointer(weights.inputs), pointer(weights.candidate_bias)
    students, offsets = work.students, work.offsets
    taped = work.tape_starts[thread]
    for first in range(work.bounds[thread], work.bounds[thread + 1], LANES):
        active = min(LANES, work.bounds[thread + 1] - first)
        for lane in range(active):
            start = at(pointer(state), students[first + lane] * width)
            _copy(start, at(rows, lane * stride + 4 * n), width)
        step = 0
        while active:
            for lane in range(active - 1, -1, -1):
                student, h = students[first + lane], at(rows, lane * stride + 4 * n)
                _answer(weights, work, offsets[student] + student + step, h, logits)
                if offsets[student] + step == offsets[student + 1]:
                    _copy(h, at(pointer(state), student * width), width)
                    active -= 1
            panels, shape = pointer(weights.panels), (active, n, gates)
            matmul(at(rows, 4 * n), stride, 1, panels, n * PANEL, PANEL, rows, stride, shape, False)
            for lane in range(active):
                token = at(inputs, work.tokens[offsets[students[first + lane]] + step] * gates)
                saved = at(pointer(tape), (taped + lane) * stride if record else 0)
                _cell(n, gates, at(rows, lane * stride), token, bias, saved, record)
            taped += active
            step += 1


@compiled(_nrt=False)
def backward(
    thread: int,
    weights: Packed,
    work: Work,
    final: Floats,
    d_state: Floats,
    d_logits: Floats,
    tape: Floats,
    lanes: Floats,
    out: Gradients,
) -> None:
    """Retrace `forward`, using up the tape. `weights.panels` holds the untransposed matrix here.

    `d_state` comes in as the gradient of the final state and leaves as that of the starting one.
    """
    n, gates = weights.readout.shape[1], weights.inputs.shape[1]
    width, stride = final.shape[1], lanes.shape[2]
    out.inputs[thread] = out.recurrent[thread] = out.readout[thread] = 0
    out.candidate_bias[thread] = out.readout_bias[thread] = 0
    d_rows = at(pointer(lanes), thread * LANES * stride)
    d_inputs, d_bias = pointer(out.inputs[thread]), pointer(out.candidate_bias[thread])
    d_recurrent = pointer(out.recurrent[thread])
    d_readout = (pointer(out.readout[thread]), pointer(out.readout_bias[thread]))
    students, offsets = work.students, work.offsets
    low, high = work.bounds[thread], work.bounds[thread + 1]
    taped = unsummed = work.tape_starts[thread + 1]
    for first in range(low + (high - low - 1) // LANES * LANES, low - 1, -LANES):
        count, active = min(LANES, high - first), 0
        for step in range(offsets[students[first] + 1] - offsets[students[first]], -1, -1):
            taped -= active
            rows = at(pointer(tape), taped * stride)
            for lane in range(active - 1, -1, -1):
                row, d_row = at(rows, lane * stride), at(d_rows, lane * stride)
                d_token = at(d_inputs, work.tokens[offsets[students[first + lane]] + step] * gates)
                if gates == 4 * n:
                    lstm_backward(n, row, d_row, d_token)
                else:
                    gru_backward(n, row, d_row, d_token, d_bias)
            panels, shape = pointer(weights.panels), (active, gates, n)
            matmul(rows, stride, 1, panels, gates * PANEL, PANEL, d_rows, stride, shape, True)
            if unsummed - taped >= _GRADIENT_ROWS or step == 0:
                h, shape = at(rows, 4 * n), (n, unsummed - taped, gates)
                matmul(h, 1, stride, rows, PANEL, stride, d_recurrent, gates, shape, True)
                unsummed = taped
            for lane in range(count):
                student, d_row = students[first + lane], at(d_rows, lane * stride)
                h = at(rows, lane * stride + 4 * n)
                if lane >= active:
                    if offsets[student] + step != offsets[student + 1]:
                        break
                    h = at(pointer(final), student * width)
                    _copy(at(pointer(d_state), student * width), d_row, width)
                    active += 1
                index = offsets[student] + student + step
                _answer_backward(weights, work, index, h, d_logits, d_row, d_readout)
        for lane in range(count):
            start = at(pointer(d_state), students[first + lane] * width)
            _copy(at(d_rows, lane * stride), start, width)


@compiled(parallel=True)
def forward_threads(
    weights: Packed, work: Work, state: Floats, logits: Floats, tape: Floats, lanes: Floats
) -> None:
    for thread in prange(len(lanes)):
        forward(np.int64(thread), weights, work, state, logits, tape, lanes)  # type: ignore[arg-type]


@compiled(parallel=True)
def backward_threads(
    weights: Packed,
    work: Work,
    final: Floats,
    d_state: Floats,
    d_logits: Floats,
    tape: Floats,
    lanes: Floats,
    out: Gradients,
) -> None:
    for thread in prange(len(lanes)):
        backward(np.int64(thread), weights, work, final, d_state, d_logits, tape, lanes, out)  # type: ignore[arg-type]


@compiled()
def step(inputs: Floats, panels: Floats, bias: Floats, row: Floats, token: int) -> None:
    """Advance one student's `row` by one response."""
    n, gates, start = len(bias), inputs.shape[1], pointer(row)
    matmul(at(start, 4 * n), 0, 1, pointer(panels), n * PANEL, PANEL, start, 0, (1, n, gates), False)
    _cell(n, gates, start, at(pointer(inputs), token * gates), pointer(bias), start, False)
