"""Training on minimal and on highly skewed interaction matrices."""

import numpy as np
import pyarrow as pa
import pytest

from lfm_spark import LFM
from tests.support import data

JOIN_OPTIONS = pytest.param({"method": "join"}, marks=pytest.mark.slow)


def convert_for_method(request, options, table):
    """Return `table`, as a Spark DataFrame for the join method, which requires one."""
    return request.getfixturevalue("frame")(table) if "method" in options else table


@pytest.mark.parametrize(
    "options", [{}, {"blocks": 3, "epochs": 1}, JOIN_OPTIONS, {"ratio": 2}, {"feedback": "explicit"}], ids=str
)
@pytest.mark.parametrize(("users", "items", "expected"), [([1], [1], {}), ([1, 1, 2], [1, 2, 1], {2: [2]})])
def test_minimal_input_lists_only_unseen_items(request, options, users, items, expected):
    df = convert_for_method(
        request, options, pa.table({"user_id": users, "item_id": items, "rating": [3] * len(users)})
    )
    assert data.group_items_by_user(LFM(factors=8, **options).fit(df).recommend(df)) == expected


def test_run_on_one_row_publishes_empty_table(lfm, tmp_path):
    file = data.write_parquet(tmp_path / "in.parquet", user_id=["a"], item_id=["b"])
    lfm("run", "--input", file, "--output", tmp_path / "out", sets=["model.factors=8"])
    assert data.read_rows(tmp_path / "out" / "recommendations") == []
    assert (tmp_path / "out" / "report.html").exists()


@pytest.mark.parametrize("options", [{}, JOIN_OPTIONS], ids=str)
def test_skewed_user_and_item_degrees_give_full_lists(request, options):
    table = data.generate_shop().drop(["timestamp"])
    bot = pa.table({"user_id": [999] * 5000, "item_id": np.arange(1, 5001)})
    universal_item = pa.table({"user_id": np.arange(240), "item_id": [5000] * 240})
    df = convert_for_method(request, options, pa.concat_tables([table, bot, universal_item]))
    lists = data.group_items_by_user(LFM(factors=8, **options).fit(df).recommend(df, 3))
    assert lists.pop(999) == [0]
    assert [len(items) for items in lists.values()] == [3] * 240
    if not options:  # with the join method, most of the few negatives are the bot's items
        assert data.compute_category_precision(lists) > 0.9
