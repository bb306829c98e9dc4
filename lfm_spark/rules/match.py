"""`recommend.match`: a user gets only the items of their store, region or plan."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa

from lfm_spark.data.columns import get_column, get_top_level_names, require_field
from lfm_spark.data.events import Events
from lfm_spark.data.id_columns import IdColumn, IdColumns
from lfm_spark.data.ids import find_indices, merge_sorted_ids
from lfm_spark.data.interactions import Interactions
from lfm_spark.datasets.loading import load_pairs
from lfm_spark.datasets.views import TableView
from lfm_spark.engines.base import InputTable, PartitionedCollection
from lfm_spark.errors import InputError
from lfm_spark.retrieval.filters import AllowedItems, ItemSelector, create_bitsets
from lfm_spark.retrieval.item_attributes import split_values
from lfm_spark.rules.base import RuleContext, TableOpener, UserFilter
from lfm_spark.rules.validation import check_item_spelling, check_user_spelling

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings

log = logging.getLogger("lfm")

MAX_VALUE_ITEM_PAIRS = 4_000_000_000  # each takes one bit, on every executor
_SETTING = "recommend.match"
_TABLE_NAME = "The table users.path"
_USER = "user"
_VALUE = "value"


def _convert_to_text(values: pa.Array) -> pa.Array:
    """Return values in the form that they are compared in, so that the two tables may store them in other types."""
    try:
        return values.cast(pa.string())
    except pa.ArrowException:
        raise InputError(f"The column of {_SETTING} has values of type {values.type}. Give text or numbers.") from None


def _explode_users(user_column: str, column: str, separator: str, batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return a row for each user and each of the user's values."""
    rows, values = split_values(get_column(batch, column), column, _SETTING, separator)
    users = get_column(batch, user_column).take(rows)
    return pa.RecordBatch.from_arrays([users, _convert_to_text(values)], [_USER, _VALUE])


def _select_item_sets(values: pa.Array, item_sets: np.ndarray, _: Events, rows: Interactions | None) -> AllowedItems:
    assert rows
    return AllowedItems(rows.reindex_items(values), item_sets)


@dataclass(frozen=True)
class MatchRule(UserFilter):
    """A user and an item match if they share a value of `column`. One without a value matches nothing."""

    column: str
    users: InputTable
    separator: str

    @classmethod
    def from_settings(cls, settings: Settings, open_table: TableOpener) -> Self | None:
        if not (column := settings.recommend.match):
            return None
        if not (users := open_table("users.path")):
            raise InputError(f"{_SETTING} needs users.path (in Python, user_table=), which has a row for each user.")
        return cls(column, users, settings.items.separator)

    @property
    def item_columns(self) -> dict[str, str]:
        return {_SETTING: self.column}

    def _get_item_values(self, context: RuleContext) -> tuple[np.ndarray, pa.Array]:
        """Return the catalog index and the value of each entry of the item table's column."""
        table = context.item_table
        assert table
        rows, values = table.get_values(self.column, _SETTING)
        item_indices = find_indices(table.ids, context.catalog)[rows]
        is_known = item_indices >= 0
        return item_indices[is_known], _convert_to_text(values.filter(pa.array(is_known)))

    def create_selector(self, context: RuleContext) -> ItemSelector:
        assert context.item_table
        check_item_spelling("items.path", context.item_table.ids, context.catalog)
        item_indices, values = self._get_item_values(context)
        distinct_values = merge_sorted_ids([values])
        if not len(values):
            raise InputError(
                f"No item of the model has a value in column {self.column!r} of {_SETTING}. "
                "Check that the item table has the model's ids."
            )
        if len(distinct_values) * len(context.catalog) > MAX_VALUE_ITEM_PAIRS:
            raise InputError(
                f"{_SETTING}={self.column} has {len(distinct_values):,} values for {len(context.catalog):,} items; the "
                f"limit of their product is {MAX_VALUE_ITEM_PAIRS:,}. Choose a coarser column."
            )
        rows = find_indices(values, distinct_values)
        item_sets = create_bitsets(rows, item_indices, len(distinct_values), len(context.catalog))
        return partial(_select_item_sets, distinct_values, item_sets)

    def load_user_rows(self, context: RuleContext) -> PartitionedCollection[Interactions]:
        schema = self.users.schema
        user = require_field(schema, context.ids.user.name, "columns.user", _TABLE_NAME)
        column = require_field(schema, self.column, _SETTING, _TABLE_NAME)
        IdColumn.from_schema(schema, user.name, "columns.user", _TABLE_NAME).match_type(context.ids.user, _TABLE_NAME)
        view = TableView(
            self.users,
            pa.schema([user.with_name(_USER), pa.field(_VALUE, pa.string())]),
            get_top_level_names(schema, [user.name, column.name]),
            partial(_explode_users, user.name, column.name, self.separator),
        )
        ids = IdColumns(IdColumn(_USER, context.ids.user.type), IdColumn(_VALUE, pa.string()))
        with ExitStack() as on_failure:
            layout = (ids, context.known_users.partition_count)
            dataset = on_failure.enter_context(load_pairs(context.engine, view, layout, _TABLE_NAME))
            check_user_spelling("users.path", dataset, context.known_users, is_id_list=True)
            self._check_matched_users(context, dataset.pairs, dataset.summary.catalog.ids[:1].to_pylist())
            on_failure.pop_all()
        return dataset.pairs

    def _check_matched_users(
        self, context: RuleContext, user_rows: PartitionedCollection[Interactions], examples: Sequence[str]
    ) -> None:
        """Log how many of the known users match no item. Raise InputError if that is all of them."""
        item_values = merge_sorted_ids([self._get_item_values(context)[1]])

        def count_users(rows: Interactions, users: pa.Array) -> np.ndarray:
            return np.array([len(users), np.count_nonzero(rows.select_users(users).reindex_items(item_values).counts)])

        user_count, matched_count = user_rows.zip_with(context.known_users, count_users).sum().tolist()
        if not matched_count:
            example = f"values such as {examples[0]!r}" if examples else "no value"
            raise InputError(
                f"No user shares a value of {_SETTING}={self.column} with an item: users.path has {example}, and "
                f"items.path has values such as {item_values[0].as_py()!r}. Check the values and the user ids."
            )
        if matched_count < user_count:
            log.warning(
                f"{user_count - matched_count:,} of {user_count:,} users get no list: users.path gives them no "
                f"{self.column!r} that an item has"
            )
