"""Arrow type predicates, decoding of arrays, and column lookup by name."""

from __future__ import annotations

import difflib
import shlex
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lfm_spark import compat
from lfm_spark.errors import InputError

WHITESPACE = " \t\r\n"
UNTYPED = {b"lfm.untyped": b"true"}  # field metadata: the file states no type, as in CSV and in partition names

SPARK_TYPE_NAMES = {
    pa.int8(): "byte",
    pa.int16(): "short",
    pa.int32(): "integer",
    pa.int64(): "long",
    pa.float32(): "float",
    pa.float64(): "double",
    pa.string(): "string",
    pa.binary(): "binary",
}
_SQL_NAMES = {"byte": "tinyint", "short": "smallint", "integer": "int", "long": "bigint"}


def is_text(data_type: pa.DataType) -> bool:
    return str(data_type) in ("string", "large_string", "string_view")


def is_list(data_type: pa.DataType) -> bool:
    return bool(
        pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type)
    )


def is_number(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_decimal(data_type))


def is_temporal(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(data_type) or pa.types.is_date(data_type))


def get_value_type(data_type: pa.DataType) -> pa.DataType:
    """Return the logical type of the values, whatever their encoding. That of a UUID is string."""
    if pa.types.is_dictionary(data_type) or pa.types.is_run_end_encoded(data_type):
        return get_value_type(data_type.value_type)
    if isinstance(data_type, pa.BaseExtensionType):
        return pa.string() if data_type.extension_name == "arrow.uuid" else get_value_type(data_type.storage_type)
    if str(data_type) in ("large_binary", "binary_view"):
        return pa.binary()
    if data_type == pa.float16():
        return pa.float32()
    return pa.string() if is_text(data_type) else data_type


def decode_array(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return the values as one array of the type that `get_value_type` gives."""
    data_type = get_value_type(array.type)
    if isinstance(array, pa.ChunkedArray):
        return pa.concat_arrays([decode_array(chunk) for chunk in array.chunks] or [pa.nulls(0, data_type)])
    if array.type == data_type:
        return array
    if pa.types.is_dictionary(array.type):
        return decode_array(array.dictionary).take(array.indices)
    if pa.types.is_run_end_encoded(array.type):
        return decode_array(pc.run_end_decode(array))
    if isinstance(array.type, pa.BaseExtensionType):
        return format_uuids(array.storage) if array.type.extension_name == "arrow.uuid" else decode_array(array.storage)
    return compat.cast_array(array, data_type)


def format_uuids(array: pa.Array) -> pa.Array:
    """Format 16-byte values as canonical UUID strings."""
    uuid_bytes = np.frombuffer(array.buffers()[1] or b"", np.uint8)[16 * array.offset :][: 16 * len(array)]
    digits = np.frombuffer(uuid_bytes.tobytes().hex().encode(), np.uint8).reshape(-1, 32)
    characters = np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1)
    text = pa.Array.from_buffers(pa.binary(36), len(array), [None, pa.py_buffer(characters.tobytes())])
    return pc.if_else(array.is_valid(), text.cast(pa.binary()).cast(pa.string()), None)


def to_mask(condition: pa.Array) -> np.ndarray:
    """Convert an Arrow boolean array to a NumPy mask, with null as false."""
    return np.asarray(condition.fill_null(False).to_numpy(zero_copy_only=False))


def reject_values(column_name: str, values: pa.Array, is_invalid: np.ndarray, reason: str) -> None:
    """Raise `InputError` for the first of `values` where the mask `is_invalid` is true, if there is one."""
    if is_invalid.any():
        example = str(values[int(is_invalid.argmax())].as_py())[:80]
        raise InputError(f"Column {column_name!r} holds '{example}', {reason}.")


def describe_type(data_type: pa.DataType) -> str:
    """Return the SQL name of a type, for messages."""
    data_type = get_value_type(data_type)
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        return f"array<{describe_type(data_type.value_type)}>"
    if pa.types.is_decimal(data_type):
        return f"decimal({data_type.precision},{data_type.scale})"
    name = SPARK_TYPE_NAMES.get(data_type, str(data_type))
    return _SQL_NAMES.get(name, name)


def _iterate_field_paths(fields: list[pa.Field]) -> Iterator[tuple[pa.Field, ...]]:
    """Yield the path to each column, and to each nested field of a struct."""
    for outer in fields:
        yield (outer,)
        if pa.types.is_struct(outer.type):
            yield from ((outer, *path) for path in _iterate_field_paths(list(outer.type)))


def _format_field_path(path: tuple[pa.Field, ...]) -> str:
    return ".".join(field.name for field in path)


def _find_field_path(schema: pa.Schema, name: str) -> tuple[pa.Field, ...]:
    paths = _iterate_field_paths(list(schema))
    matches = [path for path in paths if _format_field_path(path).lower() == name.lower()]
    matches = [path for path in matches if len(path) == 1] or matches
    if len(matches) > 1:
        raise InputError(f"Several columns are called {name!r}. Rename all but one.")
    return matches[0] if matches else ()


def find_field(schema: pa.Schema, name: str) -> pa.Field | None:
    """Return the column `name`, ignoring case, or None. `ctx.uid` also finds the field `uid` of the struct `ctx`."""
    path = _find_field_path(schema, name)
    return path[-1].with_name(_format_field_path(path)) if path else None


def require_field(schema: pa.Schema, name: str, setting: str, table_name: str = "The input") -> pa.Field:
    """Return the result of `find_field`. For a missing column, raise an error that suggests a value of `setting`."""
    if (field := find_field(schema, name)) is not None:
        return field
    paths = _iterate_field_paths(list(schema))
    names = [_format_field_path(path) for path in paths if not pa.types.is_struct(path[-1].type)]
    names_by_lowercase = {column.lower(): column for column in names}
    other_role = "item" if setting.endswith("user") else "user"
    candidates = [column for column in names_by_lowercase if other_role not in column] or list(names_by_lowercase)
    close_matches = difflib.get_close_matches(name.lower(), candidates, n=1, cutoff=0.25)
    suggestion = shlex.quote(names_by_lowercase[close_matches[0]]) if close_matches else "NAME"
    raise InputError(
        f"{table_name} has no column {name!r}. Its columns are: {', '.join(names[:50])}. "
        f"Name the right one, for example with --set {setting}={suggestion}."
    )


def get_top_level_names(schema: pa.Schema, names: list[str]) -> list[str]:
    """Return the top-level columns to scan for `names`. A nested field requires its whole struct."""
    return list(dict.fromkeys(_find_field_path(schema, name)[0].name for name in names))


def get_column(table: pa.RecordBatch | pa.Table, name: str) -> pa.Array:
    """Return the decoded values of the column that `find_field` finds."""
    outer, *inner = _find_field_path(table.schema, name)
    values = decode_array(table.column(outer.name))
    for field in inner:
        values = decode_array(pc.struct_field(values, [values.type.get_field_index(field.name)]))
    return values


def has_metadata(column: pa.Field, metadata: dict[bytes, bytes]) -> bool:
    return bool(metadata.items() <= (column.metadata or {}).items())
