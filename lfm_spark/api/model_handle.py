"""Ownership of a fitted model: its copies on each engine, and their release."""

from __future__ import annotations

import atexit
import contextlib
import threading
import weakref
from dataclasses import dataclass, replace

from lfm_spark.engines.base import Engine, PartitionedCollection, T
from lfm_spark.errors import InputError
from lfm_spark.ranking.model import TrainedModel
from lfm_spark.rules.publication import Publication
from lfm_spark.storage.output import generate_run_id
from lfm_spark.storage.paths import StoragePath

_RELEASE_TIMEOUT_SECONDS = 10
_copy_lock = threading.Lock()
_live_handles: weakref.WeakSet[ModelHandle] = weakref.WeakSet()


def get_scratch_directory(engine: Engine) -> StoragePath | None:
    """Return a unique path inside the SparkContext's checkpoint directory, or None if there is none."""
    directory = engine.context.getCheckpointDir() if engine.name == "spark" else None  # type: ignore[attr-defined]
    return engine.resolve_path(directory) / f"lfm-{generate_run_id()}" if directory else None


def delete_scratch_directory(directory: StoragePath | None) -> None:
    with contextlib.suppress(Exception):  # its file system is unreachable once Spark has stopped
        if directory:
            directory.delete()


def release_model(model: TrainedModel) -> None:
    """Release the cached user factors and history."""
    with contextlib.suppress(Exception):  # Spark may have stopped, and then nothing is cached
        model.factors.users.release()
        if model.history:
            model.history.events.release()


def copy_to_engine(model: TrainedModel, engine: Engine) -> TrainedModel:
    """Copy `model` to another engine, through this process."""

    def copy_collection(collection: PartitionedCollection[T], name: str) -> PartitionedCollection[T]:
        return engine.parallelize(collection.collect()).cache(name)

    factors = replace(model.factors, engine=engine, users=copy_collection(model.factors.users, "user factors"))
    history = model.history
    if history:
        history = replace(history, engine=engine, events=copy_collection(history.events, "history"))
    return replace(model, factors=factors, history=history)


@dataclass
class _ModelResources:
    """What a handle must release. It is a separate object because a finalizer must not refer to its handle."""

    models: list[TrainedModel]  # one for each engine, the original first
    scratch_directory: StoragePath | None  # the files from which Spark recomputes a lost executor's partitions
    has_spark_results: bool = False

    def release(self) -> None:
        while self.models:
            release_model(self.models.pop())
        if self.scratch_directory and self.has_spark_results:  # the caller's DataFrames may need it too
            atexit.register(delete_scratch_directory, self.scratch_directory)
        else:
            delete_scratch_directory(self.scratch_directory)
        self.scratch_directory = None

    def release_from_finalizer(self) -> None:
        """Release on another thread: the garbage collector may have interrupted this one's call to the JVM."""
        if not threading.main_thread().is_alive():  # the interpreter is exiting, which also frees Spark's cache
            delete_scratch_directory(self.scratch_directory)
        elif any(model.factors.engine.name == "spark" for model in self.models):
            thread = threading.Thread(target=self.release, daemon=True)
            thread.start()
            thread.join(_RELEASE_TIMEOUT_SECONDS)


class ModelHandle:
    """The owner of a model. The copies that pyspark.ml makes of a Python model object share one handle."""

    def __init__(
        self, model: TrainedModel, scratch_directory: StoragePath | None = None, publication: Publication | None = None
    ) -> None:
        self.publication = publication or Publication()  # of a loaded model
        self.metadata = model.metadata
        self.ids = model.factors.ids
        self._resources = _ModelResources([model], scratch_directory)
        weakref.finalize(self, self._resources.release_from_finalizer)
        _live_handles.add(self)

    @staticmethod
    def find_by_run_id(run_id: str) -> ModelHandle | None:
        """Return an unreleased handle of a model of that run, if there is one."""
        handles = (handle for handle in list(_live_handles) if handle._resources.models)
        return next((handle for handle in handles if handle.metadata.run_id == run_id), None)

    @property
    def model(self) -> TrainedModel:
        """The model on the engine that fitted or loaded it."""
        if not self._resources.models:
            raise InputError("The model has been released. Fit or load it again.")
        return self._resources.models[0]

    def get_for_engine(self, engine: Engine) -> TrainedModel:
        """Return the model on `engine`, copying it there on first use."""
        with _copy_lock:
            self._resources.has_spark_results |= engine.name == "spark"
            for model in self._resources.models:
                if getattr(model.factors.engine, "context", None) is getattr(engine, "context", None):
                    return model
            self._resources.models.append(copy_to_engine(self.model, engine))
            return self._resources.models[-1]

    def release(self) -> None:
        self._resources.release()

    def __reduce__(self) -> tuple[type[ModelHandle], tuple[TrainedModel, None, Publication]]:
        from lfm_spark.engines.embedded import EmbeddedEngine

        return ModelHandle, (copy_to_engine(self.model, EmbeddedEngine()), None, self.publication)
