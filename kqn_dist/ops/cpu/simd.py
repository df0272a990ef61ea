"""Vectors and raw pointers for numba.

Everything here is target-independent LLVM IR, which LLVM lowers to AVX-512, AVX2, SSE or NEON.
"""

import operator
from collections.abc import Callable
from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from kqn_dist.core.jit import intrinsic


def _native_width() -> int:
    features = config.CPU_FEATURES
    if features is None:
        features = llvmlite.binding.get_host_cpu_features().flatten()
    enabled = features.split(",")
    return 16 if "+avx512f" in enabled else 8 if "+avx" in enabled else 4


WIDTH = _native_width()
"""Floats in a vector register."""

LINE = 16
"""Floats in a cache line."""

FLOAT = ir.FloatType()
_INT32 = ir.IntType(32)
_VECTOR = ir.VectorType(FLOAT, WIDTH)
_POINTER = types.CPointer(types.float32)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(f"float32x{WIDTH}")


_vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def broadcast(builder: Any, scalar: Any, vector: Any) -> Any:
    """IR for a `vector` filled with `scalar`."""
    first = builder.insert_element(vector(ir.Undefined), scalar, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, vector.count)(None))


def vector_address(builder: Any, base: Any, index: Any, vector: Any) -> Any:
    """IR for the address of the `vector` that starts at `base[index]`."""
    return builder.bitcast(builder.gep(base, [index]), vector.as_pointer())


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == _vector:
        return value
    return broadcast(builder, context.cast(builder, value, kind, types.float32), _VECTOR)


@intrinsic
def pointer(_typing: Any, array: Any) -> Any:
    """The address of a contiguous float32 array, which the caller must keep alive."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return (_POINTER(array), generate) if array.dtype == types.float32 else None


@intrinsic
def at(_typing: Any, base: Any, index: Any) -> Any:
    """The address of `base[index]`."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.gep(args[0], [args[1]])

    return _POINTER(_POINTER, types.int64), generate


@intrinsic
def load(_typing: Any, base: Any, index: Any) -> Any:
    """The vector that starts at `base[index]`."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.load(vector_address(builder, args[0], args[1], _VECTOR), align=4)

    return _vector(_POINTER, types.int64), generate


@intrinsic
def store(_typing: Any, base: Any, index: Any, value: Any) -> Any:
    """Write a vector from `base[index]` on."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        builder.store(args[2], vector_address(builder, args[0], args[1], _VECTOR), align=4)

    return types.void(_POINTER, types.int64, _vector), generate


@intrinsic
def prefetch(_typing: Any, base: Any, index: Any) -> Any:
    """Start reading `base[index]` into the second-level cache. No address can fault."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [FLOAT.as_pointer(), _INT32, _INT32, _INT32])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [builder.gep(args[0], [args[1]]), _INT32(0), _INT32(2), _INT32(1)])

    return types.void(_POINTER, types.int64), generate


@intrinsic
def splat(_typing: Any, value: Any) -> Any:
    """A vector filled with one number."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return _as_vector(context, builder, args[0], value)

    return _vector(value), generate


@intrinsic
def total(_typing: Any, value: Any) -> Any:
    """The sum of a vector's elements."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        add = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(FLOAT, [FLOAT, _VECTOR]),
            f"llvm.vector.reduce.fadd.v{WIDTH}f32",
        )
        return builder.call(add, [FLOAT(-0.0), args[0]], fastmath=("reassoc",))

    return types.float32(_vector), generate


@intrinsic
def clamp(_typing: Any, value: Any, limit: Any) -> Any:
    """`value` held within ±`limit`. NaN stays NaN, so that divergence reaches the loss."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        high = _as_vector(context, builder, args[1], limit)
        low = builder.fneg(high)
        capped = builder.select(builder.fcmp_ordered("<", high, args[0]), high, args[0])
        return builder.select(builder.fcmp_ordered(">", low, capped), low, capped)

    return _vector(_vector, limit), generate


@intrinsic
def where_positive(_typing: Any, test: Any, value: Any) -> Any:
    """`value` where `test` is above zero or NaN, and zero elsewhere."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_unordered(">", args[0], _VECTOR(None)), args[1], _VECTOR(None))

    return _vector(_vector, _vector), generate


def _define(operation: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(_typing: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            a = _as_vector(context, builder, args[0], left)
            b = _as_vector(context, builder, args[1], right)
            return getattr(builder, instruction)(a, b, flags=("contract",))

        return _vector(left, right), generate

    @overload(operation)
    def resolve(left, right):  # type: ignore[no-untyped-def]  # numba compares the signatures
        return (lambda left, right: apply(left, right)) if _vector in (left, right) else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
