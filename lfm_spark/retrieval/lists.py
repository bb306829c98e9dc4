"""Ranked lists, and their conversion to tables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa

from lfm_spark.data.id_columns import IdColumns
from lfm_spark.data.interactions import Interactions

SOURCES = ("model", "fold_in", "popular", "attributes", "repeat", "control")
MODEL, FOLD_IN, POPULAR, ATTRIBUTES, REPEAT, CONTROL = range(len(SOURCES))
NESTED_COLUMN = "recommendations"  # the list column of a nested table, named as in MLlib
RANK_FIELD = pa.field("rank", pa.int32())
SCORE_FIELD = pa.field("score", pa.float32())


def mark_fallback(sources: np.ndarray) -> np.ndarray:
    """Return a mask of the `sources` whose lists follow the trend, or the popularity, instead of an embedding."""
    return np.asarray((sources == POPULAR) | (sources == CONTROL))


@dataclass(frozen=True)
class RankedLists(Interactions):
    """Each user's items, best first, with the scores as `values`. A user has one list for each candidate group."""

    sources: np.ndarray | None = None  # indices into SOURCES
    candidate_groups: np.ndarray | None = None  # group indices, ascending for each user

    ARRAYS: ClassVar[tuple[str, ...]] = (*Interactions.ARRAYS, "sources", "candidate_groups")

    @property
    def ranks(self) -> np.ndarray:
        """The int32 rank of each row in its list, from 1."""
        positions = self.positions
        if self.candidate_groups is not None:
            is_list_start = (positions == 0) | (np.diff(self.candidate_groups, prepend=-1) != 0)
            positions -= positions[is_list_start][np.cumsum(is_list_start) - 1]
        return (positions + 1).astype(np.int32)


def create_nested_schema(key_field: pa.Field, entry_fields: Sequence[pa.Field]) -> pa.Schema:
    """Return the schema of a table with a key and an array of structs in each row."""
    return pa.schema([key_field, (NESTED_COLUMN, pa.list_(pa.struct(entry_fields)))])


def build_nested_table(schema: pa.Schema, keys: pa.Array, indptr: np.ndarray, entries: Sequence[pa.Array]) -> pa.Table:
    """Return a table of a nested `schema`. Row k has `keys[k]` and the rows `indptr[k]:indptr[k + 1]` of `entries`."""
    structs = pa.StructArray.from_arrays(entries, fields=list(schema.field(1).type.value_type))
    return pa.Table.from_arrays([keys, pa.ListArray.from_arrays(pa.array(indptr, pa.int32()), structs)], schema=schema)


@dataclass(frozen=True)
class ListFormatter:
    """Converts lists to a table of user, candidate group (with `recommend.per`), item, rank, score and source."""

    ids: IdColumns
    group_column: str | None = None
    group_values: pa.Array | None = None
    nested: bool = False  # one row for each user, with the other columns as an array of structs

    @property
    def schema(self) -> pa.Schema:
        fields = [self.ids.item.field, RANK_FIELD, SCORE_FIELD, pa.field("source", pa.string())]
        if self.group_values is not None:
            fields.insert(0, pa.field(self.group_column, self.group_values.type))
        user_field = self.ids.user.field
        return create_nested_schema(user_field, fields) if self.nested else pa.schema([user_field, *fields])

    def __call__(self, lists: RankedLists) -> pa.Table:
        lists = lists.drop_empty_users()
        users = self.ids.user.decode_keys(lists.users)
        items = self.ids.item.decode_keys(lists.items).take(lists.item_indices)
        entries = [items, pa.array(lists.ranks), pa.array(lists.values), pa.array(SOURCES).take(lists.sources)]
        if self.group_values is not None:
            entries.insert(0, self.group_values.take(lists.candidate_groups))
        if self.nested:
            return build_nested_table(self.schema, users, lists.indptr, entries)
        return pa.Table.from_arrays([users.take(lists.user_indices), *entries], schema=self.schema)
