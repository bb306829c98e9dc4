"""The default grid and its placement, for given resources and data sizes."""

from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lfm_spark.config.loading import build_settings_from_keywords
from lfm_spark.data.summary import DatasetSummary, ItemCatalog
from lfm_spark.datasets.partitioning import choose_partition_count
from lfm_spark.engines.embedded import EmbeddedEngine
from lfm_spark.engines.resources import GIB, Resources
from lfm_spark.engines.spark.cluster import compute_resources
from lfm_spark.errors import InputError, SparkRequiredError
from lfm_spark.models.defaults import resolve_hyperparameters
from lfm_spark.training.planning import place_tasks, plan_grid
from tests.support import data
from tests.support.training import fit_factors

MILLION = 1_000_000


@cache
def create_catalog(item_count):
    return ItemCatalog(pa.array(np.arange(item_count)), np.ones(item_count, np.int64))


def plan_placement(resources, row_count, user_count, item_count, **keywords):
    summary = DatasetSummary(
        catalog=create_catalog(item_count),
        user_count=user_count,
        pair_count=row_count,
        digest=0,
        max_timestamp=0,
        mean=3,
        squared_deviation_sum=row_count,
        min_value=1,
        max_value=5,
    )
    run_settings = build_settings_from_keywords(keywords)
    partition_count = choose_partition_count(row_count, resources, run_settings.train)
    hyperparameters = resolve_hyperparameters(run_settings, summary)
    return place_tasks(plan_grid(summary, partition_count, hyperparameters, resources, run_settings.train), resources)


def list_partition_tasks(placement):
    return [placement.get_partition_task(partition) for partition in range(placement.grid.groups)]


def create_machine(core_count):
    return Resources(True, 1, core_count, core_count, 64 * GIB)


def create_cluster(executor_count, core_count, dynamic=False, memory=None):
    return Resources(False, executor_count, core_count, 1 if dynamic else core_count, memory)


@pytest.mark.parametrize("feedback", ["implicit", "explicit"])
@pytest.mark.parametrize(("user_count", "item_count"), [(MILLION, 50_000), (MILLION, 100), (20 * MILLION, 20_000)])
@pytest.mark.parametrize(
    "resources",
    [
        create_cluster(32, 8),
        create_cluster(32, 8, dynamic=True),
        create_cluster(7, 5),
        create_machine(16),
        create_machine(12),
    ],
    ids=str,
)
def test_default_grid_loads_all_cores_equally(resources, user_count, item_count, feedback):
    placement = plan_placement(resources, 60 * MILLION, user_count, item_count, feedback=feedback)
    grid = placement.grid
    core_count = resources.executor_count * resources.executor_cores
    assert placement.task_count * placement.threads == core_count <= grid.workers
    assert len(set(np.bincount(list_partition_tasks(placement)))) == 1
    assert grid.blocks <= 4
    assert grid.replicas <= 64 or feedback == "implicit" or item_count == 100
    assert grid.blocks * grid.tiles <= (4 if feedback == "implicit" else item_count // 100 or 1)


@pytest.mark.parametrize(
    ("sizes", "feedback", "expected_grid"),
    [
        ((100_000, 943, 1682), "implicit", (1, 1, 1, 1)),
        ((198_000, 22_000, 12_000), "implicit", (1, 2, 2, 1)),
        ((810_000, 30_000, 41_000), "implicit", (1, 2, 8, 1)),
        ((9 * MILLION, 70_000, 20_000), "explicit", (1, 4, 16, 1)),
        ((90 * MILLION, MILLION, 100_000), "implicit", (1, 2, 32, 1)),
        ((9 * MILLION, MILLION, 100), "implicit", (1, 1, 16, 2)),
    ],
)
def test_two_cores_get_same_grid_on_both_engines(sizes, feedback, expected_grid, monkeypatch):
    monkeypatch.setattr("lfm_spark.engines.resources.get_machine_cores", lambda: 2)
    monkeypatch.setattr("lfm_spark.engines.resources.get_machine_memory", lambda: 24 * GIB)
    for resources in (EmbeddedEngine().get_resources(), compute_resources({"spark.master": "local[2]"}, "4.0.1", ())):
        assert plan_placement(resources, *sizes, feedback=feedback).grid == expected_grid


def test_small_data_uses_one_task_on_cluster():
    assert plan_placement(create_cluster(32, 4), MILLION, 10_000, 5000).task_count == 1


def test_task_that_exceeds_memory_gets_more_blocks_or_error():
    sizes = (400 * MILLION, 20 * MILLION, MILLION)
    unconstrained, constrained = (plan_placement(create_cluster(4, 4, memory=gib * GIB), *sizes) for gib in (32, 3))
    assert constrained.task_count > unconstrained.task_count == 4
    with pytest.raises(InputError, match=r"spark\.executor\.memoryOverhead"):
        plan_placement(create_cluster(4, 4, memory=3 * GIB), *sizes, blocks=1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_catalog_too_large_for_its_replicas_gets_wider_grid_on_same_cores(dynamic):
    sizes = (200 * MILLION, 30 * MILLION, 2 * MILLION)
    unconstrained = plan_placement(create_cluster(8, 16, dynamic, 128 * GIB), *sizes)
    constrained = plan_placement(create_cluster(8, 16, dynamic, 12 * GIB), *sizes)
    assert constrained.grid.replicas < unconstrained.grid.replicas
    assert constrained.grid.workers == unconstrained.grid.workers == 128


@settings(max_examples=150)
@given(
    resources=st.builds(create_cluster, st.integers(1, 40), st.integers(1, 16), st.booleans())
    | st.builds(create_machine, st.integers(1, 96)),
    row_count=st.integers(10, 200 * MILLION),
    item_count=st.sampled_from([2, 150, 5000, 2 * MILLION]),
    keywords=st.dictionaries(st.sampled_from(["replicas", "blocks", "tiles"]), st.integers(1, 7)),
    feedback=st.sampled_from(["implicit", "explicit"]),
)
def test_grid_settings_are_kept_and_every_worker_has_partition(resources, row_count, item_count, keywords, feedback):
    placement = plan_placement(resources, row_count, row_count // 50 + 1, item_count, feedback=feedback, **keywords)
    grid = placement.grid
    assert keywords.items() <= grid._asdict().items()
    assert grid.workers <= grid.groups
    assert set(list_partition_tasks(placement)) == set(range(placement.task_count))
    assert placement.threads <= resources.task_cores


def test_fit_rejects_block_that_exceeds_memory_limit(embedded):
    with pytest.raises(InputError, match=r"Raise train\.blocks"):
        fit_factors(embedded, data.generate_shop(), blocks=1, block_memory_gb=1e-5)


def test_model_too_large_for_embedded_engine_requires_spark(embedded, monkeypatch):
    resources = replace(embedded.get_resources(), executor_memory=50_000)
    monkeypatch.setattr(embedded, "get_resources", lambda: resources)
    with pytest.raises(SparkRequiredError, match="GiB of memory needs Spark"):
        fit_factors(embedded, data.generate_shop())
