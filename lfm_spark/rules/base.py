"""The interface of a business rule.

Subclass the one of these whose effect fits, and implement `from_settings` and its one abstract method. Rules run once
on the driver for each request, and again before training so that bad input fails early. They all apply before the
top n are selected, in tables, in the Python API and in `Recommender` alike.

| Class | Effect | Also applies to |
|---|---|---|
| `ItemFilter` | removes items from everyone's candidates | similar items, audiences, exported vectors |
| `PairFilter` | removes items from single users' candidates | audiences |
| `UserFilter` | limits each user's candidates to a set, which users may share | audiences |
| `ScoreAdjustment` | adds to items' scores | exported vectors, evaluation |
| `ListConstraint` | splits the candidates into lists, or limits a list's composition | |
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa

from lfm_spark.data.id_columns import IdColumns
from lfm_spark.data.ids import find_indices
from lfm_spark.data.interactions import Interactions
from lfm_spark.datasets.history import History
from lfm_spark.engines.base import Engine, InputTable, PartitionedCollection
from lfm_spark.errors import InputError
from lfm_spark.retrieval.filters import ItemSelector
from lfm_spark.retrieval.item_attributes import ItemTable
from lfm_spark.rules.match_counts import MatchCounts
from lfm_spark.rules.publication import Publication
from lfm_spark.rules.validation import check_item_spelling

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings

# Opens the table that a setting names, given the setting's dotted key. Returns None if it names none.
TableOpener = Callable[[str], InputTable | None]


@dataclass(frozen=True)
class RuleContext:
    """The inputs of a rule."""

    engine: Engine
    ids: IdColumns  # under the names that the rules' tables have
    catalog: pa.Array  # the item keys, ascending
    popularity: np.ndarray  # (items,) numbers of users; 0 for a cold-start item
    known_users: PartitionedCollection[pa.Array]  # the user keys of each partition
    item_table: ItemTable | None  # with the columns that `Rule.item_columns` names
    n: int
    match_counts: MatchCounts
    history: History | None
    newest_timestamp: int | None  # of the rows that the model knows, in microseconds since 1970
    publication: Publication

    def align_item_values(self, values: np.ndarray, default: float) -> np.ndarray:
        """Reorder one value for each row of the item table as the catalog. An item without a row has `default`."""
        assert self.item_table
        check_item_spelling("items.path", self.item_table.ids, self.catalog)
        rows = find_indices(self.catalog, self.item_table.ids)
        if (rows < 0).all():
            raise InputError("No item of the model has a row in items.path. Check that the table has the model's ids.")
        return np.append(values, values.dtype.type(default))[rows]


class ReservedRows(NamedTuple):
    """`row_count` rows of each list go to the best eligible items, if the user has such candidates."""

    is_eligible: np.ndarray  # boolean (items,)
    row_count: int
    adjustments: np.ndarray | None = None  # (items,) logits that apply in these rows


@dataclass(frozen=True)
class CandidateGroups:
    """The items that may be listed. Each user gets one list for each group; there is one group by default."""

    item_indices: list[np.ndarray]  # each group's catalog indices, as ascending int32
    column: str | None = None  # the output column that names the group
    values: pa.Array | None = None  # its value for each group
    cap_group_ids: np.ndarray | None = None  # int32 (items,): the value that `cap` counts, or -1 for none
    cap: int = 0
    reserved: ReservedRows | None = None

    def get_max_list_length(self, group: int) -> int:
        """Return the largest number of rows that one list of `group` can have."""
        if self.cap_group_ids is None:
            return len(self.item_indices[group])
        uncapped_count, *sizes = np.bincount(self.cap_group_ids[self.item_indices[group]] + 1, minlength=1)
        return int(uncapped_count + np.minimum(sizes, self.cap).sum())


class Rule(ABC):
    """The members that all rules share. A rule reports bad input by raising `InputError`."""

    adds_untrained_items: ClassVar[bool] = False  # whether every item of the item table joins the catalog

    @classmethod
    @abstractmethod
    def from_settings(cls, settings: Settings, open_table: TableOpener) -> Self | None:
        """Return the rule, or None if the settings do not ask for it."""

    @property
    def item_columns(self) -> dict[str, str]:
        """The columns of the item table that the rule reads, by the key of the setting that names each."""
        return {}


class ItemFilter(Rule):
    """A candidate filter that is the same for all users."""

    @abstractmethod
    def filter_items(self, context: RuleContext, is_candidate: np.ndarray) -> np.ndarray:
        """Return the boolean (items,) mask `is_candidate` without the items that may not be listed."""


class PairFilter(Rule):
    """A candidate filter for single users."""

    @abstractmethod
    def load_excluded_pairs(self, context: RuleContext) -> PartitionedCollection[Interactions]:
        """Return the pairs that may not be listed, partitioned as `known_users`. The caller releases them."""


class UserFilter(Rule):
    """A candidate filter that allows each user a set of items, without a row for each such pair."""

    @abstractmethod
    def create_selector(self, context: RuleContext) -> ItemSelector:
        """Return the function that finds users' sets. It runs in the tasks, so it must be picklable."""

    def load_user_rows(self, context: RuleContext) -> PartitionedCollection[Interactions] | None:
        """Return the rows that the selector reads, if any, partitioned as `known_users`. The caller releases them."""
        return None


class ScoreAdjustment(Rule):
    """A change to each item's score."""

    applies_to_fallback: ClassVar[bool] = True  # whether it also changes the lists of users without a history

    @abstractmethod
    def compute_adjustments(self, context: RuleContext) -> np.ndarray:
        """Return the (items,) additions in logits: ln(2) doubles an item's odds."""


class ListConstraint(Rule):
    """A constraint on the composition of the lists."""

    @abstractmethod
    def constrain_lists(self, context: RuleContext, groups: CandidateGroups) -> CandidateGroups:
        """Return `groups`, which the filters and the earlier constraints have left, with this constraint added."""
