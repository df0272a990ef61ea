"""The fused CUDA back end of the recurrence: PyTorch's view of `kernels`. Its reads are the reference's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag, pad

from kqn_dist.core.devices import to_device
from kqn_dist.ops import reference
from kqn_dist.ops.cuda import kernels
from kqn_dist.ops.operands import Backward, Inputs, Reads, Weights

_SHAPES = {32: (2, 2), 64: (2, 4), 128: (2, 8)}
"""By padded state size: the threads that share a row of the weights, and a program's warps."""


def run(
    weights: Weights, inputs: Inputs, reads: Reads, state: Tensor | None, final: bool
) -> tuple[Tensor, Tensor]:
    """See `recurrence.Backend`."""
    return reference.run(weights, inputs, reads, state, final, states_of)


def record(
    weights: Weights, inputs: Inputs, reads: Reads, state: Tensor | None, final: bool
) -> tuple[Tensor, Tensor, Backward]:
    """See `recurrence.Backend`."""
    return reference.record(weights, inputs, reads, state, final, states_of)


def states_of(weights: Weights, inputs: Inputs, start: Tensor) -> tuple[Tensor, Tensor]:
    """See `reference.StatesOf`."""
    offsets, rows = (to_device(array, start.device) for array in (inputs.offsets, inputs.rows))
    if inputs.coefficients is None:
        x = embedding(rows[:, 0], weights.inputs)
    else:
        scales = to_device(inputs.coefficients, start.device)
        x = embedding_bag(rows, weights.inputs, mode="sum", per_sample_weights=scales)
    if weights.projection is not None:
        x = x @ weights.projection
    operands = (x, weights.recurrent, weights.candidate_bias.contiguous(), start.contiguous())
    return _scan(offsets, torch.is_grad_enabled(), *operands)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, offsets: Tensor, keep: bool, x: Tensor, recurrent: Tensor, bias: Tensor, start: Tensor
    ) -> tuple[Tensor, Tensor]:
        hidden = recurrent.shape[1]
        size = min(size for size in _SHAPES if size >= hidden)
        matrices = recurrent.reshape(-1, hidden, hidden)
        matrices = matrices.contiguous() if size == hidden else pad(matrices, (0, size - hidden) * 2)
        states, last = x.new_empty(len(x) + len(start), hidden), torch.empty_like(start)
        tape = x.new_empty(len(x), kernels.TAPE_BLOCKS.value, hidden) if keep else None
        _launch(kernels.forward, matrices, hidden, offsets, x, matrices, bias, start, states, last, tape)
        ctx.save_for_backward(offsets, matrices, tape)
        return states, last

    @staticmethod
    def backward(ctx: Any, d_states: Tensor, d_last: Tensor) -> tuple[Tensor | None, ...]:
        offsets, matrices, tape = ctx.saved_tensors
        (responses, _, hidden), lstm = tape.shape, len(matrices) == 4
        d_start, d_x = d_last.new_empty(d_last.shape), tape.new_empty(responses, len(matrices) * hidden)
        d_products = d_x if lstm else torch.empty_like(d_x)
        given = (matrices.mT.contiguous(), tape, d_states.contiguous(), d_last.contiguous())
        _launch(kernels.backward, matrices, hidden, offsets, *given, d_start, d_x, d_products)
        d_bias = None if lstm else d_products[:, 2 * hidden :].sum(0)
        return None, None, d_x, d_products.T @ tape[:, 0], d_bias, d_start


_scan: Callable[..., tuple[Tensor, Tensor]] = _Scan.apply


def _launch(kernel: Any, matrices: Tensor, hidden: int, offsets: Tensor, *tensors: Tensor | None) -> None:
    gates, size, _ = matrices.shape
    lanes, warps = _SHAPES[size]
    with torch.cuda.device_of(matrices):  # Triton launches on the current device
        launch = kernel[(len(offsets) - 1,)]
        launch(offsets, *tensors, gates, hidden, size, lanes, num_warps=warps, enable_fp_fusion=True)
