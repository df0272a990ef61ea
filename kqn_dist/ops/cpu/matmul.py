"""The matrix product inside the kernels.

A time step multiplies a few rows by a matrix that stays the same for the whole batch. BLAS repacks
that matrix on every call, which costs more than the product. Here it is packed once, into panels of
`PANEL` columns, and a tile of the result stays in registers. Each element is summed in the same
order whatever the number of rows, so a student's result does not depend on the rest of the batch.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from kqn_dist.core.batch import Floats
from kqn_dist.core.jit import compiled, intrinsic
from kqn_dist.ops.cpu.buffers import aligned, copy
from kqn_dist.ops.cpu.simd import FLOAT, LINE, WIDTH, at, broadcast, pointer, prefetch, vector_address

PANEL = 32
TILE_ROWS = 8 if WIDTH == 16 else 3
_INDEX = ir.IntType(64)


@compiled()
def pack(matrix: Floats, transposed: bool) -> Floats:
    """`matrix` or its transpose, laid out as `matmul` reads its right side fastest."""
    rows, columns = matrix.shape
    panels = aligned(matrix.size)
    source, target = pointer(matrix), pointer(panels)
    if transposed:
        for first in range(0, rows, PANEL):
            for k in range(columns):
                for j in range(PANEL):
                    target[first * columns + k * PANEL + j] = source[(first + j) * columns + k]
    else:
        for first in range(0, columns, PANEL):
            for k in range(rows):
                copy(at(source, k * columns + first), at(target, first * rows + k * PANEL), PANEL)
    return panels


def tile(rows: int, width: int = WIDTH, panels: int = 1) -> Any:
    """A numba function for `c[:rows] (+)= a[:rows, :depth] @ b[:depth]`, over some panels of columns."""
    vector = ir.VectorType(FLOAT, width)
    columns = range(0, panels * PANEL, width)

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        a, a_row, a_step, b, b_panel, b_step, c, c_row, depth, accumulate = args

        def address(base: Any, row: Any, stride: Any, column: int) -> Any:
            index = builder.add(builder.mul(row, stride), _INDEX(column))
            return vector_address(builder, base, index, vector)

        outputs = {(i, j): address(c, _INDEX(i), c_row, j) for i in range(rows) for j in columns}
        sums = {cell: cgutils.alloca_once_value(builder, vector(None)) for cell in outputs}
        with builder.if_then(accumulate):
            for cell, output in outputs.items():
                builder.store(builder.load(output, align=4), sums[cell])
        with cgutils.for_range(builder, depth) as loop:
            a_column = builder.gep(a, [builder.mul(loop.index, a_step)])
            left = [
                broadcast(
                    builder, builder.load(builder.gep(a_column, [builder.mul(_INDEX(i), a_row)])), vector
                )
                for i in range(rows)
            ]
            for j in columns:
                panel = builder.gep(b, [builder.mul(_INDEX(j // PANEL), b_panel)])
                right = builder.load(address(panel, loop.index, b_step, j % PANEL), align=4)
                for i in range(rows):
                    product = builder.fmul(left[i], right, flags=("contract",))
                    added = builder.fadd(builder.load(sums[i, j]), product, flags=("contract",))
                    builder.store(added, sums[i, j])
        for cell, output in outputs.items():
            builder.store(builder.load(sums[cell]), output, align=4)

    @intrinsic
    def multiply(  # type: ignore[no-untyped-def]
        _typing, a, a_row, a_step, b, b_panel, b_step, c, c_row, depth, accumulate
    ):
        n = types.int64
        return types.void(a, n, n, b, n, n, c, n, n, types.boolean), generate

    return multiply


_full, _four, _three, _two, _one = (tile(rows) for rows in (TILE_ROWS, 4, 3, 2, 1))
_three_wide, _two_wide, _one_wide = (tile(rows, panels=2) for rows in (3, 2, 1))
_WIDE_ROWS = 3 if WIDTH == 16 else 1  # the most rows for which the sums of two panels fit the registers


@compiled()
def matmul(
    a: Any,
    a_row: int,
    a_step: int,
    b: Any,
    b_panel: int,
    b_step: int,
    c: Any,
    c_row: int,
    shape: tuple[int, int, int],
    accumulate: bool,
    lookback: int,
) -> None:
    """`c (+)= a @ b`, for `shape` = (rows, depth, columns), the columns a multiple of `PANEL`.

    `a[i, k]` lies at `i * a_row + k * a_step`, and `b[k, j]` at
    `j // PANEL * b_panel + k * b_step + j % PANEL`.

    Meanwhile the `lookback` floats that precede `a` are brought into cache, a few with each tile.
    """
    rows, depth, columns = shape
    lines_a_tile = lookback // LINE // (columns // PANEL * (rows // TILE_ROWS + 1)) + 1
    # With few rows, a panel's sums wait on each other, and a second panel comes almost free.
    paired = columns // (2 * PANEL) * 2 if 0 < rows <= _WIDE_ROWS else 0
    for panel in range(0, paired, 2):
        while lookback > 0:
            prefetch(a, -lookback)
            lookback -= LINE
        right, out = at(b, panel * b_panel), at(c, panel * PANEL)
        if rows == 1:
            _one_wide(a, a_row, a_step, right, b_panel, b_step, out, c_row, depth, accumulate)
        elif rows == 2:
            _two_wide(a, a_row, a_step, right, b_panel, b_step, out, c_row, depth, accumulate)
        else:
            _three_wide(a, a_row, a_step, right, b_panel, b_step, out, c_row, depth, accumulate)
    for panel in range(paired, columns // PANEL):
        right = at(b, panel * b_panel)
        row = 0
        while row < rows:
            for _ in range(min(lines_a_tile, lookback // LINE)):
                prefetch(a, -lookback)
                lookback -= LINE
            left, out = at(a, row * a_row), at(c, row * c_row + panel * PANEL)
            remaining = rows - row
            # No tile leaves one row behind: its few sums wait on each other, so it costs as much as two.
            if remaining >= TILE_ROWS and remaining != TILE_ROWS + 1:
                _full(left, a_row, a_step, right, b_panel, b_step, out, c_row, depth, accumulate)
                row += TILE_ROWS
            elif TILE_ROWS > 4 and remaining >= 4 and remaining != 5:
                _four(left, a_row, a_step, right, b_panel, b_step, out, c_row, depth, accumulate)
                row += 4
            elif TILE_ROWS > 4 and remaining >= 3:
                _three(left, a_row, a_step, right, b_panel, b_step, out, c_row, depth, accumulate)
                row += 3
            elif remaining >= 2:
                _two(left, a_row, a_step, right, b_panel, b_step, out, c_row, depth, accumulate)
                row += 2
            else:
                _one(left, a_row, a_step, right, b_panel, b_step, out, c_row, depth, accumulate)
                row += 1
