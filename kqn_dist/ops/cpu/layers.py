"""The kernels of `dense`. A thread takes its share of the rows, a block that fits the cache at a time."""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from kqn_dist.core.batch import Codes, Floats
from kqn_dist.core.jit import compiled
from kqn_dist.ops.cpu.buffers import add_scaled, add_up, clear
from kqn_dist.ops.cpu.matmul import PANEL, matmul
from kqn_dist.ops.cpu.simd import WIDTH, at, load, pointer, splat, store, total, where_positive

BLOCK = 48
SMALLEST_NORM = 1e-12


class Layer(NamedTuple):
    """The operands of `dense`. An array that is not given is empty."""

    x: Floats  # [rows, m]
    table: Floats  # [any, n]
    rows: Codes  # of that table; none means its first for all
    other_table: Floats
    other_rows: Codes
    dot: Floats  # [n]
    relu: bool
    norms: Floats  # [rows]: given if rows are to have unit length, and filled in by the forward pass
    threads: int


@compiled(inline="always")
def _start(rows: Codes, row: int, n: int) -> int:
    return np.int64(rows[row]) * n if len(rows) else 0  # type: ignore[return-value]


@compiled(forceinline=True)
def _inner(a: Any, b: Any, n: int) -> Any:
    products = splat(0.0)
    for j in range(0, n, WIDTH):
        products = products + load(a, j) * load(b, j)
    return total(products)


@compiled(forceinline=True)
def _scale(source: Any, scale: float, target: Any, n: int) -> None:
    for j in range(0, n, WIDTH):
        store(target, j, scale * load(source, j))


@compiled(_nrt=False, error_model="numpy")
def forward(thread: int, layer: Layer, panels: Floats, y: Floats, dots: Floats) -> None:
    """`panels` is the packed weight."""
    (count, m), n = layer.x.shape, y.shape[1]
    high = (thread + 1) * count // layer.threads
    for first in range(thread * count // layer.threads, high, BLOCK):
        size, x, block = min(BLOCK, high - first), at(pointer(layer.x), first * m), at(pointer(y), first * n)
        matmul(x, m, 1, pointer(panels), m * PANEL, PANEL, block, n, (size, m, n), False, 0)
        for table, rows in ((layer.table, layer.rows), (layer.other_table, layer.other_rows)):
            for r in range(size if len(table) else 0):
                add_scaled(at(pointer(table), _start(rows, first + r, n)), 1.0, at(block, r * n), n)
        for j in range(0, size * n * layer.relu, WIDTH):
            store(block, j, where_positive(load(block, j), load(block, j)))
        for r in range(size if len(layer.norms) else 0):
            row = at(block, r * n)
            layer.norms[first + r] = norm = max(np.sqrt(_inner(row, row, n)), SMALLEST_NORM)
            _scale(row, 1 / norm, row, n)
        for r in range(size if len(layer.dot) else 0):
            dots[first + r] = _inner(at(block, r * n), pointer(layer.dot), n)


@compiled(_nrt=False, error_model="numpy")
def backward(
    thread: int,
    layer: Layer,
    panels: Floats,
    y: Floats,
    d_y: Floats,
    d_dots: Floats,
    d_x: Floats,
    scratch: Floats,
    out: Floats,
) -> None:
    """`panels` is the packed transpose of the weight, and `d_x` is empty if it is not wanted.

    `out[thread]` receives the gradients of the weight, `dot` and the tables, end to end.
    """
    (count, m), n = layer.x.shape, y.shape[1]
    d_weight = pointer(out[thread])
    d_dot = at(d_weight, m * n)
    clear(d_weight, out.shape[1])
    high = (thread + 1) * count // layer.threads
    for first in range(thread * count // layer.threads, high, BLOCK):
        size, block, d = min(BLOCK, high - first), at(pointer(y), first * n), at(pointer(d_y), first * n)
        if len(layer.dot) or layer.relu:
            given, d = d, pointer(scratch[thread])
            for r in range(size):
                row, d_row = at(block, r * n), at(d, r * n)
                _scale(at(given, r * n), 1.0, d_row, n)
                if len(layer.dot):
                    add_scaled(pointer(layer.dot), d_dots[first + r], d_row, n)
                    add_scaled(row, d_dots[first + r], d_dot, n)
                if len(layer.norms):  # normalising takes away the part along the row
                    add_scaled(row, -_inner(d_row, row, n), d_row, n)
                    _scale(d_row, 1 / layer.norms[first + r], d_row, n)
            for j in range(0, size * n * layer.relu, WIDTH):
                store(d, j, where_positive(load(block, j), load(d, j)))
        d_table = at(d_dot, layer.dot.size)
        for table, rows in ((layer.table, layer.rows), (layer.other_table, layer.other_rows)):
            for r in range(size if len(table) else 0):
                add_scaled(at(d, r * n), 1.0, at(d_table, _start(rows, first + r, n)), n)
            d_table = at(d_table, table.size)
        matmul(at(pointer(layer.x), first * m), 1, m, d, PANEL, n, d_weight, n, (m, size, n), True, 0)
        if len(d_x):
            d_block = at(pointer(d_x), first * m)
            matmul(d, n, 1, pointer(panels), n * PANEL, PANEL, d_block, m, (size, n, m), False, 0)


@compiled(parallel=True)
def forward_threads(layer: Layer, panels: Floats, y: Floats, dots: Floats) -> None:
    threads = layer.threads
    for thread in prange(threads):
        forward(np.int64(thread), layer, panels, y, dots)  # type: ignore[arg-type]


@compiled(parallel=True)
def backward_threads(
    layer: Layer,
    panels: Floats,
    y: Floats,
    d_y: Floats,
    d_dots: Floats,
    d_x: Floats,
    scratch: Floats,
    out: Floats,
) -> None:
    for thread in prange(len(out)):
        backward(np.int64(thread), layer, panels, y, d_y, d_dots, d_x, scratch, out)  # type: ignore[arg-type]
    for thread in prange(len(out)):
        add_up(np.int64(thread), out)  # type: ignore[arg-type]
