"""AdamW and a running average, for some rows of a table.

A row whose gradient is zero still moves: its momentum runs out, it decays, and its average follows it.
Each of those is linear in the row's state, by factors that depend only on when the row was last updated.
So a row can sit steps out, and catch up when it is next used.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import prange
from numpy.typing import NDArray

from kqn_dist.core.batch import Codes, Floats
from kqn_dist.core.jit import compiled
from kqn_dist.ops.cpu.simd import LINE, pointer, prefetch

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8

# What the missed steps multiply a row's state by. Its *direction* is means / (sqrt(squares) + epsilon).
MEANS, SQUARES, WEIGHTS, WEIGHTS_BY_DIRECTION = range(4)
AVERAGE, AVERAGE_BY_WEIGHTS, AVERAGE_BY_DIRECTION, WEIGHTS_BY_MEANS = range(4, 8)
UP_TO_DATE = np.array([1.0, 1, 1, 0, 1, 0, 0, 0])

_AHEAD = 256  # floats of each tensor that are fetched before their turn

Lags = NDArray[np.float64]


class Step(NamedTuple):
    rate: float  # the learning rate, over the bias correction of the means
    root: float  # the square root of the bias correction of the squares
    kept: float  # of a weight, by its decay
    share: float  # of the average that the new weights take


class Table(NamedTuple):
    weights: Floats
    means: Floats
    squares: Floats
    average: Floats  # empty for none
    lag_of: Codes  # by row: its row of the lags, which is the number of steps that it has caught up with


@compiled(error_model="numpy")
def fall_behind(lags: Lags, step: Step) -> None:
    """Add a step with no gradient to each of `lags`."""
    for lag in lags:
        lag[MEANS] *= BETA1 * (lag[MEANS] > 1e-20)  # subnormal numbers are slow
        lag[SQUARES] *= BETA2
        move = step.rate * lag[MEANS]
        lag[WEIGHTS] *= step.kept
        lag[WEIGHTS_BY_MEANS] = step.kept * lag[WEIGHTS_BY_MEANS] - move
        lag[WEIGHTS_BY_DIRECTION] *= step.kept
        lag[WEIGHTS_BY_DIRECTION] -= move * step.root / np.sqrt(lag[SQUARES])
        lag[AVERAGE] *= 1 - step.share
        lag[AVERAGE_BY_WEIGHTS] += step.share * (lag[WEIGHTS] - lag[AVERAGE_BY_WEIGHTS])
        lag[AVERAGE_BY_DIRECTION] += step.share * (lag[WEIGHTS_BY_DIRECTION] - lag[AVERAGE_BY_DIRECTION])


@compiled(forceinline=True, error_model="numpy")
def _epsilon(lag: Lags) -> Any:
    """One epsilon for all the missed steps: exact where the squares dwarf it, and where it dwarfs them."""
    moved = lag[WEIGHTS_BY_MEANS]
    return np.float32(EPSILON * (lag[WEIGHTS_BY_DIRECTION] / moved if moved else 1))


@compiled(_nrt=False, error_model="numpy")
def advance(
    thread: int, threads: int, table: Table, rows: Codes, lags: Lags, step: Step, values: Floats, read: bool
) -> None:
    """Bring a thread's share of `rows` up to date, and take `step` with their gradients, `values`.

    Without gradients there is no step. To `read` is to put the up-to-date weights in `values`, and no more.
    """
    f, averaged = np.float32, len(table.average) > 0
    rate, scale, kept, share = f(step.rate), f(1 / step.root), f(step.kept), f(step.share)
    end, width = (thread + 1) * len(rows) // threads, table.weights.shape[1]
    ahead = _AHEAD // width + 1 if len(rows) < len(table.weights) else end  # the processor foresees all rows
    for place in range(thread * len(rows) // threads, end):
        if place + ahead < end:
            first = rows[place + ahead] * width
            for j in range(first, first + width, LINE):
                prefetch(pointer(table.weights), j)
                prefetch(pointer(table.means), j)
                prefetch(pointer(table.squares), j)
                if averaged and not read:
                    prefetch(pointer(table.average), j)
        row = rows[place]
        weights, means, squares = table.weights[row], table.means[row], table.squares[row]
        average, lag = table.average[row] if averaged else weights, lags[table.lag_of[row]]
        by_weights, by_direction, epsilon = f(lag[WEIGHTS]), f(lag[WEIGHTS_BY_DIRECTION]), _epsilon(lag)
        if read:
            out = values[place]
            for j in range(len(out)):
                out[j] = by_weights * weights[j] + by_direction * (means[j] / (np.sqrt(squares[j]) + epsilon))
            continue
        if by_direction:
            a, b, c = f(lag[AVERAGE]), f(lag[AVERAGE_BY_WEIGHTS]), f(lag[AVERAGE_BY_DIRECTION])
            of_means, of_squares = f(lag[MEANS]), f(lag[SQUARES])
            for j in range(len(weights)):
                weight, direction = weights[j], means[j] / (np.sqrt(squares[j]) + epsilon)
                if averaged:
                    average[j] = a * average[j] + b * weight + c * direction
                weights[j] = by_weights * weight + by_direction * direction
                means[j] *= of_means
                squares[j] *= of_squares
        if len(values):
            table.lag_of[row] = len(lags)
            gradient = values[place]
            for j in range(len(weights)):
                means[j] = mean = means[j] + f(1 - BETA1) * (gradient[j] - means[j])
                squares[j] = square = f(BETA2) * squares[j] + f(1 - BETA2) * gradient[j] * gradient[j]
                weights[j] = kept * weights[j] - rate * mean / (scale * np.sqrt(square) + f(EPSILON))
            for j in range(len(weights) if averaged else 0):
                average[j] += share * (weights[j] - average[j])


@compiled(parallel=True)
def advance_threads(
    threads: int, table: Table, rows: Codes, lags: Lags, step: Step, values: Floats, read: bool
) -> None:
    for thread in prange(threads):
        advance(np.int64(thread), threads, table, rows, lags, step, values, read)  # type: ignore[arg-type]
