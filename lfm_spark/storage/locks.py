"""Leases and locks, on any file system whose listings are consistent.

A lease is a file that shows that a run is alive. It is stale when its process no longer exists on this host, or when
it has not been refreshed for `LEASE_SECONDS`. To acquire a lock, a run writes its lease and then lists the others. If
any is alive, it deletes its own and retries, so two runs can both back off but never both proceed.
"""

import contextlib
import hashlib
import logging
import os
import random
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from lfm_spark.errors import LFMError
from lfm_spark.storage.paths import StoragePath

log = logging.getLogger("lfm")

LEASE_SECONDS = 120.0


def _get_host_id() -> str:
    """Return an id of this process namespace. Containers may share a host name and not their processes."""
    identity = socket.gethostname()
    with contextlib.suppress(OSError):
        identity += os.readlink("/proc/self/ns/pid") + Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


def _is_running(pid: int) -> bool:
    import psutil

    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def list_leases(directory: StoragePath) -> list[StoragePath]:
    """Return the files in `directory` that are named `<run id>.<host id>.<process id>`."""
    files = directory.list_children()
    return [file for file in files if file.name.count(".") == 2 and file.name.split(".")[2].isdigit()]


def is_lease_alive(file: StoragePath, now: float) -> bool:
    """Return whether the lease is not stale at the time `now`, in seconds since the epoch."""
    _, host_id, pid = file.name.split(".")
    if host_id == _get_host_id() and not _is_running(int(pid)):
        return False
    try:
        return now - file.get_modified_time() <= LEASE_SECONDS
    except FileNotFoundError:  # released since the listing
        return False


@dataclass(frozen=True)
class Lease:
    """A run's lease file. `hold_lease` and `hold_lock` create it."""

    path: StoragePath

    def list_other_holders(self, directory: StoragePath) -> list[str]:
        """Return the run ids of the other live leases in `directory`, and delete the stale ones."""
        run_ids = []
        for file in list_leases(directory):
            if file == self.path:
                continue
            if is_lease_alive(file, now=self.path.get_modified_time()):
                run_ids.append(file.name.partition(".")[0])
            else:
                file.delete()
        return run_ids

    def check_held(self) -> None:
        """Raise `LFMError` if another run has deleted this lease as stale."""
        if not self.path.exists():
            raise LFMError("This run stalled and another took over its output directory. It published nothing.")


def _write_lease(lease: Lease) -> None:
    """Write the file, with retries: an exiting run may delete the empty directory at the same time."""
    for _ in range(10):
        with contextlib.suppress(FileNotFoundError, FileExistsError):
            return lease.path.write_text()
    lease.path.write_text()


def _refresh_lease(lease: Lease, released: threading.Event) -> None:
    while not released.wait(LEASE_SECONDS / 8):
        with contextlib.suppress(OSError):
            if lease.path.exists():
                lease.path.write_text()


@contextlib.contextmanager
def hold_lease(directory: StoragePath, run_id: str, acquire: Callable[[Lease], None] = _write_lease) -> Iterator[Lease]:
    """Create a run's lease in `directory` with `acquire`, and refresh it until the end of the block."""
    lease = Lease(directory / f"{run_id}.{_get_host_id()}.{os.getpid()}")
    released = threading.Event()
    heartbeat = threading.Thread(target=_refresh_lease, args=(lease, released), daemon=True)
    try:
        acquire(lease)
        heartbeat.start()
        yield lease
    finally:
        released.set()
        if heartbeat.is_alive():
            heartbeat.join()
        with contextlib.suppress(OSError):  # the next run deletes it as stale
            lease.path.delete()


def hold_lock(
    directory: StoragePath, run_id: str, timeout_seconds: float, operation: str
) -> contextlib.AbstractContextManager[Lease]:
    """Hold an exclusive lease. `operation` describes its holder in messages, such as "writing to <directory>"."""

    def acquire_lock(lease: Lease) -> None:
        start_time = time.monotonic()
        has_logged = False
        while True:
            _write_lease(lease)
            if not (holders := lease.list_other_holders(directory)):
                return
            lease.path.delete()
            elapsed_seconds = time.monotonic() - start_time
            if elapsed_seconds >= timeout_seconds:
                raise LFMError(
                    f"Run {holders[0]} is still {operation}. "
                    "Try again when it has finished, or raise output.wait_minutes."
                )
            if elapsed_seconds > 1 and not has_logged:
                log.info(f"waiting for run {holders[0]}, which is {operation}")
                has_logged = True
            time.sleep(random.uniform(0.25, 1) * min(0.05 + elapsed_seconds, 2))

    return hold_lease(directory, run_id, acquire_lock)
