"""Cold-start items get their factors from their attributes."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from tests.support import data
from tests.support.shop_models import MODEL_FITTERS, fit_plain_model

ITEM_IDS = np.arange(88)  # the last 8 are new
CATEGORIES = ITEM_IDS % data.CATEGORY_COUNT
QUANTITIES = CATEGORIES * 1000 + np.random.default_rng(0).permutation(88) * 3
VECTORS = np.eye(6)[CATEGORIES] + np.random.default_rng(0).normal(0, 0.1, (88, 6))
ATTRIBUTES = {
    "price": pa.array(np.exp(QUANTITIES / 300)),
    "integer": pa.array(QUANTITIES),
    "decimal": pa.array(QUANTITIES / 8).cast(pa.decimal128(10, 3)),
    "date": pa.array(QUANTITIES.astype("datetime64[D]")),
    "timestamp": pa.array((data.START_TIMESTAMP + QUANTITIES * 1000).astype("datetime64[s]")),
    "missing": pa.array([np.inf, None, np.nan, *(QUANTITIES[3:] + 0.5)]),
    "vector": pa.array([None, *VECTORS[1:].tolist()]),
    "category_number": pa.array(np.array([7, 900, 8, 901])[CATEGORIES]),
}


@pytest.mark.parametrize("fit_model", MODEL_FITTERS)
def test_categorical_attributes_embed_cold_start_items(fit_model):
    tags = [f"category {item % 4}.any" for item in range(84)]
    items = pa.table({"item_id": np.arange(84), "tags": tags, "kinds": [["a"]] * 84})
    lists = fit_model().recommend(
        n=1, items=items, attributes=["tags", "kinds"], separator=".", allowed_items=items[80:]
    )
    assert data.group_items_by_user(lists) == {user: [80 + user % 4] for user in range(240)}
    assert {row["source"] for row in data.read_rows(lists)} == {"attributes"}


def test_history_of_only_cold_start_items_is_folded_in():
    items = pa.table({"item_id": np.arange(92), "category": np.arange(92) % 4})
    history_items = np.arange(80, 92).reshape(3, 4).T.ravel()
    history = pa.table({"user_id": np.repeat(np.arange(900, 904), 3), "item_id": history_items})
    lists = fit_plain_model().recommend(history, 5, items=items, attributes=["category"])
    assert data.compute_category_precision(data.group_items_by_user(lists)) == 1
    assert set(lists["source"].to_pylist()) == {"fold_in"}


@pytest.mark.parametrize(
    ("name", "suffix"), [*((name, "parquet") for name in ATTRIBUTES), ("price", "csv"), ("date", "csv")]
)
def test_numeric_attribute_embeds_items_with_unseen_values(lfm, published, shop_file, tmp_path, name, suffix):
    items = tmp_path / f"items.{suffix}"
    table = pa.table({"item_id": ITEM_IDS, name: ATTRIBUTES[name]})
    if suffix == "csv":
        pyarrow.csv.write_csv(table, items)
    else:
        data.write_parquet(items, table)
    allowed = data.write_parquet(tmp_path / "new.parquet", item_id=ITEM_IDS[80:])
    sets = f"items.path={items}", f"items.attributes={name}", f"recommend.allowed_items={allowed}", "recommend.n=1"
    lfm("recommend", "--model", published / "model", "--input", shop_file, "--output", tmp_path / "out", sets=sets)
    assert data.compute_category_precision(data.group_items_by_user(tmp_path / "out/recommendations")) > 0.9


def test_unknown_code_gives_no_factors(lfm, published, shop_file, tmp_path):
    items = data.write_parquet(tmp_path / "items.parquet", item_id=ITEM_IDS, brand_id=[*CATEGORIES[:-3], 50, 51, 52])
    sets = f"items.path={items}", "items.attributes=brand_id"
    arguments = "--model", published / "model", "--input", shop_file, "--output", tmp_path / "out"
    assert "5 cold-start items" in lfm("recommend", *arguments, sets=sets)
