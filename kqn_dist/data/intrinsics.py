"""Operations on several bytes at once, for compiled code. None of them checks its bounds."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from kqn_dist.core.jit import intrinsic

LANES = 64


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [index])


@intrinsic
def word(typing: Any, data: Any, start: Any) -> Any:
    """The eight bytes at `start`, as a little-endian number."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = _address(context, builder, data, *values)
        return builder.load(builder.bitcast(first, ir.IntType(64).as_pointer()), align=1)

    return types.uint64(data, types.int64), emit


@intrinsic
def matches(typing: Any, data: Any, start: Any, byte: Any) -> Any:
    """A bit for each of the `LANES` bytes at `start`, set where it is `byte`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.VectorType(ir.IntType(8), LANES)
        first = _address(context, builder, data, *values[:2])
        found = builder.load(builder.bitcast(first, kind.as_pointer()), align=1)
        wanted = builder.insert_element(kind(None), values[2], ir.IntType(32)(0))
        wanted = builder.shuffle_vector(wanted, wanted, ir.VectorType(ir.IntType(32), LANES)([0] * LANES))
        return builder.bitcast(builder.icmp_unsigned("==", found, wanted), ir.IntType(LANES))

    return types.uint64(data, types.int64, types.uint8), emit


@intrinsic
def copy(typing: Any, target: Any, to: Any, source: Any, start: Any, length: Any) -> Any:
    """`target[to : to + length] = source[start : start + length]`, as one memcpy."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        destination = _address(context, builder, target, *values[:2])
        cgutils.raw_memcpy(
            builder, destination, _address(context, builder, source, *values[2:4]), values[4], 1
        )

    return types.void(target, types.int64, source, types.int64, types.int64), emit
