"""A refresh advances the model by newer rows, and publishes its state for `Recommender`."""

import stat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from lfm_spark import LFMModel, Recommender
from lfm_spark.errors import InputError
from tests.support import data
from tests.support.commands import SHOP, run_on_table
from tests.support.news import ITEMS_PER_DAY, generate_news

MIDNIGHT = data.START_TIMESTAMP + 20 * data.SECONDS_PER_DAY
LOG = generate_news(21)
NIGHT = LOG.filter(pc.field("timestamp") < MIDNIGHT)
AFTERNOON = LOG.filter(pc.field("timestamp") < MIDNIGHT + 16 * 3600)
FIRST_NEW_ITEM = 23 * ITEMS_PER_DAY


def read_lists(directory, name="recommendations"):
    return data.group_items_by_user(directory / "out" / name)


def serve_lists(recommender, users):
    return {user: list(dict(recommender.recommend(user))) for user in users}


def add_purchase(user, item):
    row = {"user_id": [user], "item_id": [item], "timestamp": [data.START_TIMESTAMP + 11 * data.SECONDS_PER_DAY]}
    return pa.concat_tables([SHOP, pa.table(row)])


@pytest.fixture
def night_lists(lfm, tmp_path):
    run_on_table(lfm, tmp_path, NIGHT, sets=data.SMALL_MODEL)
    return read_lists(tmp_path)


@pytest.mark.parametrize("engine_name", ["embedded", pytest.param("spark", marks=pytest.mark.end_to_end)])
def test_refresh_lists_new_items_in_table_python_and_service(lfm, tmp_path, night_lists, engine_name):
    recommender = Recommender.load(tmp_path / "out" / "model")
    run_on_table(lfm, tmp_path, AFTERNOON, command="recommend", sets=[f"engine={engine_name}"])
    lists = read_lists(tmp_path)
    new_items = {
        user: [item for item in items[:3] if item >= FIRST_NEW_ITEM] for user, items in lists.items() if user % 2
    }
    assert np.mean([bool(items) for items in new_items.values()]) > 0.8
    assert np.mean([item % 4 == user // 2 % 4 for user, items in new_items.items() for item in items]) > 0.8
    model = LFMModel.load(tmp_path / "out" / "model", engine="embedded")
    assert data.group_items_by_user(model.recommend(AFTERNOON)) == lists
    assert serve_lists(recommender, lists) == night_lists
    assert recommender.refresh()
    assert serve_lists(recommender, lists) == lists
    assert not recommender.refresh()


def test_refresh_on_the_models_own_history_restores_its_lists(lfm, tmp_path, night_lists):
    run_on_table(lfm, tmp_path, AFTERNOON, command="recommend")
    run_on_table(lfm, tmp_path, NIGHT, command="recommend")
    assert read_lists(tmp_path) == night_lists
    assert serve_lists(Recommender.load(tmp_path / "out" / "model"), night_lists) == night_lists


def test_block_list_applies_to_new_items(lfm, tmp_path, night_lists):
    blocked = data.write_parquet(tmp_path / "blocked.parquet", item_id=range(FIRST_NEW_ITEM, FIRST_NEW_ITEM + 6))
    run_on_table(lfm, tmp_path, AFTERNOON, command="recommend", sets=[f"recommend.blocked_items={blocked}"])
    served = serve_lists(Recommender.load(tmp_path / "out" / "model"), night_lists)
    assert served == read_lists(tmp_path)
    assert min(item for items in served.values() for item in items if item >= FIRST_NEW_ITEM) == FIRST_NEW_ITEM + 6


@pytest.mark.parametrize(
    ("options", "sets", "refresh_sets"),
    [
        ([], ["train.loss=squared"], []),
        (["--run-date", "2024-01-10"], [], []),
        (["--run-date", "2024-01-10"], [], ["recommend.only_changed=true"]),
        ([], ["output.format=delta"], []),
    ],
    ids=["no blend", "dated", "only changed", "delta"],
)
def test_service_stops_offering_what_was_bought_since_the_night(lfm, tmp_path, options, sets, refresh_sets):
    run_on_table(lfm, tmp_path, SHOP, *options, sets=[*data.SMALL_MODEL, *sets])
    recommender = Recommender.load(tmp_path / "out" / "model")
    item = recommender.recommend(3)[0][0]
    run_on_table(lfm, tmp_path, add_purchase(3, item), command="recommend", sets=refresh_sets)
    assert recommender.refresh()
    assert item not in dict(recommender.recommend(3, n=80))


def test_next_model_deletes_the_state_and_a_backfill_keeps_it(lfm, tmp_path):
    state = tmp_path / "out" / "_refresh"
    run_on_table(lfm, tmp_path, SHOP, "--run-date", "2024-01-09", sets=data.SMALL_MODEL)
    run_on_table(lfm, tmp_path, SHOP, command="recommend")
    files = data.snapshot_files(state)
    run_on_table(lfm, tmp_path, SHOP, "--run-date", "2024-01-08", sets=data.SMALL_MODEL)
    run_on_table(lfm, tmp_path, SHOP, "--run-date", "2024-01-08", command="recommend")
    assert data.snapshot_files(state) == files != {}
    with pytest.raises(InputError, match="state of a refresh"):
        LFMModel.load(state)
    run_on_table(lfm, tmp_path, SHOP, "--run-date", "2024-01-10", sets=data.SMALL_MODEL)
    assert not state.exists()


def test_rejected_refresh_and_another_output_get_no_state(lfm, out, shop_file, tmp_path):
    run_on_table(lfm, tmp_path, SHOP[:90], command="recommend", status=3)
    lfm("recommend", "--model", out / "model", "--input", shop_file, "--output", tmp_path / "other")
    assert not list(tmp_path.glob("*/_refresh"))


def test_state_is_as_private_as_the_model(lfm, out, tmp_path):
    (out / "model").chmod(0o700)
    run_on_table(lfm, tmp_path, add_purchase(3, 1), command="recommend")
    assert stat.S_IMODE((out / "_refresh").stat().st_mode) == 0o700


def test_new_item_may_exceed_the_range_of_the_models_id_type(lfm, tmp_path):
    run_on_table(lfm, tmp_path, SHOP.set_column(1, "item_id", SHOP["item_id"].cast(pa.int16())), sets=data.SMALL_MODEL)
    run_on_table(lfm, tmp_path, add_purchase(3, 2**40), command="recommend")
    assert 2**40 in dict(Recommender.load(tmp_path / "out" / "model").recommend(7, n=81))
