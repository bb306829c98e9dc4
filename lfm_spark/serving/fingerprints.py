"""Detecting a change to a local table from file metadata alone."""

import os

from lfm_spark.storage.sources.delta import is_delta
from lfm_spark.storage.sources.listing import DELTA_LOG, list_files
from lfm_spark.storage.sources.read_errors import create_unreadable_path_error

Fingerprint = dict[str, tuple[int, ...]]


def compute_fingerprint(path: str) -> Fingerprint:
    """Return the inode, size and change times of each file of a file, directory or glob, or of a Delta table's log."""
    try:
        if is_delta(path):
            log_directory = os.path.join(path, DELTA_LOG)
            files = [os.path.join(log_directory, name) for name in os.listdir(log_directory)]
        else:
            files = list(list_files(path))
        statuses = {file: os.stat(file) for file in files}
    except OSError as error:
        raise create_unreadable_path_error(path, error) from None
    return {
        file: (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for file, status in statuses.items()
    }
