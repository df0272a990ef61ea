"""Choosing a device, moving arrays to it, and the arithmetic that CUDA is held to."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kqn_dist.core.errors import InputError


class Movable(Protocol):
    """Something that holds a model."""

    def to(self, device: torch.device, /) -> Self:
        """The same, working on `device`."""


def choose_device(name: str | torch.device | None) -> torch.device:
    """The device of that name. For None, a GPU if this build of PyTorch can run on one, else the CPU."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() and not _fault("cuda") else "cpu")
    if fault := _fault(name):
        raise InputError(f"PyTorch {torch.__version__} cannot use the device '{name}': {fault}")
    return torch.device(name)


def _fault(name: str | torch.device) -> str:
    """Why no kernel runs there, or "". A card can be visible, yet too old or too new for the build."""
    try:
        torch.ones(1, device=name).add_(1).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # a CPU build asserts
        return str(error).splitlines()[0]
    return ""


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """An array as a tensor: shared on the CPU, and elsewhere copied without waiting for the device."""
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
    return tensor if device.type == "cpu" else tensor.to(device, non_blocking=True)


def look_up(table: Tensor, rows: NDArray[np.integer[Any]]) -> Tensor:
    """Those rows of a matrix. On CUDA its gradient is repeatable, and quick however often a row is used."""
    return torch.embedding(table, to_device(rows, table.device))


@contextmanager
def exact_arithmetic(device: torch.device) -> Iterator[None]:
    """On CUDA: float32 and not TF32, so that results match the CPU's, and the same result every run."""
    if device.type != "cuda":
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuDNN's RNNs need it to be repeatable
    precision, determinism = torch.get_float32_matmul_precision(), torch.get_deterministic_debug_mode()
    torch.set_float32_matmul_precision("highest")
    torch.set_deterministic_debug_mode(max(determinism, 1))  # deterministic kernels, or else a warning
    deterministic: Any = torch.utils.deterministic
    fills = deterministic.fill_uninitialized_memory  # which would cost a launch for each new tensor
    deterministic.fill_uninitialized_memory = False
    try:
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True, allow_tf32=False):
            yield
    finally:
        torch.set_float32_matmul_precision(precision)
        torch.set_deterministic_debug_mode(determinism)
        deterministic.fill_uninitialized_memory = fills
