"""Mapping a function over chunks or shards, side by side and in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import Protocol

import numpy as np
import pyarrow as pa

_MAX_THREADS = 8  # each holds a chunk or a shard in memory


class Spread(Protocol):
    """An ordered `map` that runs its calls side by side."""

    def __call__[A, B](self, function: Callable[[A], B], items: Iterable[A], /) -> Iterator[B]: ...


def in_threads[A, B](function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """A `Spread` that takes items only as fast as it finishes them."""
    rest = iter(items)
    firsts = deque(islice(rest, 2))
    if len(firsts) < 2:  # a small log takes little longer than starting a thread
        yield from map(function, firsts)
        return
    _keep_freed_memory()
    threads = min(pa.cpu_count(), _MAX_THREADS)  # in a Ray task, the CPUs that it was given
    # Popped, so that the first two chunks do not stay in memory to the end.
    everything = chain((firsts.popleft() for _ in range(2)), rest)
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(function, everything, buffersize=threads)


def _keep_freed_memory() -> None:
    """Let each item reuse the memory of the one before, and not wait for the kernel to clear new pages.

    glibc hands back what is freed, until it has seen a large block go: see M_MMAP_THRESHOLD in mallopt(3).
    """
    np.empty(31 * 2**20, np.uint8)
