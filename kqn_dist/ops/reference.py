"""The portable back end of the recurrence: PyTorch's own LSTM and GRU, which is cuDNN on CUDA.

cuDNN always multiplies its input by a matrix. A table with a projection has one. A table without is
itself that matrix, for one-hot inputs over the rows that the batch uses. Where those are too many, the
rows are looked up and the cell is stepped here, which is no more arithmetic than is needed.
"""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kqn_dist.core.batch import Codes, Floats, Ints, offsets_of, ranges
from kqn_dist.core.devices import exact_arithmetic, look_up, to_device
from kqn_dist.ops.operands import Backward, Cell, Inputs, Reads, Weights

ONE_HOT_ROWS = 256
"""The widest one-hot input: both answers to 128 skills."""

StatesOf = Callable[[Weights, Inputs, Tensor], tuple[Tensor, Tensor]]
"""From the starting states: `h` in every state, numbered as in `Reads`, and the final states."""


def states_of(weights: Weights, inputs: Inputs, start: Tensor) -> tuple[Tensor, Tensor]:
    hidden, students, placed = weights.hidden, len(start), partial(to_device, device=start.device)

    # PyTorch packs by time step, longest student first, and takes no empty history.
    lengths = np.diff(inputs.offsets)
    order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    batch_sizes = students - np.cumsum(np.bincount(lengths))[:-1]
    owners = order[ranges(np.zeros_like(batch_sizes), batch_sizes)]
    responses = inputs.offsets[owners] + np.repeat(np.arange(len(batch_sizes)), batch_sizes)

    rows, active, given = inputs.rows[responses], placed(order), inputs.coefficients
    coefficients = np.ones(rows.shape, np.float32) if given is None else given[responses]
    outputs, ends = _rnn(weights, rows, coefficients, batch_sizes, start.index_select(0, active))

    row_of_state = np.empty(len(responses) + students, np.int64)
    row_of_state[offsets_of(lengths + 1)[:-1]] = np.arange(students)
    row_of_state[responses + owners + 1] = students + np.arange(len(responses))
    return look_up(torch.cat([start[:, :hidden], outputs]), row_of_state), start.index_copy(0, active, ends)


def run(
    weights: Weights,
    inputs: Inputs,
    reads: Reads,
    state: Tensor | None,
    final: bool = True,
    states_of: StatesOf = states_of,
) -> tuple[Tensor, Tensor]:
    """See `recurrence.Backend`."""
    hidden, device = weights.hidden, weights.inputs.device
    if state is None:
        state = weights.inputs.new_zeros(len(inputs.offsets) - 1, weights.state_size)
    with exact_arithmetic(device):
        states, last = states_of(weights, inputs, state) if len(inputs.rows) else (state[:, :hidden], state)
    h = look_up(states, reads.states)
    if reads.dropout is not None:
        h = h * look_up(to_device(reads.dropout.masks, device).unfold(0, hidden, 1), reads.dropout.starts)
    readout = torch.cat([weights.readout, weights.readout_bias[:, None]], 1)
    vectors, bias = look_up(readout, reads.rows).split([hidden, 1], 1)
    if reads.vectors is not None and reads.vector_of is not None:
        vectors = vectors + look_up(pad(reads.vectors, (0, 0, 1, 0)), reads.vector_of + 1)
    return (h * vectors).sum(1) + bias.view(-1), last


def record(
    weights: Weights,
    inputs: Inputs,
    reads: Reads,
    state: Tensor | None,
    final: bool = True,
    states_of: StatesOf = states_of,
) -> tuple[Tensor, Tensor, Backward]:
    """See `recurrence.Backend`."""
    leaves = [None if t is None else t.detach().requires_grad_() for t in (reads.vectors, state, *weights)]
    with torch.enable_grad():
        own = Weights._make(leaves[2:]), inputs, reads._replace(vectors=leaves[0]), leaves[1]
        values, last = run(*own, final, states_of)

    def backward(d_values: Tensor, d_final: Tensor | None) -> list[Tensor | None]:
        outputs, given = [values], [d_values]
        if d_final is not None and last.requires_grad:
            outputs, given = [values, last], [d_values, d_final]
        present = [leaf for leaf in leaves if leaf is not None]
        with exact_arithmetic(values.device):
            found = iter(torch.autograd.grad(outputs, present, given, materialize_grads=True))
        return [None if leaf is None else next(found) for leaf in leaves]

    return values.detach(), last.detach(), backward


def _rnn(
    weights: Weights, rows: Codes, coefficients: Floats, batch_sizes: Ints, state: Tensor
) -> tuple[Tensor, Tensor]:
    """`h` after each of the packed responses, and the final states."""
    table = weights.inputs
    scales = to_device(coefficients, table.device)
    if weights.projection is None:
        used, columns = np.unique(rows, return_inverse=True)
        if len(used) <= ONE_HOT_ROWS:
            hot = table.new_zeros(len(rows), len(used))
            hot.scatter_add_(1, to_device(columns.reshape(rows.shape), table.device), scales)
            return _packed(weights, hot, look_up(table, used), batch_sizes, state)
    summed = (look_up(table, rows) * scales[..., None]).sum(1)
    if weights.projection is None:
        return _stepped(weights, summed, batch_sizes, state)
    return _packed(weights, summed, weights.projection, batch_sizes, state)


def _packed(
    weights: Weights, inputs: Tensor, matrix: Tensor, batch_sizes: Ints, state: Tensor
) -> tuple[Tensor, Tensor]:
    gates, hidden = weights.recurrent.shape
    zeros, sizes, lstm = inputs.new_zeros(gates), torch.from_numpy(batch_sizes), weights.cell is Cell.LSTM
    bias = zeros if lstm else torch.cat([zeros[hidden:], weights.candidate_bias])
    parameters = [matrix.T.contiguous(), weights.recurrent.contiguous(), zeros, bias]
    start = [block[None].contiguous() for block in state.split(hidden, 1)]
    options = (True, 1, 0.0, torch.is_grad_enabled(), False)  # biases, layers, dropout, train, both ways
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
        if lstm:
            outputs, *last = torch.lstm(inputs, sizes, start, parameters, *options)
        else:
            outputs, *last = torch.gru(inputs, sizes, start[0], parameters, *options)
    return outputs, torch.cat(last, 2)[0]


def _stepped(
    weights: Weights, gate_inputs: Tensor, batch_sizes: Ints, state: Tensor
) -> tuple[Tensor, Tensor]:
    hidden, outputs, ended = weights.hidden, [], []
    for x in gate_inputs.split(batch_sizes.tolist()):
        if len(x) < len(state):
            state, done = state.split([len(x), len(state) - len(x)])
            ended.append(done)
        if weights.cell is Cell.LSTM:
            h, c = state.chunk(2, 1)
            i, f, g, o = torch.addmm(x, h, weights.recurrent.T).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            state = torch.cat([h, c], 1)
        else:
            (x_gates, x_new), (h_gates, h_new) = (
                t.split(2 * hidden, 1) for t in (x, state @ weights.recurrent.T)
            )
            reset, update = (x_gates + h_gates).sigmoid().chunk(2, 1)
            h = state = torch.lerp((x_new + reset * (h_new + weights.candidate_bias)).tanh(), state, update)
        outputs.append(h)
    return torch.cat(outputs), torch.cat([state, *reversed(ended)])
