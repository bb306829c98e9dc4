"""What a command shows: log lines, and a progress bar on a terminal."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress


class _ProgressHandler(logging.Handler):
    """Shows the records that have `progress=(completed, total)` as one bar, and prints the others."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console
        self._bar: Progress | None = None

    def emit(self, record: logging.LogRecord) -> None:
        from rich.progress import BarColumn, Progress, TextColumn
        from rich.text import Text

        if not (progress := getattr(record, "progress", None)):
            self.close()
            style = "yellow" if record.levelno > logging.INFO else ""
            self._console.print(Text(record.getMessage(), style), soft_wrap=True)
            return
        if not self._bar:
            columns = (BarColumn(20), TextColumn("{task.description}"))
            self._bar = Progress(*columns, console=self._console, auto_refresh=False)
            self._bar.add_task("")
            self._bar.start()
        completed, total = progress
        task_id = self._bar.task_ids[0]
        self._bar.update(task_id, completed=completed, total=total, description=record.getMessage(), refresh=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


def _create_handler() -> logging.Handler:
    if sys.stderr.isatty():
        from rich.console import Console

        return _ProgressHandler(Console(stderr=True))
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    return handler


@contextmanager
def attach_log_handler(logger: logging.Logger) -> Iterator[None]:
    """Show the records of `logger`, from level INFO, on standard error during the block."""
    handler = _create_handler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()
