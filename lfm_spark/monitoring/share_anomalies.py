"""Finding periods in which one id, or new ids, replaced the usual rows.

A broken feed replaces rows, and real demand adds them. A share is thus an anomaly only if it is far above that of the
same period of earlier days, significantly so, and not explained by additional rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lfm_spark.monitoring.input_overview import InputOverview
from lfm_spark.monitoring.period_counts import REFERENCE_DAY_COUNT, WHOLE_DAY, Days, PeriodCounts, Role

_MIN_DISPERSION = 0.01  # the intraclass correlation of the beta-binomial model
_PRIOR_DISPERSION = 0.1  # counts as one reference period
_TRIMMED_FRACTION = 0.1  # of the reference periods, with the highest shares: these may be broken too
_MAX_SAMPLE_SIZE = 1000
_MIN_HOUR_EXCESS = 0.9
_MAX_MIN_EXCESS = 0.97
_MIN_DAY_SAMPLE_SIZE = 4
_MIN_HOUR_SAMPLE_SIZE = 20
_SURGE_FACTOR = 2.5  # times a period's usual user count


class Share(NamedTuple):
    """One kind of share. Arrays are (days, periods)."""

    role: Role
    kind: str  # "top" or "new"
    unit: str
    values: np.ndarray
    sample_sizes: np.ndarray  # the effective number of independent observations
    min_excess: np.ndarray | float  # the fraction of the other rows that these ids must have replaced
    max_p_value: np.ndarray | float = 1e-4
    may_be_demand: np.ndarray | bool = True


class Anomaly(NamedTuple):
    share: Share
    day: int
    period: int
    usual_value: float


def _measure_top_item(counts: PeriodCounts, overview: InputOverview, days: Days, sample_sizes: np.ndarray) -> Share:
    shape = counts.rows.shape
    items = np.ravel(counts.item_rows.argmax(axis=1))
    cells = (np.arange(len(items)), items)
    rows = np.reshape(np.asarray(counts.item_rows[cells]), shape)
    users = rows - np.reshape(np.asarray(counts.item_repeated_rows[cells]), shape)
    is_new = overview.item_first_timestamps[items].reshape(shape) >= days.starts[:, None]
    # A placeholder merges each user's items into one, which a popular item does not.
    usual_rows_per_pair = np.median((counts.rows / np.maximum(counts.rows - counts.repeated_rows, 1))[:-1, WHOLE_DAY])
    is_merged = (rows > 2 * usual_rows_per_pair * users) & (5 * users >= counts.users)
    min_excess = np.where(is_new, 0.3, 0.7) / np.where(is_merged, 3, 1)
    sample_sizes = np.where(is_new, sample_sizes, sample_sizes / 2)  # a known item needs more evidence
    values = rows / np.maximum(counts.rows, 1)
    return Share("item", "top", "rows", values, sample_sizes, min_excess, np.where(is_merged, 1e-4, 1e-6), ~is_merged)


def _measure_shares(counts: PeriodCounts, overview: InputOverview, days: Days) -> list[Share]:
    rows = np.maximum(counts.rows, 1)
    item_sample_sizes = np.sqrt(counts.rows * counts.users)  # one user's rows are correlated
    usual_rows_per_user = np.median((rows / np.maximum(counts.users, 1))[:-1, WHOLE_DAY])
    return [
        _measure_top_item(counts, overview, days, item_sample_sizes),
        Share("item", "new", "rows", counts.new_item_rows / rows, item_sample_sizes, 0.5),
        Share("user", "top", "rows", counts.top_user_rows / rows, counts.rows / usual_rows_per_user, 0.2),
        # Where one user can have most of a day's rows, a placeholder still stands out by being active in every hour.
        Share("user", "top", "visits", counts.top_user_visits / np.maximum(counts.visits, 1), counts.visits, 0.7, 3e-3),
        Share("user", "new", "rows", counts.new_user_rows / rows, counts.users, 0.5),
    ]


def fit_beta_binomial(values: np.ndarray, sample_sizes: np.ndarray) -> tuple[float, float]:
    """Return the mean and the dispersion of the shares `values`, by the method of moments."""
    kept = np.argsort(values, kind="stable")[: len(values) - int(_TRIMMED_FRACTION * len(values))]
    values = values[kept]
    sample_sizes = np.maximum(sample_sizes[kept], 1)
    weights = sample_sizes / (1 + _PRIOR_DISPERSION * (sample_sizes - 1))
    mean = (weights @ values + 0.5) / (weights.sum() + 1)
    variances = np.square(values - np.average(values, weights=weights)) / (mean * (1 - mean))
    dispersion = max(np.average(variances - 1 / sample_sizes, weights=weights), _MIN_DISPERSION)
    return float(mean), float(min(dispersion + _PRIOR_DISPERSION / len(values), 0.99))


def compute_p_value(value: float, sample_size: float, mean: float, dispersion: float) -> float:
    """Return the probability of a share of at least `value` under a beta-binomial model."""
    size = int(min(sample_size, _MAX_SAMPLE_SIZE))
    alpha, beta = np.array([mean, 1 - mean]) * (1 / dispersion - 1)
    counts = np.arange(size)
    ratios = (size - counts) * (counts + alpha) / ((counts + 1) * (size - counts - 1 + beta))
    log_weights = np.append(0, np.cumsum(np.log(ratios)))
    weights = np.exp(log_weights - log_weights.max())
    return float(weights[int(value * size) :].sum() / weights.sum())


def _is_explained_by_demand(counts: PeriodCounts, days: Days, day: int, period: int, excess: float) -> bool:
    """Return whether the `excess` fraction of a period's rows came in addition to the usual ones.

    It did if the usual row count is nearer, as a ratio, to the count without it than to the total, or if users surged.
    """
    earlier_days = range(max(day - REFERENCE_DAY_COUNT, 0), day)
    similar_days = [index for index in earlier_days if days.dates[index].weekday() == days.dates[day].weekday()]
    similar_days = similar_days or list(earlier_days)
    volumes = counts.elapsed_rows if day == len(days.dates) - 1 else counts.rows
    has_usual_rows = counts.rows[day, period] * (1 - excess) ** 0.5 >= np.median(volumes[similar_days, period])
    is_surge = counts.users[day, period] > _SURGE_FACTOR * np.median(counts.users[similar_days, period])
    is_hour = period != WHOLE_DAY  # which may have no usual rows by chance
    return bool(has_usual_rows or (is_surge and (is_hour or excess < _MAX_MIN_EXCESS)))


def _find_anomaly(
    share: Share, min_excess: float, counts: PeriodCounts, days: Days, day: int, period: int
) -> Anomaly | None:
    reference = [index for index in range(max(day - REFERENCE_DAY_COUNT, 0), day) if counts.rows[index, period]]
    if share.kind == "new":  # this share falls while a log is young
        reference = reference[len(reference) // 2 :]
    if not reference:
        return None
    mean, dispersion = fit_beta_binomial(share.values[reference, period], share.sample_sizes[reference, period])
    value = share.values[day, period]
    excess = (value - mean) / (1 - mean)
    if excess <= min(min_excess + 2 * mean, _MAX_MIN_EXCESS):  # a large share varies more
        return None
    p_value = compute_p_value(value, share.sample_sizes[day, period], mean, dispersion)
    if p_value >= np.broadcast_to(share.max_p_value, share.values.shape)[day, period]:
        return None
    may_be_demand = np.broadcast_to(share.may_be_demand, share.values.shape)[day, period]
    if may_be_demand and _is_explained_by_demand(counts, days, day, period, excess):
        return None
    return Anomaly(share, day, period, mean)


def find_share_anomalies(
    counts: PeriodCounts, overview: InputOverview, days: Days, is_refresh: bool
) -> Iterator[Anomaly]:
    """Yield at most one anomaly for each share and each day to check: of the whole day, or else of its latest hour."""
    is_hour = np.arange(WHOLE_DAY + 1) != WHOLE_DAY
    # A day that is still in progress needs as large a sample as an hour.
    min_sample_sizes = np.where(is_hour | is_refresh, _MIN_HOUR_SAMPLE_SIZE, _MIN_DAY_SAMPLE_SIZE)
    min_sample_sizes = np.tile(min_sample_sizes, (len(days.dates), 1))
    first_hour_start, first_hour_end = days.get_bounds(len(days.dates) - 1, 0)
    if first_hour_start < overview.histogram.last[-1] < first_hour_end:  # a date without a time is whole
        min_sample_sizes[-1] = _MIN_HOUR_SAMPLE_SIZE
    for share in _measure_shares(counts, overview, days):
        min_excess = np.broadcast_to(np.where(is_hour, _MIN_HOUR_EXCESS, share.min_excess), share.values.shape)
        is_candidate = (share.sample_sizes >= min_sample_sizes) & (share.values > min_excess)
        for day in range(days.first_checked, len(days.dates)):
            for period in np.flatnonzero(is_candidate[day])[::-1].tolist():
                if anomaly := _find_anomaly(share, min_excess[day, period], counts, days, day, period):
                    yield anomaly
                    break
