"""Rules given to `lfm recommend`, which hold until the next model.

They are stored in the metadata of the lists, so that both are published in one commit.
"""

from __future__ import annotations

from collections.abc import Mapping
from datetime import date
from typing import Any

from pydantic import BaseModel

from lfm_spark.config.schema import list_flagged_keys
from lfm_spark.config.traits import Flag
from lfm_spark.errors import InputError
from lfm_spark.models.metadata import ModelMetadata
from lfm_spark.storage.markers import TableMetadata
from lfm_spark.storage.output import OutputTransaction
from lfm_spark.storage.paths import StoragePath
from lfm_spark.storage.run_dates import RUN_DATE_PATTERN

_RULE_SETTINGS = list_flagged_keys(Flag.REFRESH_RULE)
_LIST_TABLES = ("recommendations", "changed_recommendations")
_CHUNK_LENGTH = 200  # a metadata value is part of a file name, which has at most 255 bytes


class RefreshRules(BaseModel):
    """The rule settings that refreshes of one model were given, and how many ids of each rule table matched."""

    training_run_id: str
    version: int = 0  # increases with each refresh, which orders the two list tables
    settings: dict[str, Any] = {}
    match_counts: dict[str, int] = {}

    def merge_request(self, given: Mapping[str, Any], match_counts: Mapping[str, int]) -> RefreshRules:
        """Return the state after a refresh with the settings `given`. An empty value removes a stored rule."""
        merged = self.settings | {key: given[key] for key in _RULE_SETTINGS if key in given}
        if merged.get("recommend.cap_by") == "":
            merged.pop("recommend.cap", None)
        settings = {key: value for key, value in merged.items() if value not in ("", [], None)}
        return self.model_copy(
            update={"version": self.version + 1, "settings": settings, "match_counts": dict(match_counts)}
        )

    def apply_to(self, metadata: ModelMetadata) -> ModelMetadata:
        """Return `metadata` with these settings and match counts in place of its own."""
        gate = metadata.gate.model_copy(update={"references": metadata.gate.references | self.match_counts})
        return metadata.model_copy(update={"settings": metadata.settings | self.settings, "gate": gate})

    def encode_metadata(self) -> TableMetadata:
        """Return the state as table metadata: its JSON in hexadecimal, in numbered chunks."""
        text = self.model_dump_json().encode().hex()
        starts = range(0, len(text), _CHUNK_LENGTH)
        return {f"rules_{index:03}": text[start : start + _CHUNK_LENGTH] for index, start in enumerate(starts)}


def read_refresh_rules(root: StoragePath, training_run_id: str, run_date: date | None = None) -> RefreshRules:
    """Return the latest state for one model in the output directory `root`, up to `run_date`."""
    states = [RefreshRules(training_run_id=training_run_id)]
    for name in _LIST_TABLES:
        try:
            metadata = OutputTransaction(root, run_date=run_date).read_table_metadata(name)
            if text := "".join(str(metadata[key]) for key in sorted(metadata) if key.startswith("rules_")):
                states.append(RefreshRules.model_validate_json(bytes.fromhex(text)))
        except InputError:
            raise
        except (PermissionError, ValueError) as error:
            raise InputError(
                f"Cannot read the rules that are stored with {root / name} ({type(error).__name__}). Check that this "
                "user may list the directory and that its _NOTE_rules files are complete, or move it away."
            ) from None
    return max((state for state in states if state.training_run_id == training_run_id), key=lambda state: state.version)


def find_output_root(model_path: StoragePath) -> tuple[StoragePath | None, date | None]:
    """Return the output directory that contains `model_path`, if any, and the run date that the path names, if any."""
    table = model_path.resolve_links()
    run_date = None
    if partition := RUN_DATE_PATTERN.fullmatch(table.name):
        table = table.parent
        run_date = date.fromisoformat(partition[1])
    return table.parent if table.name == "model" else None, run_date


def apply_refresh_rules(
    metadata: ModelMetadata, model_path: StoragePath, run_date: date | None = None
) -> ModelMetadata:
    """Return `metadata` with the rules of the refreshes in the output directory that holds `model_path`."""
    root, model_date = find_output_root(model_path)
    return read_refresh_rules(root, metadata.run_id, run_date or model_date).apply_to(metadata) if root else metadata
