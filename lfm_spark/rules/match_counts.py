"""Detecting a rule table whose ids have stopped matching since the previous run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from lfm_spark.errors import InputError

_MIN_LOST_MATCHES = 3  # one or two items can leave the model in any run


@dataclass(frozen=True)
class MatchCounts:
    """The id count and the matched id count of each rule table. The keys are stored with the model."""

    previous: Mapping[str, int] = field(default_factory=dict)
    current: dict[str, int] = field(default_factory=dict)  # filled in by `check_and_record_counts`

    def check_and_record_counts(self, setting: str, role: str, id_count: int, match_count: int) -> None:
        """Record the counts of the `role` ids in the table `setting`, and raise InputError if the matches collapsed.

        They collapsed if their count and their fraction both fell by over half while unmatched ids were added.
        Removing rows from a table adds no unmatched ids.
        """
        ids_key = f"{setting} {role} ids"
        matches_key = f"{setting} {role} matches"
        self.current.update({ids_key: id_count, matches_key: match_count})
        previous_ids = self.previous.get(ids_key, 0)
        previous_matches = self.previous.get(matches_key, 0)
        if (
            previous_matches - match_count >= _MIN_LOST_MATCHES
            and 2 * match_count < previous_matches
            and 2 * match_count * previous_ids < previous_matches * id_count
            and id_count - match_count > previous_ids - previous_matches
        ):
            raise InputError(
                f"Only {match_count:,} of the {id_count:,} {role} ids in {setting} match the history's; in the last "
                f"run {previous_matches:,} of {previous_ids:,} did. Check that both tables have the same kind of id; "
                "if the change is intended, run once with --set gate.max_drop=1."
            )
