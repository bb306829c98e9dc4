"""The user and item id columns, and the conversion between their values and internal keys."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lfm_spark.data.columns import (
    SPARK_TYPE_NAMES,
    UNTYPED,
    WHITESPACE,
    decode_array,
    describe_type,
    get_value_type,
    has_metadata,
    is_number,
    is_text,
    reject_values,
    require_field,
    to_mask,
)
from lfm_spark.errors import InputError

RESERVED_NAMES = ("rank", "score", "source", "label", "support", "reason_rank")  # other columns of the output tables
_SPARK_READ_TYPES = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
}


def _get_stored_type(data_type: pa.DataType) -> pa.DataType:
    data_type = get_value_type(data_type)
    if pa.types.is_decimal(data_type):
        precision = data_type.precision - min(data_type.scale, 0)
        return pa.decimal128(precision, max(data_type.scale, 0)) if precision <= 38 else pa.string()
    if pa.types.is_fixed_size_binary(data_type):
        return pa.binary()
    return pa.string() if pa.types.is_null(data_type) else _SPARK_READ_TYPES.get(data_type, data_type)


def cast_to_int64(column_name: str, values: pa.Array) -> pa.Array:
    """Cast numeric or text ids to int64. NaN becomes null, and an id that would change is rejected."""
    if pa.types.is_floating(values.type):
        numbers = values.to_numpy(zero_copy_only=False)
        is_missing = np.isnan(numbers)
        is_inexact = ~is_missing & ((numbers != np.rint(numbers)) | (np.abs(numbers) >= 2.0**63))
        reject_values(column_name, values, is_inexact, "which is not an integer. Cast the ids to strings")
        return pa.array(np.where(is_missing, 0, numbers).astype(np.int64), mask=is_missing)
    if is_text(values.type):
        is_non_integer = to_mask(pc.invert(pc.match_substring_regex(values, r"^(0|-?[1-9]\d*)$")))
        reason = "but the ids to match are integers. Give both tables the same id type"
        reject_values(column_name, values, is_non_integer, reason)
    try:
        return values.cast(pa.int64())
    except pa.ArrowInvalid:
        raise InputError(
            f"Column {column_name!r} holds ids that do not fit bigint, the type of the ids to match. "
            "Cast both to strings."
        ) from None


def _format_decimals(values: pa.Array) -> pa.Array:
    """Format decimals as Spark does: with every digit of the scale, and no exponent."""
    if 0 <= values.type.scale <= 6:
        return values.cast(pa.string())
    encoded = values.dictionary_encode()
    return pa.array([f"{number:f}" for number in encoded.dictionary.to_pylist()], pa.string()).take(encoded.indices)


@dataclass(frozen=True)
class IdColumn:
    """An id column. Internally each id is a *key*: int64, string or binary, one to one with the column's values."""

    name: str
    type: pa.DataType
    is_untyped: bool = field(default=False, compare=False)  # the file states no type, so that text may match numbers

    @staticmethod
    def from_schema(schema: pa.Schema, name: str, setting: str, table_name: str = "The input") -> IdColumn:
        """Look up and validate the id column `name`, which is the value of `setting`."""
        column = require_field(schema, name, setting, table_name)
        stored_type = _get_stored_type(column.type)
        if stored_type not in SPARK_TYPE_NAMES and not pa.types.is_decimal(stored_type):
            raise InputError(
                f"Column {column.name!r} is of type {describe_type(column.type)}, but ids must be numbers, "
                f"strings or binary. Cast it, or name another column in {setting}."
            )
        is_untyped = has_metadata(column, UNTYPED) or column.type == pa.null()
        return IdColumn(column.name, get_value_type(column.type), is_untyped)

    @staticmethod
    def from_type_name(name: str, type_name: str) -> IdColumn:
        """Return the column whose `type_name` property equals the argument."""
        if match := re.fullmatch(r"decimal\((\d+), ?(\d+)\)", type_name):
            return IdColumn(name, pa.decimal128(int(match[1]), int(match[2])))
        if re.match(r"string|varchar|char", type_name):
            return IdColumn(name, pa.string())
        for data_type, spark_name in SPARK_TYPE_NAMES.items():
            if spark_name == type_name:
                return IdColumn(name, data_type)
        raise InputError(f"The model gives {name!r} the unknown type {type_name!r}. Train it again.")

    @property
    def stored_type(self) -> pa.DataType:
        """The type that Spark would read the ids in. Tables are written in it."""
        return _get_stored_type(self.type)

    @property
    def type_name(self) -> str:
        """The stored type as Spark's JSON names it."""
        return SPARK_TYPE_NAMES.get(self.stored_type) or describe_type(self.stored_type)

    @property
    def field(self) -> pa.Field:
        return pa.field(self.name, self.stored_type)

    @property
    def key_type(self) -> pa.DataType:
        stored_type = self.stored_type
        if pa.types.is_decimal(stored_type) and (stored_type.scale or stored_type.precision > 18):
            return pa.string()
        return pa.int64() if is_number(stored_type) else stored_type

    def encode_ids(self, ids: pa.Array | pa.ChunkedArray) -> pa.Array:
        """Return the key of each id, or null for one that is missing, NaN or blank."""
        ids = decode_array(ids)
        if pa.types.is_fixed_size_binary(ids.type):
            ids = ids.cast(pa.binary())
        if is_text(ids.type) or pa.types.is_binary(ids.type):
            is_blank = pc.equal(pc.binary_length(pc.ascii_trim(ids, WHITESPACE) if is_text(ids.type) else ids), 0)
            ids = pc.if_else(is_blank, None, ids) if pc.any(is_blank).as_py() else ids
        if self.key_type == pa.int64() or pa.types.is_floating(ids.type):
            ids = cast_to_int64(self.name, ids)
        if pa.types.is_decimal(ids.type):
            ids = _format_decimals(ids)
        return ids.cast(self.key_type)

    def decode_keys(self, keys: pa.Array) -> pa.Array:
        """Return the id of each key, in `stored_type`."""
        stored_type = self.stored_type
        if pa.types.is_decimal(stored_type) and pa.types.is_integer(keys.type):
            keys = keys.cast(pa.decimal128(38, 0))
        # An unsafe cast to a float type is exact: keys above 2**53 were floats in the input.
        return keys.cast(stored_type, safe=not pa.types.is_floating(stored_type))

    def match_type(self, reference: IdColumn, table_name: str) -> IdColumn:
        """Return this column with the key type of `reference`, in a type that can represent the ids of both."""
        own_type = self.stored_type
        reference_type = reference.stored_type
        if own_type == reference_type:
            return self
        scale = getattr(reference_type, "scale", 0)
        is_numeric = is_number(own_type) and is_number(reference_type) and getattr(own_type, "scale", 0) == scale
        is_parsable = self.is_untyped and (self.type == pa.null() or not (scale or reference_type == pa.binary()))
        if not (is_numeric or is_parsable):
            raise InputError(
                f"{table_name} has {self.name!r} as {describe_type(own_type)}, but the ids to match are "
                f"{describe_type(reference_type)}. Cast the column to {describe_type(reference_type)}."
            )
        if pa.types.is_decimal(reference_type) and reference.key_type == pa.string():
            return IdColumn(self.name, pa.decimal128(38, scale))
        return IdColumn(self.name, reference.key_type)


class IdColumns(NamedTuple):
    user: IdColumn
    item: IdColumn

    @staticmethod
    def from_schema(
        schema: pa.Schema,
        user: str,
        item: str,
        table_name: str = "The input",
        reserved_names: Collection[str] = RESERVED_NAMES,
    ) -> IdColumns:
        """Look up both id columns. Reject one whose name is in `reserved_names`, the other columns of the output."""
        ids = IdColumns(
            IdColumn.from_schema(schema, user, "columns.user", table_name),
            IdColumn.from_schema(schema, item, "columns.item", table_name),
        )
        if ids.user.name == ids.item.name:
            raise InputError(f"columns.user and columns.item both name {user!r}. Change one of them.")
        for column in ids:
            if column.name.lower() in reserved_names:
                raise InputError(f"An id column cannot be called {column.name!r}, as an output column is. Rename it.")
        return ids

    def match_types(self, reference: IdColumns, table_name: str) -> IdColumns:
        user = self.user.match_type(reference.user, table_name)
        return IdColumns(user, self.item.match_type(reference.item, table_name))
