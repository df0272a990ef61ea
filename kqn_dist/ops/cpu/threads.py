"""Running a kernel on as many of PyTorch's threads as its work is worth."""

import threading
from typing import Any

import numba
import torch

_launch = threading.Lock()  # numba's fallback thread pool aborts on concurrent launches


def threads_for(shares: int) -> int:
    """For work that would keep `shares` threads busy for longer than it takes to wake them."""
    return max(min(torch.get_num_threads(), shares), 1)


def launch(serial: Any, parallel: Any, threads: int, *arguments: object) -> None:
    """`serial` takes a thread's number first, and `parallel` calls it for each thread."""
    if threads == 1:
        serial(0, *arguments)
        return
    with _launch:
        allowed = torch.get_num_threads()
        numba.set_num_threads(min(allowed, numba.config.NUMBA_NUM_THREADS))
        if torch.get_num_threads() != allowed:  # numba's first call resets the OpenMP pool they share
            torch.set_num_threads(allowed)
        parallel(*arguments)
