"""Working memory for the kernels. Counts are whole vectors."""

from typing import Any

import numpy as np

from kqn_dist.core.batch import Floats
from kqn_dist.core.jit import compiled
from kqn_dist.ops.cpu.simd import LINE, WIDTH, load, pointer, splat, store

NOTHING = np.empty((0, 0), np.float32)
NO_ROWS = np.empty(0, np.int32)


@compiled()
def aligned(count: int) -> Floats:
    """Uninitialised floats that start on a cache line, as NumPy's do not."""
    memory = np.empty(count + LINE, np.float32)
    skipped = -(np.int64(memory.ctypes.data) // 4) % LINE
    return memory[skipped : skipped + count]


@compiled(forceinline=True)
def clear(target: Any, count: int) -> None:
    for j in range(0, count, WIDTH):
        store(target, j, splat(0.0))


@compiled(forceinline=True)
def copy(source: Any, target: Any, count: int) -> None:
    for j in range(0, count, WIDTH):
        store(target, j, load(source, j))


@compiled(forceinline=True)
def add_scaled(source: Any, scale: float, target: Any, count: int) -> None:
    if scale:
        for j in range(0, count, WIDTH):
            store(target, j, load(target, j) + scale * load(source, j))


@compiled(_nrt=False)
def add_up(thread: int, out: Floats) -> None:
    """`out` has a row for each thread. Add this thread's share of each later row to the first."""
    lines, first = out.shape[1] // LINE, pointer(out)
    for other in range(1, len(out)):
        row = pointer(out[other])
        for j in range(thread * lines // len(out) * LINE, (thread + 1) * lines // len(out) * LINE, WIDTH):
            store(first, j, load(first, j) + load(row, j))


def gradient_rows(arrays: list[Floats], threads: int) -> tuple[Floats, list[Floats]]:
    """A row for each thread's gradients of `arrays`, end to end; and the first row in their shapes."""
    size = -(-sum(array.size for array in arrays) // LINE) * LINE
    out, views, end = aligned(threads * size).reshape(threads, size), [], 0
    for array in arrays:
        views.append(out[0, end : (end := end + array.size)].reshape(array.shape))
    return out, views
