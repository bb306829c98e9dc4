"""Removing users from the reports, and from the figures of rejected runs."""

from __future__ import annotations

import html
import json
import re
from collections.abc import Collection, Sequence

import pyarrow as pa

from lfm_spark.data.erased_users import convert_keys_to_bytes
from lfm_spark.storage.file_changes import FileChanges
from lfm_spark.storage.paths import StoragePath
from lfm_spark.storage.retention import REFUSED_DIRECTORY

_SAMPLES_HEADING = "Sample users</h2>"
_SAMPLE_CARD = re.compile(r'<div class="card">\s*<h3>(.*?)</h3>.*?</div>', re.DOTALL)


def _format_keys(keys: pa.Array) -> set[str]:
    """Return every spelling that a document may have for `keys`."""
    values = convert_keys_to_bytes(keys).to_pylist()
    if pa.types.is_binary(keys.type):
        return {text for value in values for text in (value.hex(), repr(value))}
    return {value.decode() for value in values}


def _remove_sample_users(report: str, ids: Collection[str]) -> str:
    start, heading, rest = report.partition(_SAMPLES_HEADING)
    return start + heading + _SAMPLE_CARD.sub(lambda card: "" if html.unescape(card[1]) in ids else card[0], rest)


def _mentions_id(figures: str, ids: Collection[str]) -> bool:
    """Return whether a JSON document has one of `ids` as a whole word."""
    candidates = (text for value in ids if (text := json.dumps(value)[1:-1]) in figures)
    return any(re.search(rf"(?<!\w){re.escape(text)}(?!\w)", figures) for text in candidates)


def stage_documents(documents: Sequence[StoragePath], keys: pa.Array, changes: FileChanges) -> None:
    """Remove the users `keys` from the sample users of each report, and delete the figures that mention one."""
    ids = _format_keys(keys)
    for file in documents:
        text = file.read_text()
        if file.parent.name == REFUSED_DIRECTORY and _mentions_id(text, ids):
            changes.delete_paths([file])
        elif (new_text := _remove_sample_users(text, ids)) != text:
            changes.get_staging_path(file).write_text(new_text)
