"""Settings from TOML files, `key=value` texts and Python keywords, with errors that name the remedy."""

import difflib
import json
import tomllib
from collections.abc import Collection, Iterable, Mapping
from datetime import date
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import ValidationError

from lfm_spark.config.schema import EVENT_WEIGHTS_KEY, FIELDS_BY_KEY, Settings, list_flagged_keys
from lfm_spark.config.traits import Flag
from lfm_spark.errors import InputError


def flatten_sections(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of nested sections by dotted key."""
    flat = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat.update({f"{key}.{name}": inner for name, inner in flatten_sections(value).items()})
        else:
            flat[key] = value
    return flat


SETTING_KEYS = list(FIELDS_BY_KEY)

# A setting's Python keyword is the last part of its key; columns are `user_col` and so on.
KEYS_BY_KEYWORD = (
    {
        (f"{name}_col" if section == "columns" else f"validation_{name}" if section == "validation" else name): key
        for key in SETTING_KEYS
        for section, _, name in [key.rpartition(".")]
        if section in ("", "columns", "model", "train", "negatives", "validation")
        and name not in ("warm_start", "value")
    }
    | {
        "event_weights": EVENT_WEIGHTS_KEY,
        "seen_events": "events.seen",
        "items_path": "items.path",
        "item_attributes": "items.attributes",
    }
    | {f"blend_{name}": f"blend.{name}" for name in ("split", "horizon", "rerank")}
)


def _create_unknown_setting_error(name: str, valid_names: Collection[str]) -> InputError:
    same_suffix = [key for key in valid_names if key.rpartition(".")[2] == name.rpartition(".")[2]]
    nearest = same_suffix or difflib.get_close_matches(name, valid_names, n=1, cutoff=0)
    return InputError(f"There is no setting {name!r}. Did you mean {nearest[0]!r}?")


def build_settings(flat: Mapping[str, Any]) -> Settings:
    """Validate dotted keys. `None` leaves a setting at its default."""
    tree: dict[str, Any] = {}
    for key, value in flatten_sections(flat).items():
        if key.startswith(f"{EVENT_WEIGHTS_KEY}."):
            tree.setdefault("events", {}).setdefault("weights", {})[key.removeprefix(f"{EVENT_WEIGHTS_KEY}.")] = value
            continue
        if key not in FIELDS_BY_KEY:
            raise _create_unknown_setting_error(key, SETTING_KEYS)
        section, _, name = key.rpartition(".")
        if value is not None:
            (tree.setdefault(section, {}) if section else tree)[name] = value
    try:
        return Settings.model_validate(tree)
    except ValidationError as error:
        detail = error.errors()[0]
        message = detail["msg"].removeprefix("Value error, ")
        key = ".".join(part for part in detail["loc"] if isinstance(part, str))
        raise InputError(f"{key} cannot be {detail['input']!r}: {message}." if key else f"{message}.") from None


def get_explicit_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that were given, as opposed to defaulted, by dotted key."""
    return flatten_sections(settings.model_dump(mode="json", exclude_unset=True))


def override_settings(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """Return `settings` with `changes`, which are by dotted key. `None` restores a default."""
    return build_settings({**get_explicit_settings(settings), **changes})


def build_settings_from_keywords(keywords: Mapping[str, Any]) -> Settings:
    for name in keywords.keys() - KEYS_BY_KEYWORD.keys():
        raise _create_unknown_setting_error(name, KEYS_BY_KEYWORD)
    return build_settings({KEYS_BY_KEYWORD[name]: value for name, value in keywords.items()})


def parse_assignment(text: str) -> tuple[str, Any]:
    """Parse `key=value`. The value stays text for the schema to convert; a list is comma-separated."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise InputError(f"Write {text!r} as key=value, for example model.factors=32.")
    if key == "input.delimiter" and not value:
        return key, text.partition("=")[2]  # a literal tab or space
    field = FIELDS_BY_KEY.get(key)
    if field and list in map(get_origin, (field.annotation, *get_args(field.annotation))):
        return key, [part.strip(" \"'") for part in value.strip("[]").split(",") if part.strip()]
    is_quoted = len(value) > 1 and value[0] == value[-1] == '"' and value.count('"') == 2
    return key, value[1:-1] if is_quoted else value


def load_settings(file: Path | None, assignments: Iterable[str]) -> Settings:
    """Read a TOML `file`, and apply `key=value` assignments on top."""
    flat = {}
    if file is not None:
        try:
            flat = flatten_sections(tomllib.loads(file.read_text(encoding="utf-8-sig")))
        except OSError as error:
            raise InputError(f"Cannot read {file}: {error.strerror}. Check --config.") from None
        except ValueError as error:
            raise InputError(f"{file} is not valid TOML: {error}. Correct it, and save it as UTF-8.") from None
    return build_settings(flat | dict(map(parse_assignment, assignments)))


def format_toml(settings: Settings) -> str:
    """Return the explicit settings as the text of a config file."""

    def format_key(key: str) -> str:
        event = key.removeprefix(f"{EVENT_WEIGHTS_KEY}.")
        return key if event == key else f"{EVENT_WEIGHTS_KEY}.{json.dumps(event, ensure_ascii=False)}"

    entries = get_explicit_settings(settings).items()
    return "".join(f"{format_key(key)} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in entries)


def parse_run_date(text: str | None) -> date | None:
    try:
        return None if text is None else date.fromisoformat(text)
    except ValueError:
        raise InputError(f"--run-date {text!r} is not a date. Write it as YYYY-MM-DD.") from None


def parse_sweep(text: str, settings: Settings) -> tuple[str, list[str]]:
    """Parse `key=a,b,c`, and validate every value."""
    key, value_list = parse_assignment(text)
    values = [value.strip() for value in str(value_list).split(",")]
    for value in values:
        override_settings(settings, {key: value})
    if key not in list_flagged_keys(Flag.SWEEPABLE):
        raise InputError(f"{key} cannot be swept. Sweep a model, train or negatives setting, or recommend.novelty.")
    return key, values


def apply_sample_settings(settings: Settings, is_drawn: bool) -> Settings:
    """Return the settings for writing a table of samples or, if `is_drawn`, for training on one."""
    if not settings.allows_samples:
        raise InputError(
            "A table of samples is for implicit feedback with negatives.method=join and a pointwise "
            "loss. Remove the setting that says otherwise."
        )
    if is_drawn and settings.negatives.redraw_every:
        raise InputError("negatives.redraw_every does not apply to --samples. Remove it, or use --input.")
    return override_settings(settings, {"negatives.method": "join"})
