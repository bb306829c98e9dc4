"""Options for reading files that have no schema of their own."""

from __future__ import annotations

from dataclasses import dataclass, replace
from datetime import date
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings


@dataclass(frozen=True)
class ReadOptions:
    """Options for formats without a schema, such as CSV. Most are the `input` settings."""

    id_columns: tuple[str, ...] = ()  # columns that are read as integers or text, never as floats
    format: str | None = None
    delimiter: str | None = None
    encoding: str = "utf-8"
    column_names: tuple[str, ...] | None = None
    null_values: tuple[str, ...] | None = None
    is_auxiliary: bool = False  # `format`, `delimiter` and `column_names` cannot be set for this table
    delta_run_dates: tuple[date, ...] = ()  # if any, the only partitions to open of a Delta table with a `run_date`

    @property
    def id_names(self) -> set[str]:
        """The id columns in lower case."""
        return {name.lower() for name in self.id_columns}


DEFAULT_READ_OPTIONS = ReadOptions()


def get_table_read_options(settings: Settings) -> ReadOptions:
    """Return the options for an auxiliary table, such as a block list. It has its own header and delimiter."""
    null_values = settings.input.null_values
    return ReadOptions(
        id_columns=(settings.columns.user, settings.columns.item),
        encoding=settings.input.encoding,
        null_values=None if null_values is None else tuple(null_values),
        is_auxiliary=True,
    )


def get_input_read_options(settings: Settings) -> ReadOptions:
    """Return the options for a table of interactions."""
    column_names = settings.input.column_names
    return replace(
        get_table_read_options(settings),
        format=settings.input.format or None,
        delimiter=settings.input.delimiter or None,
        column_names=tuple(column_names) if column_names else None,
        is_auxiliary=False,
    )
