"""The commands and their options. Settings are checked before anything heavy is imported."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from lfm_spark.config.invocation import Invocation
from lfm_spark.config.loading import (
    apply_sample_settings,
    load_settings,
    override_settings,
    parse_assignment,
    parse_run_date,
    parse_sweep,
)
from lfm_spark.config.scopes import find_unused_settings
from lfm_spark.errors import InputError, LFMError
from lfm_spark.storage.run_dates import get_max_run_date

app = typer.Typer(
    help="Latent factor recommendations, on one machine or on Spark: interactions in, top-N tables out.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_INPUT = Option(
    "--input", help="Parquet, CSV, JSON Lines or Delta path, glob, or db.table. Repeatable.", show_default=False
)
_OUTPUT = Option(help="Directory to publish in.", show_default=False)
_MODEL = Option(help="A model directory, or a directory of dated models.", show_default=False)
InputOption = Annotated[list[str], _INPUT]
OptionalInputOption = Annotated[list[str] | None, _INPUT]
OutputOption = Annotated[str, _OUTPUT]
OptionalOutputOption = Annotated[str | None, _OUTPUT]
ModelOption = Annotated[str, _MODEL]
OptionalModelOption = Annotated[str | None, _MODEL]
ConfigOption = Annotated[Path | None, Option("--config", help="TOML file of settings.")]
SetOption = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting. Repeatable.")]
RunDateOption = Annotated[
    str | None, Option(metavar="YYYY-MM-DD", help="Read rows up to this date, and write its partition.")
]
VerboseOption = Annotated[bool, Option("--verbose", help="Show Spark's own log, and stack traces.")]
TestOption = Annotated[str | None, Option(help="A test table, in place of a split of the input.")]
RecommendationsOption = Annotated[str | None, Option(help="Any system's lists, to score against --test.")]


def _check_arguments(invocation: Invocation) -> None:
    """Raise InputError for a combination of options that the command cannot run with."""
    command = invocation.command
    if invocation.run_date and invocation.run_date > get_max_run_date():
        raise InputError(f"--run-date {invocation.run_date} is in the future. Give the last day to read rows of.")
    if command == "train" and bool(invocation.input) == bool(invocation.samples):
        raise InputError("Give either --input or --samples.")
    if command == "evaluate" and not invocation.input and (invocation.model or not invocation.recommendations):
        raise InputError("Give --input, or --recommendations and --test.")
    if command in ("evaluate", "compare") and (invocation.model or invocation.recommendations) and not invocation.test:
        raise InputError("Stored lists and models have seen any split of the input. Give a --test table.")


def _build_invocation(command: str, assignments: list[str], options: dict[str, Any]) -> Invocation:
    options = {name: value for name, value in options.items() if value is not None}
    options["run_date"] = parse_run_date(options.get("run_date"))
    return Invocation(command=command, command_line_keys=[parse_assignment(text)[0] for text in assignments], **options)


@contextmanager
def _exit_on_error(command: str) -> Iterator[None]:
    """Print an LFMError, and exit with its status."""
    try:
        yield
    except LFMError as error:
        print(f"lfm {command}: {error}", file=sys.stderr)
        raise typer.Exit(error.exit_status) from None


def _execute_command(
    command: str, config: Path | None, assignments: list[str] | None, verbose: bool, **options: Any
) -> None:
    with _exit_on_error(command):
        settings = load_settings(config, assignments or [])
        invocation = _build_invocation(command, assignments or [], options)
        _check_arguments(invocation)
        unused_keys = find_unused_settings(settings, invocation)
        settings = override_settings(settings, dict.fromkeys(unused_keys))
        if command == "negatives" or invocation.samples:
            settings = apply_sample_settings(settings, is_drawn=bool(invocation.samples))
        if invocation.sweep:
            parse_sweep(invocation.sweep, settings)
        from lfm_spark.cli.launch import launch_command

        launch_command(invocation, settings, unused_keys, verbose)


@app.command("demo")
def invoke_demo(
    output: OutputOption = "lfm-demo",
    config: ConfigOption = None,
    assignments: SetOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Generate a bookshop, run the whole pipeline on it, and print some lists."""
    _execute_command("demo", **locals())


@app.command("run")
def invoke_run(
    input: InputOption,
    output: OutputOption,
    run_date: RunDateOption = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Load, train, rank and publish: OUTPUT/recommendations and OUTPUT/model."""
    _execute_command("run", **locals())


@app.command("negatives")
def invoke_negatives(
    input: InputOption,
    output: OutputOption,
    run_date: RunDateOption = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Draw balanced, popularity-weighted negatives: OUTPUT/samples."""
    _execute_command("negatives", **locals())


@app.command("train")
def invoke_train(
    output: OutputOption,
    input: OptionalInputOption = None,
    samples: Annotated[str | None, Option(help="A table from `lfm negatives`, in place of --input.")] = None,
    run_date: RunDateOption = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Train a model: OUTPUT/model."""
    _execute_command("train", **locals())


@app.command("recommend")
def invoke_recommend(
    model: ModelOption,
    input: InputOption,
    output: OutputOption,
    run_date: RunDateOption = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Rank for each user's complete history, folding in changes: OUTPUT/recommendations."""
    _execute_command("recommend", **locals())


@app.command("monitor")
def invoke_monitor(
    input: InputOption,
    output: OutputOption,
    model: Annotated[str | None, Option(help="The model whose settings apply.", show_default="OUTPUT/model")] = None,
    run_date: Annotated[str | None, Option(metavar="YYYY-MM-DD", help="Read rows up to this date.")] = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Score every date's published lists on the rows that came after: OUTPUT/monitor."""
    model = model or f"{output.rstrip('/')}/model"
    _execute_command("monitor", **locals())


@app.command("predict")
def invoke_predict(
    model: ModelOption,
    input: InputOption,
    output: OutputOption,
    run_date: RunDateOption = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Score the input's rows: OUTPUT/predictions."""
    _execute_command("predict", **locals())


@app.command("similar")
def invoke_similar(
    model: ModelOption,
    output: OutputOption,
    input: OptionalInputOption = None,
    run_date: RunDateOption = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Find each item's nearest items, or those that co-occur with it: OUTPUT/similar_items."""
    _execute_command("similar", **locals())


@app.command("audience")
def invoke_audience(
    model: ModelOption,
    items: Annotated[str, Option(help="A table of the items to find users for.", show_default=False)],
    output: OutputOption,
    input: OptionalInputOption = None,
    run_date: RunDateOption = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Find the users most likely to interact with each given item: OUTPUT/audiences."""
    _execute_command("audience", **locals())


@app.command("export")
def invoke_export(
    model: ModelOption,
    output: OutputOption,
    input: OptionalInputOption = None,
    run_date: RunDateOption = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Write vectors for an inner-product index: OUTPUT/user_vectors and OUTPUT/item_vectors."""
    _execute_command("export", **locals())


@app.command("explain")
def invoke_explain(
    model: ModelOption,
    input: InputOption,
    output: OutputOption,
    run_date: RunDateOption = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Give the reasons behind each recommendation: OUTPUT/explanations."""
    _execute_command("explain", **locals())


@app.command("serve")
def invoke_serve(
    model: ModelOption,
    host: Annotated[str, Option(help="Any but loopback needs a bearer token in LFM_SERVE_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65_535, help="0 selects a free one.")] = 8000,
    workers: Annotated[int, Option(min=1, help="Processes that rank. Each holds the model in memory.")] = 2,
    reload_seconds: Annotated[float, Option(min=0.1, help="The interval between checks for a new model.")] = 2,
    assignments: SetOption = None,
) -> None:
    """Answer HTTP requests for recommendations and similar items, and reload each new model."""
    from lfm_spark.cli.serve import launch_server

    with _exit_on_error("serve"):
        options = {"model": model, "host": host, "port": port, "workers": workers, "reload_seconds": reload_seconds}
        launch_server(assignments or [], **options)


@app.command("erase")
def invoke_erase(
    users: Annotated[str, Option(help="A table of the ids of the users to erase.", show_default=False)],
    output: Annotated[str, Option(help="The output directory to erase them from.", show_default=False)],
    config: ConfigOption = None,
    assignments: SetOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Remove users from everything stored in OUTPUT, and keep their earlier rows out of later runs."""
    _execute_command("erase", **locals())


@app.command("evaluate")
def invoke_evaluate(
    input: OptionalInputOption = None,
    test: TestOption = None,
    model: OptionalModelOption = None,
    recommendations: RecommendationsOption = None,
    output: OptionalOutputOption = None,
    run_date: RunDateOption = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Measure a fit, a stored model or any system's lists: OUTPUT/metrics.json."""
    _execute_command("evaluate", **locals())


@app.command("compare")
def invoke_compare(
    input: InputOption,
    test: TestOption = None,
    recommendations: RecommendationsOption = None,
    output: OptionalOutputOption = None,
    run_date: RunDateOption = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Measure LFM beside best sellers, buy-again, UserCF, ItemCF and MLlib's ALS: OUTPUT/metrics.json."""
    _execute_command("compare", **locals())


@app.command("tune")
def invoke_tune(
    input: InputOption,
    output: OptionalOutputOption = None,
    sweep: Annotated[
        str | None, Option(metavar="KEY=A,B,C", help="Try these values of one setting, not a search.")
    ] = None,
    run_date: RunDateOption = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Search for better settings on a validation split: OUTPUT/tuned.toml."""
    _execute_command("tune", **locals())
