"""Vectors of float32 for kernels, with + - * and /. LLVM maps a vector of any width onto this processor's registers."""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from kapitsad.kernels.cpu.jit import intrinsic

FLOAT, INT, LONG = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_MIN_EXPONENT, _MAX_EXPONENT = -80.0, 88.0
"""Below the first, `exp` gives 0, which keeps slow subnormal numbers out of later products."""


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector{width}")


@extending.register_model(Vector)
class _VectorModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(FLOAT, vector.width))


def emit_load(builder: Any, pointer: Any, index: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(pointer, [index]), kind.as_pointer()), align=4)


def emit_store(builder: Any, pointer: Any, index: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(builder.gep(pointer, [index]), value.type.as_pointer()), align=4)


def emit_splat(builder: Any, scalar: Any, width: int) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, width)(ir.Undefined), scalar, INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT, width)(None))


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return emit_call(builder, f"llvm.fma.v{a.type.count}f32", a.type, a, b, c)


def emit_call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def emit_prefetch(builder: Any, address: Any) -> None:
    """A hint, which is harmless at any address."""
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT(0), INT(2), INT(1))


@intrinsic
def load(typing: Any, pointer: Any, index: Any, width: Any) -> Any:
    """`width` must be a constant, here and in `splat`."""
    kind = ir.VectorType(FLOAT, width.literal_value)
    signature = Vector(kind.count)(pointer, types.int64, width)
    return signature, lambda context, builder, _, values: emit_load(builder, values[0], values[1], kind)


@intrinsic
def store(typing: Any, pointer: Any, index: Any, vector: Any) -> Any:
    return types.void(pointer, types.int64, vector), lambda context, builder, _, values: emit_store(builder, *values)


@intrinsic
def splat(typing: Any, scalar: Any, width: Any) -> Any:
    signature = Vector(width.literal_value)(types.float32, width)
    return signature, lambda context, builder, _, values: emit_splat(builder, values[0], width.literal_value)


def _add_operator(operations: tuple[Any, Any], instruction: str) -> None:
    """The second operand may be a number, which stands for itself in every lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (vector, other), (a, b) = signature.args, values
        if other != vector:
            b = emit_splat(builder, context.cast(builder, b, other, types.float32), vector.width)
        return getattr(builder, instruction)(a, b, flags=["contract"])

    for operation in operations:
        extending.type_callable(operation)(lambda context: lambda a, b: a if isinstance(a, Vector) else None)
        for other in (Vector, types.Float):
            extending.lower_builtin(operation, Vector, other)(emit)


_add_operator((operator.add, operator.iadd), "fadd")
_add_operator((operator.sub, operator.isub), "fsub")
_add_operator((operator.mul, operator.imul), "fmul")
_add_operator((operator.truediv, operator.itruediv), "fdiv")


def _emit_larger(builder: Any, a: Any, b: Any) -> Any:
    """It keeps `a` if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)


@intrinsic
def larger(typing: Any, a: Any, b: Any) -> Any:
    return a(a, b), lambda context, builder, _, values: _emit_larger(builder, *values)


def _across(combine: Callable[..., Any]) -> Any:
    def define(typing: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = values[0]
            while half := value.type.count // 2:
                lanes = [ir.VectorType(INT, half)(list(range(start, start + half))) for start in (0, half)]
                value = combine(builder, *(builder.shuffle_vector(value, value, own) for own in lanes))
            return builder.extract_element(value, INT(0))

        return types.float32(vector), emit

    return intrinsic(define)


total = _across(lambda builder, a, b: builder.fadd(a, b))
largest = _across(_emit_larger)


def _emit_exp(builder: Any, x: Any) -> Any:
    """exp(x) = 2ⁿ exp(r), where n is a whole number and r is so small that eight terms of the series are enough."""
    floats, ints = x.type, ir.VectorType(INT, x.type.count)
    is_tiny = builder.fcmp_ordered("<", x, floats(_MIN_EXPONENT))
    x = builder.select(builder.fcmp_ordered(">", x, floats(_MAX_EXPONENT)), floats(_MAX_EXPONENT), x)
    # Adding this number rounds to a whole one, and leaves n + 127 in the lowest bits.
    rounder = floats(1.5 * 2**23 + 127)
    rounded = emit_fma(builder, x, floats(1 / math.log(2)), rounder)
    n, r = builder.fsub(rounded, rounder), x
    for part in (355 / 512, math.log(2) - 355 / 512):
        r = emit_fma(builder, n, floats(-part), r)
    series = floats(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = emit_fma(builder, series, r, floats(1 / math.factorial(power)))
    scale = builder.bitcast(builder.shl(builder.bitcast(rounded, ints), ints(23)), floats)
    return builder.select(is_tiny, floats(0.0), builder.fmul(series, scale))


@intrinsic
def exp(typing: Any, vector: Any) -> Any:
    return vector(vector), lambda context, builder, _, values: _emit_exp(builder, values[0])


@intrinsic
def sigmoid(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        one = values[0].type(1.0)
        return builder.fdiv(one, builder.fadd(one, _emit_exp(builder, builder.fneg(values[0]))))

    return vector(vector), emit
