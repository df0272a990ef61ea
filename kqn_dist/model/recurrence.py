"""The one expensive operation: run students through the RNN and answer queries on the way."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from kqn_dist.model import fused, reference
from kqn_dist.model.batch import Histories, Ints, Queries, Weights, offsets_of, ranges

Backend = Callable[[Weights, NDArray[np.int32], Ints, Queries, Tensor], tuple[Tensor, Tensor]]

ACTIVATION_BUDGET = 2**24
"""The most responses times state size whose activations are held at once: 400 MB when fused."""


def run(
    weights: Weights,
    histories: Histories,
    queries: Queries,
    state: Tensor | None = None,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor]:
    """The logit of each query, and each student's final state.

    Students start from `state`, or from zero. The default back end is the fused one on CPU and the
    reference elsewhere. Gradients are exact for any length of history.
    """
    if state is None:
        state = weights.inputs.new_zeros(len(histories), weights.state_size)
    if backend is None:
        backend = fused.recur if state.device.type == "cpu" else reference.recur
    budget = max(ACTIVATION_BUDGET // weights.hidden, 1)
    holds_nothing = backend is fused.recur and not torch.is_grad_enabled()
    if holds_nothing or len(histories.tokens) <= budget:
        return backend(weights, histories.tokens, histories.offsets, queries, state)
    return _run_in_spans(backend, weights, histories, queries, state, budget)


def _run_in_spans(
    backend: Backend, weights: Weights, histories: Histories, queries: Queries, state: Tensor, budget: int
) -> tuple[Tensor, Tensor]:
    """Carry the state through spans of time, each of which is recomputed for its backward pass."""
    lengths, students = histories.lengths, np.arange(len(histories))
    first_states = histories.offsets[:-1] + students
    owners = np.searchsorted(first_states, queries.states, side="right") - 1
    steps = queries.states - first_states[owners]
    responses_before = offsets_of(len(lengths) - np.cumsum(np.bincount(lengths))[:-1])
    edges = np.unique(np.searchsorted(responses_before, np.arange(0, len(histories.tokens), budget)))

    logits = state.new_zeros(len(steps))
    for low, high in zip(edges, [*edges[1:], len(responses_before)], strict=True):
        counts = np.clip(lengths, low, high) - low
        offsets = offsets_of(counts)
        tokens = histories.tokens[ranges(histories.offsets[:-1] + low, counts)]
        asked = np.flatnonzero((steps >= low) & (steps < high))
        local = queries._replace(
            states=(offsets[:-1] + students)[owners[asked]] + steps[asked] - low,
            skills=queries.skills[asked],
            mask_starts=None if queries.mask_starts is None else queries.mask_starts[asked],
        )
        span = partial(_span, backend, tokens, offsets, local)
        if torch.is_grad_enabled():
            # The reentrant form runs the first pass without gradients, so no tape is recorded.
            answers, state = checkpoint(span, state, *weights, use_reentrant=True)
        else:
            answers, state = span(state, *weights)
        logits.index_copy_(0, torch.as_tensor(asked, device=state.device), answers)
    return logits, state


def _span(
    backend: Backend,
    tokens: NDArray[np.int32],
    offsets: Ints,
    queries: Queries,
    state: Tensor,
    *weights: Tensor,
) -> tuple[Tensor, Tensor]:
    return backend(Weights(*weights), tokens, offsets, queries, state)
