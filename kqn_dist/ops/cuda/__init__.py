"""The recurrence on NVIDIA GPUs. Only this module may be imported where Triton is not installed."""

import warnings
from functools import cache

import torch

MAX_HIDDEN = 128
"""The largest state whose weights fit a multiprocessor's registers."""


@cache
def available(device: torch.device) -> bool:
    """Whether Triton can run on `device`. It comes with PyTorch on Linux, but needs a C compiler."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # which builds Triton's bindings to the driver
    except Exception as error:  # an import, a missing compiler or header, or a folder that cannot be written
        warnings.warn(
            f"Triton cannot run, so the recurrence uses cuDNN, which is slower: {error}", stacklevel=2
        )
        return False
    return True
