"""Validation of rule tables. A rule whose ids do not match the history's would silently have no effect."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lfm_spark.data.columns import decode_array, get_column, get_top_level_names, is_text
from lfm_spark.data.id_columns import IdColumn
from lfm_spark.data.ids import find_indices, group_rows_by_partition
from lfm_spark.engines.base import InputTable, PartitionedCollection
from lfm_spark.errors import InputError

if TYPE_CHECKING:
    from lfm_spark.datasets.history import Dataset


def normalize_ids(ids: pa.Array) -> list[pa.Array]:
    """Return the text ids trimmed, then also in lower case, then also without leading zeros."""
    trimmed = pc.utf8_trim_whitespace(ids)
    lower_case = pc.utf8_lower(trimmed)
    return [trimmed, lower_case, pc.utf8_ltrim(lower_case, "0")]


@dataclass(frozen=True)
class _Mismatches:
    """The ids of a rule that equal a known id only after one normalization."""

    known_count: int
    collision_count: int  # known ids that are distinct and normalize to the same text
    unmatched_count: int  # rule ids that equal no known id
    mismatch_count: int  # those of them that equal one after normalization
    example: tuple[str, str] | None  # (rule id, known id)

    def __add__(self, other: _Mismatches) -> _Mismatches:
        return _Mismatches(
            self.known_count + other.known_count,
            self.collision_count + other.collision_count,
            self.unmatched_count + other.unmatched_count,
            self.mismatch_count + other.mismatch_count,
            self.example or other.example,
        )

    def exceeds_chance(self) -> bool:
        """Return whether there are more mismatches than the collisions among the known ids explain."""
        expected = self.unmatched_count * self.collision_count / max(self.known_count, 1)
        return bool(self.mismatch_count > expected + 3 * expected**0.5)


def _count_mismatches(rule_ids: pa.Array, known_ids: pa.Array, is_id_list: bool) -> list[_Mismatches]:
    """Count the mismatches under each normalization. If `is_id_list`, a rule may hold both spellings of an id."""
    unmatched = rule_ids.filter(pa.array(find_indices(rule_ids, known_ids) < 0))
    candidates = known_ids.filter(pa.array(find_indices(known_ids, rule_ids) < 0)) if is_id_list else known_ids
    results = []
    for normal_unmatched, normal_candidates, normal_known in zip(
        *map(normalize_ids, (unmatched, candidates, known_ids)), strict=True
    ):
        indices = find_indices(normal_unmatched, normal_candidates)
        rows = np.flatnonzero(indices >= 0)
        example = (unmatched[rows[0]].as_py(), candidates[indices[rows[0]]].as_py()) if len(rows) else None
        collision_count = len(known_ids) - len(normal_known.unique())
        results.append(_Mismatches(len(known_ids), collision_count, len(unmatched), len(rows), example))
    return results


def _reject_mismatches(setting: str, results: list[_Mismatches]) -> None:
    for result in results:
        if result.example and result.exceeds_chance():
            raise InputError(
                f"{setting} has {result.mismatch_count:,} id(s) that differ from the history's only in letter case or "
                f"padding, such as {result.example[0]!r} for {result.example[1]!r}. Ids are compared exactly, so the "
                "rule would not apply to them. Spell them as the history does."
            )


def check_item_spelling(setting: str, rule_ids: pa.Array, catalog: pa.Array, is_id_list: bool = True) -> None:
    """Raise InputError if `rule_ids` match `catalog` only after trimming or case folding."""
    if is_text(catalog.type) and (find_indices(rule_ids, catalog) < 0).any():
        _reject_mismatches(setting, _count_mismatches(rule_ids, catalog, is_id_list))


def _partition_by_normalized_id(
    partition_count: int, arrays: tuple[pa.Array, ...]
) -> Iterator[tuple[int, list[pa.Array]]]:
    """Split each of `arrays` so that all spellings of an id are in one partition."""
    rows = [group_rows_by_partition(normalize_ids(ids)[-1], partition_count) for ids in arrays]
    for index in range(partition_count):
        yield index, [ids.take(indices[index]) for ids, indices in zip(arrays, rows, strict=True)]


def check_user_spelling(
    setting: str, table: Dataset, known_users: PartitionedCollection[pa.Array], is_id_list: bool
) -> np.ndarray:
    """Do `check_item_spelling` for users, inside the tasks. Return [user count, matched user count] of `table`."""

    def count_matches(arrays: tuple[pa.Array, pa.Array]) -> np.ndarray:
        return np.array([len(arrays[0]), (find_indices(*arrays) >= 0).sum()])

    def count_mismatches(_: int, messages: list[list[pa.Array]]) -> list[_Mismatches]:
        rule_ids, known_ids = map(pa.concat_arrays, zip(*messages, strict=True))
        return _count_mismatches(rule_ids, known_ids, is_id_list)

    users = table.pairs.map(lambda pairs: pairs.users).zip(known_users)
    counts = users.map(count_matches).sum()
    if counts[1] < counts[0] and is_text(table.ids.user.key_type):
        send_ids = partial(_partition_by_normalized_id, users.partition_count)
        with users.shuffle(send_ids, count_mismatches, users.partition_count) as results:
            totals = results.reduce(lambda left, right: list(map(operator.add, left, right)))
        _reject_mismatches(setting, totals)
    return counts


def _get_value_ranges(tables: list[pa.Table]) -> pa.Table:
    """Reduce rows of (item, column, low, high) to the smallest low and the largest high of each item and column."""
    grouped = pa.concat_tables(tables).group_by(["item", "column"], use_threads=False)
    ranges = grouped.aggregate([("low", "min"), ("high", "max")])
    return ranges.select(["item", "column", "low_min", "high_max"]).rename_columns(tables[0].column_names)


def check_item_list_columns(
    setting: str, table: InputTable, item: IdColumn, is_scope_column: Callable[[str], bool]
) -> None:
    """Raise InputError if an item has rows that differ in a scope column, such as a store, which the rule ignores."""
    item = IdColumn.from_schema(table.schema, item.name, "columns.item", setting).match_type(item, setting)
    names = [
        field.name
        for field in table.schema
        if field.name != item.name and not pa.types.is_nested(field.type)
        if is_scope_column(field.name)
    ]
    if not names:
        return
    schema = pa.schema({"item": item.key_type, "column": pa.int64(), "low": pa.binary(), "high": pa.binary()})

    def scan_ranges(batches: Iterator[pa.RecordBatch]) -> pa.Table:
        tables = [schema.empty_table()]
        for batch in batches:
            keys = item.encode_ids(get_column(batch, item.name))
            for index, name in enumerate(names):
                values = decode_array(batch.column(name))
                is_binary = pa.types.is_binary(values.type) or pa.types.is_fixed_size_binary(values.type)
                values = (values if is_binary else values.cast(pa.string())).cast(pa.binary()).fill_null(b"")
                rows = pa.table([keys, np.full(len(keys), index), values, values], schema=schema)
                tables.append(_get_value_ranges([rows.drop_null()]))
        return _get_value_ranges(tables)

    scanned_names = list(dict.fromkeys([*get_top_level_names(table.schema, [item.name]), *names]))
    ranges = table.scan(scanned_names, scan_ranges).reduce(lambda left, right: _get_value_ranges([left, right]))
    if len(repeated := ranges.filter(pc.not_equal(ranges["low"], ranges["high"]))):
        first = repeated.sort_by([("column", "ascending"), ("item", "ascending")]).slice(0, 1).to_pylist()[0]
        raise InputError(
            f"{setting} has item {first['item']!r} under several values of column {names[first['column']]!r}, but the "
            f"list applies to all users and reads only {item.name!r}. Filter the table to one value, or drop the "
            "column. For an assortment for each store use recommend.match, and for a list for each value recommend.per."
        )
