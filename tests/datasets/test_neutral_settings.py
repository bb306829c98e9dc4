"""Settings that treat all rows alike give the default's lists, on a log with repeated pairs."""

import json

import numpy as np
import pyarrow as pa
import pytest

from lfm_spark import Recommender
from tests.support import data

NEUTRAL_SETTINGS = [
    ["columns.weight=ones"],
    ["columns.event=action", "events.weights.purchase=1"],
    ["columns.event=action", "events.weights.purchase=1", "events.weights.refund=0", "columns.weight=ones"],
    ["columns.event=action", "events.seen=purchase,view"],
    ["columns.event=action"],
    ["columns.rating=stars"],
]


def create_log():
    rng = np.random.default_rng(0)
    shop = data.generate_shop()
    repeats = shop.take(rng.integers(len(shop), size=1500))
    table = pa.concat_tables(
        [shop, repeats.set_column(2, "timestamp", pa.array(repeats["timestamp"].to_numpy() + 999))]
    )
    columns = {
        "ones": np.ones(len(table)),
        "action": rng.choice(["purchase", "view"], len(table)),
        "stars": rng.integers(1, 6, len(table)),
    }
    return pa.table(table.to_pydict() | columns)


def set_first_weight(table, weight):
    """Return `table` with another weight in its first row, which belongs to user 0."""
    return pa.table(table.to_pydict() | {"ones": [weight] + [1.0] * (len(table) - 1)})


def run_job(lfm, directory, table, sets=()):
    path = data.write_parquet(directory / "input.parquet", table)
    lfm("run", "--input", path, "--output", directory, sets=[*data.SMALL_MODEL, *sets])
    return data.group_items_by_user(directory / "recommendations")


def refresh_lists(lfm, directory, table):
    path = data.write_parquet(directory / "later.parquet", table)
    lfm("recommend", "--model", directory / "model", "--input", path, "--output", directory / "later")
    return data.group_items_by_user(directory / "later" / "recommendations")


@pytest.fixture(scope="module")
def default_lists(lfm, tmp_path_factory):
    return run_job(lfm, tmp_path_factory.mktemp("default"), create_log())


@pytest.mark.parametrize("sets", NEUTRAL_SETTINGS, ids=" ".join)
def test_neutral_settings_give_the_default_lists(lfm, tmp_path, default_lists, sets):
    assert run_job(lfm, tmp_path, create_log(), sets) == default_lists
    assert refresh_lists(lfm, tmp_path, create_log()) == default_lists


def test_refresh_of_unweighted_model_stays_unweighted(lfm, tmp_path, default_lists):
    run_job(lfm, tmp_path, create_log(), ["columns.weight=ones"])
    assert refresh_lists(lfm, tmp_path, set_first_weight(create_log(), 5.0)) == default_lists


@pytest.mark.parametrize("format_version", [None, 2], ids=["current format", "format 2"])
def test_unit_weights_apply_to_a_weighted_model(lfm, tmp_path, default_lists, format_version):
    lists = run_job(lfm, tmp_path, set_first_weight(create_log(), 5.0), ["columns.weight=ones"])
    assert lists != default_lists
    if format_version:
        path = tmp_path / "model" / "model.json"
        metadata = json.loads(path.read_text()) | {"format_version": format_version}
        metadata.pop("input_profile", None)
        path.write_text(json.dumps(metadata))
    assert refresh_lists(lfm, tmp_path, create_log()) | {0: None} == lists | {0: None}
    recommender = Recommender.load(tmp_path / "model")
    for user in range(1, 20):
        history = [row for row in create_log().to_pylist() if row["user_id"] == user]
        assert [item for item, _ in recommender.recommend(user=user, history=history)] == lists[user]
