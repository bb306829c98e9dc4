"""A command's name and its arguments, other than the settings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date


@dataclass(kw_only=True)
class Invocation:
    """The fields are named after the command-line options. `command` is "python" for a call of the Python API."""

    command: str
    input: Sequence[str] = ()
    output: str | None = None
    run_date: date | None = None
    model: str | None = None
    samples: str | None = None
    test: str | None = None
    recommendations: str | None = None
    items: str | None = None
    users: str | None = None
    sweep: str | None = None
    command_line_keys: Sequence[str] = ()  # the settings that were given with --set
