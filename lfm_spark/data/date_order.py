"""Whether a column's dates, such as 01/02/2024, start with the day or the month. The whole column decides."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import date

from lfm_spark.errors import InputError


@dataclass(frozen=True)
class DateOrderEvidence:
    """Example values of each kind, or "" if there is none. The sum of two does not depend on their order."""

    day_first: str = ""  # valid only if the day is first
    month_first: str = ""  # valid only if the month is first
    ambiguous: str = ""  # a different date in each order
    short_year: str = ""  # three numbers of up to two digits, so that the year might also be first
    first_numbers: frozenset[int] = frozenset()  # of the values like `short_year`
    last_numbers: frozenset[int] = frozenset()
    excludes_year_first: bool = False  # whether one of those values is invalid with the year first

    def __add__(self, other: DateOrderEvidence) -> DateOrderEvidence:
        return DateOrderEvidence(
            max(self.day_first, other.day_first),
            max(self.month_first, other.month_first),
            max(self.ambiguous, other.ambiguous),
            max(self.short_year, other.short_year),
            self.first_numbers | other.first_numbers,
            self.last_numbers | other.last_numbers,
            self.excludes_year_first or other.excludes_year_first,
        )

    def resolve_day_first(self, column_name: str, trained_day_first: bool | None) -> bool | None:
        """Return whether the day is first, or None if no value depends on it. Raise if the order is not unique.

        `trained_day_first` is the order of a model's training input, which decides where the values do not.
        """
        if self.day_first and self.month_first:
            raise InputError(
                f"Column {column_name!r} holds '{self.day_first}', with the day first, and '{self.month_first}', with "
                "the month first. Write all dates in one order; input.time_format can state it."
            )
        if trained_day_first is None and self._admits_year_first():
            raise InputError(
                f"Column {column_name!r} holds '{self.short_year}', in which the year may come first or last. "
                "Set input.time_format to the column's format, such as '%d/%m/%y %H:%M' or '%y/%m/%d'."
            )
        if self.day_first or self.month_first:
            return bool(self.day_first)
        if self.ambiguous and trained_day_first is None:
            raise InputError(
                f"Column {column_name!r} holds '{self.ambiguous}', in which the day or the month may come first. "
                "Set input.time_format to the column's format, such as '%d/%m/%Y %H:%M' or '%m/%d/%Y'."
            )
        return True if self.short_year and trained_day_first is None else trained_day_first

    def _admits_year_first(self) -> bool:
        """Return whether the first numbers can be years: none is in the future, and they vary no more than the last."""
        if not self.short_year or self.excludes_year_first or len(self.first_numbers) > len(self.last_numbers):
            return False
        return max(map(expand_year, self.first_numbers)) <= date.today().year


def expand_year(year: int) -> int:
    """Return the year from 1969 to 2068 that ends in the two digits `year`, as strptime's %y does."""
    return 1969 + (year - 69) % 100
