"""Loading and saving of a fitted model for Python callers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pyspark.ml.param import Params

from lfm_spark.api.frames import FrameAdapter
from lfm_spark.api.model_handle import ModelHandle, copy_to_engine, get_scratch_directory, release_model
from lfm_spark.api.persistence import ModelWriter, PathArgument, read_params, resolve_path
from lfm_spark.api.spark_frames import ClassicSparkFrame
from lfm_spark.engines.base import Engine
from lfm_spark.engines.embedded import EmbeddedEngine
from lfm_spark.models.metadata import ModelMetadata
from lfm_spark.ranking.model_store import open_metadata, open_model, read_model, save_model
from lfm_spark.rules.publication import locate_publication
from lfm_spark.rules.refresh_rules import apply_refresh_rules
from lfm_spark.storage.paths import StoragePath

# A loaded model of up to this size stays in this process, where the loss of an executor cannot affect it.
MAX_DRIVER_MODEL_BYTES = 128 << 20
_BYTES_PER_FACTOR = 4
_BYTES_PER_HISTORY_ROW = 24


def _estimate_model_bytes(metadata: ModelMetadata) -> int:
    return _BYTES_PER_FACTOR * metadata.recipe["factors"] * metadata.users + _BYTES_PER_HISTORY_ROW * metadata.pairs


def open_model_handle(
    session_frame: FrameAdapter, path: PathArgument, engine_name: str
) -> tuple[ModelHandle, dict[str, Any] | None]:
    """Load a stored model in full. Return it with its pyspark.ml metadata, which is None if a command saved it."""
    engine, directory = resolve_path(session_frame, path)
    selects_spark = engine_name == "spark" or (engine_name == "auto" and isinstance(session_frame, ClassicSparkFrame))
    stays_on_spark = selects_spark and _estimate_model_bytes(open_metadata(directory)) > MAX_DRIVER_MODEL_BYTES
    if stays_on_spark:
        engine = session_frame.get_engine("spark")
    elif directory.is_local:
        engine = EmbeddedEngine()
    model = open_model(engine, directory, with_history=True)
    scratch_directory = None
    if engine.name == "spark":
        original = model
        if not stays_on_spark:
            model = copy_to_engine(original, EmbeddedEngine())
        elif scratch_directory := get_scratch_directory(engine):  # lost partitions are read again from this copy
            save_model(original, scratch_directory)
            model = read_model(engine, scratch_directory, with_history=True)
        if model is not original:
            release_model(original)
    model = replace(model, metadata=apply_refresh_rules(model.metadata, directory))
    publication = locate_publication(directory, model.metadata.run_date)
    return ModelHandle(model, scratch_directory, publication), read_params(directory)


def create_model_writer(instance: Params, handle: ModelHandle) -> ModelWriter:
    """Return a writer that stores the parameters of `instance` and the model of `handle`."""

    def write_model(engine: Engine, directory: StoragePath) -> None:
        save_model(handle.model if directory.is_local else handle.get_for_engine(engine), directory)

    return ModelWriter(instance, write_model)
