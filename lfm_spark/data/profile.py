"""Properties that loading infers from a whole table. A model stores them to read later inputs the same way."""

from dataclasses import dataclass


@dataclass(frozen=True)
class InputProfile:
    """Each field is None if the table gave no information on it."""

    time_column: str | None = None  # the column that times were read from
    day_first: bool | None = None  # whether 01/02/2024 is in February
    weighted: bool | None = None  # False if the settings name weights and all of them were 1
