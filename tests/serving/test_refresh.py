"""`Recommender.refresh` loads changed rules without `force`."""

import pyarrow as pa
import pytest

from lfm_spark import InputError, Recommender
from tests.support import data
from tests.support.data import SMALL_MODEL

ALL_ITEMS = set(range(80))


def get_unlisted_items(recommender, user=None):
    return ALL_ITEMS - set(dict(recommender.recommend(user, n=80)))


def write_csv(directory, items):
    (directory / "blocked.csv").write_text("".join(f"{value}\n" for value in ["item_id", *items]))
    return directory / "blocked.csv"


def write_partitions(directory, items):
    for item in items:
        path = directory / "blocked" / f"batch={item}" / "part.parquet"
        if not path.exists():
            data.write_parquet(path, item_id=[item])
    return directory / "blocked"


def write_glob(directory, items):
    return write_partitions(directory, items) / "*" / "*.parquet"


def write_delta(directory, items):
    deltalake = pytest.importorskip("deltalake")
    deltalake.write_deltalake(directory / "blocked", pa.table({"item_id": items}), mode="overwrite")
    return directory / "blocked"


@pytest.mark.parametrize("write_table", [write_csv, write_partitions, write_glob, write_delta])
def test_refresh_reloads_changed_block_list_once(published, tmp_path, write_table):
    recommender = Recommender.load(published / "model", blocked_items=write_table(tmp_path, [1]))
    assert not recommender.refresh()
    write_table(tmp_path, [1, 2])
    assert recommender.refresh()
    assert get_unlisted_items(recommender) == {1, 2}
    assert not recommender.refresh()


def test_refresh_reloads_the_models_own_exclusions(lfm, shop_file, tmp_path):
    path = tmp_path / "exclusions.parquet"
    data.write_parquet(path, user_id=[4], item_id=[1])
    output_directory = tmp_path / "output"
    sets = [*SMALL_MODEL, f"recommend.exclusions={path}"]
    lfm("train", "--input", shop_file, "--output", output_directory, sets=sets)
    recommender = Recommender.load(output_directory / "model")
    data.write_parquet(path, user_id=[4], item_id=[2])
    assert recommender.refresh()
    assert get_unlisted_items(recommender, 4) == {2, *data.group_items_by_user(data.generate_shop())[4]}


def test_refresh_keeps_old_rules_while_block_list_is_missing(published, tmp_path):
    path = write_csv(tmp_path, [1])
    recommender = Recommender.load(published / "model", blocked_items=path)
    path.unlink()
    with pytest.raises(InputError, match="does not exist"):
        recommender.refresh()
    assert get_unlisted_items(recommender) == {1}
    write_csv(tmp_path, [2])
    assert recommender.refresh()
    assert get_unlisted_items(recommender) == {2}


def test_refresh_applies_rules_of_later_recommend_command(lfm, out, shop_file, tmp_path):
    recommender = Recommender.load(out / "model")
    sets = [f"recommend.blocked_items={write_csv(tmp_path, [1, 2])}"]
    lfm("recommend", "--model", out / "model", "--input", shop_file, "--output", out, sets=sets)
    assert recommender.refresh()
    assert get_unlisted_items(recommender) == {1, 2}
    assert not recommender.refresh()


def test_load_rejects_exclusions_that_match_only_after_case_folding(lfm, tmp_path):
    shop = data.generate_shop()
    shop = shop.set_column(1, "item_id", pa.array([f"SKU{item}" for item in shop["item_id"].to_pylist()]))
    path = data.write_parquet(tmp_path / "shop.parquet", shop)
    lfm("train", "--input", path, "--output", tmp_path / "output", sets=SMALL_MODEL)
    exclusions = data.write_parquet(tmp_path / "exclusions.parquet", user_id=[4], item_id=["sku1"])
    with pytest.raises(InputError, match="'sku1' for 'SKU1'"):
        Recommender.load(tmp_path / "output" / "model", exclusions=exclusions)
