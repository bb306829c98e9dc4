"""DSGD gives the same model as a serial reference, on any engine and with any placement."""

import json
import logging
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from lfm_spark.data.summary import compute_sampling_weights
from lfm_spark.datasets.loading import load_history
from lfm_spark.kernels.optimizer_state import BIAS
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.training import task
from lfm_spark.training.block import build_block_trainer
from lfm_spark.training.cells import ItemLayout
from lfm_spark.training.schedule import TrainingContext
from lfm_spark.training.trainer import Trainer
from tests.support import data
from tests.support.paths import REPOSITORY_ROOT
from tests.support.training import (
    SimulatedClusterEngine,
    build_dataset,
    build_test_settings,
    collect_embeddings,
    fit_factors,
    generate_sparse_table,
    serialize_embeddings,
    serialize_factors,
)

LOSSES = [{}, {"loss": "logistic"}, {"feedback": "explicit"}]


def merge_by_formula(initial, replicas, hyperparameters):
    """Apply the formula in the docstring of `replica_merge` directly."""
    updates = [np.column_stack([items.matrix - initial.matrix, items.bias - initial.bias]) for items in replicas]
    updates = np.array(updates, float)
    total = updates.sum(axis=0)
    limit = len(replicas) ** -0.2 if hyperparameters.loss == "softmax" else 1
    total *= np.minimum(limit, np.square(updates).sum(axis=(0, 2)) / (np.square(total).sum(axis=1) + 1e-300))[:, None]
    matrix = initial.matrix + total[:, :-1]
    state = initial.state + sum(items.state - initial.state for items in replicas)
    state[:, BIAS] = initial.bias + total[:, -1]
    if hyperparameters.loss == "softmax":
        matrix /= np.linalg.norm(matrix, axis=1, keepdims=True)
    return replace(initial, matrix=matrix.astype(np.float32), state=state)


def train_serially(dataset, hyperparameters, grid):
    """Run the schedule of `grid` on one thread, without a shuffle. Return the users and the items."""
    partitions = dataset.pairs.collect()
    layout = ItemLayout.from_catalog(grid, dataset.summary.catalog)
    total_weight = compute_sampling_weights(layout.catalog.popularity, hyperparameters.exponent).sum()
    context = TrainingContext(hyperparameters, grid, total_weight)
    users = {pairs.partition: Embeddings.create_for_users(pairs).initialize(hyperparameters) for pairs in partitions}
    items = {index: layout.get_slice_items(index).initialize(hyperparameters) for index in range(grid.slices)}
    cells = [cell for pairs in partitions for cell in layout.split_into_cells(pairs)]
    for epoch in range(hyperparameters.epochs):
        replicas = [dict(items) for _ in range(grid.replicas)]
        for replica, stratum, block in np.ndindex(grid.replicas, grid.blocks, grid.blocks):
            shifts = context.get_shifts(epoch, stratum)
            user_keys = [key for key in users if key % grid.blocks == block and grid.get_replica(key) == replica]
            slice_keys = [key for key in items if grid.get_slice_owner(key, shifts) == block]
            block_cells = [cell for cell in cells if cell.partition in user_keys and cell.item_slice in slice_keys]
            embeddings = [users[key] for key in user_keys] + [replicas[replica][key] for key in slice_keys]
            trainer = build_block_trainer(context, block, embeddings, block_cells)
            trainer.train(epoch, stratum)
            users |= {part.partition: part for part in trainer.users}
            replicas[replica] |= {part.partition: part for part in trainer.items}
        for key, initial in items.items():
            copies = [slices[key] for slices in replicas]
            items[key] = copies[0] if grid.replicas == 1 else merge_by_formula(initial, copies, hyperparameters)
    return [
        Embeddings.concatenate([part.to_scoring_units(hyperparameters) for part in parts.values()])
        for parts in (users, items)
    ]


@pytest.mark.parametrize("blocks", [1, 2, 3])
@pytest.mark.parametrize("keywords", LOSSES, ids=str)
def test_dsgd_equals_serial_run_of_same_schedule(embedded, blocks, keywords):
    table = generate_sparse_table(keywords)
    factors = fit_factors(embedded, table, epochs=2, blocks=blocks, tiles=2, **keywords)
    assert factors.grid == (blocks, 2, 12, 1)
    expected = train_serially(build_dataset(embedded, table), factors.hyperparameters, factors.grid)
    assert serialize_factors(factors) == serialize_embeddings(*expected)


@pytest.mark.parametrize(("replicas", "blocks", "tiles"), [(6, 1, 2), (5, 2, 1)])
@pytest.mark.parametrize("keywords", LOSSES, ids=str)
def test_replicas_follow_merge_formula_with_any_placement(embedded, monkeypatch, replicas, blocks, tiles, keywords):
    monkeypatch.setattr(task, "_MAX_SHARD_ROWS", 3)
    monkeypatch.setattr(task, "_MIN_SHARD_ROWS", 2)
    table = generate_sparse_table(keywords)
    keywords = keywords | {"epochs": 3, "replicas": replicas, "blocks": blocks, "tiles": tiles}
    factors = fit_factors(embedded, table, **keywords)
    for cluster_size in [(2 * blocks, 3), (3 * blocks, 1), (32, 1)]:
        cluster_factors = fit_factors(SimulatedClusterEngine(*cluster_size), table, **keywords)
        assert serialize_factors(cluster_factors) == serialize_factors(factors)
        assert cluster_factors.losses == factors.losses
    reference = train_serially(build_dataset(embedded, table), factors.hyperparameters, factors.grid)
    for actual, expected in zip(collect_embeddings(factors), reference, strict=True):
        np.testing.assert_allclose(actual.matrix, expected.matrix, atol=2e-4)
        np.testing.assert_allclose(actual.state, expected.state, atol=2e-4, rtol=1e-3)


@pytest.mark.end_to_end
def test_spark_and_embedded_engine_train_same_model(embedded, spark_engine, monkeypatch):
    monkeypatch.setattr(spark_engine, "get_resources", SimulatedClusterEngine(4, 1).get_resources)
    keywords = {"epochs": 2, "replicas": 3, "blocks": 2}
    expected = fit_factors(embedded, data.generate_shop(), **keywords)
    with fit_factors(spark_engine, data.generate_shop(), **keywords) as actual:
        assert serialize_factors(actual) == serialize_factors(expected)
        assert actual.losses == expected.losses


@pytest.mark.parametrize("cluster_size", [(1, 64), (64, 1)], ids=["threads", "tasks"])
def test_grid_may_be_larger_than_data(cluster_size):
    table = pa.table({"user_id": [1, 1, 2], "item_id": [5, 6, 5]})
    engine = SimulatedClusterEngine(*cluster_size)
    factors = fit_factors(engine, table, partition_count=32, replicas=8, blocks=2, tiles=2, epochs=2)
    users, items = collect_embeddings(factors)
    assert (users.ids.to_pylist(), items.ids.to_pylist()) == ([1, 2], [5, 6])
    np.testing.assert_allclose(np.linalg.norm(items.matrix, axis=1), 1, rtol=1e-5)


def test_reordered_files_give_same_model(embedded, shop_file, tmp_path):
    def train_on_path(path, **keywords):
        settings = build_test_settings(blocks=2, replicas=2, epochs=3, **keywords)
        history = load_history(embedded, embedded.read_table([str(path)]), settings)
        return serialize_factors(Trainer(history.training_data).fit(settings))

    table = data.generate_shop()
    for index, rows in enumerate(np.array_split(np.random.default_rng(0).permutation(len(table)), 5)):
        data.write_parquet(tmp_path / f"{index}.parquet", table.take(rows))
    assert train_on_path(tmp_path) == train_on_path(shop_file)
    assert train_on_path(shop_file, seed=1) != train_on_path(shop_file)


def test_export_keeps_only_selected_users():
    engine = SimulatedClusterEngine(4, 1)
    run = Trainer(build_dataset(engine, data.generate_shop())).start_run(build_test_settings(replicas=2, blocks=2))
    run.advance(2)
    selection = build_dataset(engine, pa.table({"user_id": [3, 77, 9999], "item_id": [0, 0, 0]}))
    selected_factors = run.export_factors(selection.pairs)
    users, items = collect_embeddings(run.export_factors())
    assert serialize_factors(selected_factors) == serialize_embeddings(users.take_rows(np.array([3, 77])), items)


@pytest.mark.slow
def test_shuffle_files_do_not_accumulate_over_200_epochs(spark_engine):
    local_directory = Path(spark_engine.spark.conf.get("spark.local.dir"))
    file_counts = []
    handler = logging.Handler()
    handler.emit = lambda _: file_counts.append(sum(1 for _ in local_directory.glob("blockmgr-*/*/shuffle_*.data")))
    log = logging.getLogger("lfm")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with fit_factors(spark_engine, data.generate_shop(), partition_count=4, blocks=4, epochs=200) as factors:
            assert len(factors.losses) == 200
    finally:
        log.removeHandler(handler)
    assert 0 < max(file_counts[-50:]) <= max(file_counts[:50]) + 16


@pytest.mark.slow
def test_fit_leaves_only_its_factors_cached(spark_engine):
    get_cached_rdds = spark_engine.context._jsc.getPersistentRDDs
    initial_rdds = set(get_cached_rdds())
    with fit_factors(spark_engine, data.generate_shop(), partition_count=2, method="join", epochs=2):
        assert len(set(get_cached_rdds()) - initial_rdds) == 1
    assert set(get_cached_rdds()) <= initial_rdds


EXECUTOR_LOSS_SCRIPT = """
import json, os, sys
import psutil
from pyspark.sql import SparkSession
from lfm_spark.engines.embedded import EmbeddedEngine
from lfm_spark.engines.spark.engine import SparkEngine
from lfm_spark.training.trainer import Trainer
from tests.support import data
from tests.support.training import build_dataset, build_test_settings, fit_factors, serialize_factors

def kill_executor():
    descendants = psutil.Process().children(recursive=True)
    next(process for process in descendants if "ExecutorBackend" in str(process.as_dict(["cmdline"]))).kill()

os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
config = {"spark.ui.enabled": "false", "spark.shuffle.io.maxRetries": "0", "spark.local.dir": sys.argv[1]}
spark = SparkSession.builder.master("local-cluster[2,2,1024]").config(map=config).getOrCreate()
keywords = {"epochs": 4, "replicas": 4, "blocks": 1, "tiles": 1}
with Trainer(build_dataset(SparkEngine(spark), data.generate_shop(), 4)) as trainer:
    run = trainer.start_run(build_test_settings(**keywords))
    run.advance(2)
    kill_executor()
    run.advance(4)
    factors = run.export_factors()
kill_executor()
actual = serialize_factors(factors)
expected = serialize_factors(fit_factors(EmbeddedEngine(), data.generate_shop(), 4, **keywords))
print(json.dumps([actual == expected, run.placement.task_count, run.placement.threads]))
spark.stop()
"""


@pytest.mark.slow
def test_fit_and_unsaved_factors_survive_executor_loss(tmp_path):
    command = [sys.executable, "-c", EXECUTOR_LOSS_SCRIPT, str(tmp_path)]
    result = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]
    assert json.loads(result.stdout.splitlines()[-1]) == [True, 2, 2]
