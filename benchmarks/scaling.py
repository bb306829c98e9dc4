"""The cost of many workers in quality, CPU time, tasks and shuffle bytes.

    python -m benchmarks.scaling [quality] [cpu-time] [shuffle] [projection]

A grid determines the model wherever it runs, so a grid for 32 workers can be trained on the available cores.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks import datasets, factor_metrics, generate
from benchmarks.commands import select_sections
from benchmarks.datasets import Split
from benchmarks.processes import Result, run_workload
from benchmarks.results import ResultStore, publish_table
from benchmarks.training import collect_factors, create_cluster_resources, load_table
from lfm_spark.config.loading import build_settings_from_keywords
from lfm_spark.config.schema import Settings
from lfm_spark.data.summary import DatasetSummary, ItemCatalog
from lfm_spark.datasets.history import Dataset
from lfm_spark.datasets.partitioning import choose_partition_count
from lfm_spark.engines.embedded import EmbeddedEngine
from lfm_spark.engines.resources import Resources
from lfm_spark.models.defaults import resolve_hyperparameters
from lfm_spark.models.grid import Grid
from lfm_spark.models.losses.base import StepResult
from lfm_spark.training.block import BlockTrainer
from lfm_spark.training.planning import choose_grid, count_shuffled_vectors, place_tasks, plan_grid
from lfm_spark.training.trainer import Trainer

SEEDS = (42, 43, 44)
SINGLE_WORKER_GRID = Grid(1, 1, 1)
STORE = ResultStore("scaling")

# The unit costs of the projection, as docs/benchmarks.md states them.
SECONDS_PER_PAIR = 0.5e-6
SECONDS_PER_BYTE = 15e-9
SECONDS_PER_STAGE = 0.3
BYTES_PER_VECTOR = 290


class SingleThreadEngine(EmbeddedEngine):
    """Trains any grid on one thread, so that no CPU time is spent on waiting."""

    def get_resources(self) -> Resources:
        return replace(super().get_resources(), executor_cores=1, task_cores=1)


def load_dataset(table: pa.Table, settings: Settings) -> Dataset:
    return load_table(SingleThreadEngine(), table, settings).training_data


def build_grid_settings(grid: Grid, **keywords: Any) -> Settings:
    grid_keywords = {"replicas": grid.replicas, "blocks": grid.blocks, "tiles": grid.tiles}
    return build_settings_from_keywords(grid_keywords | keywords)


def choose_full_grid(table: pa.Table, task_count: int, thread_count: int, **keywords: Any) -> Grid:
    """Return the default grid for this many workers, even if `table` is too small to get them all by default."""
    settings = build_settings_from_keywords(keywords)
    summary = load_dataset(table, settings).summary
    resources = create_cluster_resources(task_count, thread_count)
    partition_count = max(choose_partition_count(len(table), resources, settings.train), task_count * thread_count)
    hyperparameters = resolve_hyperparameters(settings, summary)
    return choose_grid(task_count, thread_count, summary, partition_count, hyperparameters, settings.train)


def format_grid(fields: Grid | list[int]) -> str:
    grid = Grid(*fields)
    return f"{grid.replicas} × {grid.blocks} × {grid.tiles}"


def evaluate_grid(split: Split, grid: Grid, n: int | None) -> float:
    """Return the mean NDCG@n over `SEEDS`. If `n` is None, train on the ratings and return the mean RMSE."""
    data = factor_metrics.index_split(split)
    scores = []
    for seed in SEEDS:
        settings = build_grid_settings(grid, feedback="implicit" if n else "explicit", seed=seed)
        with Trainer(load_dataset(split.train, settings)) as trainer:
            factors = collect_factors(trainer.fit(settings), data)
        if n:
            scores.append(factor_metrics.compute_ranking_scores(data, factors, n).ndcg)
        else:
            scores.append(factor_metrics.compute_rmse(data, factors))
    return float(np.mean(scores))


def compare_quality(load_split: Callable[[], Split], n: int | None) -> Result:
    """Evaluate one worker, and the grid for 8 executors of 4 cores."""
    split = load_split()
    grid = choose_full_grid(split.train, 8, 4, feedback="implicit" if n else "explicit")
    return {
        "grid": grid,
        "serial": evaluate_grid(split, SINGLE_WORKER_GRID, n),
        "parallel": evaluate_grid(split, grid, n),
    }


def keep_popular_items(split: Split, item_count: int) -> Split:
    """Keep only the rows of the `item_count` items with the most training rows."""
    counts = split.train.group_by("item_id").aggregate([([], "count_all")])
    items = counts.sort_by([("count_all", "descending"), ("item_id", "ascending")])["item_id"][:item_count]
    return Split(*(table.filter(pc.is_in(table["item_id"], items.combine_chunks())) for table in split))


def benchmark_quality() -> None:
    load_movielens = partial(datasets.load_ranking_split, "ml-1m")
    cases: list[tuple[str, Callable[[], Split], int | None]] = [
        ("Gowalla, NDCG@20", partial(datasets.load_ranking_split, "gowalla"), 20),
        ("Yelp2018, NDCG@20", partial(datasets.load_ranking_split, "yelp2018"), 20),
        ("MovieLens 1M, NDCG@10", load_movielens, 10),
        ("Its 150 most popular items, NDCG@10", lambda: keep_popular_items(load_movielens(), 150), 10),
        ("MovieLens 1M, RMSE", load_movielens, None),
        ("10M generated ratings, RMSE", lambda: datasets.load_generated_split(generate.ensure_dataset("10m")), None),
    ]
    rows = []
    for label, load_split, n in cases:
        result = STORE.read_or_measure(f"quality of {label}", partial(compare_quality, load_split, n))
        serial = result["serial"]
        parallel = result["parallel"]
        change = f"{parallel / serial - 1:+.1%}" if n else f"{parallel - serial:+.4f}"
        rows.append([label, format_grid(result["grid"]), f"{serial:.4f}", f"{parallel:.4f}", change])
    publish_table("quality", ["Data", "Grid", "One worker", "32 workers", "Change"], rows, label_columns=2)


def measure_epoch_cpu_time(table: pa.Table, grid: Grid, epochs_per_stage: int) -> Result:
    """Return the CPU seconds per epoch on one thread, in the kernels and in total: the minimum of three stages."""
    settings = build_grid_settings(grid, epochs=1 + 3 * epochs_per_stage)
    original_train = BlockTrainer.train
    block_seconds: list[float] = []
    kernel_seconds = []
    total_seconds = []

    def train_with_timer(block: BlockTrainer, epoch: int, stratum: int) -> StepResult:
        start_time = time.process_time()
        result = original_train(block, epoch, stratum)
        block_seconds.append(time.process_time() - start_time)
        return result

    with Trainer(load_dataset(table, settings)) as trainer, mock.patch.object(BlockTrainer, "train", train_with_timer):
        run = trainer.start_run(settings)
        run.advance(1)
        # By default the number of epochs in a stage depends on the wall clock.
        with mock.patch.object(run, "_choose_epochs_per_stage", return_value=epochs_per_stage):
            while run.epoch < run.hyperparameters.epochs:
                start_time = time.process_time()
                block_seconds.clear()
                run.advance(run.epoch + epochs_per_stage)
                kernel_seconds.append(sum(block_seconds) / epochs_per_stage)
                total_seconds.append((time.process_time() - start_time) / epochs_per_stage)
    return {"kernels": min(kernel_seconds), "total": min(total_seconds)}


def compare_cpu_time(load_rows: Callable[[], pa.Table], epochs_per_stage: int) -> Result:
    """Measure one worker, and the grid for one task of 16 threads."""
    table = load_rows()
    grid = choose_full_grid(table, 1, 16)
    return {
        "grid": grid,
        "serial": measure_epoch_cpu_time(table, SINGLE_WORKER_GRID, epochs_per_stage),
        "parallel": measure_epoch_cpu_time(table, grid, epochs_per_stage),
    }


def load_sparse_ratings() -> pa.Table:
    """Load 1M generated users with three items each."""
    directory = generate.SCRATCH_DIRECTORY / "1m-3-each"
    generate.generate_ratings(directory, 3_000_000, 1_000_000, 20_000, activity_skew=0.0)
    return pa.concat_tables(pq.read_table(directory / split) for split in generate.SPLITS)


def benchmark_cpu_time() -> None:
    cases: list[tuple[str, Callable[[], pa.Table], int]] = [
        ("Gowalla", lambda: datasets.load_ranking_split("gowalla").train, 10),
        ("1M generated users with three items each", load_sparse_ratings, 1),
    ]
    rows = []
    for label, load_rows, epochs_per_stage in cases:
        result = STORE.read_or_measure(f"CPU time of {label}", partial(compare_cpu_time, load_rows, epochs_per_stage))
        ratios = [f"{result['parallel'][key] / result['serial'][key]:.2f}×" for key in ("kernels", "total")]
        rows.append([label, format_grid(result["grid"]), f"{result['serial']['total']:.2f}", *ratios])
    publish_table("cpu-time", ["Data", "Grid", "One worker, s", "Kernels", "With merging"], rows, label_columns=2)


def benchmark_shuffle() -> None:
    """Measure an epoch over 10M training rows of 1M users, on the grid for 32 executors of 4 cores."""
    rows = []
    for item_count in (20_000, 100_000):
        directory = generate.SCRATCH_DIRECTORY / f"1m-users-{item_count}"
        generate.generate_ratings(directory, 11_200_000, 1_000_000, item_count)
        arguments = {"train_path": str(directory / "train"), "executor_count": 32, "executor_cores": 4}
        result = STORE.read_or_measure(f"shuffle of {item_count}", partial(run_workload, "measure_shuffle", arguments))
        megabytes = [f"{result[key] / 1e6:.0f}" for key in ("bytes_written", "bytes_written_and_read")]
        rows.append([f"{item_count:,}", format_grid(result["grid"]), str(result["task_count"]), *megabytes])
    publish_table("shuffle", ["Items", "Grid", "Tasks", "MB written", "MB written and read"], rows, label_columns=2)


def project_training_time() -> None:
    """Estimate the cost of 1B rows from the default grid and the unit costs."""
    pair_count = 1_000_000_000
    item_count = 1_000_000
    summary = DatasetSummary(
        ItemCatalog(pa.array(np.arange(item_count)), np.full(item_count, pair_count // item_count)),
        user_count=10_000_000,
        pair_count=pair_count,
        digest=0,
        max_timestamp=0,
        mean=1,
        squared_deviation_sum=0,
        min_value=1,
        max_value=1,
    )
    settings = Settings()
    hyperparameters = resolve_hyperparameters(settings, summary)
    rows = []
    for executor_count in (8, 32):
        resources = create_cluster_resources(executor_count, executor_cores=16)
        partition_count = choose_partition_count(pair_count, resources, settings.train)
        grid = plan_grid(summary, partition_count, hyperparameters, resources, settings.train)
        placement = place_tasks(grid, resources)
        stage_count = grid.blocks + 1
        bytes_sent = count_shuffled_vectors(summary, placement) * BYTES_PER_VECTOR
        update_seconds = pair_count * SECONDS_PER_PAIR / (placement.task_count * placement.threads)
        shuffle_seconds = bytes_sent * SECONDS_PER_BYTE + stage_count * SECONDS_PER_STAGE
        total_minutes = 20 * (update_seconds + shuffle_seconds) / 60
        costs = [f"{bytes_sent / 1e6:.0f}", f"{update_seconds:.1f}", f"{shuffle_seconds:.0f}", f"{total_minutes:.1f}"]
        rows.append([str(executor_count), format_grid(grid), str(placement.task_count * stage_count), *costs])
    header = ["Executors", "Grid", "Tasks", "MB sent per executor", "Updates, s", "Shuffle, s", "20 epochs, minutes"]
    publish_table("projection", header, rows, label_columns=2)


SECTIONS = {
    "quality": benchmark_quality,
    "cpu-time": benchmark_cpu_time,
    "shuffle": benchmark_shuffle,
    "projection": project_training_time,
}

if __name__ == "__main__":
    for run_section in select_sections(SECTIONS):
        run_section()
