"""The `lfm` command line: arguments in, results out."""

import gc
import sys


def main(command: str | None = None) -> None:
    """Run `lfm`. The scripts in jobs/ fix the `command`."""
    if command is None:
        _run_standalone()
    else:
        _run_job(command, sys.argv[1:])


def _run_standalone() -> None:
    """Run with fewer garbage collections, which would otherwise take a third of a short command."""
    gc.set_threshold(100_000)
    from lfm_spark.cli.app import app

    try:
        app(prog_name="lfm")
    finally:
        gc.freeze()


def _run_job(command: str, arguments: list[str]) -> None:
    """Return on success, since Glue and Databricks count any `SystemExit` as a failure."""
    from typer.main import get_group

    from lfm_spark.cli.app import app
    from lfm_spark.cli.platforms import remove_glue_arguments

    commands = get_group(app).commands.values()
    known_options = {
        "--help",
        *(name for registered in commands for option in registered.params for name in option.opts),
    }
    try:
        app([command, *remove_glue_arguments(arguments, known_options)], prog_name="lfm")
    except SystemExit as system_exit:
        if system_exit.code:
            raise
