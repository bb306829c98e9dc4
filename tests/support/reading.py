"""Helpers that load an input table or train on it, and read the result."""

import json

import pyarrow as pa

from lfm_spark.config.loading import build_settings
from lfm_spark.datasets.loading import load_history
from lfm_spark.engines.embedded import EmbeddedEngine
from lfm_spark.storage.sources.options import get_input_read_options
from lfm_spark.storage.sources.source import create_memory_source
from tests.support import data

ONE_EPOCH = (*data.SMALL_MODEL, "train.epochs=1")


def load_test_history(source, run_date=None, engine=None, **settings):
    """Load a dict of columns, a table, a path or a list of paths. Keywords are settings, with __ for the dot."""
    engine = engine or EmbeddedEngine()
    resolved_settings = build_settings({key.replace("__", "."): value for key, value in settings.items()})
    if isinstance(source, dict | pa.Table):
        table = engine.open_source(create_memory_source(pa.table(source)))
    else:
        paths = source if isinstance(source, list) else [source]
        table = engine.read_table(
            list(map(str, paths)), resolved_settings.input.where, get_input_read_options(resolved_settings)
        )
    return load_history(engine, table, resolved_settings, run_date=run_date)


def collect_entries(partitions, *array_names):
    """Return the sorted (user, item, *arrays) of every entry. An absent array gives None."""
    entries = []
    for pairs in partitions.collect():
        arrays = [getattr(pairs, name) for name in array_names]
        arrays = [[None] * len(pairs.item_indices) if array is None else array.tolist() for array in arrays]
        entries += zip(*(column.to_pylist() for column in pairs.get_id_columns()), *arrays, strict=True)
    return sorted(entries)


def load_training_pairs(source, run_date=None, **settings):
    """Return the training pairs as {(user, item): (rating, timestamp)}, and the row counts by reason."""
    with load_test_history(source, run_date, **settings) as history:
        entries = collect_entries(history.training_data.pairs, "values", "timestamps")
        return {entry[:2]: entry[2:] for entry in entries}, dict(history.row_counts)


def run_training(lfm, tmp_path, *inputs, sets=(), status=0, run_date=None):
    """Run `lfm run` into the directory `tmp_path / "out"`, and return its output."""
    arguments = [argument for path in inputs for argument in ("--input", path)]
    arguments += ["--run-date", run_date] if run_date else []
    output = lfm("run", *arguments, "--output", tmp_path / "out", sets=[*ONE_EPOCH, *sets], status=status)
    if status:
        assert data.snapshot_files(tmp_path / "out") == {}
    return output


def read_model_json(tmp_path):
    return json.loads(next((tmp_path / "out" / "model").rglob("model.json")).read_text())


def read_lists(tmp_path, **names):
    return data.group_items_by_user(tmp_path / "out" / "recommendations", **names)
