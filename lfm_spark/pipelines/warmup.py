"""Loading Numba and the kernels while the input is still being read."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from lfm_spark.data.interactions import Interactions
from lfm_spark.data.summary import DatasetSummary
from lfm_spark.engines.base import Engine
from lfm_spark.models.defaults import resolve_hyperparameters
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.models.grid import Grid
from lfm_spark.training.cells import ItemLayout
from lfm_spark.training.schedule import TrainingContext

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings
    from lfm_spark.models.hyperparameters import Hyperparameters


def _train_once(pairs: Interactions, hyperparameters: Hyperparameters) -> None:
    from lfm_spark.training.block import build_block_trainer

    grid = Grid(1, 1, 1)
    layout = ItemLayout.from_catalog(grid, DatasetSummary.from_interactions(pairs).catalog)
    embeddings = [Embeddings.create_for_users(pairs), *map(layout.get_slice_items, range(grid.slices))]
    build_block_trainer(
        TrainingContext(hyperparameters, grid, 1.0),
        0,
        [side.initialize(hyperparameters) for side in embeddings],
        layout.split_into_cells(pairs),
    ).train(0, 0)


def _rank_once(_: object) -> None:
    from lfm_spark.kernels.jit import limit_blas_threads
    from lfm_spark.kernels.top_k import TopKHeap

    with limit_blas_threads():
        TopKHeap(1, np.zeros(2, np.int64), np.zeros(0, np.int32)).push(
            0, np.zeros((1, 1), np.float32), np.zeros(1, np.int32)
        )


def _start_background_task(engine: Engine, task: Callable[[], object]) -> None:
    def run_task() -> None:
        with contextlib.suppress(Exception):  # the command itself meets the same error, and reports it
            task()

    # The process must not exit while a thread is inside LLVM. A Spark job ends with its session.
    threading.Thread(target=run_task, daemon=engine.name == "spark").start()


def _precompile_ranking_kernels(engine: Engine) -> None:
    resources = engine.get_resources()
    if resources.is_local:  # otherwise the executors do not share the driver's cache
        from lfm_spark.kernels.precompile import start_compiler_processes

        start_compiler_processes(resources.executor_cores - 1)


def warm_up_training(engine: Engine, settings: Settings) -> None:
    """Train on one pair in the background. The host's other workers then load the kernels from the cache.

    If a blend is to be fitted, spare cores meanwhile compile those of its kernels that are not cached.
    """

    def train_one_pair() -> None:
        zero = pa.array([0])
        pairs = Interactions(0, zero, zero, np.array([0, 1]), np.zeros(1, np.uint8), np.ones(1, np.float32))
        hyperparameters = resolve_hyperparameters(settings, DatasetSummary.from_interactions(pairs))
        engine.parallelize([pairs]).map(lambda partition: _train_once(partition, hyperparameters)).collect()

    if settings.feedback == "implicit" and settings.blend.split != "none":
        _start_background_task(engine, lambda: _precompile_ranking_kernels(engine))
    if settings.train.solver == "dsgd":
        _start_background_task(engine, train_one_pair)


def warm_up_ranking(engine: Engine) -> None:
    """Rank one item in the background."""
    _start_background_task(engine, lambda: engine.parallelize([None]).map(_rank_once).collect())
