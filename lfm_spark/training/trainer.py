"""The entry point of training. Fits on the same data set and grid reuse its cached cells."""

from __future__ import annotations

import hashlib
import logging
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from lfm_spark.datasets.history import Dataset
from lfm_spark.engines.releasable import Releasable
from lfm_spark.models.defaults import resolve_hyperparameters
from lfm_spark.models.factors import Factors
from lfm_spark.models.hyperparameters import Hyperparameters
from lfm_spark.training.calibration import calibrate_hyperparameters
from lfm_spark.training.cell_cache import CellCache, build_cell_cache
from lfm_spark.training.checkpoints import CheckpointStore
from lfm_spark.training.dsgd import DsgdRun, InitialState, start_dsgd_run
from lfm_spark.training.lbfgs import fit_lbfgs
from lfm_spark.training.planning import place_tasks, plan_grid, require_embedded_capacity
from lfm_spark.training.schedule import TaskPlacement
from lfm_spark.training.stages import InitialEmbeddings

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings
    from lfm_spark.storage.paths import StoragePath

log = logging.getLogger("lfm")

_WARM_ACCUMULATOR_FRACTION = 0.25  # accumulators that only grew would reduce the step size to 0 over many warm starts


class ResumeState(NamedTuple):
    """Continue from the warm-start factors at `epoch` of a learning rate schedule with `epochs` epochs."""

    epoch: int
    epochs: int
    accumulator_fraction: float = 1.0  # of the AdaGrad accumulators, which is carried over


class _JoinDraw(NamedTuple):
    """The values that determine one draw of `negatives.method=join`."""

    ratio: float
    exponent: float
    seed: int
    draw_index: int


@dataclass(eq=False)
class Trainer(Releasable):
    """Fits models on `data`. As a context manager, it releases its current run and its cached cells on exit."""

    data: Dataset
    samples: Dataset | None = None  # labeled positives and negatives to train on; `data` then has their positives
    _run_stack: ExitStack = field(default_factory=ExitStack, init=False)
    _cell_caches: dict[tuple[TaskPlacement, _JoinDraw | None], CellCache] = field(default_factory=dict, init=False)

    def _get_cell_cache(self, hyperparameters: Hyperparameters, placement: TaskPlacement, epoch: int) -> CellCache:
        """Return the cells for `epoch`. Only one cache is kept, so building another releases the previous one."""
        draw = None
        if hyperparameters.method == "join" and not self.samples:
            draw_index = epoch // hyperparameters.redraw_every if hyperparameters.redraw_every else 0
            draw = _JoinDraw(hyperparameters.ratio, hyperparameters.exponent, hyperparameters.seed, draw_index)
        if (placement, draw) not in self._cell_caches:
            self._release_cell_cache()
            self._cell_caches[placement, draw] = self._build_cell_cache(placement, draw)
        return self._cell_caches[placement, draw]

    def _build_cell_cache(self, placement: TaskPlacement, draw: _JoinDraw | None) -> CellCache:
        engine = self.data.engine
        catalog = self.data.summary.catalog
        if self.samples:
            catalog = catalog + self.samples.summary.catalog.zero_popularity()
            return build_cell_cache(engine, self.samples.pairs, catalog, placement, has_labels=True)
        if draw is None:
            return build_cell_cache(engine, self.data.pairs, catalog, placement, has_labels=False)
        from lfm_spark.engines.selection import require_spark

        spark_engine = require_spark(engine, "negatives.method=join")  # before the import that needs PySpark
        from lfm_spark.training.join_negatives import draw_negatives

        with draw_negatives(spark_engine, self.data.pairs, catalog, *draw) as samples:
            return build_cell_cache(engine, samples, catalog, placement, has_labels=True)

    def _release_cell_cache(self) -> None:
        if self._cell_caches:
            _, cell_cache = self._cell_caches.popitem()
            cell_cache.release()

    def _compute_fingerprint(
        self, settings: Settings, hyperparameters: Hyperparameters, warm_start: Factors | None, *extra_keys: object
    ) -> str:
        """Return a digest that is equal for two runs only if they can use each other's checkpoints."""
        source = self.samples or self.data
        grid_settings = (settings.train.replicas, settings.train.blocks, settings.train.tiles)
        key = (hyperparameters, source.summary.digest, source.ids, grid_settings, extra_keys)
        digest = hashlib.sha256(repr(key).encode())
        if warm_start:
            digest.update(warm_start.items.matrix.tobytes())
        return digest.hexdigest()[:16]

    def start_run(
        self,
        settings: Settings,
        warm_start: Factors | None = None,
        checkpoints: StoragePath | None = None,
        *,
        resume_state: ResumeState | None = None,
        stop_at: int | None = None,
    ) -> DsgdRun:
        """Return a DSGD run at its first epoch, or at its latest checkpoint. Starting another run releases it.

        A run from `warm_start` has a shorter schedule, or the one of `resume_state`. `warm_start` may be released once
        this returns. Runs that differ in data, settings or `stop_at` ignore each other's checkpoints.
        """
        self._run_stack.close()
        data = self.data
        resources = data.engine.get_resources()
        ratio = self.samples.summary.pair_count / data.summary.pair_count - 1 if self.samples else None
        hyperparameters = calibrate_hyperparameters(data, settings, warm_start is not None, ratio)
        if resume_state:
            hyperparameters = hyperparameters._replace(epochs=resume_state.epochs)
        if data.engine.name == "embedded":
            require_embedded_capacity(data.summary, hyperparameters, resources, settings.train)
        store = None
        if checkpoints:
            fingerprint = self._compute_fingerprint(settings, hyperparameters, warm_start, resume_state, stop_at)
            store = CheckpointStore(checkpoints / fingerprint, settings.train.checkpoint_seconds)
        checkpoint = store.find_latest() if store else None
        # A cluster of a different size may have a different number of user partitions.
        if checkpoint and checkpoint.grid.groups == data.partition_count:
            grid = checkpoint.grid
        else:
            grid = plan_grid(data.summary, data.partition_count, hyperparameters, resources, settings.train)
        placement = place_tasks(grid, resources)
        log.info(
            f"training {hyperparameters.factors} factors with the {hyperparameters.loss} loss on "
            + (f"{grid.replicas} replicas of " if grid.replicas > 1 else "")
            + f"{grid.blocks} block(s) of {grid.tiles} tile(s)"
            + (f", resuming after epoch {checkpoint.epoch}" if checkpoint else "")
        )
        get_cell_cache = partial(self._get_cell_cache, hyperparameters, placement)
        start = checkpoint or _create_initial_state(hyperparameters, warm_start, resume_state)
        run = start_dsgd_run(data, get_cell_cache, hyperparameters, placement, start, store)
        return self._run_stack.enter_context(run)

    def fit(
        self,
        settings: Settings,
        warm_start: Factors | None = None,
        checkpoints: StoragePath | None = None,
        stop_at: int | None = None,
        *,
        resume_state: ResumeState | None = None,
    ) -> Factors:
        """Train to the end of the schedule, or to epoch `stop_at`. The caller releases the result."""
        if settings.train.solver == "lbfgs":
            return fit_lbfgs(self.data, resolve_hyperparameters(settings, self.data.summary))
        with self.start_run(settings, warm_start, checkpoints, resume_state=resume_state, stop_at=stop_at) as run:
            run.advance(stop_at or run.hyperparameters.epochs)
            return run.export_factors()

    def release(self) -> None:
        self._run_stack.close()
        self._release_cell_cache()


def _create_initial_state(
    hyperparameters: Hyperparameters, warm_start: Factors | None, resume_state: ResumeState | None
) -> InitialState:
    if warm_start is None:
        return InitialState()
    rescaled_hyperparameters = warm_start.hyperparameters._replace(scale=hyperparameters.scale)
    initial = InitialEmbeddings(
        warm_start.users,
        warm_start.items,
        to_training_units=lambda embeddings: embeddings.to_training_units(rescaled_hyperparameters),
        accumulator_fraction=resume_state.accumulator_fraction if resume_state else _WARM_ACCUMULATOR_FRACTION,
    )
    epoch = resume_state.epoch if resume_state else 0
    return InitialState(initial, epoch, tuple(warm_start.losses[:epoch]))
