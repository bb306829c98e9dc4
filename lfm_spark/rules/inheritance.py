"""Resolving a command's settings against those that a stored model was trained with."""

from __future__ import annotations

import logging
from collections.abc import Collection
from typing import Any

from lfm_spark.config.loading import build_settings, get_explicit_settings
from lfm_spark.config.schema import FIELDS_BY_KEY, Settings, get_traits, list_flagged_keys
from lfm_spark.config.traits import INHERITED, NOT_INHERITED, Flag, Inheritance
from lfm_spark.engines.base import Engine
from lfm_spark.engines.selection import is_catalog_table
from lfm_spark.errors import InputError
from lfm_spark.models.metadata import ModelMetadata

log = logging.getLogger("lfm")

# The settings that name a table, by their keyword in the Python API.
RULE_TABLE_KEYS = {
    "user_table" if key == "users.path" else key.removeprefix("recommend.").removesuffix(".path"): key
    for key in list_flagged_keys(Flag.TABLE_PATH)
}


def resolve_table_paths(explicit: dict[str, Any], engine: Engine) -> dict[str, Any]:
    """Return the `explicit` settings with absolute table paths, which resolve from any working directory."""
    paths = {key: explicit.get(key) for key in RULE_TABLE_KEYS.values()}
    return explicit | {
        key: str(engine.resolve_path(path)) for key, path in paths.items() if path and not is_catalog_table(path)
    }


def _get_inheritance(key: str) -> Inheritance:
    # A key of a later release is passed on, so that it is rejected by name and no rule is silently dropped.
    default = NOT_INHERITED if key in FIELDS_BY_KEY else INHERITED
    return next(iter(get_traits(key, Inheritance)), default)


def inherit_model_settings(settings: Settings, metadata: ModelMetadata, command: str = "python") -> Settings:
    """Return `settings` on top of those that the model passes on to `command`. An empty value lifts one of those."""
    feedback = "explicit" if metadata.recipe["explicit"] else "implicit"
    explicit = get_explicit_settings(settings)
    if explicit.get("feedback", feedback) != feedback:
        raise InputError(f"The model was trained with feedback={feedback}. Remove the setting, or train again.")
    inherited = {key: value for key, value in metadata.settings.items() if _get_inheritance(key).is_passed_to(command)}
    overrides = {key: value for key, value in explicit.items() if _get_inheritance(key).can_override}
    if overrides.get("columns.event") == "":
        inherited = {key: value for key, value in inherited.items() if not key.startswith("events.")}
    if not metadata.blend or settings.blend.split == "none":  # any model can rank by its factors alone
        overrides["blend.split"] = "none"
    return build_settings(inherited | overrides | {"feedback": feedback})


def check_fixed_settings(settings: Settings, command_line_keys: Collection[str], metadata: ModelMetadata) -> None:
    """Raise InputError if `--set` changes a setting that the model fixes. For a config file, log a warning."""
    values_by_name = metadata.recipe | metadata.grid
    trained = {key: values_by_name[name] for key in FIELDS_BY_KEY if (name := key.rpartition(".")[2]) in values_by_name}
    trained["input.window_days"] = metadata.settings.get("input.window_days")
    trained["blend.split"] = metadata.blend["split"] if metadata.blend else "none"
    trained["blend.horizon"] = metadata.settings.get("blend.horizon", Settings().blend.horizon)
    for key, value in get_explicit_settings(settings).items():
        if _get_inheritance(key).can_override or (key, value) == ("blend.split", "none"):
            continue
        if trained.get(key, value) != value:
            if key in command_line_keys:
                raise InputError(f"{key} cannot change here: the model was trained with {trained[key]}. Remove it.")
            log.warning(f"{key} has no effect here: the model was trained with {trained[key]}")
