"""The lifetime of a model, and its effects on the Spark session, cache and checkpoint directory."""

import gc

import pytest
from pyspark.sql import DataFrame

from lfm_spark import LFM, InputError, LFMModel
from lfm_spark.api import model_io
from lfm_spark.api.model_io import MAX_DRIVER_MODEL_BYTES
from tests.support import data

SHOP = data.generate_shop()


@pytest.fixture(scope="module")
def model():
    return LFM(factors=8).fit(SHOP)


def get_cached_rdds(spark):
    """Return the names of the RDDs in Spark's cache, by id."""
    return {rdd_id: rdd.name() for rdd_id, rdd in spark.sparkContext._jsc.getPersistentRDDs().items()}


def test_released_model_raises_input_error():
    with LFM(factors=8).fit(SHOP) as model:
        copied = model.copy()
    with pytest.raises(InputError, match="released"):
        copied.recommend()


@pytest.mark.end_to_end
def test_garbage_collected_model_leaves_only_its_results_cached(spark, shop, model):
    settings = spark.sql("SET").collect()
    cached_before = get_cached_rdds(spark)
    fitted = LFM(factors=8).fit(shop)
    lists = fitted.recommend().where("rank <= 3")
    users = fitted.user_factors
    expected = model.recommend(n=3)
    assert fitted.recommend(SHOP, 3) == expected  # copied to the embedded engine
    del fitted
    gc.collect()
    remaining = [name for rdd_id, name in get_cached_rdds(spark).items() if rdd_id not in cached_before]
    assert sorted(remaining) == ["lfm: lists", "lfm: result"]
    assert data.group_items_by_user(lists) == data.group_items_by_user(expected)
    assert users.count() == 240
    assert spark.sql("SET").collect() == settings


@pytest.mark.slow
def test_session_configuration_is_unchanged(spark, shop):
    before = spark.sql("SET").collect()
    LFM(factors=8, epochs=1, method="join").fit(shop).recommend(shop).collect()
    assert spark.sql("SET").collect() == before


def test_spark_engine_rejects_session_without_rdds(spark, shop, monkeypatch):
    monkeypatch.setattr(type(spark), "sparkContext", property(lambda _: 1 / 0))
    with pytest.raises(InputError, match="Spark Connect"):
        LFM().fit(shop)


@pytest.fixture
def checkpoint_directory(spark, tmp_path, monkeypatch):
    """A checkpoint directory for one test. It is patched in, because a SparkContext cannot unset one."""
    monkeypatch.setattr(type(spark.sparkContext), "getCheckpointDir", lambda _: str(tmp_path / "checkpoints"))
    return tmp_path / "checkpoints"


def evict_cached_rdds(spark, retained_ids):
    for rdd_id, rdd in spark.sparkContext._jsc.getPersistentRDDs().items():
        if rdd_id not in retained_ids:
            rdd.unpersist(True)


@pytest.mark.slow
@pytest.mark.parametrize("fits_on_driver", [True, False])
def test_loaded_model_works_after_overwrite_and_cache_eviction(
    spark, model, checkpoint_directory, tmp_path, monkeypatch, fits_on_driver
):
    monkeypatch.setattr(model_io, "MAX_DRIVER_MODEL_BYTES", MAX_DRIVER_MODEL_BYTES if fits_on_driver else 0)
    cached_before = get_cached_rdds(spark)
    model.save(tmp_path / "m")
    loaded = LFMModel.load(tmp_path / "m")
    assert isinstance(loaded.similar(1), DataFrame)
    LFM(factors=8, seed=1).fit(SHOP).write().overwrite().save(str(tmp_path / "m"))
    evict_cached_rdds(spark, retained_ids=cached_before)
    assert data.group_items_by_user(loaded.recommend()) == data.group_items_by_user(model.recommend())


@pytest.mark.slow
def test_fit_writes_checkpoints_that_release_deletes(shop, checkpoint_directory):
    with LFM(factors=8, epochs=3, blocks=2, timestamp_col="", checkpoint_seconds=0).fit(shop):
        assert list(checkpoint_directory.rglob("checkpoint.json"))
    assert not list(checkpoint_directory.iterdir())
