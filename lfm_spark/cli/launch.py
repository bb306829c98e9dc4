"""Running one command on its engine, and turning its failures into plain messages."""

import importlib
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lfm_spark.cli import terminal
from lfm_spark.cli.engine_choice import create_local_context, find_spark_reason, format_requirement, start_spark
from lfm_spark.config.invocation import Invocation
from lfm_spark.config.schema import Settings
from lfm_spark.engines.embedded import EmbeddedEngine
from lfm_spark.errors import LFMError, SparkRequiredError, diagnose_storage_error
from lfm_spark.pipelines.context import CommandContext, ModelChangedError, create_context

log = logging.getLogger("lfm")

_MAX_ATTEMPTS = 3
# The module of `pipelines` and the function of each command. A command imports only its own.
_ENTRY_POINTS = {
    "demo": ("demo", "run_demo"),
    "run": ("train", "run_pipeline"),
    "train": ("train", "run_train"),
    "negatives": ("train", "run_negatives"),
    "recommend": ("refresh", "run_recommend"),
    "monitor": ("monitor", "run_monitor"),
    "predict": ("inference", "run_predict"),
    "similar": ("inference", "run_similar"),
    "explain": ("inference", "run_explain"),
    "audience": ("inference", "run_audience"),
    "export": ("inference", "run_export"),
    "erase": ("erasure.command", "run_erase"),
    "evaluate": ("evaluate", "run_evaluate"),
    "compare": ("evaluate", "run_compare"),
    "tune": ("evaluate", "run_tune"),
}


def _run_command(context: CommandContext, invocation: Invocation, start_time: float) -> None:
    """Run the command, and restart it if its model is replaced meanwhile, so that it never publishes stale tables."""
    module_name, function_name = _ENTRY_POINTS[invocation.command]
    stage_seconds = {"start": time.monotonic() - start_time}
    module = importlib.import_module(f"lfm_spark.pipelines.{module_name}")
    run_attempt = getattr(module, function_name)
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        context.stage_seconds = stage_seconds
        try:
            with context.exit_stack:
                run_attempt(context)
            break
        except ModelChangedError:
            if attempt == _MAX_ATTEMPTS:
                raise
        log.info("a new model, new rules or an erasure were published meanwhile; starting again with them")
        context = create_context(context.engine, invocation, context.given_settings)
    stages = ", ".join(f"{name} {seconds:.1f}" for name, seconds in stage_seconds.items())
    log.info(f"done in {time.monotonic() - start_time:.1f} s: {stages}")


def _diagnose_error(error: Exception, is_on_spark: bool) -> LFMError | None:
    if is_on_spark:
        from lfm_spark.engines.spark.failures import diagnose_spark_error

        return diagnose_spark_error(error)
    if isinstance(error, MemoryError):
        return LFMError("This machine ran out of memory. Nothing was published. Run again with --set engine=spark.")
    return diagnose_storage_error(str(error))


@contextmanager
def _translate_errors(verbose: bool, is_on_spark: bool) -> Iterator[None]:
    """Replace an error that has a known cause by an LFMError, unless `verbose` asks for the stack trace."""
    try:
        yield
    except LFMError:
        raise
    except Exception as error:
        if not verbose and (diagnosis := _diagnose_error(error, is_on_spark)):
            raise diagnosis from None
        raise


def launch_command(invocation: Invocation, settings: Settings, unused_keys: Sequence[str], verbose: bool) -> None:
    """Choose the engine, and run the command to its end. `unused_keys` are logged first."""
    start_time = time.monotonic()
    with terminal.attach_log_handler(log), _translate_errors(verbose, is_on_spark=False):
        if unused_keys:
            log.warning(f"not used by this run: {', '.join(unused_keys)}")
        local_engine = EmbeddedEngine()
        context = create_local_context(invocation, settings, local_engine)
        local_settings = context.settings if context else settings
        reason = find_spark_reason(invocation, local_settings, local_engine)
        if context and not reason:
            is_explicit = settings.engine == "embedded"
            cause = "engine=embedded" if is_explicit else "the files are local and fit in memory"
            log.info(f"engine: embedded, because {cause}")
            try:
                _run_command(context, invocation, start_time)
                return
            except SparkRequiredError as error:  # only the loaded rows show how many users there are to hold in memory
                if is_explicit:
                    raise
                reason = format_requirement(error.operation)
        assert reason
        engine = start_spark(invocation, local_settings, reason, verbose)
        with _translate_errors(verbose, is_on_spark=True):
            _run_command(create_context(engine, invocation, settings), invocation, start_time)
