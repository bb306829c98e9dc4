"""Conversion between a model's ids and their text, which JSON clients read without loss of precision."""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import pyarrow as pa

from lfm_spark.data.columns import describe_type
from lfm_spark.data.id_columns import IdColumn, cast_to_int64
from lfm_spark.errors import InputError
from lfm_spark.serving.in_memory_model import CONVERSION_ERRORS


def format_id(value: Any) -> str:
    """Return the text of an id or a shelf. Bytes are hexadecimal, and a whole float has no fraction."""
    match value:
        case bool():
            return str(value).lower()
        case bytes():
            return value.hex()
        case Decimal():
            return f"{value:f}"
        case float() if value.is_integer():
            return str(int(value))
    return str(value)


def _cast_texts(column: IdColumn, texts: list[str]) -> list[Any]:
    """Return the ids that `texts` spell, or raise one of `CONVERSION_ERRORS`."""
    stored_type = column.stored_type
    if stored_type == pa.binary():
        return [bytes.fromhex(text.replace("-", "")) for text in texts]
    ids = pa.array(texts, pa.string())
    if pa.types.is_decimal(stored_type):
        ids = ids.cast(pa.decimal128(38, stored_type.scale))
    elif pa.types.is_floating(stored_type):
        ids = ids.cast(pa.float64())
    elif pa.types.is_integer(stored_type):
        ids = cast_to_int64(column.name, ids)
    return ids.to_pylist()


def parse_ids(column: IdColumn, values: Sequence[Any], parameter: str) -> list[Any]:
    """Convert JSON strings and numbers to ids of `column`. A value that no id of that type has is an InputError."""
    for value in values:
        if isinstance(value, float) and len(Decimal(repr(value)).as_tuple().digits) > sys.float_info.dig:
            raise InputError(f"{parameter} has the number {value!r}, which may have been rounded. Send it as a string.")
    try:
        return _cast_texts(column, [format_id(value) for value in values])
    except CONVERSION_ERRORS:
        id_type = "hexadecimal bytes" if column.stored_type == pa.binary() else describe_type(column.stored_type)
        raise InputError(
            f"{parameter} has an invalid id: {reprlib.repr(values)}. Give ids of the model's type, {id_type}."
        ) from None
