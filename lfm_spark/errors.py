"""Errors that the user can correct. Each message names the cause and the remedy."""

import re


class LFMError(Exception):
    """A run that failed for a known reason."""

    exit_status = 1


class InputError(LFMError, ValueError):
    """Bad settings or bad input. Nothing was published or deleted."""

    exit_status = 2


class UnknownItemError(InputError):
    """A request for the neighbors of a valid id that the model does not know."""


class GateError(LFMError):
    """The quality gate refused to publish. Running again on the same input will not help."""

    exit_status = 3


class DivergedError(LFMError):
    """The training loss diverged."""


class SparkRequiredError(InputError):
    """The embedded engine was asked for an operation that only Spark supports."""

    def __init__(self, operation: str) -> None:
        super().__init__(f"{operation} needs Spark, and this run is on the embedded engine. Set engine=spark.")
        self.operation = operation


def diagnose_storage_error(text: str) -> LFMError | None:
    """Return an error for a full disk or denied access, if the system or Hadoop error `text` reports one."""
    if "No space left on device" in text or "DSQuotaExceededException" in text:
        return LFMError("The disk is full. The published tables are unchanged. Free disk space and run again.")
    causes = "Permission denied|Read-only file system|Mkdirs failed to create|AccessDenied"
    if match := re.search(rf"({causes}|Could not (?:create|delete|rename))[^\n]*", text):
        return InputError(f"Cannot read or write a path ({match[0].rstrip(')')}). Check the permissions.")
    return None
