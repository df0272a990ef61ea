"""The one expensive operation: run students through an RNN, and read their states on the way."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from kqn_dist.core.batch import Ints, offsets_of, ranges
from kqn_dist.core.devices import to_device
from kqn_dist.ops import cuda, reference
from kqn_dist.ops.cpu import fused
from kqn_dist.ops.operands import Backward, Inputs, Reads, Weights

ACTIVATION_BUDGET = 2**24
"""The most responses times state size whose activations are held at once: 400 MB when fused."""

MAX_STEPS = 65_535
"""The longest sequence that cuDNN takes."""


class Backend(Protocol):
    def run(
        self, weights: Weights, inputs: Inputs, reads: Reads, state: Tensor | None, final: bool
    ) -> tuple[Tensor, Tensor]:
        """As `recurrence`, without gradients."""

    def record(
        self, weights: Weights, inputs: Inputs, reads: Reads, state: Tensor | None, final: bool
    ) -> tuple[Tensor, Tensor, Backward]:
        """The same, and the backward pass."""


def backend_for(weights: Weights) -> Backend:
    if weights.inputs.is_cpu:
        return fused
    if weights.hidden > cuda.MAX_HIDDEN or not cuda.available(weights.inputs.device):
        return reference
    from kqn_dist.ops.cuda import fused as on_cuda

    return on_cuda


def recurrence(
    weights: Weights, inputs: Inputs, reads: Reads, state: Tensor | None = None, final: bool = True
) -> tuple[Tensor, Tensor]:
    """The value of each read, and each student's final state, starting from `state` or from zero.

    Gradients are exact for any length. With `final=False` the final states mean nothing: responses
    after a student's last read need not be run.
    """
    device, learning = weights.inputs.device, torch.is_grad_enabled()
    backend = backend_for(weights)
    if backend is fused:
        weights = weights.projected()
    if (backend is fused and not learning) or _fits(inputs, weights.hidden):
        if not learning:
            return backend.run(weights, inputs, reads, state, final)
        return _apply(_Plan(backend, inputs, reads, final, keep=True), reads.vectors, state, *weights)
    values, places = [], []
    for span, its_reads, asked in _spans(inputs, reads, weights.hidden, device):
        plan = _Plan(backend, span, its_reads, final=True, keep=False)
        found, state = _apply(plan, its_reads.vectors, state, *weights)
        values.append(found)
        places.append(asked)
    assert state is not None
    return torch.cat(values)[to_device(np.argsort(np.concatenate(places)), device)], state


class _Plan(NamedTuple):
    backend: Backend
    inputs: Inputs
    reads: Reads
    final: bool
    keep: bool  # its activations. If not, the backward pass runs the forward pass again


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, _vectors: Any, state: Any, *weights: Any) -> tuple[Tensor, Tensor]:
        backend, inputs, reads, final, keep = plan
        ctx.set_materialize_grads(False)
        ctx.backend, ctx.operands = backend, (Weights(*weights), inputs, reads, state, final)
        if keep:
            values, last, ctx.retrace = backend.record(*ctx.operands)
        else:
            (values, last), ctx.retrace = backend.run(*ctx.operands), None
        return values, last

    @staticmethod
    def backward(ctx: Any, d_values: Tensor | None, d_final: Tensor | None) -> tuple[Tensor | None, ...]:
        retrace, ctx.retrace = ctx.retrace or ctx.backend.record(*ctx.operands)[2], None
        if d_values is None:
            weights, _, reads, _, _ = ctx.operands
            d_values = weights.inputs.new_zeros(len(reads.states))
        return None, *retrace(d_values, d_final)


_apply: Callable[..., tuple[Tensor, Tensor]] = _Recurrence.apply


def _fits(inputs: Inputs, hidden: int) -> bool:
    responses = len(inputs.rows)
    short = responses <= MAX_STEPS or np.diff(inputs.offsets).max() <= MAX_STEPS
    return bool(short and responses * hidden <= ACTIVATION_BUDGET)


def _spans(
    inputs: Inputs, reads: Reads, hidden: int, device: torch.device
) -> Iterator[tuple[Inputs, Reads, Ints]]:
    """Every student's responses between two time steps, the reads there, and those reads' places."""
    lengths = np.diff(inputs.offsets)
    students = np.arange(len(lengths))
    first_states = inputs.offsets[:-1] + students
    owners = np.searchsorted(first_states, reads.states, side="right") - 1
    steps = reads.states - first_states[owners]
    responses_before = offsets_of(len(lengths) - np.cumsum(np.bincount(lengths))[:-1])
    full = np.searchsorted(responses_before, np.arange(0, len(inputs.rows), ACTIVATION_BUDGET // hidden))
    edges = np.union1d(full, np.arange(0, lengths.max(), MAX_STEPS))
    for low, high in zip(edges, [*edges[1:], len(responses_before)], strict=True):
        counts = np.clip(lengths, low, high) - low
        offsets, responses = offsets_of(counts), ranges(inputs.offsets[:-1] + low, counts)
        asked = np.flatnonzero((steps >= low) & (steps < high))
        coefficients = None if inputs.coefficients is None else inputs.coefficients[responses]
        local = Reads(
            (offsets[:-1] + students)[owners[asked]] + steps[asked] - low,
            reads.rows[asked],
            None if reads.dropout is None else reads.dropout._replace(starts=reads.dropout.starts[asked]),
        )
        if reads.vectors is not None and reads.vector_of is not None:
            own = np.flatnonzero(reads.vector_of[asked] >= 0)
            local = local.with_vectors(own, reads.vectors[to_device(reads.vector_of[asked[own]], device)])
        yield Inputs(offsets, inputs.rows[responses], coefficients), local, asked
