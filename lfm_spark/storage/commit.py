"""The journaled commit: replace the published tables with a run's staged tables, all or none.

The journal is one file, whose name is the phase that the commit has reached:

    swap.1-out    the old tables are being moved out
    swap.2-in     the new tables are being moved in
    swap.3-done   the run is published; `_LATEST` and the expired dates remain to be handled

`recover_commit` rolls the first two back and completes the third. All old tables are moved out before a new one is
moved in, so tables of two runs are never visible together. Once the journal is written the commit only renames, so a
full disk cannot interrupt it.

A Delta table is not moved. Its own commit directly follows the journal and cannot be rolled back, so `recover_commit`
rolls forward from any phase if that commit is in the table's log.

An erasure first deletes single files and renames others over the published ones. It keeps no old copy, so it is always
rolled forward.
"""

import contextlib
import itertools
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field

from lfm_spark.errors import InputError
from lfm_spark.storage.delta_log import has_committed_run
from lfm_spark.storage.markers import find_unmanaged_file, require_managed_table
from lfm_spark.storage.paths import StoragePath

WORK_DIRECTORY = "_work"
LATEST_POINTER = "_LATEST"
REPLACEMENTS_DIRECTORY = "replacements"  # in a run's directory: an erasure's new files, by their published paths
_PHASE_OUT = "swap.1-out"
_PHASE_IN = "swap.2-in"
_PHASE_DONE = "swap.3-done"
_PHASES = (_PHASE_OUT, _PHASE_IN, _PHASE_DONE)
_JOURNAL_DRAFT = "intent"
_MOVE_THREAD_COUNT = 8  # on an object store, each file's move is several requests


@dataclass(frozen=True)
class Journal:
    """The changes of one commit. Paths are relative to the output directory. The field names are stored as JSON."""

    run_id: str
    entries: list[str]  # staged below the run's `new` directory
    expired: list[str]
    delta: str | None = None  # the Delta table that the run commits to
    is_erasure: bool = False
    deleted: list[str] = field(default_factory=list)  # by an erasure


def _read_journal(file: StoragePath) -> Journal:
    with contextlib.suppress(ValueError, TypeError):
        journal = Journal(**json.loads(file.read_text()))
        paths = (journal.run_id, *journal.entries, *journal.expired, *journal.deleted)
        if not any(".." in path.split("/") for path in paths):
            return journal
    raise InputError(
        f"{file} is damaged, or was not written by lfm-spark. Restore any tables that are in "
        f"{file.parent}/<run id>/old, and delete it."
    )


def _get_move_order(name: str) -> tuple[bool, ...]:
    """Return a sort key that puts the ownership markers first and the completion marker last."""
    return name == "_SUCCESS", not name.startswith("_RUN_"), not name.startswith("_")


def _move_tree(source: StoragePath, target: StoragePath, is_incoming: bool) -> None:
    """Move a file or a directory. Idempotent.

    Where a rename is a copy, `_SUCCESS` is the first file to be moved out and the last to be moved in.
    """
    if not source.exists():
        return
    if not source.is_directory() or (source.renames_atomically and not target.exists()):
        source.rename(target)
        return
    target.make_directory()
    ordered_names = sorted(source.list_names(), key=_get_move_order, reverse=not is_incoming)
    with ThreadPoolExecutor(_MOVE_THREAD_COUNT) as pool:
        for _, names in itertools.groupby(ordered_names, key=_get_move_order):
            list(pool.map(lambda name: _move_tree(source / name, target / name, is_incoming), names))
    source.delete()


def has_pending_commit(root: StoragePath) -> bool:
    """Return whether a commit is in progress or was interrupted."""
    try:
        return any(name in _PHASES for name in (root / WORK_DIRECTORY).list_names())
    except PermissionError:  # a reader may have access to the tables only
        return False


def _roll_forward(root: StoragePath, journal: Journal, phase: str, check_lock: Callable[[], None]) -> None:
    work_directory = root / WORK_DIRECTORY
    run_directory = work_directory / journal.run_id
    if phase == _PHASE_OUT:
        for path in journal.deleted:
            check_lock()
            (root / path).delete()
        _move_tree(run_directory / REPLACEMENTS_DIRECTORY, root, is_incoming=True)
        for entry in journal.entries:
            check_lock()
            require_managed_table(root / entry)
            _move_tree(root / entry, run_directory / "old" / entry, is_incoming=False)
        (work_directory / _PHASE_OUT).rename(work_directory / _PHASE_IN)
    for entry in journal.entries:
        check_lock()
        _move_tree(run_directory / "new" / entry, root / entry, is_incoming=True)
    (work_directory / _PHASE_IN).rename(work_directory / _PHASE_DONE)


def _roll_back(root: StoragePath, journal: Journal, phase: str, check_lock: Callable[[], None]) -> None:
    work_directory = root / WORK_DIRECTORY
    run_directory = work_directory / journal.run_id
    if phase == _PHASE_IN:
        for entry in journal.entries:
            check_lock()
            require_managed_table(root / entry)
            _move_tree(root / entry, run_directory / "new" / entry, is_incoming=False)
        (work_directory / _PHASE_IN).rename(work_directory / _PHASE_OUT)
    for entry in journal.entries:
        check_lock()
        _move_tree(run_directory / "old" / entry, root / entry, is_incoming=True)
    (work_directory / _PHASE_OUT).delete()


def commit_tables(
    root: StoragePath, journal: Journal, check_lock: Callable[[], None], commit_delta: Callable[[], None] | None
) -> None:
    """Publish the staged tables. `commit_delta` commits to `journal.delta`; `check_lock` raises if the lock is lost."""
    run_directory = root / WORK_DIRECTORY / journal.run_id
    for entry in journal.entries + journal.expired:
        (run_directory / "old" / entry).parent.make_directory()
        (root / entry).parent.make_directory()
    (run_directory / _JOURNAL_DRAFT).write_text(json.dumps(asdict(journal)))
    check_lock()
    (run_directory / _JOURNAL_DRAFT).rename(root / WORK_DIRECTORY / _PHASE_OUT)
    try:
        if commit_delta:
            commit_delta()
        _roll_forward(root, journal, _PHASE_OUT, check_lock)
    finally:
        check_lock()
        recover_commit(root, check_lock)


def recover_commit(root: StoragePath, check_lock: Callable[[], None]) -> str | None:
    """Complete or roll back the pending commit, if any, and return a message saying which. Requires the lock."""
    work_directory = root / WORK_DIRECTORY
    phases = [name for name in work_directory.list_names() if name in _PHASES]
    if not phases:
        return None
    for stale_phase in phases[:-1]:  # left by an interrupted copy-and-delete rename
        (work_directory / stale_phase).delete()
    phase = phases[-1]
    journal = _read_journal(work_directory / phase)
    if phase != _PHASE_DONE:
        if not (journal.is_erasure or (journal.delta and has_committed_run(root / journal.delta, journal.run_id))):
            _roll_back(root, journal, phase, check_lock)
            return f"undid the interrupted publishing of run {journal.run_id}"
        _roll_forward(root, journal, phase, check_lock)
    run_directory = work_directory / journal.run_id
    _move_tree(run_directory / LATEST_POINTER, root / LATEST_POINTER, is_incoming=True)
    for entry in journal.expired:
        if not find_unmanaged_file(root / entry):  # one may have been added since the interruption
            _move_tree(root / entry, run_directory / "old" / entry, is_incoming=False)
    (work_directory / _PHASE_DONE).delete()
    return f"finished publishing run {journal.run_id}"
