"""A dense layer as one operation. With features, these layers are as much arithmetic as the recurrence.

On the CPU one kernel does the product, the look-ups and the activation, which is three times as fast as
PyTorch's separate passes and autograd. Elsewhere, and for sizes that are not whole panels, it is PyTorch.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from kqn_dist.core.batch import Codes, Floats
from kqn_dist.core.devices import look_up
from kqn_dist.ops.cpu import layers
from kqn_dist.ops.cpu.buffers import NO_ROWS, NOTHING, aligned, gradient_rows
from kqn_dist.ops.cpu.matmul import PANEL, pack
from kqn_dist.ops.cpu.threads import launch, threads_for

Activation = Literal["none", "relu", "unit"]
"""`unit` is a ReLU, after which each row is scaled to unit length."""

Lookup = tuple[Tensor, Codes | None]
"""A table, and which of its rows to add to each row of the product. With None, a vector to add to all."""

_WORK_PER_THREAD = 2**19  # multiplications: below this, waking a thread costs more than it saves
_NO_VECTOR = np.empty(0, np.float32)


def dense(
    x: Tensor,
    weight: Tensor,
    lookups: Sequence[Lookup] = (),
    activation: Activation = "none",
    dot: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`y = activation(x @ weight + at most two lookups)`, and `y @ dot`, which is empty without a `dot`."""
    inputs, outputs = weight.shape
    if not x.is_cpu or outputs % PANEL or (inputs % PANEL and x.requires_grad):
        return reference(x, weight, lookups, activation, dot)
    return _apply(activation, [rows for _, rows in lookups], x, weight, dot, *(table for table, _ in lookups))


def reference(
    x: Tensor, weight: Tensor, lookups: Sequence[Lookup], activation: Activation, dot: Tensor | None
) -> tuple[Tensor, Tensor]:
    y = x @ weight
    for table, rows in lookups:
        y = y + (table if rows is None else look_up(table, rows))
    if activation != "none":
        y = y.relu()
    if activation == "unit":
        y = normalize(y, eps=layers.SMALLEST_NORM)
    return y, y.new_empty(0) if dot is None else y @ dot


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        activation: Activation,
        rows: list[Codes | None],
        x: Tensor,
        weight: Tensor,
        dot: Tensor | None,
        *tables: Tensor,
    ) -> tuple[Tensor, Tensor]:
        count, matrix = x.shape[0], _array(weight)
        outputs, lookups = matrix.shape[1], [NOTHING, NO_ROWS] * 2
        for place, (table, which) in enumerate(zip(tables, rows, strict=True)):
            lookups[2 * place] = _array(table).reshape(-1, outputs)
            lookups[2 * place + 1] = NO_ROWS if which is None else np.require(which, np.int32, ["C", "W"])
        layer = layers.Layer._make(
            (
                _array(x),
                *lookups,
                _NO_VECTOR if dot is None else _array(dot),
                activation != "none",
                np.empty(count, np.float32) if activation == "unit" else _NO_VECTOR,
                threads_for(count * matrix.size // _WORK_PER_THREAD),
            )
        )
        y = aligned(count * outputs).reshape(count, outputs)
        dots = np.empty(0 if dot is None else count, np.float32)
        launch(layers.forward, layers.forward_threads, layer.threads, layer, pack(matrix, False), y, dots)
        ctx.operands = layer, matrix, y, [which is None for which in rows]
        return torch.from_numpy(y), torch.from_numpy(dots)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor, d_dots: Tensor) -> tuple[Tensor | None, ...]:
        layer, matrix, y, vectors = ctx.operands
        wanted, threads = ctx.needs_input_grad[2], layer.threads
        out, (d_weight, d_dot, *d_tables) = gradient_rows(
            [matrix, layer.dot, layer.table, layer.other_table], threads
        )
        d_x = aligned(layer.x.size).reshape(layer.x.shape) if wanted else NOTHING
        panels = pack(matrix, True) if wanted else _NO_VECTOR
        scratch = aligned(threads * layers.BLOCK * y.shape[1]).reshape(threads, -1)
        arguments = (layer, panels, y, _array(d_y), _array(d_dots), d_x, scratch, out)
        launch(layers.backward, layers.backward_threads, threads, *arguments)
        return (
            None,
            None,
            torch.from_numpy(d_x) if wanted else None,
            torch.from_numpy(d_weight),
            torch.from_numpy(d_dot) if len(d_dot) else None,
            *(torch.from_numpy(d[0] if vector else d) for d, vector in zip(d_tables, vectors, strict=False)),
        )


_apply: Callable[..., tuple[Tensor, Tensor]] = _Dense.apply


def _array(tensor: Tensor) -> Floats:
    return np.ascontiguousarray(tensor.numpy())
