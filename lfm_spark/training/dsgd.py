"""The driver's side of DSGD (Gemulla et al., 2011): epochs, progress, divergence and checkpoints."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lfm_spark.data.interactions import Interactions
from lfm_spark.data.summary import compute_sampling_weights
from lfm_spark.datasets.history import Dataset
from lfm_spark.engines.base import Accumulator, PartitionedCollection
from lfm_spark.engines.releasable import Releasable
from lfm_spark.errors import DivergedError
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.models.factors import Factors
from lfm_spark.models.grid import Grid
from lfm_spark.models.hyperparameters import Hyperparameters
from lfm_spark.models.losses import get_loss
from lfm_spark.training.cell_cache import CellCache
from lfm_spark.training.checkpoints import Checkpoint, CheckpointStore
from lfm_spark.training.schedule import TaskPlacement, TrainingContext
from lfm_spark.training.stages import (
    DsgdState,
    InitialEmbeddings,
    UnitConverter,
    create_cold_state,
    create_warm_state,
    export_embeddings,
    keep_units,
    train_stage,
)
from lfm_spark.training.task import BlockLoss, Stage

log = logging.getLogger("lfm")

_MAX_LINEAGE_STAGES = 48


class InitialState(NamedTuple):
    """The starting point of a run that has no checkpoint."""

    embeddings: InitialEmbeddings | None = None  # None initializes randomly
    epoch: int = 0
    losses: tuple[float, ...] = ()


def log_epoch(epoch: int, epoch_count: int, loss: float, detail: str) -> None:
    """Log a completed epoch. On a terminal, the command line shows these records as a progress bar."""
    log.info(f"epoch {epoch}/{epoch_count}: loss {loss:.4f}, {detail}", extra={"progress": (epoch, epoch_count)})


@dataclass(eq=False)
class DsgdRun(Releasable):
    """One DSGD run in progress. Create it with `start_dsgd_run`. As a context manager, it is released on exit."""

    data: Dataset
    context: TrainingContext
    placement: TaskPlacement
    get_cell_cache: Callable[[int], CellCache]  # by epoch; the cells change only when `join` redraws its negatives
    checkpoints: CheckpointStore | None
    is_local: bool
    cell_cache: CellCache
    state: DsgdState
    epoch: int  # the number of completed epochs
    losses: list[float]
    epoch_seconds: float  # the duration of the last epoch, or an estimate before the first
    source_checkpoint: Checkpoint | None  # from which a lost `state` would be recomputed
    last_saved_epoch: int
    last_saved_time: float = field(default_factory=time.monotonic)
    lineage_stage_count: int = 0

    @property
    def hyperparameters(self) -> Hyperparameters:
        return self.context.hyperparameters

    @property
    def grid(self) -> Grid:
        return self.context.grid

    def advance(self, stop_epoch: int) -> None:
        """Train until `stop_epoch` epochs are complete."""
        while self.epoch < stop_epoch:
            self._checkpoint_if_due()
            self._train_epochs(range(self.epoch, min(self.epoch + self._choose_epochs_per_stage(), stop_epoch)))

    def _replace_state(self, state: DsgdState) -> None:
        previous_state = self.state
        self.state = state
        if previous_state is not state:
            previous_state.release()

    def _choose_epochs_per_stage(self) -> int:
        """Return 1, or for a single task, enough epochs to amortize the loading of its block."""
        if self.placement.task_count > 1:
            return 1
        summary = self.data.summary
        parameter_count = (summary.user_count + len(summary.catalog)) * self.hyperparameters.factors
        stage_seconds = 3 + (summary.pair_count + parameter_count) / 4e6
        if self.checkpoints:
            stage_seconds = min(stage_seconds, self.checkpoints.interval_seconds)
        epoch_count = max(int(stage_seconds / self.epoch_seconds), 1)
        redraw_every = self.hyperparameters.redraw_every
        return min(epoch_count, redraw_every - self.epoch % redraw_every) if redraw_every else epoch_count

    def _train_epochs(self, epochs: range) -> None:
        start_time = time.monotonic()
        accumulator: Accumulator[BlockLoss] = self.data.engine.create_accumulator()
        self.cell_cache = self.get_cell_cache(epochs.start)
        for stratum in range(self.grid.blocks):
            stage = Stage(self.context, self.placement, epochs, stratum)
            self._replace_state(train_stage(self.state, self.cell_cache, stage, accumulator))
            self.lineage_stage_count += 2 if stage.needs_merging else 1
        block_losses = accumulator.get_values()
        seconds_per_epoch = (time.monotonic() - start_time) / len(epochs)
        self.epoch_seconds = max(block_losses[-1].task_seconds, 1e-4)
        for epoch in epochs:
            self._record_epoch(epoch, [loss for loss in block_losses if loss.epoch == epoch], seconds_per_epoch)

    def _record_epoch(self, epoch: int, block_losses: list[BlockLoss], seconds: float) -> None:
        """Record and log the mean loss of the zero-based `epoch`, or raise `DivergedError`."""
        hyperparameters = self.hyperparameters
        sample_count = sum(block.sample_count for block in block_losses)
        loss = sum(block.total_loss for block in block_losses) / max(sample_count, 1)
        if not math.isfinite(loss) or loss > get_loss(hyperparameters).divergence_threshold:
            raise DivergedError(
                f"Training diverged in epoch {epoch + 1}: the loss is {loss:.3g}. "
                f"Lower train.learning_rate, which is {hyperparameters.learning_rate:g}."
            )
        self.epoch = epoch + 1
        self.losses.append(loss)
        learning_rate = hyperparameters.get_learning_rate(epoch)
        remaining_seconds = (hyperparameters.epochs - self.epoch) * seconds
        throughput = sample_count / seconds / 1e6
        detail = f"rate {learning_rate:.3g}, {throughput:.1f}M samples/s, {remaining_seconds:.0f} s left"
        log_epoch(self.epoch, hyperparameters.epochs, loss, detail)

    def _checkpoint_if_due(self) -> None:
        """Write a checkpoint if its interval has elapsed, and bound the length of the lineage."""
        store = self.checkpoints
        is_lineage_long = self.lineage_stage_count >= _MAX_LINEAGE_STAGES
        elapsed_seconds = time.monotonic() - self.last_saved_time
        is_due = store and self.epoch > self.last_saved_epoch and elapsed_seconds >= store.interval_seconds
        if store and (is_due or (is_lineage_long and not self.is_local)):
            with self._collect_factors(keep_units) as factors:
                checkpoint = store.save_checkpoint(factors, self.epoch)
            if not self.is_local:  # after a lost executor, Spark then recomputes only from these files
                self.source_checkpoint = checkpoint
                state = _restore_state(self.data, self.cell_cache, self.context, self.placement, checkpoint)
                self._replace_state(state)
                self.lineage_stage_count = 0
            store.prune_checkpoints(checkpoint)
            self.last_saved_epoch = self.epoch
            self.last_saved_time = time.monotonic()
            log.info(f"checkpoint after epoch {self.epoch}")
        elif is_lineage_long:
            self._replace_state(self.state.truncate_lineage("training state"))
            self.lineage_stage_count = 0

    def _collect_factors(
        self, convert_units: UnitConverter, selected_users: PartitionedCollection[Interactions] | None = None
    ) -> Factors:
        users, items = export_embeddings(self.state, self.cell_cache, self.placement, convert_units, selected_users)
        data = self.data
        return Factors(data.engine, data.ids, users, items, self.hyperparameters, self.grid, list(self.losses))

    def export_factors(self, users: PartitionedCollection[Interactions] | None = None) -> Factors:
        """Return the current factors in scoring units. The caller releases them.

        With `users`, which must be partitioned as the training data, the result has only those users.
        """
        hyperparameters = self.hyperparameters

        def to_scoring_units(embeddings: Embeddings) -> Embeddings:
            embeddings = embeddings.to_scoring_units(hyperparameters)
            if not np.isfinite(embeddings.matrix.sum(dtype=np.float64) + embeddings.bias.sum(dtype=np.float64)):
                raise DivergedError("Training diverged in its last epoch. Lower train.learning_rate.")
            return embeddings

        if self.checkpoints and self.source_checkpoint and users is None:
            self.checkpoints.pin_checkpoint(self.source_checkpoint)
        return self._collect_factors(to_scoring_units, users)

    def release(self) -> None:
        """Release the state. Exported factors stay valid."""
        self.state.release()


def _restore_state(
    data: Dataset, cell_cache: CellCache, context: TrainingContext, placement: TaskPlacement, checkpoint: Checkpoint
) -> DsgdState:
    initial = checkpoint.load_embeddings(data)
    with initial.users:
        return create_warm_state(data.engine, cell_cache, context, placement, checkpoint.epoch, initial)


def start_dsgd_run(
    data: Dataset,
    get_cell_cache: Callable[[int], CellCache],
    hyperparameters: Hyperparameters,
    placement: TaskPlacement,
    start: InitialState | Checkpoint,
    checkpoints: CheckpointStore | None,
) -> DsgdRun:
    """Cache the cells of the first epoch, and distribute the embeddings of `start` to the tasks."""
    grid = placement.grid
    cell_cache = get_cell_cache(start.epoch)
    is_local = data.engine.get_resources().is_local
    sampling_weights = compute_sampling_weights(cell_cache.layout.value.catalog.popularity, hyperparameters.exponent)
    context = TrainingContext(hyperparameters, grid, float(sampling_weights.sum()), min(placement.threads, grid.tiles))
    if isinstance(start, Checkpoint):
        state = _restore_state(data, cell_cache, context, placement, start)
    elif start.embeddings is None:
        state = create_cold_state(cell_cache, context, placement, start.epoch)
    else:
        state = create_warm_state(data.engine, cell_cache, context, placement, start.epoch, start.embeddings)
    seconds_per_pair = 1e-8 if hyperparameters.explicit else 8e-8  # with 64 factors
    return DsgdRun(
        data=data,
        context=context,
        placement=placement,
        get_cell_cache=get_cell_cache,
        checkpoints=checkpoints,
        is_local=is_local,
        cell_cache=cell_cache,
        state=state,
        epoch=start.epoch,
        losses=list(start.losses),
        epoch_seconds=data.summary.pair_count * seconds_per_pair * hyperparameters.factors / 64,
        source_checkpoint=start if isinstance(start, Checkpoint) else None,
        last_saved_epoch=start.epoch,
    )
