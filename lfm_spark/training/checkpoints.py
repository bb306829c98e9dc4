"""The checkpoints of one DSGD run."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from lfm_spark.models.factors import Factors, FileManifest, read_embeddings, write_factors
from lfm_spark.models.grid import Grid
from lfm_spark.training.stages import InitialEmbeddings

if TYPE_CHECKING:
    from lfm_spark.datasets.history import Dataset
    from lfm_spark.storage.paths import StoragePath

_METADATA_FILE = "checkpoint.json"


class Checkpoint(NamedTuple):
    """All fields but `directory` are the keys of the metadata file."""

    directory: StoragePath
    epoch: int  # the number of completed epochs
    grid: Grid
    losses: list[float]
    files: FileManifest

    def load_embeddings(self, data: Dataset) -> InitialEmbeddings:
        """Read the embeddings, in training units. The caller releases the users."""
        return InitialEmbeddings(*read_embeddings(data.engine, self.directory, self.files, data.ids, self.grid.groups))


@dataclass(frozen=True)
class CheckpointStore:
    """A directory that belongs to one run. A checkpoint is complete once its metadata file exists."""

    directory: StoragePath
    interval_seconds: float
    _pinned_names: set[str] = field(default_factory=set)

    def find_latest(self) -> Checkpoint | None:
        """Return the complete checkpoint with the highest epoch, if there is one."""
        for name in sorted(self.directory.list_names(), reverse=True):
            metadata_path = self.directory / name / _METADATA_FILE
            if metadata_path.exists():
                metadata = json.loads(metadata_path.read_text())
                return Checkpoint(self.directory / name, **metadata | {"grid": Grid(**metadata["grid"])})
        return None

    def save_checkpoint(self, factors: Factors, epoch: int) -> Checkpoint:
        """Write `factors`, which must be in training units."""
        directory = self.directory / f"epoch-{epoch:05}"
        directory.delete()
        files = write_factors(factors, directory, "checkpoint")
        metadata = {"epoch": epoch, "grid": factors.grid._asdict(), "losses": factors.losses, "files": files}
        temporary_path = directory / "draft"
        temporary_path.write_text(json.dumps(metadata))
        temporary_path.rename(directory / _METADATA_FILE)
        return Checkpoint(directory, epoch, factors.grid, list(factors.losses), files)

    def pin_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Exempt `checkpoint` from pruning, because a cached result may have to be recomputed from it."""
        self._pinned_names.add(checkpoint.directory.name)

    def prune_checkpoints(self, latest: Checkpoint) -> None:
        """Delete all checkpoints except `latest` and the pinned ones."""
        for name in set(self.directory.list_names()) - self._pinned_names - {latest.directory.name}:
            (self.directory / name / _METADATA_FILE).delete()
            (self.directory / name).delete()
