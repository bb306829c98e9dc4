"""Encoding of one item attribute as regression features: categories, numbers or vectors."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from lfm_spark.data.columns import UNTYPED, has_metadata, is_list, is_number, is_temporal, is_text
from lfm_spark.data.ids import find_indices, merge_sorted_ids

if TYPE_CHECKING:
    from scipy import sparse

_KNOT_COUNT = 12
_CODE_COLUMN = re.compile(r"(^|[\W_])(id|code)s?$", re.IGNORECASE)


def _parse_text(values: pa.Array) -> pa.Array:
    """Return text as numbers or timestamps if every value is one, and otherwise unchanged."""
    for data_type in (pa.float64(), pa.timestamp("us"), pa.timestamp("us", "UTC")):
        try:
            return values.cast(data_type)
        except pa.ArrowInvalid:
            continue
    return values


def _convert_to_numbers(values: pa.Array) -> np.ndarray | None:
    """Return numbers, dates and timestamps as float64, and None for any other type."""
    if is_temporal(values.type):
        values = values.view(pa.int32() if values.type == pa.date32() else pa.int64())
    return np.asarray(values.cast(pa.float64(), safe=False)) if is_number(values.type) else None


def _encode_categories(rows: np.ndarray, values: pa.Array, row_count: int) -> sparse.csr_array:
    """Return an indicator column for each distinct value."""
    from scipy import sparse

    distinct = merge_sorted_ids([values])
    entries = np.ones(len(rows)), (rows, find_indices(values, distinct))
    return sparse.csr_array(entries, (row_count, len(distinct))) > 0


def _encode_numbers(rows: np.ndarray, numbers: np.ndarray, is_trained: np.ndarray) -> sparse.csr_array:
    """Return a piecewise linear basis with knots at quantiles, so that neither the unit nor an outlier matters."""
    from scipy import sparse

    rows = rows[np.isfinite(numbers)]
    numbers = numbers[np.isfinite(numbers)]
    if not is_trained[rows].any():
        return sparse.csr_array((len(is_trained), 0))
    knots = np.unique(np.quantile(numbers[is_trained[rows]], np.linspace(0, 1, _KNOT_COUNT), method="nearest"))
    positions = np.interp(numbers, knots, np.arange(len(knots)))
    weights = np.concatenate([1 - positions % 1, positions % 1])
    columns = np.concatenate([np.floor(positions), np.ceil(positions)]).astype(np.int64)
    return sparse.csr_array((weights, (np.tile(rows, 2), columns)), (len(is_trained), len(knots)))


def _encode_vectors(rows: np.ndarray, numbers: np.ndarray, is_trained: np.ndarray) -> np.ndarray | None:
    """Return centered vectors with a mean squared norm of 1, or None unless all rows have one length above 1."""
    rows_with_values, lengths = np.unique(rows, return_counts=True)
    if lengths[0] < 2 or (lengths != lengths[0]).any():
        return None
    vectors = numbers.reshape(len(rows_with_values), -1)
    is_finite = np.isfinite(vectors).all(axis=1)
    features = np.zeros((len(is_trained), lengths[0]))
    trained = vectors[is_finite & is_trained[rows_with_values]]
    if len(trained) and (variance := trained.var(axis=0).sum()):
        features[rows_with_values[is_finite]] = (vectors[is_finite] - trained.mean(axis=0)) / np.sqrt(variance)
    return features


def encode_attribute(
    column: pa.Field, rows: np.ndarray, values: pa.Array, is_trained: np.ndarray
) -> tuple[list[sparse.csr_array], list[np.ndarray]]:
    """Return the sparse and the dense feature blocks of the `values` that the items `rows` have in `column`.

    `is_trained` marks the items that the regression is fitted to. An integer may be a quantity or a category
    code, so it gets both encodings. It is only a code in an array of integers, or in a column named like an id.
    """
    parsed = _parse_text(values) if is_text(values.type) and has_metadata(column, UNTYPED) else values
    numbers = _convert_to_numbers(parsed)
    if numbers is None or not len(numbers) or _CODE_COLUMN.search(column.name):
        return [_encode_categories(rows, values, len(is_trained))], []
    is_multivalued = is_list(column.type) or bool((np.diff(rows) == 0).any())
    is_integral = is_number(parsed.type) and bool((numbers == np.rint(numbers)).all())
    is_float_array = is_list(column.type) and pa.types.is_floating(values.type)
    if (is_float_array or not is_integral) and (vectors := _encode_vectors(rows, numbers, is_trained)) is not None:
        return [], [vectors]
    blocks = [_encode_categories(rows, values, len(is_trained))] if is_integral else []
    if not (is_integral and is_multivalued):
        blocks.append(_encode_numbers(rows, numbers, is_trained))
    return blocks, []
