"""Parsing of numeric columns of any Arrow type: ratings, labels and weights."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lfm_spark.data.columns import describe_type, get_value_type, is_number, is_text, reject_values, to_mask
from lfm_spark.errors import InputError

MAX_RATING = 1e18  # in magnitude; keeps scores and squared errors finite in float32
RATING_RANGE = f"from {-MAX_RATING:g} to {MAX_RATING:g}"
NUMBER_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_NON_FINITE_PATTERN = r"^[+-]?(nan|inf|infinity)$"


def create_type_error(column: pa.Field, content_name: str, setting: str) -> InputError:
    return InputError(
        f"Column {column.name!r} is of type {describe_type(column.type)}, which cannot hold {content_name}. "
        f'Name another column in {setting}, or set it to "" to use none.'
    )


def check_numeric_column(column: pa.Field, content_name: str, setting: str) -> None:
    """Reject a column whose type `parse_numbers` cannot read."""
    data_type = get_value_type(column.type)
    if not (is_number(data_type) or is_text(data_type) or data_type in (pa.bool_(), pa.null())):
        raise create_type_error(column, content_name, setting)


def trim_text(text: pa.Array) -> pa.Array:
    """Trim surrounding whitespace, and replace empty strings with null."""
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.equal(text, ""), None, text)


def parse_numbers(column_name: str, values: pa.Array) -> np.ndarray:
    """Return `values` as float32, with NaN for a null or blank value. Reject text that is not a number."""
    if is_text(values.type):
        encoded = trim_text(values).dictionary_encode()
        text = encoded.dictionary
        is_numeric = to_mask(
            pc.match_substring_regex(text, f"{NUMBER_PATTERN}|{_NON_FINITE_PATTERN}", ignore_case=True)
        )
        reason = "which is not a number. Convert the column, or leave such rows out with input.where"
        reject_values(column_name, text, ~is_numeric, reason)
        values = pc.ascii_ltrim(text, "+").cast(pa.float64()).take(encoded.indices)
    elif pa.types.is_decimal(values.type):  # through text, since a direct cast does not give the nearest float
        values = values.cast(pa.string()).cast(pa.float64())
    return np.asarray(values.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False))
