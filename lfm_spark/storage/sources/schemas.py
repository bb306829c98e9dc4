"""Unification of the schemas of several files, and the cast of each file's values to the result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from lfm_spark.data.columns import (
    UNTYPED,
    decode_array,
    describe_type,
    find_field,
    format_uuids,
    get_value_type,
    has_metadata,
    is_number,
    is_temporal,
    is_text,
)
from lfm_spark.data.id_columns import cast_to_int64
from lfm_spark.data.timestamps import MIXED_ZONES
from lfm_spark.errors import InputError

_CONFLICT = b"lfm.conflict"  # field metadata: why the column cannot be read. It matters only if the column is used.


def _is_variable_list(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_list(data_type) or pa.types.is_large_list(data_type))


def _promote_numeric_types(left: pa.DataType, right: pa.DataType, is_id: bool) -> pa.DataType:
    types = (left, right)
    if all(map(pa.types.is_floating, types)):
        return pa.float64()
    scale = max(getattr(data_type, "scale", 0) for data_type in types)
    if any(map(pa.types.is_floating, types)):
        return pa.int64() if is_id and not scale else pa.float64()
    if pa.uint64() in types or any(map(pa.types.is_decimal, types)):
        digit_count = max(
            data_type.precision - data_type.scale if pa.types.is_decimal(data_type) else 20 for data_type in types
        )
        return pa.decimal128(min(digit_count + scale, 38), scale)
    return pa.int64()


def _promote_types(left: pa.Field, right: pa.Field, is_id: bool) -> pa.DataType | None:
    """Return a type that can represent the values of both fields, or None."""
    left_type = left.type
    right_type = right.type
    if left_type == right_type or pa.null() in (left_type, right_type):
        return right_type if left_type == pa.null() else left_type
    if is_number(left_type) and is_number(right_type):
        return _promote_numeric_types(left_type, right_type, is_id)
    if is_temporal(left_type) and is_temporal(right_type):
        return pa.timestamp("us", "UTC" if getattr(left_type, "tz", None) or getattr(right_type, "tz", None) else None)
    if all(
        pa.types.is_binary(data_type) or pa.types.is_fixed_size_binary(data_type)
        for data_type in (left_type, right_type)
    ):
        return pa.binary()
    if _is_variable_list(left_type) and _is_variable_list(right_type):
        elements = [pa.field("item", get_value_type(data_type.value_type)) for data_type in (left_type, right_type)]
        element_type = _promote_types(elements[0], elements[1], is_id=False)
        return None if element_type is None else pa.list_(element_type)
    for text_field, other_field in ((left, right), (right, left)):
        if is_text(text_field.type) and has_metadata(other_field, UNTYPED):
            return pa.string()
        if (
            is_text(text_field.type)
            and has_metadata(text_field, UNTYPED)
            and not is_id
            and not pa.types.is_nested(other_field.type)
        ):
            return pa.string()  # such as times, which are text in a CSV file beside Parquet
    return None


def _merge_fields(left: pa.Field, right: pa.Field, id_names: set[str], prefix: str) -> pa.Field:
    name = prefix + left.name
    if pa.types.is_struct(left.type) and pa.types.is_struct(right.type):
        return left.with_type(pa.struct(unify_schemas([list(left.type), list(right.type)], id_names, f"{name}.")))
    metadata = (right.metadata or {}) | (left.metadata or {})
    if not (has_metadata(left, UNTYPED) and has_metadata(right, UNTYPED)):
        metadata = {key: value for key, value in metadata.items() if key not in UNTYPED}
    if (data_type := _promote_types(left, right, name.lower() in id_names)) is None:
        message = (
            f"Column {name!r} is {describe_type(left.type)} in some files and {describe_type(right.type)} in others. "
            "Rewrite the files with one type."
        )
        return pa.field(left.name, left.type, metadata=metadata | {_CONFLICT: message.encode()})
    zone_flags = {bool(getattr(column.type, "tz", None)) for column in (left, right) if is_temporal(column.type)}
    if len(zone_flags) > 1:
        metadata |= MIXED_ZONES
    return pa.field(left.name, data_type, metadata=metadata or None)


def unify_schemas(schemas: Iterable[Iterable[pa.Field]], id_names: set[str], prefix: str = "") -> list[pa.Field]:
    """Return every column of any schema, in a type that fits all its values. The lowercase `id_names` stay exact.

    `pyarrow.unify_schemas` does not fit: it matches names by case, promotes int64 ids to float64 and uint64 to int64,
    and raises for a conflict in a column that is never read.
    """
    unified: dict[tuple[str, int], pa.Field] = {}
    for schema in schemas:
        name_counts: Counter[str] = Counter()  # a name that one file has twice stays ambiguous
        for column in schema:
            name = column.name.lower()
            key = (name, name_counts[name])
            column = column.with_type(get_value_type(column.type)).with_nullable(True)
            unified[key] = _merge_fields(unified[key], column, id_names, prefix) if key in unified else column
            name_counts[name] += 1
    return list(unified.values())


def reject_type_conflicts(column: pa.Field) -> None:
    """Raise for a column for which `unify_schemas` found no common type."""
    if message := (column.metadata or {}).get(_CONFLICT):
        raise InputError(message.decode())
    if pa.types.is_struct(column.type):
        for field in column.type:
            reject_type_conflicts(field)


def reject_missing_ids(schemas: list[tuple[str, pa.Schema]], id_names: set[str]) -> None:
    """Raise if an id column is in some but not all (path, schema) pairs, since the others' rows would be dropped."""
    for name in sorted(id_names):
        incomplete_schemas = [(path, schema) for path, schema in schemas if find_field(schema, name) is None]
        if 0 < len(incomplete_schemas) < len(schemas):
            path, schema = incomplete_schemas[0]
            raise InputError(
                f"{path} has no column {name!r}, as the rest of the input does. Its columns are: "
                f"{', '.join(schema.names[:50])}. Rename the column there, or move it out of the input."
            )


def cast_to_field(values: pa.Array, column: pa.Field) -> pa.Array:
    """Cast one file's `values` to the type of the unified `column`."""
    data_type = column.type
    if values.type == data_type:
        return values
    values = decode_array(values)
    if values.null_count == len(values):
        return pa.nulls(len(values), data_type)
    if pa.types.is_struct(data_type):
        names = [field.name.lower() for field in values.type]
        children = dict(zip(names, values.flatten(), strict=True))
        arrays = [cast_to_field(children.get(field.name.lower(), pa.nulls(len(values))), field) for field in data_type]
        return pa.StructArray.from_arrays(arrays, fields=list(data_type), mask=values.is_null())
    if values.type == pa.binary(16) and data_type == pa.string():
        return format_uuids(values)
    if pa.types.is_floating(values.type) and not pa.types.is_floating(data_type) and is_number(data_type):
        values = cast_to_int64(column.name, values)
    if pa.types.is_integer(values.type) and pa.types.is_decimal(data_type):
        values = values.cast(pa.decimal128(38, 0))
    try:
        return pc.cast(values, data_type, safe=not is_temporal(data_type))  # nanoseconds are truncated
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise InputError(
            f"Column {column.name!r} is {describe_type(values.type)} in some files, with values that "
            f"{describe_type(data_type)} cannot hold exactly, as other files require. Rewrite the files with one type."
        ) from None
