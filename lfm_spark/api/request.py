"""One call on a model: its arguments as settings, rules and a history, and the conversion of its result."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from lfm_spark.api.frames import Frame, FrameAdapter, IdType
from lfm_spark.api.model_handle import ModelHandle
from lfm_spark.api.params import to_plain_value
from lfm_spark.api.wrapping import wrap_frame, wrap_id_list
from lfm_spark.config.loading import build_settings, override_settings
from lfm_spark.config.schema import Settings
from lfm_spark.data.columns import find_field
from lfm_spark.data.id_columns import IdColumns
from lfm_spark.datasets.history import History
from lfm_spark.datasets.loading import load_history
from lfm_spark.engines.base import Engine, InputTable, PartitionedCollection
from lfm_spark.errors import InputError
from lfm_spark.models.metadata import ModelMetadata
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.rules.inheritance import RULE_TABLE_KEYS, inherit_model_settings
from lfm_spark.rules.list_rules import ListRules, open_list_rules
from lfm_spark.rules.publication import Publication
from lfm_spark.storage.sources.options import get_table_read_options

RuleArgument: TypeAlias = Any  # a table, a list of ids, a path, or "" to disable the model's rule

# The setting that each argument sets. Any other argument `name` sets `recommend.name`.
_KEYS_BY_ARGUMENT = RULE_TABLE_KEYS | {
    "where": "input.where",
    "attributes": "items.attributes",
    "separator": "items.separator",
    "published": "items.published",
    "control_fraction": "experiment.control_fraction",
    "max_drop": "gate.max_drop",
    "by": "similar.by",
    "audience_n": "audience.n",
    "layout": "output.layout",
}
_TABLE_ARGUMENTS = (*RULE_TABLE_KEYS, "audience_items")
# The arguments that accept a list of ids, with the field of `IdColumns` that the ids belong to.
_ID_LIST_ARGUMENTS = {"users": "user", "allowed_items": "item", "blocked_items": "item", "audience_items": "item"}


def get_id_types(frames: list[FrameAdapter], user_column: str, item_column: str) -> dict[str, IdType]:
    """Return the type of each id column of a result, taken from the first of `frames` that has those ids."""
    item_result_columns = (item_column, f"similar_{item_column}", f"because_{item_column}")
    source_columns = {user_column: user_column} | dict.fromkeys(item_result_columns, item_column)
    id_types = {}
    for result_column, source_column in source_columns.items():
        if id_type := next(filter(None, (frame.get_id_type(source_column) for frame in frames)), None):
            id_types[result_column] = id_type
    return id_types


class _ParsedArguments(NamedTuple):
    values: dict[str, Any]  # by setting key
    history: FrameAdapter | None
    tables: dict[str, FrameAdapter]  # by argument name, including lists of ids but not paths
    frames: list[FrameAdapter]  # the history and the tables, without lists of ids


def _parse_arguments(arguments: Mapping[str, Any], ids: IdColumns) -> _ParsedArguments:
    """Separate the tables from the values of settings, and drop the arguments that are None."""
    values = {name: value for name, value in arguments.items() if value is not None}
    history = wrap_frame(values.pop("history"), "The history") if "history" in values else None
    tables = {}
    frames = [history] if history else []
    for name in (name for name in _TABLE_ARGUMENTS if name in values):
        value = values.pop(name)
        if isinstance(value, str | os.PathLike) and name in RULE_TABLE_KEYS:
            values[name] = os.fspath(value)
        elif name in _ID_LIST_ARGUMENTS and (table := wrap_id_list(value, getattr(ids, _ID_LIST_ARGUMENTS[name]).name)):
            tables[name] = table
        else:
            tables[name] = wrap_frame(value, name.removeprefix("audience_") + "=")
            frames.append(tables[name])
    if "where" in values and not history:
        raise InputError("where= filters history=, which is not given. Pass a history, or omit where=.")
    if isinstance(values.get("attributes"), str):
        values["attributes"] = [values["attributes"]] if values["attributes"] else []
    values = {_KEYS_BY_ARGUMENT.get(name, f"recommend.{name}"): to_plain_value(value) for name, value in values.items()}
    return _ParsedArguments(values, history, tables, frames)


def _clear_table_paths(settings: Settings, names: Iterable[str]) -> Settings:
    return override_settings(settings, {RULE_TABLE_KEYS[name]: "" for name in names if name in RULE_TABLE_KEYS})


def _resolve_settings(arguments: _ParsedArguments, metadata: ModelMetadata, command: str) -> tuple[Settings, Settings]:
    """Return the effective settings, and the caller's overrides alone. A table overrides the model's path with ""."""
    overrides = build_settings(arguments.values)
    settings = inherit_model_settings(overrides, metadata, command)
    return settings, _clear_table_paths(overrides, arguments.tables)


@dataclass(frozen=True)
class ModelRequest:
    """One call with its arguments resolved. `open_model_request` creates it."""

    model: TrainedModel  # on the engine of this request
    settings: Settings
    overrides: Settings
    history: FrameAdapter | None
    tables: Mapping[str, FrameAdapter]  # by argument name
    frames: list[FrameAdapter]  # the first determines the engine and the type of the result
    publication: Publication
    exit_stack: ExitStack

    @property
    def engine(self) -> Engine:
        return self.model.factors.engine

    def open_table(self, name: str) -> InputTable:
        """Open the table that was passed as the argument `name`."""
        return self.tables[name].read_table(self.engine)

    def open_rules(self, *unused_tables: str) -> ListRules:
        """Return the list rules, without opening the paths of the arguments in `unused_tables`."""
        settings = _clear_table_paths(self.settings, unused_tables)
        tables = {RULE_TABLE_KEYS[name]: self.open_table(name) for name in self.tables if name in RULE_TABLE_KEYS}

        def open_path(path: str) -> InputTable:
            return self.frames[0].open_path(self.engine, path, get_table_read_options(settings))

        rules = open_list_rules(settings, open_path, tables, self.publication)
        if "items" in self.tables and not rules.items:
            raise InputError("items= requires attributes=, per= or cap_by=, or another rule that names its columns.")
        if "user_table" in self.tables and not settings.recommend.match:
            raise InputError("user_table= requires match=, which names its column. Pass that too.")
        return rules.attach_match_counts(self.model.metadata, self.overrides)

    def load_history(self) -> History | None:
        """Load the caller's history, if there is one. It is released at the end of the request."""
        if not self.history:
            return None
        factors = self.model.factors
        history = load_history(
            self.engine,
            self.history.read_table(self.engine, self.settings.input.where),
            self.settings,
            layout=(factors.ids, factors.users.partition_count),
            window_start=self.model.metadata.window_start,
            profile=self.model.metadata.input_profile,
            table_name="The history",
        )
        return self.exit_stack.enter_context(history)

    def get_id_types(self) -> dict[str, IdType]:
        """Return the caller's types for the id columns of a result."""
        names = [column.name for column in self.model.factors.ids]
        if self.history:
            names = [getattr(find_field(self.history.schema, name), "name", name) for name in names]
        return get_id_types(self.frames, *names)

    def convert_result(
        self,
        tables: PartitionedCollection[pa.Table],
        schema: pa.Schema,
        cached: PartitionedCollection[Any] | None = None,
        id_types: Mapping[str, IdType] | None = None,
    ) -> Frame:
        """Convert a result to the caller's frame type. See `FrameAdapter.convert_result`."""
        id_types = self.get_id_types() if id_types is None else id_types
        return self.frames[0].convert_result(self.engine, tables, schema, id_types, cached)


@contextmanager
def open_model_request(
    handle: ModelHandle, default_frame: FrameAdapter, engine_name: str, arguments: Mapping[str, Any], command: str
) -> Iterator[ModelRequest]:
    """Resolve the arguments of an `LFMModel` method, in which None stands for the model's own value.

    The first table among them determines the engine and the type of the result. Without one, `default_frame` does.
    """
    parsed = _parse_arguments(arguments, handle.ids)
    settings, overrides = _resolve_settings(parsed, handle.metadata, command)
    frames = [*parsed.frames, default_frame]
    model = handle.get_for_engine(frames[0].get_engine(engine_name))
    with ExitStack() as exit_stack:
        yield ModelRequest(
            model, settings, overrides, parsed.history, parsed.tables, frames, handle.publication, exit_stack
        )
