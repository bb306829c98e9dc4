"""What a field of `Settings` declares in its annotation: where the setting applies, and whether a model passes it on.

A setting with no trait applies to every command, and is never taken from a model.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lfm_spark.config.invocation import Invocation
    from lfm_spark.config.schema import Settings


@dataclass(frozen=True)
class Requires:
    """The setting is an error, wherever it was given, unless `is_met` holds for the other settings."""

    is_met: Callable[[Settings], bool]
    reason: str  # completes "<key> does not apply"; `{settings}` is formatted with the settings


@dataclass(frozen=True)
class UnusedWhen:
    """The setting has no effect on an invocation for which `is_unused` holds.

    It is then an error after `--set`. In a config file, which serves every command, it is logged and dropped.
    """

    is_unused: Callable[[Settings, Invocation], bool]
    reason: str  # completes "<key> does not apply"; `{command}` is formatted with the command's name
    disabled_value: Any = ""  # turns the setting off, and is accepted by every command


def mark_unused_by(*commands: str, disabled_value: Any = "") -> UnusedWhen:
    """Return the trait of a setting that reads as if it applied to `commands`, and does not."""
    return UnusedWhen(lambda _, invocation: invocation.command in commands, "to `lfm {command}`", disabled_value)


@dataclass(frozen=True)
class Inheritance:
    """How the value that a model was trained with reaches the commands that use the model."""

    is_passed_to: Callable[[str], bool]  # by command name
    can_override: bool


INHERITED = Inheritance(lambda _: True, can_override=True)
FIXED_BY_MODEL = Inheritance(lambda _: True, can_override=False)
TRAINING_ONLY = Inheritance(lambda _: False, can_override=False)
NOT_INHERITED = Inheritance(lambda _: False, can_override=True)


class Flag(Enum):
    """Traits without parameters."""

    TABLE_PATH = auto()  # a path or catalog name, which a model stores in absolute form
    REFRESH_RULE = auto()  # if given to `lfm recommend`, holds until the next model
    SWEEPABLE = auto()  # can vary between the trials of `lfm tune --sweep`, which load the input once
    QUALITY_FLOOR = auto()  # needs validation rows
