"""A run's transaction on an output directory: staging, publishing, retention and cleanup.

Besides the commit's journal, the directory's `_work` holds:

    <run id>/               a run's staged tables, and the old tables that it has moved out
    leases/                 a file for each live run, which protects its staged tables
    locks/                  the publishing lock, held only to check, recover and commit
    training/               the training lock, held for the whole of a run that trains
    checkpoints/lfm-spark/  the checkpoints of the run that trains
"""

from __future__ import annotations

import contextlib
import logging
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, date, datetime
from functools import partial
from typing import TypeVar

from lfm_spark.errors import InputError
from lfm_spark.storage.commit import WORK_DIRECTORY, Journal, commit_tables, has_pending_commit, recover_commit
from lfm_spark.storage.delta import DELTA_MARKER, DeltaCommit, DeltaWriter, is_managed_delta_table, read_delta_metadata
from lfm_spark.storage.delta_log import archive_runs
from lfm_spark.storage.latest_pointer import check_latest_pointer, stage_latest_pointer
from lfm_spark.storage.locks import Lease, hold_lease, hold_lock, is_lease_alive, list_leases
from lfm_spark.storage.markers import (
    RUN_ID_PATTERN,
    TableMetadata,
    find_unmanaged_file,
    has_signature,
    list_data_files,
    read_metadata_markers,
    read_run_id,
    reject_symlink,
    require_managed_table,
    write_metadata_markers,
)
from lfm_spark.storage.paths import StoragePath
from lfm_spark.storage.permissions import (
    create_private_directory,
    get_all_permissions,
    inherit_permissions,
    list_tree,
    restrict_new_files,
    restrict_permissions,
)
from lfm_spark.storage.retention import REPORTS_DIRECTORY, plan_retention
from lfm_spark.storage.run_dates import (
    RUN_DATE_PATTERN,
    find_latest_table,
    format_partition_name,
    get_max_run_date,
    is_dated,
    list_partition_dates,
)
from lfm_spark.storage.targets import DeltaTarget, ParquetTarget

log = logging.getLogger("lfm")
T = TypeVar("T")

REFRESH_STATE = "_refresh"  # holds only the latest refresh, so it is undated in any output
ERASURES = "_erasures"  # the hashes of the erased users, which are undated too
_MIN_COMMIT_TIMEOUT = 60.0  # seconds; a finished run waits at least this long for another run's commit


def generate_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(4)}"


def create_write_error(path: StoragePath, reason: object) -> InputError:
    return InputError(f"Cannot write to {path} ({reason}): check the path and its permissions.")


@contextlib.contextmanager
def _translate_write_errors(path: StoragePath, error_type: type[OSError] = PermissionError) -> Iterator[None]:
    try:
        yield
    except error_type as error:
        raise create_write_error(path, error.strerror or error) from None


class OutputTransaction:
    """A context manager that stages and publishes the tables in `names`.

    Runs with `trains` exclude each other; any other run may be concurrent with them. `wait_seconds` is the timeout of
    each lock. With a `delta_writer`, the first of `names` is staged as Parquet and published as a Delta table.
    `check_precondition` runs whenever the publishing lock is acquired, and may raise. Retention skips `input_paths`.
    """

    def __init__(
        self,
        root: StoragePath,
        names: Sequence[str] = (),
        run_date: date | None = None,
        wait_seconds: float = 3600,
        trains: bool = False,
        delta_writer: DeltaWriter | None = None,
        check_precondition: Callable[[OutputTransaction], None] | None = None,
        input_paths: Sequence[StoragePath] = (),
    ) -> None:
        self.root = root
        self.table_names = list(names)
        self.run_date = run_date
        self.run_id = generate_run_id()
        self.wait_seconds = wait_seconds
        self.trains = trains
        self.delta_writer = delta_writer
        self._check_precondition = check_precondition
        self._input_paths = input_paths
        self._work_directory = root / WORK_DIRECTORY
        self.staging_directory = self._work_directory / self.run_id
        self.checkpoints = self._work_directory / "checkpoints" / "lfm-spark"
        self._delta_name = self.table_names[0] if delta_writer else None
        self._targets: dict[str, ParquetTarget | DeltaTarget] = {name: ParquetTarget(root / name) for name in names}
        if delta_writer:
            self._targets[names[0]] = DeltaTarget(root / names[0], delta_writer)
        self._exit_stack = contextlib.ExitStack()
        self._max_mode = 0o777  # the mode that the umask allows
        self._is_committing = False

    def __enter__(self) -> OutputTransaction:
        if self.run_date and self.run_date > get_max_run_date():
            raise InputError(f"The run date {self.run_date} is in the future. Check --run-date, and the clock.")
        with _translate_write_errors(self.root, OSError), contextlib.ExitStack() as exit_stack:
            if self.root.exists() and not self.root.is_directory():
                raise InputError(f"The output {self.root} is a file. Give a directory.")
            reject_symlink(self._work_directory)
            if self.trains:
                exit_stack.enter_context(
                    hold_lock(
                        self._work_directory / "training", self.run_id, self.wait_seconds, f"training {self.root}"
                    )
                )
            self._lease = exit_stack.enter_context(hold_lease(self._work_directory / "leases", self.run_id))
            exit_stack.callback(self._delete_staging_directory)
            with self._lock_and_recover(self.wait_seconds):
                self._delete_stale_runs()
                self._check_targets()
                self._create_work_directories()
                self._archive_delta_runs()  # of a run that was killed, or of an earlier release
            self._exit_stack = exit_stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    @contextlib.contextmanager
    def _lock_and_recover(self, timeout_seconds: float) -> Iterator[Lease]:
        """Hold the publishing lock, and recover any interrupted commit before the block runs."""
        with hold_lock(self._work_directory / "locks", self.run_id, timeout_seconds, f"writing to {self.root}") as lock:
            if message := recover_commit(self.root, lock.check_held):
                log.warning(message)
            if self._check_precondition:
                self._check_precondition(self)
            yield lock

    @contextlib.contextmanager
    def hold_publishing_lock(self) -> Iterator[Lease]:
        """Exclude the commits of other runs until the end of the block."""
        with (
            _translate_write_errors(self.root),
            self._lock_and_recover(max(self.wait_seconds, _MIN_COMMIT_TIMEOUT)) as lock,
        ):
            self._lease.check_held()
            yield lock

    def commit_journal(self, journal: Journal, lock: Lease, commit_delta: Callable[[], None] | None = None) -> None:
        """Call `commit_tables` under the publishing `lock`. If that is interrupted, the staging directory is kept."""
        self._is_committing = True
        commit_tables(self.root, journal, lock.check_held, commit_delta)
        self._is_committing = False

    def list_other_runs(self, lock_name: str = "leases") -> list[str]:
        """Return the ids of the other live runs, or with the `lock_name` "training" of the one that trains."""
        return self._lease.list_other_holders(self._work_directory / lock_name)

    def _delete_staging_directory(self) -> None:
        with contextlib.suppress(OSError):  # the next run cleans up
            if not (self._is_committing and has_pending_commit(self.root)):  # recovery needs the old tables in it
                self.staging_directory.delete()
            self.checkpoints.delete_if_empty()

    def _delete_stale_runs(self) -> None:
        run_ids = set(filter(RUN_ID_PATTERN.fullmatch, self._work_directory.list_names()))
        for name in ("leases", "training"):
            run_ids -= set(self.list_other_runs(name))
        for run_id in run_ids:
            directory = self._work_directory / run_id
            try:
                directory.delete()
            except PermissionError:
                log.warning(f"{directory} is left from a dead run, and this user may not delete it")

    def _create_work_directories(self) -> None:
        """Create the staging and checkpoint directories, accessible only to readers of the published tables."""
        self.staging_directory.make_directory()
        if permissions := self.staging_directory.get_permissions():
            self._max_mode = permissions.mode & 0o777
            protected_paths = [self.root / name for name in self.table_names]
            for name in self.table_names:
                protected_paths += [path for table in self._find_predecessors(name) for path in list_tree(table)]
            create_private_directory(self.staging_directory, protected_paths)
            if self.trains:
                create_private_directory(self.checkpoints, protected_paths)

    def _get_table_date(self, name: str) -> date | None:
        return None if name in (REFRESH_STATE, ERASURES) else self.run_date

    def _get_relative_path(self, name: str) -> str:
        run_date = self._get_table_date(name)
        return f"{name}/{format_partition_name(run_date)}" if run_date else name

    def _find_predecessors(self, name: str) -> list[StoragePath]:
        """Return the directory that this run replaces, or else the newest partition: a list of at most one path.

        The state of a refresh and the erasures are read with the model, so it is their predecessor.
        """
        if name in (REFRESH_STATE, ERASURES):
            return self._find_predecessors("model") or self._find_predecessors("recommendations")
        if is_dated(self.root / name) == bool(self.run_date) and self.get_published_path(name).exists():
            return [self.get_published_path(name)]
        table = self.root / name
        return [table / format_partition_name(run_date) for run_date in list_partition_dates(table)[-1:]]

    def _check_targets(self) -> None:
        for name in self.table_names:
            table = self.root / name
            reject_symlink(table)
            for directory in (table, self.get_published_path(name)):
                if directory.is_read_only():
                    raise create_write_error(directory, "it is read-only")
            self._targets[name].check_replaceable(self._get_table_date(name))
        if self.run_date and self.table_names:
            check_latest_pointer(self.root)

    def get_staging_path(self, name: str) -> StoragePath:
        return self.staging_directory / "new" / self._get_relative_path(name)

    def get_published_path(self, name: str) -> StoragePath:
        return self.root / self._get_relative_path(name)

    def read_table_metadata(self, name: str, any_date: bool = False) -> TableMetadata:
        """Return the metadata of the newest published table up to the run date, or of any date. Empty if none."""
        table = self.root / name
        up_to = None if any_date else self.run_date
        if is_managed_delta_table(table):
            return read_delta_metadata(table, up_to, self.delta_writer)
        return read_published(table, up_to, lambda directory: read_metadata_markers(directory) if directory else {})

    def write_table_metadata(self, name: str, metadata: Mapping[str, int | str]) -> None:
        """Add `metadata` to a staged table."""
        write_metadata_markers(self.get_staging_path(name), metadata)

    def restrict_staged_table(self, name: str) -> None:
        """Limit the permissions of a staged table to those of its predecessor."""
        inherit_permissions(self.get_staging_path(name), self._find_predecessors(name), self._max_mode)
        if name in (REFRESH_STATE, ERASURES):  # a dated model may be restricted above its partitions
            restrict_permissions(self.get_staging_path(name), get_all_permissions([self.root / "model"]))

    def restrict_new_files(self, table: StoragePath) -> contextlib.AbstractContextManager[None]:
        """Limit the permissions of what the block adds to a Delta table to those of its existing files."""
        return restrict_new_files(table, self._max_mode)

    def publish(self, keep_runs: int | None = None, check_before_commit: Callable[[], None] | None = None) -> None:
        """Commit the staged tables and retain `keep_runs` dates. `check_before_commit` runs first, under the lock."""
        with self.hold_publishing_lock() as lock:
            self._check_targets()
            if check_before_commit:
                check_before_commit()
            dates = {
                name: target.list_dates_including(self._get_table_date(name)) for name, target in self._targets.items()
            }
            expired = {name: self._list_expired_dates(name, dates[name], keep_runs) for name in self.table_names}
            parquet_names = [name for name in self.table_names if name != self._delta_name]
            for name in parquet_names:
                self.restrict_staged_table(name)
            if self.run_date:
                stage_latest_pointer(self.root, dates, self.staging_directory)
            expired_paths = [f"{name}/{format_partition_name(old)}" for name in parquet_names for old in expired[name]]
            is_latest_model = "model" in dates and max(dates["model"], default=None) == self.run_date
            state = self.root / REFRESH_STATE
            if is_latest_model and state.exists() and not find_unmanaged_file(state):
                expired_paths.append(REFRESH_STATE)
            retention = plan_retention(self.root, dates, self.run_date, self.run_id, keep_runs, self._input_paths)
            if retention:
                expired_paths += retention.list_expired_paths()
            journal = Journal(
                self.run_id,
                entries=[self._get_relative_path(name) for name in parquet_names],
                expired=expired_paths,
                delta=self._delta_name,
            )
            commit_delta = None
            if delta_name := self._delta_name:
                commit_delta = partial(self._commit_delta_table, delta_name, dates[delta_name], expired[delta_name])
            self.commit_journal(journal, lock, commit_delta)
            with contextlib.suppress(OSError):  # the run is published, and the next one archives its record
                self._archive_delta_runs()
            if retention:
                retention.finish_expiry(self.delta_writer, self._max_mode)

    def _list_expired_dates(self, name: str, dates: list[date], keep_runs: int | None) -> list[date]:
        old_dates = dates[:-keep_runs] if keep_runs else []
        return [old for old in old_dates if old != self.run_date and self._targets[name].can_expire(old)]

    def list_retained_dates(self, name: str, keep_runs: int | None) -> list[date]:
        """Return the other run dates that table `name` still has once this run is published, ascending."""
        dates = self._targets[name].list_dates_including(self._get_table_date(name))
        return sorted(set(dates) - {self.run_date, *self._list_expired_dates(name, dates, keep_runs)})

    def _archive_delta_runs(self) -> None:
        if self._delta_name and is_managed_delta_table(table := self.root / self._delta_name):
            with self.restrict_new_files(table):
                archive_runs(table)

    def _commit_delta_table(self, name: str, dates: list[date], expired_dates: list[date]) -> None:
        assert self.delta_writer
        staged = self.get_staging_path(name)
        table = self.root / name
        commit = DeltaCommit(
            files=list_data_files(staged),
            run_id=self.run_id,
            run_date=self.run_date,
            newest_date=max(dates, default=None),
            expired_dates=expired_dates,
            table_metadata=read_metadata_markers(staged),
        )
        (table / DELTA_MARKER).write_text()
        with self.restrict_new_files(table):
            self.delta_writer.commit_files(table, commit)

    def clear_checkpoints(self) -> None:
        """Delete lfm-spark's checkpoints, including those that release 0.1 wrote directly in `_work/checkpoints`."""
        self.checkpoints.delete()
        for fit_directory in self.checkpoints.parent.list_children():
            epochs = [epoch for epoch in fit_directory.list_children() if read_run_id(epoch / "users") == "checkpoint"]
            for epoch in epochs:
                epoch.delete()
            if epochs:
                fit_directory.delete_if_empty()

    def _locate_document(self, name: str) -> StoragePath:
        return self.root / self._get_relative_path(REPORTS_DIRECTORY) / name if self.run_date else self.root / name

    def get_document_path(self, name: str) -> StoragePath:
        """Return the path of a document, such as a report. Raise `InputError` if an unmanaged file is there."""
        file = self._locate_document(name)
        reject_symlink(file)
        if file.exists() and not has_signature(file):
            raise InputError(
                f"{file} was not written by lfm-spark, and this run would replace it. "
                "Move it away, or choose another output directory."
            )
        return file

    def write_document(self, file: StoragePath, text: str) -> None:
        """Write a file atomically, with no more permissions than the one it replaces or the previous date's."""
        with self.hold_publishing_lock(), _translate_write_errors(file.parent):
            is_in_partition = self.run_date and file.parent == self.get_published_path(REPORTS_DIRECTORY)
            old_directories = self._find_predecessors(REPORTS_DIRECTORY) if is_in_partition else [file.parent]
            draft = self.staging_directory / file.name
            draft.write_text()
            restrict_permissions(draft, get_all_permissions(directory / file.name for directory in old_directories))
            draft.write_text(text)
            if not file.parent.exists():
                file.parent.make_directory()
                restrict_permissions(file.parent, get_all_permissions(old_directories))
            draft.rename(file)

    def remove_document(self, name: str) -> None:
        """Delete the document that this run would have replaced, if lfm-spark wrote it."""
        file = self._locate_document(name)
        if file.exists() and has_signature(file):
            with _translate_write_errors(file.parent):
                file.delete()


def _list_enclosing_outputs(table: StoragePath) -> list[StoragePath]:
    """Return the output directories whose commits may move `table`."""
    table = table.resolve_links()
    return [table.parent, table.parent.parent] if RUN_DATE_PATTERN.fullmatch(table.name) else [table.parent]


def get_enclosing_output(table: StoragePath) -> StoragePath:
    """Return the output directory of a table or of one of its dates."""
    return _list_enclosing_outputs(table)[-1]


def read_erasure_id(root: StoragePath) -> str | None:
    """Return the run id of the last erasure in the output directory `root`, if this user may see one."""
    with contextlib.suppress(PermissionError):
        return read_run_id(root / ERASURES)
    return None


def recover_enclosing_output(table: StoragePath, wait_seconds: float = 3600) -> None:
    """Wait for a commit in the output directory of `table`, or recover an interrupted one. Call it before reading.

    Only recovery needs write access.
    """
    deadline = time.monotonic() + wait_seconds
    for root in _list_enclosing_outputs(table):
        while has_pending_commit(root):
            leases = list_leases(root / WORK_DIRECTORY / "locks")
            holders = [file for file in leases if is_lease_alive(file, time.time())]
            if holders and time.monotonic() < deadline:
                time.sleep(0.1)
            elif has_pending_commit(root):
                with OutputTransaction(root, wait_seconds=max(deadline - time.monotonic(), 0)):
                    pass


def read_published(table: StoragePath, up_to: date | None, read: Callable[[StoragePath | None], T]) -> T:
    """Call `read` with the table's newest directory up to the date `up_to`, or None. Retry if a commit intervened.

    `read` must not defer any reading. A discarded result is released, if it is a context manager.
    """

    def read_state() -> tuple[StoragePath | None, object]:
        directory = find_latest_table(table, up_to)
        if not directory:
            return None, None
        erasure_id = read_erasure_id(get_enclosing_output(table))  # an erasure changes files, and keeps the run id
        return directory, (read_run_id(directory), (directory / "_SUCCESS").exists(), erasure_id)

    def is_unchanged(state: object) -> bool:
        recover_enclosing_output(table)
        return read_state() == state

    recover_enclosing_output(table)
    while True:
        state = read_state()
        try:
            result = read(state[0])
        except Exception:
            if is_unchanged(state):
                raise
            continue
        if is_unchanged(state):
            return result
        if isinstance(result, contextlib.AbstractContextManager):
            result.__exit__(None, None, None)


def replace_table(target: StoragePath, write: Callable[[StoragePath, str], None]) -> None:
    """Replace a managed table with the one that `write(directory, run_id)` completes. Leave no work directory."""
    target = target.resolve_links()
    read_published(target, None, lambda _: require_managed_table(target))
    work_directory = target.parent / WORK_DIRECTORY
    try:
        with OutputTransaction(target.parent, [target.name]) as output:
            write(output.get_staging_path(target.name), output.run_id)
            output.publish()
    finally:
        for directory in (work_directory / "locks", work_directory / "leases", work_directory):
            directory.delete_if_empty()
