"""Cheaper translations of common constructs to LLVM IR, with the semantics of Numba's own.

Numba implements `min`, `max`, `int` and numpy's allocation functions in Python, so that each combination of argument
types costs up to four nested compilations. Their substitutes take positional arguments; `min` and `max` take two.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils, lowering
from numba.core.typing import npydecl
from numba.extending import intrinsic
from numba.np import arrayobj


def _define_int(_typing: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.cast(builder, arguments[0], value, signature.return_type)

    return (value if isinstance(value, types.Integer) else types.intp)(value), generate_code


def _create_selection(prefers_second: Callable[[Any, Any], Any]) -> Any:
    def define_selection(typing: Any, first: Any, second: Any) -> Any:
        common_type = typing.unify_types(first, second)

        def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            compare = context.get_function(prefers_second, types.boolean(common_type, common_type))
            return builder.select(compare(builder, arguments), arguments[1], arguments[0])

        return common_type(common_type, common_type), generate_code

    return intrinsic(define_selection)


def _generate_array(context: Any, builder: Any, signature: Any, shape: Any, fill_value: Any) -> Any:
    """Allocate the array that `signature` returns. A `fill_value` of None leaves it uninitialized."""
    sizes = arrayobj._parse_shape(context, builder, signature.args[0], shape)
    array = arrayobj._empty_nd_impl(context, builder, signature.return_type, sizes)
    if fill_value is not None:
        with cgutils.for_range(builder, array.nitems) as loop:
            context.pack_value(builder, signature.return_type.dtype, fill_value, builder.gep(array.data, [loop.index]))
    return array._getvalue()


def _create_allocation(constant: int | None) -> Any:
    def define_allocation(_typing: Any, shape: Any, dtype: Any = types.none) -> Any:
        element_type = npydecl.parse_dtype(dtype) or types.float64

        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            fill_value = None if constant is None else context.get_constant(element_type, constant)
            return _generate_array(context, builder, signature, arguments[0], fill_value)

        return types.Array(element_type, npydecl.parse_shape(shape), "C")(shape, dtype), generate_code

    return intrinsic(define_allocation)


def _define_full(_typing: Any, shape: Any, value: Any, dtype: Any = types.none) -> Any:
    element_type = npydecl.parse_dtype(dtype) or value

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        fill_value = context.cast(builder, arguments[1], value, element_type)
        return _generate_array(context, builder, signature, arguments[0], fill_value)

    return types.Array(element_type, npydecl.parse_shape(shape), "C")(shape, value, dtype), generate_code


SUBSTITUTES: dict[Callable[..., Any], Any] = {
    int: intrinsic(_define_int),
    min: _create_selection(operator.gt),
    max: _create_selection(operator.lt),
    np.empty: _create_allocation(None),
    np.zeros: _create_allocation(0),
    np.ones: _create_allocation(1),
    np.full: intrinsic(_define_full),
}


class KernelLowering(lowering.Lower):  # type: ignore[misc]
    """Accesses an array's elements without first copying its descriptor to the stack, as Numba does on each access."""

    def _get_element_pointer(self, array: Any, index: Any) -> Any:
        """Return the address of `array[index]`, or None unless `index` has an integer for each dimension."""
        builder = self.builder
        array_type = self.typeof(array.name)
        index_type = self.typeof(index.name)
        is_tuple = isinstance(index_type, types.BaseTuple)
        axis_types = list(index_type) if is_tuple else [index_type]
        is_integral = all(isinstance(axis_type, types.Integer) for axis_type in axis_types)
        if not (is_integral and isinstance(array_type, types.Array) and array_type.ndim == len(axis_types)):
            return None
        model = self.context.data_model_manager[array_type]
        descriptor = self.loadvar(array.name)
        shape = cgutils.unpack_tuple(builder, model.get(builder, descriptor, "shape"))
        strides = cgutils.unpack_tuple(builder, model.get(builder, descriptor, "strides"))
        indices = cgutils.unpack_tuple(builder, self.loadvar(index.name)) if is_tuple else [self.loadvar(index.name)]
        for axis, axis_type in enumerate(axis_types):
            offset = self.context.cast(builder, indices[axis], axis_type, types.intp)
            if axis_type.signed:
                offset = builder.select(cgutils.is_neg_int(builder, offset), builder.add(offset, shape[axis]), offset)
            indices[axis] = offset
        data = model.get(builder, descriptor, "data")
        boundscheck = self.context.enable_boundscheck
        return cgutils.get_item_pointer2(
            self.context, builder, data, shape, strides, array_type.layout, indices, boundscheck=boundscheck
        )

    def lower_getitem(self, result_type: Any, expression: Any, array: Any, index: Any, signature: Any) -> Any:
        pointer = self._get_element_pointer(array, index)
        if pointer is None:
            return super().lower_getitem(result_type, expression, array, index, signature)
        dtype = self.typeof(array.name).dtype
        element = self.context.unpack_value(self.builder, dtype, pointer)
        return self.context.cast(self.builder, element, dtype, result_type)

    def lower_setitem(self, array: Any, index: Any, value: Any, signature: Any) -> Any:
        pointer = self._get_element_pointer(array, index)
        if pointer is None:
            return super().lower_setitem(array, index, value, signature)
        dtype = self.typeof(array.name).dtype
        element = self.context.cast(self.builder, self.loadvar(value.name), self.typeof(value.name), dtype)
        return self.context.pack_value(self.builder, dtype, element, pointer)
