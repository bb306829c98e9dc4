"""How new lists differ from the ones that they supersede."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import date

import numpy as np

from lfm_spark.data.events import Events
from lfm_spark.data.ids import find_indices
from lfm_spark.data.interactions import Interactions
from lfm_spark.data.summary import ItemCatalog
from lfm_spark.engines.base import PartitionedCollection
from lfm_spark.evaluation.published_lists import PublishedLists
from lfm_spark.evaluation.scoring import AnyInteractions
from lfm_spark.storage.markers import TableMetadata


@dataclass(frozen=True)
class ListSummary:
    """The number of users with a list, and the listed items, each with the number of users that it is listed for."""

    user_count: int
    items: ItemCatalog

    @staticmethod
    def from_lists(lists: Interactions) -> ListSummary:
        lists = lists.drop_unused_items()
        items = ItemCatalog(lists.items, np.bincount(lists.item_indices, minlength=len(lists.items)))
        return ListSummary(int(np.count_nonzero(lists.counts)), items)

    def __add__(self, other: ListSummary) -> ListSummary:
        return ListSummary(self.user_count + other.user_count, self.items + other.items)


@dataclass(frozen=True)
class ListChanges:
    """The superseded lists, and the rows of the new lists of the users who had one of those."""

    previous_date: date | None
    previous: ListSummary
    compared_rows: int
    changed_rows: int  # whose item was not in the user's previous list

    def to_metadata(self) -> TableMetadata:
        """Return the counts to store with the new lists, since the previous ones may be deleted before monitoring."""
        return {"compared_rows": self.compared_rows, "changed_rows": self.changed_rows}


def read_turnover(table_metadata: TableMetadata) -> float | None:
    """Return the fraction of changed rows, if `ListChanges.to_metadata` recorded any compared rows."""
    compared_rows = int(table_metadata.get("compared_rows", 0))
    return int(table_metadata["changed_rows"]) / compared_rows if compared_rows else None


def compare_lists(lists: PartitionedCollection[AnyInteractions], previous: PublishedLists) -> ListChanges:
    def count_rows(new: Interactions, old: Events) -> np.ndarray:
        compared_count = new.counts[find_indices(new.users, old.users) >= 0].sum()
        return np.array([compared_count, compared_count - old.contains_pairs(new).sum()])

    summary = previous.rows.map(ListSummary.from_lists).sum()
    return ListChanges(previous.run_date, summary, *lists.zip_with(previous.rows, count_rows).sum().tolist())
