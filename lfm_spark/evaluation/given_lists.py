"""The test set for given lists, built from their own cutoff and rules, and checks that it is valid for them.

The table's metadata is used where it exists. Otherwise the rules are inferred from the lists and the history.
"""

from __future__ import annotations

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import date
from typing import TYPE_CHECKING

import numpy as np

from lfm_spark.config.loading import override_settings
from lfm_spark.data.events import Events
from lfm_spark.data.ids import find_indices
from lfm_spark.data.interactions import NULL_TIMESTAMP, Interactions
from lfm_spark.data.splits import get_timestamps
from lfm_spark.data.summary import DatasetSummary
from lfm_spark.data.timestamps import get_window_bounds
from lfm_spark.datasets.history import Dataset, History
from lfm_spark.engines.base import InputTable, PartitionedCollection
from lfm_spark.errors import InputError
from lfm_spark.evaluation.external_tables import drop_known_rows, select_test_pairs
from lfm_spark.evaluation.list_metadata import ListMetadata
from lfm_spark.evaluation.list_tables import load_lists, load_marked_repeats, read_run_date
from lfm_spark.evaluation.scoring import MIN_USERS

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings
    from lfm_spark.ranking.model import TrainedModel

log = logging.getLogger("lfm")

_MIN_REPEAT_FRACTION = 0.05  # of the listed rows; fewer seen items indicate a stale history, not a rule
_MAX_MISSING_RETURNING_FRACTION = 0.05  # of the test users with history may lack a list
_MAX_MISSING_FRACTION = 0.5  # of all test users, when new users cannot be identified
_MIN_CONTAINED_FRACTION = 0.99  # a test table with this fraction of the history's pairs contains the history
_MIN_CONTAINED_PAIRS = 30
_MIN_EXPECTED_HITS = 20  # zero hits then have a probability of about exp(-20)
_MIN_HITLESS_FRACTION = 0.1  # of the expected hits; a shorter period without hits barely changes the metrics
_MAX_TIMESTAMP = np.iinfo(np.int64).max
_REMEDY = (
    "Give a test table of only the later rows, or give the rows that the lists were generated from as --input "
    "(`train` in Python)."
)


@dataclass(frozen=True)
class ListTest:
    """Lists with the pairs to score them on. `settings` has the lists' value of `recommend.exclude_seen`."""

    lists: PartitionedCollection[Interactions]
    test: Dataset
    settings: Settings


def _count_shared_pairs(
    events: PartitionedCollection[Events], pairs: PartitionedCollection[Interactions]
) -> tuple[int, int]:
    """Return the number of `pairs` that are in `events`, and the number of all `pairs`."""

    def count_partition(part: Events, other: Interactions) -> np.ndarray:
        return np.array([part.contains_pairs(other).sum(), len(other.item_indices)])

    shared_count, pair_count = events.zip_with(pairs, count_partition).sum()
    return int(shared_count), int(pair_count)


def _contains_history(test_rows: History, history_pairs: PartitionedCollection[Interactions]) -> bool:
    """Return whether `test_rows` has almost all the `history_pairs` of its users."""
    test_user_pairs = history_pairs.zip_with(test_rows.events, lambda pairs, events: pairs.select_users(events.users))
    shared_count, pair_count = _count_shared_pairs(test_rows.events, test_user_pairs)
    return pair_count >= _MIN_CONTAINED_PAIRS and shared_count >= _MIN_CONTAINED_FRACTION * pair_count


def _reject_history_without_timestamps(test_rows: History, history: History) -> None:
    """Reject test rows that contain `history` if no timestamps separate it from repeats."""
    has_timestamps = test_rows.has_timestamps and history.has_timestamps
    if not has_timestamps and _contains_history(test_rows, history.events.map(Events.get_seen_pairs)):
        raise InputError(
            "The test table contains the lists' history, and without timestamps in both, a repeat cannot be "
            "distinguished from it. Give a test table of only the later rows, or set recommend.exclude_seen=true."
        )


def _select_period(test_rows: History, after: int | None, until: int) -> History:
    """Return the rows with `after` < timestamp <= `until`. If `after` is None, also those without a timestamp."""

    def select_rows(events: Events) -> Events:
        mask = get_timestamps(events) <= until
        return events.filter_rows(mask if after is None else mask & (get_timestamps(events) > after))

    return test_rows.map_events(select_rows)


def _count_rows(test_rows: History) -> int:
    return test_rows.events.map(lambda events: len(events.item_indices)).sum()


def _find_history_rows(
    test_rows: History,
    history: History | None,
    cutoff: int,
    lists: PartitionedCollection[Interactions],
    has_repeats: bool,
) -> History | None:
    """Return the test rows up to `cutoff` that the lists were generated from and that `history` lacks.

    Older rows are not always history: a random split holds out rows of any age.
    """
    if history:
        return None if history.max_timestamp is None else _select_period(test_rows, history.max_timestamp, cutoff)
    older_rows = _select_period(test_rows, None, cutoff)
    # Lists without repeats cannot hit their own history, so a hit shows that the older rows were held out.
    is_held_out = not has_repeats and _count_shared_pairs(older_rows.events, lists)[0] > 0
    return None if is_held_out else older_rows


def _reject_rows_around_run_date(test_rows: History, run_date: date, timezone: str) -> None:
    """Reject a test table that spans another system's `run_date`, which does not define an exact cutoff."""
    start, end = get_window_bounds(run_date, 1, timezone)
    assert start is not None
    earlier_rows = _select_period(test_rows, int(NULL_TIMESTAMP), start - 1)
    later_rows = _select_period(test_rows, end - 1, _MAX_TIMESTAMP)
    if _count_rows(earlier_rows) and _count_rows(later_rows):
        raise InputError(f"The test table has rows from before and after the lists' run_date {run_date}. {_REMEDY}")


def _has_repeat_hits(lists: PartitionedCollection[Interactions], test_rows: History, history: History) -> bool:
    """Return whether the lists contain seen items, and the test rows repeat any of those pairs."""
    seen_rows = lists.zip_with(
        history.events, lambda listed, known: listed.filter_rows(known.get_seen_pairs().contains_pairs(listed))
    )
    new_rows = test_rows.events.zip_with(history.events, lambda part, known: drop_known_rows(part, known, True))
    hit_count, seen_count = _count_shared_pairs(new_rows, seen_rows)
    list_sizes = lists.map(lambda listed: len(listed.item_indices))
    return hit_count > 0 and seen_count >= _MIN_REPEAT_FRACTION * list_sizes.sum()


def _infer_exclude_seen(
    metadata: ListMetadata, lists: PartitionedCollection[Interactions], test_rows: History, history: History | None
) -> bool:
    if metadata.exclude_seen is not None:
        return metadata.exclude_seen
    return history is None or not _has_repeat_hits(lists, test_rows, history)


def _mark_users_with_list(pairs: Interactions, lists: Interactions) -> np.ndarray:
    """Return a boolean (users,) mask of the users of `pairs` whose list is not empty."""
    return np.asarray(find_indices(pairs.users, lists.drop_empty_users().users) >= 0)


def _reject_missing_users(test: Dataset, lists: PartitionedCollection[Interactions], history: History | None) -> None:
    """Reject lists that omit many test users, since the table does not say whether that is intended."""

    def select_returning_users(pairs: Interactions, known: Events) -> Interactions:
        return pairs.select_users(known.drop_empty_users().users).drop_empty_users()

    def count_users(pairs: Interactions, listed: Interactions) -> np.ndarray:
        return np.array([(~_mark_users_with_list(pairs, listed)).sum(), len(pairs.users)])

    test_pairs = test.pairs.zip_with(history.events, select_returning_users) if history else test.pairs
    missing_count, user_count = test_pairs.zip_with(lists, count_users).sum()
    max_fraction = _MAX_MISSING_RETURNING_FRACTION if history else _MAX_MISSING_FRACTION
    if missing_count >= MIN_USERS and missing_count > max_fraction * user_count:
        raise InputError(
            f"{missing_count:,} of the {user_count:,} test users{' with training rows' if history else ''} have no "
            "list. If they were omitted on purpose, set evaluate.missing_users=skip (`missing_users` in Python). "
            "To score them as 0, set it to zero."
        )


def _reject_period_without_hits(test: Dataset, lists: PartitionedCollection[Interactions]) -> None:
    """Reject a test set whose oldest pairs are never hit, although lists assigned to random users would hit many.

    Those pairs are history that the lists exclude. Without timestamps, the check covers the whole test set.
    """

    def find_first_hit(pairs: Interactions, listed: Interactions) -> int:
        hits = listed.filter_rows(pairs.contains_pairs(listed))
        if pairs.timestamps is None:
            return int(NULL_TIMESTAMP if len(hits.item_indices) else _MAX_TIMESTAMP)
        sorted_hits = replace(hits, item_indices=hits.item_indices[np.lexsort((hits.item_indices, hits.user_indices))])
        return int(pairs.timestamps[sorted_hits.contains_pairs(pairs)].min(initial=_MAX_TIMESTAMP))

    first_hit = test.pairs.zip_with(lists, find_first_hit).reduce(min)
    summary = lists.map(lambda listed: DatasetSummary.from_interactions(listed.drop_empty_users())).sum()
    list_count = summary.user_count
    catalog = test.engine.broadcast(summary.catalog)

    def sum_expected_hits(pairs: Interactions, listed: Interactions) -> np.ndarray:
        probabilities = catalog.value.get_popularity(pairs.items)[pairs.item_indices] / list_count
        probabilities *= _mark_users_with_list(pairs, listed)[pairs.user_indices]
        timestamps = np.full(len(pairs.item_indices), NULL_TIMESTAMP) if pairs.timestamps is None else pairs.timestamps
        return np.array([probabilities[timestamps < first_hit].sum(), probabilities.sum()])

    expected_before, expected_total = test.pairs.zip_with(lists, sum_expected_hits).sum()
    if expected_before >= max(_MIN_EXPECTED_HITS, _MIN_HITLESS_FRACTION * expected_total):
        period = ""
        if first_hit != _MAX_TIMESTAMP:
            period = f" before {np.datetime64(first_hit, 'us').astype('datetime64[s]')} UTC"
        raise InputError(
            f"The lists hit no test row{period}, where chance alone would give {expected_before:,.0f} hits. The test "
            f"table appears to contain the history that the lists exclude. {_REMEDY}"
        )


def prepare_list_test(
    stack: ExitStack,
    table: InputTable,
    metadata: ListMetadata,
    test_rows: History,
    train: History | None,
    settings: Settings,
    model: TrainedModel | None = None,
) -> ListTest:
    """Load the lists in `table`, and select the pairs of `test_rows` to score them on. `stack` releases the result.

    The lists' history is `train`, or else that of `model`. Explicit settings override the table's rules.
    """
    history = train or (model.history if model else None)
    run_date = read_run_date(table)
    lists = stack.enter_context(load_lists(table, test_rows, settings.recommend.n))
    repeats = load_marked_repeats(table, test_rows)
    has_repeats = repeats is not None and stack.enter_context(repeats).summary.pair_count > 0

    cutoff = metadata.newest_timestamp
    if cutoff is None and run_date and repeats is not None:  # lfm-spark's run_date includes that day's rows
        cutoff = get_window_bounds(run_date, None, settings.input.timezone)[1] - 1
    history_rows = None
    if test_rows.has_timestamps and cutoff is not None:
        history_rows = _find_history_rows(test_rows, history, cutoff, lists, has_repeats)
    elif not history and repeats and _contains_history(test_rows, repeats.pairs):
        raise InputError(f"The test table contains the history that the lists' repeats come from. {_REMEDY}")
    elif not history and run_date and test_rows.has_timestamps:
        _reject_rows_around_run_date(test_rows, run_date, settings.input.timezone)

    is_exclude_seen_set = "exclude_seen" in settings.recommend.model_fields_set
    if not is_exclude_seen_set and not _infer_exclude_seen(metadata, lists, test_rows, history or history_rows):
        log.info("the lists contain seen items, so repeats are tested, as with recommend.exclude_seen=false")
        settings = override_settings(settings, {"recommend.exclude_seen": False})
    tests_repeats = not settings.recommend.exclude_seen
    if history and tests_repeats:
        _reject_history_without_timestamps(test_rows, history)

    if history_rows and (history_row_count := _count_rows(history_rows)):
        if history_row_count == _count_rows(test_rows):
            raise InputError("The test table has no row after the lists' cutoff. Give a test table of later rows.")
        log.info(f"{history_row_count:,} test rows up to the lists' cutoff are history, and are not tested")
        events = test_rows.events.zip_with(
            history_rows.events, lambda part, known: drop_known_rows(part, known, tests_repeats)
        )
        test_rows = replace(test_rows, events=events)

    missing_users = settings.evaluate.missing_users
    if missing_users is None and metadata.is_user_subset is not None:
        missing_users = "skip" if metadata.is_user_subset else "zero"
    if missing_users == "skip":
        log.info("only the users who have a list are tested, as with evaluate.missing_users=skip")
        events = test_rows.events.zip_with(
            lists, lambda part, listed: part.filter_rows(_mark_users_with_list(part, listed)[part.user_indices])
        )
        test_rows = replace(test_rows, events=events)
        if not _count_rows(test_rows):
            raise InputError("No user of the test table has a list. Give a test table with rows of the lists' users.")

    test = stack.enter_context(select_test_pairs(test_rows, train, settings, model))
    _reject_period_without_hits(test, lists)
    if missing_users is None:
        _reject_missing_users(test, lists, history or history_rows)
    return ListTest(lists, test, settings)
