"""Run `lfm` commands in this process, and parse a benchmark's own command line."""

import contextlib
import io
import json
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from lfm_spark.cli.app import app


def build_set_options(settings: Iterable[str]) -> list[str]:
    """Return a `--set` option for each `KEY=VALUE` string."""
    return [argument for setting in settings for argument in ("--set", setting)]


def run_lfm(*arguments: object, settings: Iterable[str] = ()) -> str:
    """Run an `lfm` command and return its stdout and stderr."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = app([*map(str, arguments), *build_set_options(settings)], standalone_mode=False)
    if status:
        raise RuntimeError(output.getvalue())
    return output.getvalue()


def parse_stage_seconds(output: str) -> dict[str, float]:
    """Return the duration of each stage, from the last log line of a command's `output`."""
    summary = output[output.rindex("done in") :].splitlines()[0].partition(": ")[2]
    return {name: float(seconds) for name, seconds in (stage.rsplit(" ", 1) for stage in summary.split(", "))}


def collect_metrics(*arguments: object, settings: Iterable[str] = ()) -> dict[str, Any]:
    """Run `evaluate`, `compare` or `tune`, and return the metrics that it writes, by method."""
    with tempfile.TemporaryDirectory() as directory:
        run_lfm(*arguments, "--output", directory, settings=[*settings, "output.report=false"])
        return json.loads(next(Path(directory).rglob("metrics.json")).read_text())["metrics"]


def select_sections(sections: Mapping[str, Callable[..., None]]) -> list[Callable[..., None]]:
    """Return the `sections` that the command line names, or all of them if it names none."""
    names = sys.argv[1:] or list(sections)
    if unknown := [name for name in names if name not in sections]:
        sys.exit(f"unknown section {unknown[0]!r}: choose from {', '.join(sections)}")
    return [sections[name] for name in names]
