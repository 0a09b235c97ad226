"""A vector of sixteen float32 values, which compiled code handles as one value.

LLVM maps a vector to whatever registers the processor has. Vectors can be added, subtracted, multiplied and divided,
with each other or with numbers. The instructions below work only inside compiled code.

`load`, `store` and `scalar` take an array and a tuple of indices. They check no bound. Arrays are contiguous, so an
index past the end of one row reaches into the next.

Numba's and llvmlite's objects have no annotations, so they are `Any` here.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import NDArray

from privateset.models.fused import LANES

# For annotations. A vector exists only inside compiled code, so Python has no type for it.
Vector = Any
Array = NDArray[np.float32]

_LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_LLVM_ZEROS = _LLVM_VECTOR(None)
# A list of lanes, which tells a shuffle where each of its values comes from.
_LLVM_LANES = ir.VectorType(ir.IntType(32), LANES)
_LLVM_FIRST_LANE = ir.IntType(32)(0)
# An address is only known to be a multiple of a float32's size.
_ALIGNMENT = 4


class _VectorType(types.Type):  # type: ignore[misc]
    """The vector's type in Numba's type inference."""


_VECTOR = _VectorType("float32x16")


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    """Tells Numba that a value of that type is one LLVM vector."""

    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, _LLVM_VECTOR)


register_model(_VectorType)(_VectorModel)


def _instruction(result_type: types.Type) -> Callable[[Callable[..., ir.Value]], Callable[..., Any]]:
    """Turn a function `emit(builder, *operands)`, which writes LLVM code, into one that compiled code can call.

    The caller's arguments become the operands. An array and the index after it become one address, and a number
    becomes a vector that repeats it.
    """

    def decorate(emit: Callable[..., ir.Value]) -> Callable[..., Any]:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, packed: list[ir.Value]) -> ir.Value:
            arguments = cgutils.unpack_tuple(builder, packed[0])
            result = emit(builder, *_operands(context, builder, list(signature.args[0]), arguments))
            if result_type is types.none:
                return context.get_dummy_value()
            return result

        def infer_types(_typing_context: Any, *argument_types: types.Type) -> tuple[Any, Callable[..., ir.Value]]:
            return result_type(types.StarArgTuple.from_types(argument_types)), generate

        return intrinsic(infer_types)

    return decorate


def _operands(
    context: Any, builder: ir.IRBuilder, argument_types: list[types.Type], arguments: list[ir.Value]
) -> list[ir.Value]:
    operands = []
    remaining = zip(argument_types, arguments, strict=True)
    for argument_type, argument in remaining:
        if isinstance(argument_type, types.Array):
            index_type, index = next(remaining)
            operands.append(_address(context, builder, argument_type, argument, index_type, index))
        elif isinstance(argument_type, types.Number):
            operands.append(_broadcast(builder, context.cast(builder, argument, argument_type, types.float32)))
        else:
            operands.append(argument)
    return operands


def _address(
    context: Any,
    builder: ir.IRBuilder,
    array_type: types.Type,
    array: ir.Value,
    index_type: types.Type,
    index: ir.Value,
) -> ir.Value:
    """Emit the address of `array[index]`, as a pointer to a vector."""
    indices = [
        context.cast(builder, value, value_type, types.intp)
        for value, value_type in zip(cgutils.unpack_tuple(builder, index), index_type, strict=True)
    ]
    array_fields = context.make_array(array_type)(context, builder, array)
    pointer = cgutils.get_item_pointer(context, builder, array_type, array_fields, indices)
    return builder.bitcast(pointer, _LLVM_VECTOR.as_pointer())


def _broadcast(builder: ir.IRBuilder, number: ir.Value) -> ir.Value:
    """Emit a vector with a float32 in every lane."""
    in_first_lane = builder.insert_element(_LLVM_VECTOR(ir.Undefined), number, _LLVM_FIRST_LANE)
    return builder.shuffle_vector(in_first_lane, in_first_lane, _LLVM_LANES(None))


@_instruction(_VECTOR)
def load(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    """`load(array, index)` is the 16 values that start at the index."""
    return builder.load(address, align=_ALIGNMENT)


@_instruction(types.none)
def store(builder: ir.IRBuilder, address: ir.Value, vector: ir.Value) -> ir.Value:
    """`store(array, index, vector)` writes the 16 values that start at the index."""
    return builder.store(vector, address, align=_ALIGNMENT)


@_instruction(types.float32)
def scalar(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    """`scalar(array, index)` is the one value there. Unlike `array[index]`, it spends no time on negative indices."""
    return builder.load(builder.bitcast(address, ir.FloatType().as_pointer()))


@_instruction(_VECTOR)
def repeated(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """`repeated(number)` is the vector with that number in every lane."""
    return vector


@_instruction(types.float32)
def total(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """`total(vector)` is the sum of the lanes, which are added in pairs."""
    for distance in (8, 4, 2, 1):
        partners = _LLVM_LANES([lane ^ distance for lane in range(LANES)])
        vector = builder.fadd(vector, builder.shuffle_vector(vector, vector, partners))
    return builder.extract_element(vector, _LLVM_FIRST_LANE)


@_instruction(_VECTOR)
def if_positive(builder: ir.IRBuilder, condition: ir.Value, value: ir.Value) -> ir.Value:
    """`if_positive(condition, value)` is `value` in the lanes where `condition` is over zero or NaN, and else zero."""
    is_positive = builder.fcmp_unordered(">", condition, _LLVM_ZEROS)
    return builder.select(is_positive, value, _LLVM_ZEROS)


@_instruction(_VECTOR)
def square_root(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """`square_root(vector)` is the square root of each lane."""
    function_type = ir.FunctionType(_LLVM_VECTOR, [_LLVM_VECTOR])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.sqrt.v{LANES}f32")
    return builder.call(function, [vector])


def _define_operator(python_operator: Callable[[Any, Any], Any], llvm_instruction: str) -> None:
    """Make an arithmetic operator work in compiled code, where either operand is a vector."""

    @_instruction(_VECTOR)
    def apply(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
        # `contract` lets a product and a sum become one instruction.
        return getattr(builder, llvm_instruction)(left, right, flags=("contract",))

    def implementation(left: Any, right: Any) -> Vector:
        return apply(left, right)

    def choose_implementation(left: Any, right: Any) -> Callable[[Any, Any], Vector] | None:
        """Numba calls this with the operands' types."""
        if _VECTOR in (left, right):
            return implementation
        return None

    overload(python_operator)(choose_implementation)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
