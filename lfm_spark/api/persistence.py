"""Saving and loading in the directory layout of pyspark.ml, without a JVM for local paths."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar, cast

import pyspark
from pyspark.ml.param import Params
from pyspark.ml.util import DefaultParamsReader, MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import SparkSession

from lfm_spark.api.frames import FrameAdapter
from lfm_spark.api.spark_frames import ClassicSparkFrame, get_session_frame
from lfm_spark.engines.base import Engine
from lfm_spark.engines.embedded import EmbeddedEngine
from lfm_spark.errors import InputError, diagnose_storage_error
from lfm_spark.storage.markers import mark_complete
from lfm_spark.storage.output import replace_table
from lfm_spark.storage.paths import StoragePath, parse_local_path

PathArgument = str | os.PathLike[str]
ReadableT = TypeVar("ReadableT", bound=MLReadable[Any])

_METADATA_DIRECTORY = "metadata"
# The class name that release 0.1 stored for an estimator. That release wrote no completion marker.
_LEGACY_ESTIMATOR_CLASS = "lfm_spark.estimator.LFM"


def resolve_path(session_frame: FrameAdapter, path: PathArgument) -> tuple[Engine, StoragePath]:
    """Return an engine that can access `path`, and the resolved path.

    With a classic session, a path without a scheme is on the session's default file system.
    """
    path = os.fspath(path)
    requires_spark = isinstance(session_frame, ClassicSparkFrame) or not parse_local_path(path)
    engine = session_frame.get_engine("spark") if requires_spark else EmbeddedEngine()
    return engine, engine.resolve_path(path)


def write_params(instance: Params, directory: StoragePath) -> None:
    """Write the pyspark.ml metadata of `instance`: its public class name, its uid and its parameter values."""
    cls = type(instance)
    module = "lfm_spark" if cls.__module__.startswith("lfm_spark.api.") else cls.__module__
    metadata = {
        "class": f"{module}.{cls.__name__}",
        "timestamp": int(time.time() * 1000),
        "sparkVersion": pyspark.__version__,
        "uid": instance.uid,
        "paramMap": {param.name: value for param, value in instance._paramMap.items()},
        "defaultParamMap": {param.name: value for param, value in instance._defaultParamMap.items()},
    }
    (directory / _METADATA_DIRECTORY / "part-00000").write_text(json.dumps(metadata) + "\n")
    (directory / _METADATA_DIRECTORY / "_SUCCESS").write_text()


def read_params(directory: StoragePath) -> dict[str, Any] | None:
    """Return the metadata that `write_params` or pyspark.ml wrote in `directory`, or None if there is none."""
    metadata_directory = directory / _METADATA_DIRECTORY
    text = "".join(file.read_text() for file in metadata_directory.list_children() if file.name.startswith("part-"))
    try:
        return json.loads(text) if text else None
    except ValueError:
        raise InputError(f"{metadata_directory} is corrupt. Copy the complete directory, or save it again.") from None


def require_class(cls: type, saved: dict[str, Any] | None, directory: StoragePath) -> dict[str, Any]:
    """Return the metadata `saved` if `cls` wrote it. Reject that of any other class, such as MLlib's namesake."""
    if not saved or saved["class"].startswith("org.") or saved["class"].rpartition(".")[2] != cls.__name__:
        content = f"a saved {saved['class']}" if saved else "no pyspark.ml metadata"
        raise InputError(f"{directory} contains {content}. Pass a directory that lfm_spark's {cls.__name__} saved.")
    return saved


def apply_saved_params(instance: ReadableT, saved: dict[str, Any]) -> ReadableT:
    """Set the uid and the parameters of `instance` from the metadata `saved`, and return it."""
    cast(Params, instance)._resetUid(saved["uid"])
    DefaultParamsReader.getAndSetParams(instance, saved)
    return instance


@contextlib.contextmanager
def _translate_storage_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise diagnose_storage_error(str(error)) or error from None


def _is_legacy_estimator(directory: StoragePath) -> bool:
    if directory.list_names() != [_METADATA_DIRECTORY]:
        return False
    return (read_params(directory) or {}).get("class") == _LEGACY_ESTIMATOR_CLASS


class ModelWriter(MLWriter):
    """Unlike pyspark.ml's writer, it overwrites only what lfm-spark wrote, and only once the new copy is complete."""

    def __init__(self, instance: Params, write_model: Callable[[Engine, StoragePath], None] | None = None) -> None:
        super().__init__()
        self.instance = instance
        self._write_model = write_model

    def save(self, path: PathArgument) -> None:
        engine, target = resolve_path(get_session_frame(self._sparkSession), path)

        def write_directory(directory: StoragePath, run_id: str) -> None:
            write_params(self.instance, directory)
            if self._write_model:
                self._write_model(engine, directory)
            else:
                mark_complete(directory, run_id)

        with _translate_storage_errors():
            if target.list_names() and not self.shouldOverwrite:
                raise InputError(f"{target} exists. Choose another path, or call .write().overwrite().save(path).")
            if _is_legacy_estimator(target):
                mark_complete(target, "unmarked")
            replace_table(target, write_directory)


class ModelReader(MLReader[ReadableT], Generic[ReadableT]):
    def __init__(self, load_instance: Callable[[PathArgument, SparkSession | None], ReadableT]) -> None:
        super().__init__()
        self._load_instance = load_instance

    def load(self, path: PathArgument) -> ReadableT:
        with _translate_storage_errors():
            return self._load_instance(path, self._sparkSession)


class SavedParams(Params, MLWritable, MLReadable[Any]):
    """`save` and `load` for a class whose only state is its parameters."""

    def write(self) -> MLWriter:
        """Return a writer, as in `write().overwrite().save(path)`."""
        return ModelWriter(self)

    @classmethod
    def read(cls) -> MLReader[Any]:
        """Return a reader, as in `read().session(spark).load(path)`."""

        def load_instance(path: PathArgument, spark: SparkSession | None) -> SavedParams:
            _, directory = resolve_path(get_session_frame(spark), path)
            return apply_saved_params(cls(), require_class(cls, read_params(directory), directory))

        return ModelReader(load_instance)
