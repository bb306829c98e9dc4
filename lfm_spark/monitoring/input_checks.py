"""Checks on the size and the age of the input."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, date, datetime

from lfm_spark.data.cleaning import REPEATED
from lfm_spark.data.timestamps import DAY, SECOND, get_window_bounds
from lfm_spark.datasets.history import History
from lfm_spark.datasets.timestamp_statistics import get_timestamp_extent
from lfm_spark.monitoring.gate import Gate


def _name_counts(pair_count: int, row_counts: Mapping[str, int], user_count: int, item_count: int) -> dict[str, int]:
    """Return the counts under the keys that `model.json` stores."""
    usable_row_count = pair_count + row_counts.get(REPEATED, 0)
    return {"usable input rows": usable_row_count, "pairs": pair_count, "users": user_count, "items": item_count}


def _scale_to_window(
    references: Mapping[str, int], counts: Mapping[str, int], history: History, previous_start: int
) -> dict[str, int]:
    """Lower each reference by the fraction of its count that has left the window since `previous_start`."""
    extended = replace(history, window_start=previous_start)
    summary = extended.training_data.summary
    repeated_count = get_timestamp_extent(extended).row_count - summary.pair_count
    totals = _name_counts(summary.pair_count, {REPEATED: repeated_count}, summary.user_count, len(summary.catalog))
    return {name: references.get(name, 0) * count // totals[name] for name, count in counts.items()}


def check_input_size(gate: Gate, history: History) -> None:
    """Reject training data with far fewer rows, pairs, users or items than the recent runs had."""
    summary = history.training_data.summary
    counts = _name_counts(summary.pair_count, history.row_counts, summary.user_count, len(summary.catalog))
    references = {}
    if previous := gate.previous:
        stored_counts = _name_counts(previous.pairs, previous.rows, previous.users, previous.items)
        references = previous.gate.references or stored_counts  # format 1 stores no references
        if previous.window_start and history.window_start and previous.window_start < history.window_start:
            references = _scale_to_window(references, counts, history, previous.window_start)
    gate.next_state.references = gate.check_counts(counts, references)


def check_input_age(gate: Gate, history: History, run_date: date | None, timezone: str) -> None:
    """Reject an input whose newest row is older than `gate.max_age_days`.

    The age counts back from the end of `run_date`. Without one, it is the time since a run first read that row.
    """
    newest_timestamp = history.max_timestamp
    if newest_timestamp is None:
        if "max_age_days" in gate.limits.model_fields_set:
            gate.reject_run("gate.max_age_days needs timestamps, and the input has none. Set columns.timestamp.")
        return
    now = time.time()
    first_read_at = now
    if run_date:
        _, run_date_end = get_window_bounds(run_date, None, timezone)
        age_days = (run_date_end - newest_timestamp) / DAY
    else:
        if gate.previous and gate.previous.newest_timestamp == newest_timestamp:
            first_read_at = gate.previous.gate.last_new_row or now
        age_days = (now - first_read_at) * SECOND / DAY
    gate.next_state.last_new_row = first_read_at
    newest_date = datetime.fromtimestamp(max(newest_timestamp // SECOND, 0), UTC).date()
    gate.figures["newest row"] = {"date": str(newest_date), "days": age_days}
    if age_days > gate.limits.max_age_days:
        gate.reject_run(
            f"The newest row is dated {newest_date}, and no row has arrived for {age_days:.0f} days. Check that the "
            "upstream job still runs; if the pause is real, raise gate.max_age_days, which is "
            f"{gate.limits.max_age_days:g}."
        )
