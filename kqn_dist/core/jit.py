"""How this package compiles with numba."""

import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
import numba.extending

# numba renews a cached function when its own file changes, but not when one that it builds on does.
_OPS = [f"ops/cpu/{name}" for name in ("simd", "buffers", "matmul", "cells", "planning")]
_MODEL = [*_OPS, "ops/cpu/kernels", "ops/cpu/layers", "model/features", "model/records"]
_BUILT_ON = {
    "kqn_dist.ops.cpu": _OPS,
    "kqn_dist.model": _MODEL,
    "kqn_dist.scoring": [*_MODEL, "model/context", "model/mastery", "core/batch", "core/hashing"],
    "kqn_dist.training.difficulty": ["ops/cpu/simd"],
    "kqn_dist.data": ["core/hashing", "data/intrinsics"],
    "kqn_dist": ["core/hashing"],
}


@cache
def _version(module: str) -> int:
    names = next((names for prefix, names in _BUILT_ON.items() if module.startswith(prefix)), [])
    return zlib.crc32(b"".join((Path(__file__).parents[1] / f"{name}.py").read_bytes() for name in names))


def compiled[F: Callable[..., Any]](**options: object) -> Callable[[F], F]:
    """Compile without the GIL, and cache beside the package or else in the user's cache folder."""

    def decorate(function: F) -> F:
        function.__qualname__ += f"_{_version(function.__module__):x}"  # which names the cache's files
        try:
            return cast(F, numba.njit(cache=True, nogil=True, **options)(function))
        except RuntimeError:  # neither place can be written
            return cast(F, numba.njit(nogil=True, **options)(function))

    return decorate


def intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that emits LLVM IR, to be called from compiled code."""
    return cast(Callable[..., Any], numba.extending.intrinsic(function))
