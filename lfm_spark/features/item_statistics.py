"""The per-item counts that features read and that a model stores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from lfm_spark.data.ids import compute_offsets, search_sorted_ids
from lfm_spark.data.sparse import CsrMatrix
from lfm_spark.features.item_activity import ItemActivity, TrendScale
from lfm_spark.features.time_range import TimeRange

DEFAULT_HORIZON = 86_400 * 10**6  # microseconds


def _to_column(array: np.ndarray) -> pa.Array:
    if array.ndim == 1:
        return pa.array(array)
    return pa.LargeListArray.from_arrays(np.arange(len(array) + 1, dtype=np.int64) * array.shape[1], array.ravel())


def _from_column(column: pa.ChunkedArray) -> np.ndarray:
    if pa.types.is_floating(column.type):
        return np.array(column.to_numpy(), np.float32)
    return np.array(column.combine_chunks().flatten().to_numpy(), np.float32).reshape(len(column), -1)


@dataclass(frozen=True)
class ItemStatistics:
    """Rows and item indices follow the ascending `ids`."""

    ids: pa.Array
    split: str  # the value of `blend.split`
    time_range: TimeRange
    trend: np.ndarray  # float32 (items, TREND_HALF_LIVES): decayed numbers of users
    transitions: CsrMatrix  # (items, items), with ascending columns: how strongly the column follows the row
    activity: ItemActivity | None = None  # None without timestamps

    @property
    def uses_timestamps(self) -> bool:
        return self.split != "random"

    @property
    def horizon(self) -> int:
        """The microseconds for which a list is in use, which are the unit of the features' times."""
        return self.activity.scale.horizon if self.activity else DEFAULT_HORIZON

    def extend_catalog(self, ids: pa.Array) -> ItemStatistics:
        """Return the statistics for an ascending superset of the items, with zeros for the added ones."""
        if len(ids) == len(self.ids):
            return self
        indices = search_sorted_ids(self.ids, ids)

        def extend_rows(array: np.ndarray) -> np.ndarray:
            extended = np.zeros((len(ids), *array.shape[1:]), array.dtype)
            extended[indices] = array
            return extended

        indptr = compute_offsets(extend_rows(np.diff(self.transitions.indptr)))
        transitions = CsrMatrix(indptr, indices[self.transitions.indices].astype(np.int32), self.transitions.values)
        activity = self.activity
        if activity:
            arrays: dict[str, Any] = {name: extend_rows(getattr(activity, name)) for name in activity.ARRAYS}
            activity = replace(activity, **arrays)
        return replace(self, ids=ids, trend=extend_rows(self.trend), transitions=transitions, activity=activity)

    def to_metadata(self) -> dict[str, Any]:
        """Return the fields that `to_table` omits, for JSON."""
        metadata: dict[str, Any] = {"split": self.split, **self.time_range._asdict()}
        if activity := self.activity:
            scale = activity.scale._asdict() | {"class_ratios": list(activity.scale.class_ratios)}
            metadata |= {"trend_scale": scale, "newest_timestamp": activity.newest_timestamp}
        return metadata

    def to_table(self) -> pa.Table:
        """Return a row for each item, in the order of `ids`. The column `followers` holds indices into `ids`."""
        followers, follower_values = self.transitions.to_list_arrays()
        columns = {"trend": _to_column(self.trend), "followers": followers, "follower_values": follower_values}
        if self.activity:
            columns |= {name: _to_column(getattr(self.activity, name)) for name in ItemActivity.ARRAYS}
        return pa.table(columns)

    @staticmethod
    def from_table(ids: pa.Array, table: pa.Table, metadata: Mapping[str, Any]) -> ItemStatistics:
        """Invert `to_table` and `to_metadata`."""
        transitions = CsrMatrix.from_list_arrays(table["followers"], table["follower_values"])
        activity = None
        if scale := metadata.get("trend_scale"):
            arrays = (_from_column(table[name]) for name in ItemActivity.ARRAYS)
            activity = ItemActivity(TrendScale(**scale), metadata["newest_timestamp"], *arrays)
        time_range = TimeRange(metadata["now"], metadata["span"])
        return ItemStatistics(ids, metadata["split"], time_range, _from_column(table["trend"]), transitions, activity)
