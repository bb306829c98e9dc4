"""The runs that committed to a Delta table, read with no Delta library.

A commit's `userMetadata` holds its run's record. Log cleanup deletes commits, so each record is also copied to
`_lfm_runs/<version>.json`, with the names of the data files that the commit added. Those names tell which run the
live rows belong to, also after a RESTORE.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from datetime import date
from typing import Any, NamedTuple

from lfm_spark.errors import InputError
from lfm_spark.storage.paths import StoragePath

DELTA_LOG = "_delta_log"
METADATA_KEY = "lfm-spark"
_ARCHIVE = "_lfm_runs"  # VACUUM skips names that start with an underscore

RunRecord = dict[str, Any]  # with the keys "run_id", "run_date", "newest" and "facts" (the table metadata)


class LogEntry(NamedTuple):
    """One commit. Data files are given by their base names, which are unique in a table.

    The field names are the archive's JSON keys.
    """

    run: RunRecord | None  # None for another writer's commit
    added: list[str]
    removed: list[str]  # the files whose rows `added` may hold


def has_commits(table: StoragePath) -> bool:
    return any(re.match(r"\d{20}\.(json|checkpoint)", name) for name in (table / DELTA_LOG).list_names())


def get_base_name(path: str) -> str:
    return path.rpartition("/")[2]


def _list_versions(directory: StoragePath) -> set[str]:
    return {name for name in directory.list_names() if re.fullmatch(r"\d{20}\.json", name)}


def read_json_lines(file: StoragePath) -> list[dict[str, Any]]:
    try:
        return [json.loads(line) for line in file.read_text().strip().split("\n")]
    except ValueError:
        raise InputError(f"{file} is truncated or damaged. Restore it from a backup, or move the table away.") from None


def _read_commit(file: StoragePath) -> LogEntry:
    actions = read_json_lines(file)
    info: dict[str, Any] = next((action["commitInfo"] for action in actions if "commitInfo" in action), {})
    if info.get("operation") == "RESTORE":  # it re-adds files of earlier commits, and writes no rows
        return LogEntry(None, [], [])
    added = [get_base_name(action["add"]["path"]) for action in actions if "add" in action]
    metadata = info.get("userMetadata") or ""
    if metadata.startswith(f'{{"{METADATA_KEY}"'):
        return LogEntry(json.loads(metadata)[METADATA_KEY], added, [])
    return LogEntry(None, added, [get_base_name(action["remove"]["path"]) for action in actions if "remove" in action])


def _read_entries(table: StoragePath) -> Iterator[LogEntry]:
    """Yield the archived commits and those in the log, newest first."""
    archived = _list_versions(table / _ARCHIVE)
    for name in sorted(archived | _list_versions(table / DELTA_LOG), reverse=True):
        if name in archived:
            yield LogEntry(**read_json_lines(table / _ARCHIVE / name)[0])
        else:
            yield _read_commit(table / DELTA_LOG / name)


def archive_runs(table: StoragePath) -> None:
    """Copy the records that are not yet archived out of the log. Idempotent. The caller holds the publishing lock."""
    archive = table / _ARCHIVE
    if not has_commits(table):  # versions start again from 0
        archive.delete()
        return
    last_archived = max(_list_versions(archive), default="")
    for name in sorted(name for name in _list_versions(table / DELTA_LOG) if name > last_archived):
        entry = _read_commit(table / DELTA_LOG / name)
        if entry.run:
            (archive / "draft").write_text(json.dumps(entry._asdict()))
            (archive / "draft").rename(archive / name)


def format_updated_archive(table: StoragePath, run: RunRecord) -> tuple[StoragePath, str]:
    """Return the archive file of the run with the id of `run`, and its content with `run` as its record."""
    files = (table / _ARCHIVE / name for name in sorted(_list_versions(table / _ARCHIVE), reverse=True))
    entries = ((file, read_json_lines(file)[0]) for file in files)
    file, entry = next((file, entry) for file, entry in entries if entry["run"]["run_id"] == run["run_id"])
    return file, json.dumps(entry | {"run": run})


def _read_runs(table: StoragePath) -> Iterator[RunRecord]:
    return (entry.run for entry in _read_entries(table) if entry.run)


def has_committed_run(table: StoragePath, run_id: str) -> bool:
    """Return whether the last commit by lfm-spark to the table is that of `run_id`."""
    return next((run["run_id"] == run_id for run in _read_runs(table)), False)


def find_newest_run(table: StoragePath, up_to: date | None) -> RunRecord | None:
    """Return the last run of the newest run date up to `up_to`, whether or not its rows are live."""
    newest_run: RunRecord = {}
    max_date = str(up_to or date.max)
    for index, run in enumerate(_read_runs(table)):
        if index == 0 and run["newest"]:
            max_date = min(max_date, run["newest"])
        if run["run_date"] in (None, max_date):
            return run
        if newest_run.get("run_date", "") < run["run_date"] < max_date:
            newest_run = run
    return newest_run or None


def find_live_run(table: StoragePath, run_date: date | None, live_files: Collection[str]) -> RunRecord | None:
    """Return the run that wrote the rows in `live_files`, which are the data files of `run_date`.

    Compactions and deletes are traced back through the log. If it no longer has them, return that date's last run.
    """
    files = set(live_files)
    last_run = None
    for entry in _read_entries(table):
        is_source = not files.isdisjoint(entry.added)
        if entry.run and entry.run["run_date"] == (run_date and run_date.isoformat()):
            if is_source:
                return entry.run
            last_run = last_run or entry.run
        elif is_source:
            files.update(entry.removed)
    return last_run
