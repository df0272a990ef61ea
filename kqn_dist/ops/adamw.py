"""AdamW with a running average, on a table of which a step may use only some rows.

Every row moves as if the others had a gradient of zero. On the CPU, a step costs only the rows that it uses.
"""

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw

from kqn_dist.core.batch import Codes, Floats
from kqn_dist.core.devices import to_device
from kqn_dist.ops.cpu import adam
from kqn_dist.ops.cpu.adam import BETA1, BETA2, EPSILON
from kqn_dist.ops.cpu.buffers import NOTHING, aligned
from kqn_dist.ops.cpu.threads import launch, threads_for

LONGEST_LAG = 1024
"""All rows catch up after this many steps, since each step keeps books on every lag."""

_WORK_PER_THREAD = 2**14  # weights
_NO_STEP = adam.Step(0.0, 1.0, 1.0, 0.0)


class TableAdamW:
    """In PyTorch, for any device. It updates the whole table, which is quick on a GPU."""

    def __init__(self, weights: Tensor, rate: float, decay: float, averaged: bool) -> None:
        """`decay` is the share of a weight that a step takes away."""
        self._rate, self._decay = rate, decay
        self.weights, self.average = weights, weights.clone() if averaged else weights
        self.means, self.squares = torch.zeros_like(weights), torch.zeros_like(weights)
        self._steps = weights.new_zeros(())

    def rows(self, rows: Codes) -> Tensor:
        """A copy of those rows' weights."""
        return self.weights.index_select(0, to_device(rows, self.weights.device))

    def step(self, number: int, rows: Codes | None, gradient: Tensor, share: float) -> None:
        """Step `number`, from 1, with the gradient of distinct `rows` or all. The average moves `share`."""
        if rows is not None:
            places = to_device(rows.astype(np.int64), gradient.device)
            gradient = torch.zeros_like(self.weights).index_copy_(0, places, gradient)
        # The functional form, because building a torch.optim optimiser imports torch._dynamo.
        adamw(
            [self.weights],
            [gradient.contiguous()],
            [self.means],
            [self.squares],
            [],
            [self._steps.fill_(number - 1)],
            fused=True,
            amsgrad=False,
            beta1=BETA1,
            beta2=BETA2,
            lr=self._rate,
            weight_decay=self._decay / self._rate,
            eps=EPSILON,
            maximize=False,
        )
        if self.average is not self.weights:
            self.average.lerp_(self.weights, share)

    def settle(self) -> None:
        """Call after steps on some rows, before the four tensors are read or written."""


class LazyTableAdamW(TableAdamW):
    """For the CPU. Rows that a step does not use catch up later."""

    def __init__(self, weights: Tensor, rate: float, decay: float, averaged: bool) -> None:
        super().__init__(weights, rate, decay, averaged)
        self._all = np.arange(len(weights), dtype=np.int32)
        state = weights.numpy(), self.means.numpy(), self.squares.numpy()
        self._table = adam.Table(*state, self.average.numpy() if averaged else NOTHING, 0 * self._all)
        self._lags, self._unsettled = np.tile(adam.UP_TO_DATE, (LONGEST_LAG + 1, 1)), 0

    def rows(self, rows: Codes) -> Tensor:
        weights = aligned(len(rows) * self.weights.shape[1]).reshape(len(rows), -1)
        self._advance(rows, _NO_STEP, weights, read=True)
        return torch.from_numpy(weights)

    def step(self, number: int, rows: Codes | None, gradient: Tensor, share: float) -> None:
        step = adam.Step(
            self._rate / (1 - BETA1**number), (1 - BETA2**number) ** 0.5, 1.0 - self._decay, share
        )
        self._advance(self._all if rows is None else rows, step, np.ascontiguousarray(gradient.numpy()))
        if rows is None:
            self._start_lags_afresh()
            return
        self._unsettled += 1
        adam.fall_behind(self._lags[: self._unsettled], step)
        if self._unsettled == LONGEST_LAG:
            self.settle()

    def settle(self) -> None:
        if self._unsettled:
            self._advance(self._all, _NO_STEP, NOTHING)
            self._start_lags_afresh()

    def _start_lags_afresh(self) -> None:
        self._table.lag_of.fill(0)
        self._lags[: self._unsettled], self._unsettled = adam.UP_TO_DATE, 0

    def _advance(self, rows: Codes, step: adam.Step, values: Floats, read: bool = False) -> None:
        threads = threads_for(len(rows) * self._table.weights.shape[1] // _WORK_PER_THREAD)
        arguments = (threads, self._table, rows, self._lags[: self._unsettled + 1], step, values, read)
        launch(adam.advance, adam.advance_threads, threads, *arguments)


def adamw_for(weights: Tensor, rate: float, decay: float, averaged: bool) -> TableAdamW:
    return (LazyTableAdamW if weights.is_cpu else TableAdamW)(weights, rate, decay, averaged)
