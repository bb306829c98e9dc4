"""`lfm demo`: the whole pipeline on a generated bookshop, and then a backtest of it."""

import logging
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path

import pyarrow.parquet as pq

from lfm_spark.config.invocation import Invocation
from lfm_spark.config.loading import build_settings, get_explicit_settings, override_settings
from lfm_spark.engines.embedded import EmbeddedEngine
from lfm_spark.pipelines.bookshop import generate_bookshop
from lfm_spark.pipelines.context import CommandContext, create_context
from lfm_spark.pipelines.evaluate import run_experiment
from lfm_spark.pipelines.train import run_pipeline
from lfm_spark.reporting.overview import Overview
from lfm_spark.reporting.summaries import sample_users

_REPLAYED_WEEK_COUNT = 4


def _replay_weeks(context: CommandContext, directory: Path, last_date: date) -> Overview:
    """Publish weekly runs up to `last_date` in `directory`, and return the overview of the last."""
    settings = build_settings({"output.report": False, "train.warm_start": True, "blend.rerank": False})
    engine = EmbeddedEngine()
    log = logging.getLogger("lfm")
    log.info(f"replaying {_REPLAYED_WEEK_COUNT} weekly runs for the report's trend")
    with ExitStack() as stack:
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.WARNING)
        for week in range(_REPLAYED_WEEK_COUNT, -1, -1):
            run_date = last_date - timedelta(weeks=week)
            invocation = Invocation(command="run", input=context.input, output=f"file:{directory}", run_date=run_date)
            weekly_context = create_context(engine, invocation, settings)
            with weekly_context.exit_stack:
                overview = run_pipeline(weekly_context).build_overview()
    return overview


def _publish_and_print_samples(context: CommandContext, book_labels: list[str]) -> None:
    settings = override_settings(context.settings, {"output.report": False})
    with ExitStack() as stack:
        run = run_pipeline(replace(context, settings=settings, exit_stack=stack, stage_seconds={}))
        for sample in sample_users(run.recommendations.lists, run.history)[:3]:
            print(f"\n{sample.user} bought", *(book_labels[item] for item in sample.recent_items), sep="\n    ")
            print("  and might like", *(book_labels[item] for item in sample.recommended_items[:5]), sep="\n    ")
    print()


def run_demo(context: CommandContext) -> None:
    """Publish lists and print a sample, and then compare the model with itself without a blend and with baselines."""
    directory = Path(context.exit_stack.enter_context(tempfile.TemporaryDirectory()))
    today = datetime.now(UTC).date()
    purchases, books = generate_bookshop(context.settings.seed, end=datetime.combine(today, time.min, UTC))
    pq.write_table(purchases, directory / "purchases.parquet")
    pq.write_table(books, directory / "books.parquet")
    context.input = [f"file:{directory / 'purchases.parquet'}"]
    _publish_and_print_samples(context, [f"{book['title']} ({book['genre']})" for book in books.to_pylist()])

    report_defaults = {"items.path": f"file:{directory / 'books.parquet'}", "output.report_users": True}
    context.settings = build_settings(report_defaults | get_explicit_settings(context.settings))
    overview = None
    if context.settings.output.report:
        with context.time_stage("replay"):
            overview = _replay_weeks(context, directory / "replay", today - timedelta(1))
    run_experiment(context, ["lfm", "time_blind", "trending", "popular"], overview=overview)
