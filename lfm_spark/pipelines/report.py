"""The last step of a command: writing `report.html`."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from lfm_spark.errors import LFMError
from lfm_spark.reporting.html import REPORT_FILE_NAME, ReportContent, render_report
from lfm_spark.storage.output import OutputTransaction

if TYPE_CHECKING:
    from lfm_spark.pipelines.context import CommandContext

log = logging.getLogger("lfm")


def summarize_error(error: Exception) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0]


def write_report(
    context: CommandContext, output: OutputTransaction, command: str, build_content: Callable[[], ReportContent]
) -> None:
    """Write the report, or else remove the stale one. This runs after publishing, so an error is only logged."""
    try:
        if not context.settings.output.report:
            output.remove_document(REPORT_FILE_NAME)
            return
        with context.time_stage("report"):
            heading = f"lfm {command}" + (f", {context.run_date}" if context.run_date else "")
            allows_repeats = not context.settings.recommend.exclude_seen
            page = render_report(build_content(), heading, output.run_id, allows_repeats, context.stage_seconds)
            path = output.get_document_path(REPORT_FILE_NAME)
            output.write_document(path, page)
        log.info(f"wrote {path}")
    except Exception as error:
        log.warning(f"no report: {summarize_error(error)}")
        with contextlib.suppress(OSError, LFMError):
            output.remove_document(REPORT_FILE_NAME)
