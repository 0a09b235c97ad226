"""Sixteen float32 values that Numba's code handles as one. LLVM maps them to whatever registers the processor has."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import NDArray

from privateset.models.fused import LANES as LANES

_IR = ir.VectorType(ir.FloatType(), LANES)
# In annotations: such a value exists only inside compiled code.
Vector = Any
Array = NDArray[np.float32]


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _VectorType("float32x16")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _IR))


def _instruction(result: types.Type, emit: Callable[..., ir.Value]) -> Callable[..., Any]:
    """A function whose code is `emit(builder, *arguments)`. Numbers become vectors, and (array, index) an address."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, packed: list[ir.Value]) -> ir.Value:
        values = []
        for kind, value in zip(signature.args[0], cgutils.unpack_tuple(builder, packed[0]), strict=True):
            if isinstance(kind, types.Array):
                array = kind, context.make_array(kind)(context, builder, value)
            elif isinstance(kind, types.BaseTuple):
                parts = zip(cgutils.unpack_tuple(builder, value), kind, strict=True)
                index = [context.cast(builder, part, was, types.intp) for part, was in parts]
                values.append(
                    builder.bitcast(cgutils.get_item_pointer(context, builder, *array, index), _IR.as_pointer())
                )
            elif isinstance(kind, types.Number):
                first = context.cast(builder, value, kind, types.float32)
                one = builder.insert_element(_IR(ir.Undefined), first, ir.IntType(32)(0))
                values.append(builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), LANES)(None)))
            else:
                values.append(value)
        made = emit(builder, *values)
        return context.get_dummy_value() if result is types.none else made

    return intrinsic(lambda _, *arguments: (result(types.StarArgTuple.from_types(arguments)), lower))


def _total(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    for step in (8, 4, 2, 1):
        partners = ir.VectorType(ir.IntType(32), LANES)([lane ^ step for lane in range(LANES)])
        vector = builder.fadd(vector, builder.shuffle_vector(vector, vector, partners))
    return builder.extract_element(vector, ir.IntType(32)(0))


# load(array, index) and store(array, index, vector) reach 16 places along the last axis. They check no bound, and
# arrays are contiguous, so an index past the end of one row is in the next.
load = _instruction(_VECTOR, lambda builder, address: builder.load(address, align=4))
store = _instruction(types.none, lambda builder, address, vector: builder.store(vector, address, align=4))
# scalar(array, index) is the one value there. Unlike array[index], it spends no time on negative indices.
scalar = _instruction(types.float32, lambda builder, at: builder.load(builder.bitcast(at, ir.FloatType().as_pointer())))
repeated = _instruction(_VECTOR, lambda builder, number: number)
total = _instruction(types.float32, _total)
# if_positive(a, b) is b where a is over zero or NaN, and zero elsewhere.
if_positive = _instruction(
    _VECTOR, lambda builder, a, b: builder.select(builder.fcmp_unordered(">", a, _IR(None)), b, _IR(None))
)
root = _instruction(
    _VECTOR,
    lambda builder, vector: builder.call(
        cgutils.get_or_insert_function(builder.module, ir.FunctionType(_IR, [_IR]), "llvm.sqrt.v16f32"), [vector]
    ),
)


def _arithmetic(symbol: Callable[..., Any], name: str) -> None:
    # `contract` lets a product and a sum become one instruction.
    apply = _instruction(_VECTOR, lambda builder, a, b: getattr(builder, name)(a, b, flags=("contract",)))
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if _VECTOR in (a, b) else None)


for _symbol, _name in {
    operator.add: "fadd",
    operator.sub: "fsub",
    operator.mul: "fmul",
    operator.truediv: "fdiv",
}.items():
    _arithmetic(_symbol, _name)
