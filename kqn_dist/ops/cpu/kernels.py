"""The fused time loop: recurrence, dropout and read-out for a group of students, on one thread.

Students never interact, so threads share nothing and meet once a batch. A thread takes its students
longest first, `LANES` at a time, and steps those whose history has not ended yet.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from kqn_dist.core.batch import Codes, Floats
from kqn_dist.core.jit import compiled
from kqn_dist.ops.cpu.buffers import add_scaled, add_up, clear, copy
from kqn_dist.ops.cpu.cells import gru_backward, gru_forward, lstm_backward, lstm_forward
from kqn_dist.ops.cpu.matmul import PANEL, matmul
from kqn_dist.ops.cpu.planning import Work
from kqn_dist.ops.cpu.simd import LINE, WIDTH, at, load, pointer, prefetch, splat, store, total

LANES = 48
MARGIN = 192
"""Unused rows on either side of a thread's lanes. A core's prefetcher runs that far past the last lane,
and would take a neighbour's rows out of the neighbour's cache at every step."""
_CACHED_TABLE = 2**17  # floats: a larger table of inputs does not stay in a core's own cache
_GRADIENT_ROWS = 96  # tape rows per update of the recurrent gradient: they are still in cache


class Packed(NamedTuple):
    """`Weights`, with the state size padded to whole panels and the recurrent matrix packed."""

    inputs: Floats
    panels: Floats
    candidate_bias: Floats
    readout: Floats
    readout_bias: Floats


@compiled(forceinline=True)
def _cell(n: int, gates: int, row: Any, x: Any, bias: Any, tape: Any, record: bool) -> None:
    if gates == 4 * n:
        lstm_forward(n, row, x, tape, record)
    else:
        gru_forward(n, row, x, bias, tape, record)


@compiled(inline="always")
def _input(table: Any, gates: int, rows: Codes, coefficients: Floats, response: int, scratch: Any) -> Any:
    """The address of a response's input: its one row of the table, or its rows' sum in `scratch`."""
    if not len(coefficients):
        return at(table, rows[response, 0] * gates)
    for j in range(0, gates, 2 * WIDTH):
        left = right = splat(0.0)
        for k in range(rows.shape[1]):
            row, scale = at(table, rows[response, k] * gates + j), coefficients[response, k]
            left, right = left + scale * load(row, 0), right + scale * load(row, WIDTH)
        store(scratch, j, left)
        store(scratch, j + WIDTH, right)
    return scratch


@compiled(inline="always")
def _prefetch_input(table: Any, gates: int, rows: Codes, response: int, coming: int) -> None:
    """Start reading the table rows that response `coming` has and `response` has not."""
    for k in range(rows.shape[1]):
        if rows[coming, k] != rows[response, k]:
            for j in range(0, gates, LINE):
                prefetch(table, rows[coming, k] * gates + j)


@compiled(inline="always")
def _read(weights: Packed, work: Work, state: int, h: Any, values: Floats) -> None:
    n = weights.readout.shape[1]
    read = work.first_read[state]
    while read >= 0:
        row = work.read_rows[read]
        readout = at(pointer(weights.readout), row * n)
        mask = at(pointer(work.masks), work.mask_starts[read])
        products = splat(0.0)
        vector = work.vector_of[read] if len(work.vector_of) else -1
        if vector >= 0:
            own = at(pointer(work.vectors), vector * n)
            for j in range(0, n, WIDTH):
                products = products + load(h, j) * load(mask, j) * (load(readout, j) + load(own, j))
        else:
            for j in range(0, n, WIDTH):
                products = products + load(h, j) * load(mask, j) * load(readout, j)
        values[read] = total(products) + weights.readout_bias[row]
        read = work.next_read[read]


@compiled(inline="always")
def _read_backward(
    weights: Packed, work: Work, state: int, h: Any, d_values: Floats, d_h: Any, out: Any
) -> None:
    n = weights.readout.shape[1]
    d_readouts, d_biases, d_vectors = out
    read = work.first_read[state]
    while read >= 0:
        row = work.read_rows[read]
        readout, d_readout = at(pointer(weights.readout), row * n), at(d_readouts, row * n)
        mask = at(pointer(work.masks), work.mask_starts[read])
        d_value = splat(d_values[read])
        for j in range(0, n, WIDTH):
            scaled = d_value * load(mask, j)
            store(d_h, j, load(d_h, j) + scaled * load(readout, j))
            store(d_readout, j, load(d_readout, j) + scaled * load(h, j))
        vector = work.vector_of[read] if len(work.vector_of) else -1
        if vector >= 0:
            own, d_own = at(pointer(work.vectors), vector * n), at(d_vectors, vector * n)
            for j in range(0, n, WIDTH):
                scaled = d_value * load(mask, j)
                store(d_h, j, load(d_h, j) + scaled * load(own, j))
                store(d_own, j, scaled * load(h, j))
        d_biases[row] += d_values[read]
        read = work.next_read[read]


# `_nrt=False`: these loops allocate nothing, and counting references to shared arrays from several
# threads would cost more than the gates.
@compiled(_nrt=False)
def forward(
    thread: int, weights: Packed, work: Work, state: Floats, values: Floats, tape: Floats, lanes: Floats
) -> None:
    """Advance `state` through one thread's students and put their reads in `values`.

    An empty `tape` means that no backward pass follows.
    """
    n, gates = weights.readout.shape[1], weights.inputs.shape[1]
    width, stride, record = state.shape[1], lanes.shape[2], len(tape) > 0
    rows, scratch = pointer(lanes[thread, MARGIN]), pointer(lanes[thread, MARGIN + LANES])
    inputs, bias = pointer(weights.inputs), pointer(weights.candidate_bias)
    students, offsets = work.students, work.offsets
    taped, uncached = work.tape_starts[thread], weights.inputs.size > _CACHED_TABLE
    for first in range(work.bounds[thread], work.bounds[thread + 1], LANES):
        active = min(LANES, work.bounds[thread + 1] - first)
        for lane in range(active):
            start = at(pointer(state), students[first + lane] * width)
            copy(start, at(rows, lane * stride + 4 * n), width)
        step = 0
        while active:
            for lane in range(active - 1, -1, -1):
                student, h = students[first + lane], at(rows, lane * stride + 4 * n)
                _read(weights, work, offsets[student] + student + step, h, values)
                if step == work.steps[student]:
                    copy(h, at(pointer(state), student * width), width)
                    active -= 1
            # With no depth, the product is just zeros.
            panels, shape = pointer(weights.panels), (active, n if step or not work.from_zero else 0, gates)
            matmul(at(rows, 4 * n), stride, 1, panels, n * PANEL, PANEL, rows, stride, shape, False, 0)
            for lane in range(active):
                response = offsets[students[first + lane]] + step
                x = _input(inputs, gates, work.input_rows, work.coefficients, response, scratch)
                if uncached and response + 1 < len(work.input_rows):
                    _prefetch_input(inputs, gates, work.input_rows, response, response + 1)
                saved = at(pointer(tape), (taped + lane) * stride if record else 0)
                _cell(n, gates, at(rows, lane * stride), x, bias, saved, record)
            taped += active
            step += 1


@compiled(_nrt=False)
def backward(
    thread: int,
    weights: Packed,
    work: Work,
    final: Floats,
    d_state: Floats,
    d_values: Floats,
    d_vectors: Floats,
    tape: Floats,
    lanes: Floats,
    out: Floats,
) -> None:
    """The backward pass, which uses up the tape. `weights.panels` holds the untransposed matrix here.

    `d_state` comes in as the gradient of the final state and leaves as that of the starting one,
    unless that is zero. `out[thread]` receives the gradients of `Weights`, end to end.
    """
    n, gates = weights.readout.shape[1], weights.inputs.shape[1]
    width, stride = final.shape[1], lanes.shape[2]
    d_rows, scratch = pointer(lanes[thread, MARGIN]), pointer(lanes[thread, MARGIN + LANES])
    summed, uncached = len(work.coefficients) > 0, weights.inputs.size > _CACHED_TABLE
    d_inputs = pointer(out[thread])
    d_recurrent = at(d_inputs, weights.inputs.size)
    d_bias = at(d_recurrent, gates * n)
    d_readout = (at(d_bias, n), at(d_bias, n + weights.readout.size), pointer(d_vectors))
    clear(d_inputs, out.shape[1])
    students, offsets = work.students, work.offsets
    low, high = work.bounds[thread], work.bounds[thread + 1]
    first_product = 1 if work.from_zero else 0  # the first step that multiplied its state
    taped = unsummed = work.tape_starts[thread + 1]
    for first in range(low + (high - low - 1) // LANES * LANES, low - 1, -LANES):
        count, active = min(LANES, high - first), 0
        for step in range(work.steps[students[first]], -1, -1):
            taped -= active
            rows = at(pointer(tape), taped * stride)
            for lane in range(active - 1, -1, -1):
                row, d_row = at(rows, lane * stride), at(d_rows, lane * stride)
                response = offsets[students[first + lane]] + step
                d_x = scratch if summed else at(d_inputs, work.input_rows[response, 0] * gates)
                if summed:
                    clear(scratch, gates)
                if uncached and step:
                    _prefetch_input(d_inputs, gates, work.input_rows, response, response - 1)
                if gates == 4 * n:
                    lstm_backward(n, row, d_row, d_x)
                else:
                    gru_backward(n, row, d_row, d_x, d_bias)
                for k in range(work.coefficients.shape[1] if summed else 0):
                    d_input = at(d_inputs, work.input_rows[response, k] * gates)
                    add_scaled(scratch, work.coefficients[response, k], d_input, gates)
            if step >= first_product:
                panels, shape = pointer(weights.panels), (active, gates, n)
                earlier = active * stride  # the step before, which has long left the cache
                matmul(rows, stride, 1, panels, gates * PANEL, PANEL, d_rows, stride, shape, True, earlier)
                if unsummed - taped >= _GRADIENT_ROWS or step == first_product:
                    h, shape = at(rows, 4 * n), (gates, unsummed - taped, n)
                    matmul(rows, 1, stride, h, PANEL, stride, d_recurrent, n, shape, True, 0)
                    unsummed = taped
            else:
                unsummed = taped
            for lane in range(count):
                student, d_row = students[first + lane], at(d_rows, lane * stride)
                h = at(rows, lane * stride + 4 * n)
                if lane >= active:
                    if step != work.steps[student]:
                        break
                    h = at(pointer(final), student * width)
                    copy(at(pointer(d_state), student * width), d_row, width)
                    active += 1
                index = offsets[student] + student + step
                _read_backward(weights, work, index, h, d_values, d_row, d_readout)
        for lane in range(count):
            start = at(pointer(d_state), students[first + lane] * width)
            copy(at(d_rows, lane * stride), start, width)


@compiled(parallel=True)
def forward_threads(
    weights: Packed, work: Work, state: Floats, values: Floats, tape: Floats, lanes: Floats
) -> None:
    for thread in prange(len(lanes)):
        forward(np.int64(thread), weights, work, state, values, tape, lanes)  # type: ignore[arg-type]


@compiled(parallel=True)
def backward_threads(
    weights: Packed,
    work: Work,
    final: Floats,
    d_state: Floats,
    d_values: Floats,
    d_vectors: Floats,
    tape: Floats,
    lanes: Floats,
    out: Floats,
) -> None:
    for thread in prange(len(lanes)):
        backward(np.int64(thread), weights, work, final, d_state, d_values, d_vectors, tape, lanes, out)  # type: ignore[arg-type]
    for thread in prange(len(lanes)):
        add_up(np.int64(thread), out)  # type: ignore[arg-type]


@compiled()
def step(
    inputs: Floats, panels: Floats, bias: Floats, row: Floats, rows: Codes, coefficients: Floats
) -> None:
    """Advance one student's `row`, which has room for an input after the state, by some responses."""
    n, gates, start = len(bias), inputs.shape[1], pointer(row)
    for response in range(len(rows)):
        matmul(at(start, 4 * n), 0, 1, pointer(panels), n * PANEL, PANEL, start, 0, (1, n, gates), False, 0)
        x = _input(pointer(inputs), gates, rows, coefficients, response, at(start, 6 * n))
        _cell(n, gates, start, x, pointer(bias), start, False)
