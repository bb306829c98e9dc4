"""Checking the given settings against the scopes that their fields declare."""

from __future__ import annotations

from lfm_spark.config.invocation import Invocation
from lfm_spark.config.loading import get_explicit_settings
from lfm_spark.config.schema import Settings, get_traits, list_flagged_keys
from lfm_spark.config.traits import Flag, UnusedWhen
from lfm_spark.errors import InputError


def list_quality_floors(settings: Settings) -> list[str]:
    """Return the keys of the gate's floors that were explicitly set above 0."""
    explicit = get_explicit_settings(settings)
    return [key for key in list_flagged_keys(Flag.QUALITY_FLOOR) if explicit.get(key)]


def _check_training_settings(settings: Settings, command: str) -> None:
    """Raise InputError for settings that a training command can neither honor nor safely ignore."""
    if command in ("run", "demo") and settings.recommend.only_changed:
        raise InputError("recommend.only_changed is for `lfm recommend`; `lfm run` writes every list. Remove it.")
    has_validation_rows = settings.validation.split != "none" or settings.allows_blend
    if command in ("run", "train") and not has_validation_rows and (floors := list_quality_floors(settings)):
        raise InputError(f"{floors[0]} needs validation rows. Set validation.split, or remove the setting.")


def find_unused_settings(settings: Settings, invocation: Invocation) -> list[str]:
    """Return the keys from a config file that have no effect. Raise InputError for such a key after `--set`."""
    _check_training_settings(settings, invocation.command)
    defaults = Settings()
    unused_keys = []
    for key, value in get_explicit_settings(settings).items():
        for trait in get_traits(key, UnusedWhen):
            is_neutral = value == trait.disabled_value or settings.get_value(key) == defaults.get_value(key)
            if is_neutral or not trait.is_unused(settings, invocation):
                continue
            if key in invocation.command_line_keys:
                raise InputError(f"{key} does not apply {trait.reason.format(command=invocation.command)}. Remove it.")
            unused_keys.append(key)
            break
    return unused_keys
