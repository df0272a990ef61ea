"""A thread for what a command can do while it waits for Ray."""

import sys
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

_SWITCH_SECONDS = 0.0005  # at Python's 5 ms, each system call of the main thread would wait that long


@contextmanager
def side_thread() -> Iterator[Executor]:
    """Runs jobs in turn. Leaving the block waits for the one in progress, so each must be short."""
    pool, interval = ThreadPoolExecutor(1), sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield pool
    finally:
        sys.setswitchinterval(interval)
        pool.shutdown(cancel_futures=True)
