"""Interactions on an engine, partitioned by user: a whole history, and the pairs that a model trains on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from lfm_spark.data.events import Events
from lfm_spark.data.interactions import NULL_TIMESTAMP, Interactions
from lfm_spark.data.profile import InputProfile
from lfm_spark.data.summary import DatasetSummary
from lfm_spark.engines.base import Engine, PartitionedCollection
from lfm_spark.engines.releasable import Releasable

if TYPE_CHECKING:
    from lfm_spark.data.id_columns import IdColumns


@dataclass(frozen=True)
class Dataset(Releasable):
    """Distinct pairs, partitioned by the hash of the user key. A partition may be empty."""

    engine: Engine
    ids: IdColumns
    pairs: PartitionedCollection[Interactions]
    summary: DatasetSummary

    @staticmethod
    def from_pairs(engine: Engine, ids: IdColumns, pairs: PartitionedCollection[Interactions]) -> Dataset:
        """Compute the summary of `pairs`. Cache them first if they are costly to compute."""
        return Dataset(engine, ids, pairs, pairs.map(DatasetSummary.from_interactions).sum())

    @property
    def partition_count(self) -> int:
        return self.pairs.partition_count

    def release(self) -> None:
        self.pairs.release()


@dataclass(frozen=True)
class History(Releasable):
    """Every row up to the run date, partitioned by the hash of the user key. A partition may be empty."""

    engine: Engine
    ids: IdColumns
    events: PartitionedCollection[Events]
    has_timestamps: bool = False  # whether the events have times
    window_start: int | None = None  # older rows are seen, but not trained on
    row_counts: Counter[str] = field(default_factory=Counter)  # rows read, and rows not trained on by reason
    versions: dict[str, int] = field(default_factory=dict)  # of the Delta tables that were read
    profile: InputProfile = field(default_factory=InputProfile)

    @property
    def partition_count(self) -> int:
        return self.events.partition_count

    @cached_property
    def training_data(self) -> Dataset:
        """The training pairs, of the users who have any. They have the history's lifetime, and need no release."""
        window_start = self.window_start
        pairs = self.events.map(lambda events: events.get_training_pairs(window_start).drop_empty_users())
        return Dataset.from_pairs(self.engine, self.ids, pairs)

    @cached_property
    def max_timestamp(self) -> int | None:
        """The time of the newest row, in microseconds since 1970, if any row has one."""
        if not self.has_timestamps:
            return None
        partition_maxima = self.events.map(
            lambda rows: NULL_TIMESTAMP if rows.timestamps is None else rows.timestamps.max(initial=NULL_TIMESTAMP)
        )
        timestamp = int(partition_maxima.reduce(max))
        return None if timestamp == NULL_TIMESTAMP else timestamp

    def map_events(self, function: Callable[[Events], Events]) -> History:
        """Return a lazy view, such as one side of a split. It has this history's lifetime, and needs no release."""
        return replace(self, events=self.events.map(function))

    def release(self) -> None:
        self.events.release()
