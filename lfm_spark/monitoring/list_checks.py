"""Checks on the output tables, against the metadata of the tables that they replace.

A check returns the metadata to store with the new table. Its keys are part of the stored format.
"""

from __future__ import annotations

import numpy as np

from lfm_spark.errors import InputError
from lfm_spark.monitoring.gate import OVERRIDE_HINT, Gate
from lfm_spark.ranking.recommend import Recommendations
from lfm_spark.retrieval.lists import RankedLists
from lfm_spark.rules.list_rules import ListRules
from lfm_spark.storage.markers import TableMetadata
from lfm_spark.storage.output import OutputTransaction

_MIN_USERS_FOR_EMPTY_CHECK = 100  # fewer users can all lack a list merely because the input is tiny
_USER_COUNT = "users with lists"
_ROW_COUNT = "rows of the lists"


def check_user_scope(rules: ListRules, output: OutputTransaction, name: str) -> None:
    """Raise InputError if the lists of `recommend.users` would replace the table `name` of all users."""
    if rules.users and not rules.only_changed and output.read_table_metadata(name, any_date=True).get("scope") == "all":
        raise InputError(
            f"{output.root / name} holds the lists of all users. Write those of recommend.users to another --output."
        )


def check_finite_values(gate: Gate, column: str, non_finite_count: int) -> None:
    if non_finite_count:
        gate.reject_run(f"{non_finite_count:,} values of {column} are not finite. Lower train.learning_rate.")


def check_row_count(gate: Gate, row_count: int, n: int, previous: TableMetadata) -> TableMetadata:
    """Reject a table of `n` rows for each item that is far shorter than the `previous` one, at the same `n`."""
    reference = int(int(previous.get("high", 0)) * min(n / int(previous.get("n", n)), 1))
    return {"n": n, "high": gate.check_counts({"rows": row_count}, {"rows": reference})["rows"]}


def _count_lists(lists: RankedLists) -> np.ndarray:
    """Return the counts of requested users, users with a list, rows, and rows with a non-finite score."""
    assert lists.values is not None
    non_finite_count = (~np.isfinite(lists.values)).sum()
    return np.array([len(lists.users), (lists.counts > 0).sum(), len(lists.item_indices), non_finite_count])


def _get_list_references(current: TableMetadata, previous: TableMetadata) -> dict[str, int]:
    """Return the reference counts, scaled so that a request for fewer rows or for other users is no drop."""
    references: dict[str, int] = {}
    if previous.get("scope") != current["scope"]:
        return references
    if current["scope"] == "all":
        references[_USER_COUNT] = int(previous.get("high_users", previous["users"]))
    if previous.get("shelved") == current["shelved"]:
        length_ratio = min(int(current["n"]) / int(previous["n"]), 1)
        user_ratio = 1 if current["scope"] == "all" else int(current["asked"]) / max(int(previous["asked"]), 1)
        references[_ROW_COUNT] = int(int(previous["high_rows"]) * (length_ratio * user_ratio))
    return references


def check_lists(
    gate: Gate, recommendations: Recommendations, rules: ListRules, previous: TableMetadata
) -> TableMetadata:
    """Reject lists that are empty, have non-finite scores, or have far fewer users or rows than the `previous`."""
    requested_count, user_count, row_count, non_finite_count = recommendations.lists.map(_count_lists).sum().tolist()
    check_finite_values(gate, "score", non_finite_count)
    if not row_count and requested_count >= _MIN_USERS_FOR_EMPTY_CHECK and gate.limits.max_drop < 1:
        gate.reject_run(
            f"None of the {requested_count:,} users has a list. Check the item column and the rules; {OVERRIDE_HINT}"
        )
    current: TableMetadata = {
        "scope": "some" if rules.users or rules.only_changed else "all",
        "users": user_count,
        "asked": requested_count,
        "n": rules.n,
        "shelved": int(bool(recommendations.formatter.group_column)),
    }
    references = {} if rules.only_changed else _get_list_references(current, previous)
    next_references = gate.check_counts({_USER_COUNT: user_count, _ROW_COUNT: row_count}, references)
    return current | {"high_users": next_references[_USER_COUNT], "high_rows": next_references[_ROW_COUNT]}
