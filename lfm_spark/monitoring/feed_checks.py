"""Checks on the newest rows of the input, which are too few to change its totals."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from datetime import datetime
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lfm_spark.data.timestamps import DAY, SECOND
from lfm_spark.datasets.history import History
from lfm_spark.monitoring.gate import Gate
from lfm_spark.monitoring.input_overview import InputOverview
from lfm_spark.monitoring.period_counts import (
    REFERENCE_DAY_COUNT,
    WHOLE_DAY,
    Days,
    Role,
    count_periods,
    find_frequent_keys,
    list_days,
)
from lfm_spark.monitoring.respelled_ids import EXAMPLE_COUNT, count_respelled_ids, count_respelled_users
from lfm_spark.monitoring.share_anomalies import find_share_anomalies
from lfm_spark.temporal.zones import load_zone

_OVERRIDE_HINT = "Check the upstream job; if the change is real, run once with --set gate.max_drop=1."
_ACCEPTED_PREFIX = "accepted "  # of the keys in `GateState.references` that hold the timestamp of an accepted change
_ACCEPTED_DURATION = 7 * DAY  # a change that recurs within this time is the same change
_ALWAYS_CHECKED_DURATION = 2 * DAY  # before the newest row, since a rerun may read other rows than the first run
_MAX_REMOVED_USERS = 20  # more may be the sessions of the missing days
_REMOVAL_TOLERANCE = 3600 * SECOND  # for any further removed users
_MAX_STRAY_USERS = 10
_MAX_ID_LENGTH = 40  # in a message


class _Change(NamedTuple):
    name: str  # stored with the model, once the change is accepted
    role: Role
    timestamp: int  # the end of the period that shows it
    description: str
    keys: list[Any]  # examples


def check_newest_rows(gate: Gate, history: History, timezone: str) -> None:
    """Reject a training input whose newest rows are missing, or have other ids than the earlier rows predict."""
    if history.max_timestamp is None:
        return
    overview = history.events.map(InputOverview.from_events).sum()
    _check_progress(gate, overview, timezone)
    now = overview.histogram.get_time_range().now
    checked_from = now - _ALWAYS_CHECKED_DURATION
    if gate.previous and gate.previous.newest_timestamp is not None:
        checked_from = max(min(checked_from, gate.previous.newest_timestamp), now - REFERENCE_DAY_COUNT * DAY)
    days = list_days(overview, checked_from, timezone)
    gate.next_state.references |= _check_changes(gate, history, overview, days, ("item", "user"), is_refresh=False)


def check_refresh_rows(gate: Gate, history: History, timezone: str) -> dict[str, int]:
    """Check the days that have rows newer than the model `gate.previous`. Return the accepted changes to store."""
    assert gate.previous
    trained_until = gate.previous.newest_timestamp
    if history.max_timestamp is None or trained_until is None or history.max_timestamp <= trained_until:
        return _get_accepted_changes(gate)
    overview = history.events.map(InputOverview.from_events).sum()
    has_most_users = 2 * overview.user_count > gate.previous.users  # selected users have no usual shares
    roles: tuple[Role, ...] = ("item", "user") if has_most_users else ("item",)
    days = list_days(overview, trained_until + 1, timezone)
    return _check_changes(gate, history, overview, days, roles, is_refresh=True)


def _format_time(timestamp: int, timezone: str) -> str:
    return f"{datetime.fromtimestamp(max(timestamp // SECOND, 0), load_zone(timezone)):%Y-%m-%d %H:%M:%S}"


def _check_progress(gate: Gate, overview: InputOverview, timezone: str) -> None:
    """Reject an input that ends before the previous one, unless a few removed users explain that."""
    current = overview.newest_user_timestamps.tolist()
    gate.next_state.newest_user_timestamps = current
    gate.next_state.user_count = overview.user_count
    if not gate.previous or gate.previous.newest_timestamp is None or gate.limits.max_drop == 1:
        return
    state = gate.previous.gate
    removed_count = int(np.clip(state.user_count - overview.user_count, 1, _MAX_REMOVED_USERS))
    # The later ranks detect missing rows while a stray timestamp stays the newest.
    pairs = list(zip(current[: _MAX_STRAY_USERS + 1], state.newest_user_timestamps[removed_count::2], strict=False))
    if not state.newest_user_timestamps:  # formats 1 and 2, or after an erasure
        pairs = [(current[0], gate.previous.newest_timestamp - DAY)]
    tolerance = _REMOVAL_TOLERANCE if state.user_count > overview.user_count else 0
    for timestamp, expected in pairs:
        if timestamp < expected - tolerance:
            gate.reject_run(
                f"The newest rows moved backwards: they end at {_format_time(timestamp, timezone)}, and the previous "
                f"run read rows of {_format_time(expected, timezone)} and later. {_OVERRIDE_HINT}"
            )


def _find_spelling_changes(history: History, overview: InputOverview, days: Days) -> Iterator[_Change]:
    new_from = int(days.starts[days.first_checked])
    role: Role
    for role, column in (("item", history.ids.item), ("user", history.ids.user)):
        if column.stored_type != pa.string():
            continue
        if role == "item":
            counts = count_respelled_ids(overview.items, overview.item_first_timestamps, new_from)
        else:
            counts = count_respelled_users(history, new_from)
        if counts.exceeds_chance():
            description = (
                f"Since {days.dates[days.first_checked]}, {counts.new_respelled_count:,} new {role} ids differ from "
                "known ones only by letter case or padding. New and known"
            )
            keys = [key for pair in counts.examples for key in pair]
            yield _Change(f"respelled {role}", role, int(days.starts[-1]), description, keys)


def _find_share_changes(history: History, overview: InputOverview, days: Days, is_refresh: bool) -> Iterator[_Change]:
    counts = count_periods(history, overview, days)
    for share, day, period, usual_value in find_share_anomalies(counts, overview, days, is_refresh):
        bounds = days.get_bounds(day, period)
        is_top = share.kind == "top"
        new_from = None if is_top else int(days.starts[day])
        keys = find_frequent_keys(history, overview, share.role, bounds, new_from, 1 if is_top else EXAMPLE_COUNT)
        hour = "" if period == WHOLE_DAY else f" from {period}:00 to {period + 1}:00"
        subject = f"one {share.role} id has" if is_top else f"new {share.role} ids have"
        description = (
            f"On {days.dates[day]}{hour}, {subject} {share.values[day, period]:.0%} of the {share.unit}, against "
            f"{usual_value:.0%} on earlier days, in place of the usual ids"
        )
        # The checksum tells another top id from the accepted one, and is too short to identify a user.
        name = f"top {share.role} {zlib.crc32(repr(keys).encode()) % 4096}" if is_top else f"new {share.role}"
        yield _Change(name, share.role, bounds[1], description, keys)


def _get_accepted_changes(gate: Gate) -> dict[str, int]:
    references = gate.previous.gate.references if gate.previous else {}
    return {key: timestamp for key, timestamp in references.items() if key.startswith(_ACCEPTED_PREFIX)}


def _check_changes(
    gate: Gate, history: History, overview: InputOverview, days: Days, roles: tuple[Role, ...], is_refresh: bool
) -> dict[str, int]:
    """Reject the first change that is not accepted. Return the latest timestamp of each accepted change."""
    accepted = _get_accepted_changes(gate)
    if days.first_checked >= len(days.dates):
        return accepted
    changes = chain(
        _find_spelling_changes(history, overview, days), _find_share_changes(history, overview, days, is_refresh)
    )
    for change in (change for change in changes if change.role in roles):
        key = _ACCEPTED_PREFIX + change.name
        if gate.limits.max_drop < 1 and change.timestamp > accepted.get(key, 0) + _ACCEPTED_DURATION:
            _reject_change(gate, history, change)
        accepted[key] = max(change.timestamp, accepted.get(key, 0))
    return {key: timestamp for key, timestamp in accepted.items() if timestamp >= days.starts[0]}


def _reject_change(gate: Gate, history: History, change: _Change) -> None:
    """Reject the run. The stored figures have user ids only under `user_ids`, so that erasure can find them."""
    column = history.ids.item if change.role == "item" else history.ids.user
    ids = column.decode_keys(pa.array(change.keys, column.key_type)).to_pylist()
    texts = [value.hex() if isinstance(value, bytes) else str(value) for value in ids]
    gate.figures[f"{change.role}_ids"] = texts
    if change.role == "user":
        gate.figures["reason"] = f"{change.description}: see user_ids. {_OVERRIDE_HINT}"
    examples = ", ".join(repr(text[:_MAX_ID_LENGTH]) + "..." * (len(text) > _MAX_ID_LENGTH) for text in texts)
    gate.reject_run(f"{change.description}: {examples}. {_OVERRIDE_HINT}")
