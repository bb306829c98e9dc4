"""Validation and conversion of the Python values given to `Recommender.recommend`."""

from __future__ import annotations

import contextlib
import operator
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from itertools import compress, islice
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from lfm_spark.data.columns import is_temporal, to_mask
from lfm_spark.data.events import Events
from lfm_spark.data.ids import merge_sorted_ids
from lfm_spark.data.values import MAX_RATING, RATING_RANGE
from lfm_spark.errors import InputError
from lfm_spark.serving.in_memory_model import CONVERSION_ERRORS, InMemoryModel

MAX_N = 1000
MAX_HISTORY = 100_000
MAX_LIST_LENGTH = 10_000  # of the other arguments that are lists
_HISTORY_FORMS = "Give a list of item ids, {item: rating}, a list of dictionaries, or a pandas, Polars or Arrow table."


def parse_n(n: Any) -> int:
    """Return the list length `n` as an int from 1 to `MAX_N`."""
    with contextlib.suppress(TypeError):
        if not isinstance(n, bool) and 1 <= (length := operator.index(n)) <= MAX_N:
            return length
    raise InputError(f"n cannot be {reprlib.repr(n)}. Give an integer from 1 to {MAX_N:,}.")


def parse_list(values: Any, name: str) -> list[Any]:
    """Return the argument `name` as a list. An iterator is read to one entry past the limit."""
    if isinstance(values, str | bytes | bytearray | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"{name} cannot be {reprlib.repr(values)}. Give a list.")
    try:
        entries = list(islice(values, MAX_LIST_LENGTH + 1))
    except CONVERSION_ERRORS as error:  # such as an array without dimensions, or a lazy table
        raise InputError(f"{name} of type {type(values).__name__} cannot be read: {error}. Give a list.") from error
    if len(entries) > MAX_LIST_LENGTH:
        raise InputError(f"{name} has too many entries: the limit is {MAX_LIST_LENGTH:,}. Give fewer.")
    return [entry.as_py() if isinstance(entry, pa.Scalar) else entry for entry in entries]


def parse_item_set(model: InMemoryModel, items: Any, name: str) -> np.ndarray:
    """Return the ascending int32 catalog indices of the argument `name`, without the items that the model lacks."""
    indices = model.find_item_indices(parse_list(items, name), name)
    return np.unique(indices[indices >= 0])


def _wrap_single_value(value: Any, name: str) -> list[Any]:
    is_single = isinstance(value, str | bytes) or not isinstance(value, Iterable)
    return [value] if is_single else parse_list(value, name)


def parse_match_values(model: InMemoryModel, match: Any) -> pa.Array:
    """Return the one or several values of the argument `match` as ascending texts."""
    if not model.settings.recommend.match:
        raise InputError("match needs a model with recommend.match. Train it with that setting, or omit match.")
    try:
        values = pa.array(_wrap_single_value(match, "match")).cast(pa.string())
    except CONVERSION_ERRORS:
        raise InputError(
            f"match cannot be {reprlib.repr(match)}. Give a text or a number, or a list of them."
        ) from None
    return merge_sorted_ids([values.drop_null()])


def parse_shelves(group_values: pa.Array | None, shelf: Any) -> list[int]:
    """Return the distinct group indices of the one or several values of the argument `shelf`, in their order."""
    if not (values := _wrap_single_value(shelf, "shelf")):
        raise InputError("shelf is an empty list. Give at least one value, or omit it.")
    return list(dict.fromkeys(_find_group_index(group_values, value) for value in values))


def _find_group_index(group_values: pa.Array | None, shelf: Any) -> int:
    """Return the index of `shelf` among the model's values of `recommend.per`."""
    if group_values is None:
        raise InputError("shelf needs a model with recommend.per. Train it with that setting, or omit shelf.")
    values = group_values.to_pylist()
    try:
        return int(values.index(shelf))
    except CONVERSION_ERRORS:
        raise InputError(
            f"There is no shelf {reprlib.repr(shelf)}. Give a value of the column recommend.per, such as {values[0]!r}."
        ) from None


def parse_history(model: InMemoryModel, history: Any) -> Events:
    """Convert any supported form of `history` to one user's events."""
    entries = _collect_entries(history)
    if len(entries) > MAX_HISTORY:
        raise InputError(f"The history has too many rows: the limit is {MAX_HISTORY:,}. Give its newest.")
    if not len(entries):
        return model.build_events_from_items([], None)
    if isinstance(entries, Mapping):
        return model.build_events_from_items(list(entries), _parse_ratings(list(entries.values())))
    if isinstance(entries, pa.Table):
        return model.build_events_from_table(entries)
    if isinstance(entries[0], Mapping):
        return model.build_events_from_table(_build_table(entries))
    return model.build_events_from_items(entries, None)


def _collect_entries(history: Any) -> Any:
    """Return `history` as a mapping, an Arrow table or a list. An iterator is read to one entry past the limit."""
    if isinstance(history, Mapping):
        return history
    if isinstance(history, str | bytes | bytearray) or not isinstance(history, Iterable | pa.Table | pa.RecordBatch):
        raise InputError(f"history cannot be {reprlib.repr(history)}. {_HISTORY_FORMS}")
    try:
        if hasattr(history, "columns"):
            return history.to_arrow() if hasattr(history, "to_arrow") else pa.table(history)
        return list(islice(history, MAX_HISTORY + 1))
    except CONVERSION_ERRORS as error:
        raise InputError(
            f"history of type {type(history).__name__} cannot be read: {error}. {_HISTORY_FORMS}"
        ) from error


def _parse_ratings(ratings: Sequence[Any]) -> np.ndarray:
    """Return the values of `{item: rating}` as floats of at most `MAX_RATING` in magnitude."""
    with contextlib.suppress(*CONVERSION_ERRORS):
        if all(issubclass(value_type, Real | Decimal | np.bool_) for value_type in set(map(type, ratings))):
            values = np.array(ratings, np.float64)
            if np.abs(values).max() <= MAX_RATING:
                return values
    raise InputError(
        f"history={{item: rating}} has the ratings {reprlib.repr(ratings)}. "
        f"Give each item a finite number {RATING_RANGE}."
    )


def _build_table(rows: Sequence[Any]) -> pa.Table:
    """Build a table with a column for each key of any row. A key that a row lacks is null there."""
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise InputError(f"history[{index}] is {reprlib.repr(row)}. Give every row as a dictionary, or none.")
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: _build_column(name, [row.get(name) for row in rows]) for name in names}
    try:
        return pa.table(columns)
    except CONVERSION_ERRORS:
        raise InputError(f"history has the keys {reprlib.repr(list(names))}. Give column names as text.") from None


def _build_column(name: Any, values: list[Any]) -> pa.Array:
    """Convert one column's values. Arrow would coerce mixed time types to the first one, so they are rejected."""
    with contextlib.suppress(*CONVERSION_ERRORS):
        column = pa.array(values, from_pandas=True)
        if not is_temporal(column.type):
            return column
        if len({_get_time_type(value) for value in compress(values, to_mask(column.is_valid()))}) == 1:
            return column
    raise InputError(
        f"Column {reprlib.repr(name)} of history has mixed types or an invalid value: {reprlib.repr(values)}. "
        "Give it values of one type; datetimes must all have a time zone, or none."
    )


def _get_time_type(value: Any) -> object:
    """Return a key that differs between aware datetimes, naive datetimes and each other type."""
    return (datetime, value.tzinfo is None) if isinstance(value, datetime) else type(value)
