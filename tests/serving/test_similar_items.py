"""`Recommender.similar` against the table of `lfm similar`."""

from collections import defaultdict

import pyarrow as pa
import pytest

from lfm_spark import InputError, Recommender
from tests.support import baskets, data
from tests.support.commands import run_on_table

ORDERS = baskets.generate_orders()


def train_model(lfm, tmp_path, by):
    """Train with cold-start items and a block list, and return the model's directory."""
    sets = [
        *data.SMALL_MODEL,
        "columns.basket=order",
        f"similar.by={by}",
        f"items.path={data.write_parquet(tmp_path / 'items.parquet', baskets.generate_item_table())}",
        "items.attributes=kind",
        f"recommend.blocked_items={data.write_parquet(tmp_path / 'blocked.parquet', item_id=[3])}",
    ]
    run_on_table(lfm, tmp_path, ORDERS, sets=sets)
    return tmp_path / "out" / "model"


def read_similar_items(lfm, model, output, sets=()):
    lfm("similar", "--model", model, "--output", output, sets=sets)
    lists = defaultdict(list)
    for row in sorted(data.read_rows(output / "similar_items"), key=lambda row: row["rank"]):
        lists[row["item_id"]].append((row["similar_item_id"], row["score"]))
    return lists


@pytest.mark.parametrize("by", ["factors", "together", "basket"])
def test_similar_equals_table_before_and_after_a_refresh(lfm, tmp_path, by):
    model = train_model(lfm, tmp_path, by)
    table = read_similar_items(lfm, model, tmp_path / "pages")
    assert {3, 100, 102} <= table.keys()
    recommender = Recommender.load(model)

    def check_lists():
        for item, rows in table.items():
            assert recommender.similar(item) == [(other, pytest.approx(score, abs=1e-6)) for other, score in rows]
        assert 3 not in dict(recommender.similar(2, n=1000))

    check_lists()
    assert recommender.similar(0, n=2) == recommender.similar(0)[:2]
    with pytest.raises(InputError, match="does not know the item 200"):
        recommender.similar(200)

    later = data.START_TIMESTAMP + 6 * data.SECONDS_PER_DAY
    new_rows = {"user_id": [0, 0, 1], "item_id": [200, 100, 200], "order": [9] * 3, "timestamp": [later] * 3}
    run_on_table(lfm, tmp_path, pa.concat_tables([ORDERS, pa.table(new_rows)]), command="recommend")
    assert recommender.refresh()
    check_lists()
    assert recommender.similar(200)


def test_similar_rejects_a_basket_column_that_the_model_did_not_store(lfm, published, tmp_path):
    sets = ["similar.by=basket", "columns.basket=order"]
    assert "give --input" in lfm("similar", "--model", published / "model", "--output", tmp_path, sets=sets, status=2)


@pytest.mark.slow
def test_similarity_by_basket_is_identical_on_spark(lfm, tmp_path):
    model = train_model(lfm, tmp_path, "basket")
    expected = read_similar_items(lfm, model, tmp_path / "embedded")
    assert read_similar_items(lfm, model, tmp_path / "spark", ["engine=spark"]) == expected
