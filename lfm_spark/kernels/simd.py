"""SIMD vectors for kernels: `load_vector` a row, apply `+`, `-`, `*` and `dot` to it, and `store_vector` it.

Numba's own array expressions allocate, and its loops go through memory and check for aliasing on every entry.
These are LLVM vectors, which stay in registers, and which LLVM splits to fit the target processor.
"""

import operator
from collections.abc import Callable
from typing import Any, SupportsIndex, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from lfm_spark.kernels.jit import FAST_MATH, compile_inline

SimdVector = np.ndarray  # to a type checker, such a value behaves as a float32 array does

# Numba's target features. They are part of the cache key, so a cached kernel always agrees with `SIMD_WIDTH`.
_CPU_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# The widest vector of which four fit in the registers without spilling.
SIMD_WIDTH = 64 if "+avx512f" in _CPU_FEATURES else 16
_DOT_WIDTH = 32

_FLOAT = ir.FloatType()
_INDEX = ir.IntType(32)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"SimdVector{width}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, ir.VectorType(_FLOAT, numba_type.width))


def _to_vector(context: Any, builder: Any, value: Any, numba_type: Any, width: int) -> Any:
    """Return a vector unchanged, or broadcast a scalar to `width` elements."""
    if isinstance(numba_type, _VectorType):
        return value
    undefined = ir.Constant(ir.VectorType(_FLOAT, width), ir.Undefined)
    vector = builder.insert_element(undefined, context.cast(builder, value, numba_type, types.float32), _INDEX(0))
    return builder.shuffle_vector(vector, undefined, ir.Constant(ir.VectorType(_INDEX, width), None))


def _define_operator(symbol: Callable[[Any, Any], Any], instruction: str) -> None:
    def infer_result_type(left, right):  # type: ignore[no-untyped-def]  # Numba rejects annotations here
        vectors = {operand for operand in (left, right) if isinstance(operand, _VectorType)}
        return vectors.pop() if len(vectors) == 1 else None

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        width = signature.return_type.width
        typed_arguments = zip(arguments, signature.args, strict=True)
        operands = (_to_vector(context, builder, *argument, width) for argument in typed_arguments)
        return getattr(builder, instruction)(*operands, flags=FAST_MATH)

    type_callable(symbol)(lambda _context: infer_result_type)
    for operand_types in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
        lower_builtin(symbol, *operand_types)(generate_code)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


def _get_vector_pointer(context: Any, builder: Any, signature: Any, arguments: Any, width: int) -> Any:
    """Return a pointer to `width` elements of a C-ordered matrix. `arguments` starts with (matrix, row, column)."""
    numba_type = signature.args[0]
    matrix = context.make_array(numba_type)(context, builder, arguments[0])
    row, column = (context.cast(builder, arguments[k], signature.args[k], types.intp) for k in (1, 2))
    if context.enable_boundscheck:
        last = builder.add(column, column.type(width - 1))
        cgutils.get_item_pointer(context, builder, numba_type, matrix, [row, last], boundscheck=True)
    pointer = cgutils.get_item_pointer(context, builder, numba_type, matrix, [row, column])
    return builder.bitcast(pointer, ir.VectorType(_FLOAT, width).as_pointer())


def _is_matrix(numba_type: Any) -> bool:
    return isinstance(numba_type, types.Array) and (numba_type.dtype, numba_type.ndim, numba_type.layout) == (
        types.float32,
        2,
        "C",
    )


def _define_load(_typing: Any, matrix: Any, row: Any, column: Any, width: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_vector_pointer(context, builder, signature, arguments, width.literal_value), align=4)

    if _is_matrix(matrix) and isinstance(width, types.IntegerLiteral):
        return _VectorType(width.literal_value)(matrix, row, column, width), generate_code
    return None


def _define_store(_typing: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[3], _get_vector_pointer(context, builder, signature, arguments, vector.width), align=4)

    return (types.void(matrix, row, column, vector), generate_code) if _is_matrix(matrix) and matrix.mutable else None


def _define_zeros(_typing: Any, width: Any) -> Any:
    def generate_code(*_: Any) -> Any:
        return ir.Constant(ir.VectorType(_FLOAT, width.literal_value), None)

    return (_VectorType(width.literal_value)(width), generate_code) if isinstance(width, types.IntegerLiteral) else None


def _define_dot(_typing: Any, left: Any, right: Any) -> Any:
    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        products = builder.fmul(*arguments, flags=FAST_MATH)
        function_type = ir.FunctionType(_FLOAT, [_FLOAT, products.type])
        name = f"llvm.vector.reduce.fadd.v{left.width}f32"
        reduction = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(reduction, [_FLOAT(-0.0), products], fastmath=FAST_MATH)

    return types.float32(left, right), generate_code


def _define_prefetch(_typing: Any, array: Any, row: Any, width: Any) -> Any:
    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        structure = context.make_array(array)(context, builder, arguments[0])
        indices = [context.cast(builder, arguments[1], row, types.intp), *[cgutils.intp_t(0)] * (array.ndim - 1)]
        pointer = cgutils.get_item_pointer(context, builder, array, structure, indices)
        address = builder.bitcast(pointer, cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INDEX, _INDEX, _INDEX])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], function_type)
        for offset in range(0, width.literal_value * array.dtype.bitwidth // 8, 64):
            # The arguments mean: for reading, with the highest locality, into the data cache.
            builder.call(hint, [builder.gep(address, [_INDEX(offset)]), _INDEX(0), _INDEX(3), _INDEX(1)])

    return (types.void(array, row, width), generate_code) if isinstance(width, types.IntegerLiteral) else None


_create_intrinsic = intrinsic(prefer_literal=True)

# `load_vector(matrix, row, column, width)` and `store_vector(matrix, row, column, vector)` need a C-ordered float32
# matrix. Every width must be a compile-time constant.
load_vector = cast(Callable[[np.ndarray, SupportsIndex, int, int], SimdVector], _create_intrinsic(_define_load))
store_vector = cast(Callable[[np.ndarray, SupportsIndex, int, SimdVector], None], intrinsic(_define_store))
zeros = cast(Callable[[int], SimdVector], _create_intrinsic(_define_zeros))
dot = cast(Callable[[SimdVector, SimdVector], np.float32], intrinsic(_define_dot))
# `prefetch(array, row, width)` starts loading `width` elements of a row into the CPU cache, without blocking.
prefetch = cast(Callable[[np.ndarray, SupportsIndex, int], None], _create_intrinsic(_define_prefetch))

X = TypeVar("X", np.float32, SimdVector)


@compile_inline
def approximate_exp(x: X) -> X:
    """Return exp(x) to five digits for |x| <= 25, as exp(x / 64) ** 64. Unlike `math.exp`, this vectorizes."""
    y = x * np.float32(1 / 64)
    series = np.float32(1 / 2) + y * (np.float32(1 / 6) + y * (np.float32(1 / 24) + y * np.float32(1 / 120)))
    y = np.float32(1) + y * (np.float32(1) + y * series)
    for _ in range(6):
        y = y * y
    return y


@compile_inline
def compute_dot_product(left: np.ndarray, left_row: int, right: np.ndarray, right_row: int) -> np.float32:
    """Return `left[left_row] @ right[right_row]` for C-ordered float32 matrices of any width."""
    vector_end = left.shape[1] & -_DOT_WIDTH
    sums = zeros(_DOT_WIDTH)
    for column in range(0, vector_end, _DOT_WIDTH):
        left_vector = load_vector(left, left_row, column, _DOT_WIDTH)
        sums = sums + left_vector * load_vector(right, right_row, column, _DOT_WIDTH)
    total = dot(sums, zeros(_DOT_WIDTH) + np.float32(1))
    for column in range(vector_end, left.shape[1]):
        total += left[left_row, column] * right[right_row, column]
    return total
