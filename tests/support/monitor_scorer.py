"""The figures of docs/monitoring.md in plain Python. This module imports nothing from the package."""

import math
from collections import Counter, defaultdict
from statistics import fmean

_HALF_LIVES = (6 * 3600, 2 * 86_400, 16 * 86_400)


def _rank_trending(past, cutoff):
    first_timestamps = {}
    for user, item, timestamp, *_ in past:
        first_timestamps[user, item] = min(timestamp, first_timestamps.get((user, item), timestamp))
    counts = defaultdict(lambda: [0.0] * len(_HALF_LIVES))
    for (_, item), timestamp in first_timestamps.items():
        for index, half_life in enumerate(_HALF_LIVES):
            counts[item][index] += 0.5 ** ((cutoff - timestamp) / half_life)
    return sorted(counts, key=lambda item: (-round(sum(map(math.log1p, counts[item])), 9), item))


def _score_lists(lists, targets, later, n):
    ndcgs = []
    for user, items in lists.items():
        if targets[user]:
            gain = sum(1 / math.log2(rank + 2) for rank, item in enumerate(items) if item in targets[user])
            ndcgs.append(gain / sum(1 / math.log2(rank + 2) for rank in range(min(n, len(targets[user])))))
    return {
        "users": len(lists),
        "active_users": len(ndcgs),
        "hit_rate": fmean(ndcg > 0 for ndcg in ndcgs) if ndcgs else None,
        "ndcg": fmean(ndcgs) if ndcgs else None,
        "hit_value": sum(value or 0 for user, item, _, value, *_ in later if item in lists.get(user, ())),
    }


def _group_lists(list_rows):
    lists = defaultdict(list)
    for user, item, *_ in sorted(list_rows, key=lambda row: (row[2], row[1])):
        lists[user].append(item)
    return dict(lists)


def compute_turnover(list_rows, previous_rows):
    previous = _group_lists(previous_rows)
    return fmean(item not in previous[user] for user, item, *_ in list_rows if user in previous)


def score_period(log, list_rows, cutoff, end, with_repeats):
    """Return the figures by method. Times are in seconds.

    `log` has (user, item, timestamp, value, is_positive, is_seen), and `list_rows` (user, item, rank, source).
    """
    past = [row for row in log if row[2] <= cutoff]
    later = [row for row in log if cutoff < row[2] <= end]
    trending = _rank_trending([row for row in past if row[4]], cutoff)
    trending_ranks = {item: rank for rank, item in enumerate(trending)}
    excluded = defaultdict(set)
    own_timestamps = defaultdict(lambda: defaultdict(list))
    for user, item, timestamp, _, is_positive, is_seen in past:
        if is_seen and not with_repeats:
            excluded[user].add(item)
        if is_positive:
            own_timestamps[user][item].append(timestamp)
    all_targets = defaultdict(set)
    conversions = Counter()
    values = Counter()
    later = [row for row in later if row[5] or (row[3] or 0) < 0]
    for user, item, _, value, is_positive, is_seen in later:
        values[user] += value or 0
        if is_positive and is_seen:
            conversions[user] += 1
            all_targets[user].add(item)
    targets = defaultdict(set, {user: items - excluded[user] for user, items in all_targets.items()})
    n = max(map(len, _group_lists(list_rows).values()))

    def get_trending(skipped):
        return [item for item in trending[: n + len(skipped)] if item not in skipped][:n]

    def get_own_items(user):
        own = own_timestamps[user]
        ranked = sorted(own, key=lambda item: (-len(own[item]), -max(own[item]), trending_ranks[item]))
        return (ranked + get_trending(own))[:n]

    figures = {}
    for method in ("control", "lfm"):
        if lists := _group_lists([row for row in list_rows if (row[3] == "control") == (method == "control")]):
            figures[method] = _score_lists(lists, targets, later, n) | {
                "coverage": len(set().union(*lists.values()) & set(trending)) / len(trending),
                "conversions_per_user": fmean(conversions[user] for user in lists),
                "value_per_user": fmean(values[user] for user in lists),
            }
    figures["trending"] = _score_lists({user: get_trending(excluded[user]) for user in lists}, targets, later, n)
    figures["buy_again"] = _score_lists({user: get_own_items(user) for user in lists}, all_targets, later, n)
    if "control" in figures:
        for lift, name in (("conversion_lift", "conversions_per_user"), ("value_lift", "value_per_user")):
            figures["lfm"][lift] = figures["lfm"][name] - figures["control"][name]
    return figures
