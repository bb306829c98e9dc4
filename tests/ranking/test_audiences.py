"""The best users for given items."""

import numpy as np
import pytest

from lfm_spark.ranking import top_users
from tests.support import data
from tests.support.data import SMALL_MODEL
from tests.support.shop_models import fit_plain_model


def group_users_by_item(source):
    return data.group_items_by_user(source, "item_id", "user_id")


def test_audience_has_active_users_of_item_category(lfm, tmp_path):
    rng = np.random.default_rng(0)
    events = []
    for user in range(400):  # the first 200 have been inactive for 240 days
        days = rng.integers(0, 30, 8) + (0 if user < 200 else 270)
        user_items = rng.permutation(20)[:8] * 4 + user % 4
        events += zip([user] * 8, user_items, data.START_TIMESTAMP + days * data.SECONDS_PER_DAY, strict=True)
    users, items, timestamps = np.array(events).T
    path = data.write_parquet(tmp_path / "in.parquet", user_id=users, item_id=items, timestamp=timestamps)
    catalog = data.write_parquet(tmp_path / "items.parquet", item_id=range(84), category=np.arange(84) % 4)
    requested = data.write_parquet(tmp_path / "requested.parquet", item_id=[5, 82])
    output_directory = tmp_path / "output"
    lfm("train", "--input", path, "--output", output_directory, sets=SMALL_MODEL)
    command = ("audience", "--model", output_directory / "model", "--output", output_directory, "--items")
    assert "such as 82" in lfm(*command, requested, status=2)
    lfm(*command, requested, sets=["audience.n=20", f"items.path={catalog}", "items.attributes=category"])
    audiences = group_users_by_item(output_directory / "audiences")
    assert {item: len(audience) for item, audience in audiences.items()} == {5: 20, 82: 20}
    assert data.compute_category_precision(audiences) == 1  # 0.25 by chance
    assert np.mean(np.array(list(audiences.values())) >= 200) >= 0.9  # 0.5 by chance
    assert not set(audiences[5]) & set(users[items == 5])
    all_items = data.write_parquet(tmp_path / "all.parquet", item_id=range(80))
    assert "limit" in lfm(*command, all_items, sets=["audience.n=1000000"], status=2)


def test_audience_merged_from_partitions_is_prefix_of_full_ranking(lfm, shop_file, tmp_path):
    requested = data.write_parquet(tmp_path / "requested.parquet", item_id=range(6))
    output_directory = tmp_path / "output"
    lfm("train", "--input", shop_file, "--output", output_directory, sets=[*SMALL_MODEL, "train.blocks=3"])

    def compute_audiences(n):
        arguments = ("--model", output_directory / "model", "--items", requested, "--output", output_directory)
        lfm("audience", *arguments, sets=[f"audience.n={n}"])
        return group_users_by_item(output_directory / "audiences")

    assert compute_audiences(15) == {item: users[:15] for item, users in compute_audiences(240).items()}


@pytest.mark.parametrize("rows_per_task", [1, 50])
def test_audiences_do_not_depend_on_merge_task_count(monkeypatch, rows_per_task):
    model = fit_plain_model()
    expected = group_users_by_item(model.audience(list(range(7)), n=15))
    monkeypatch.setattr(top_users, "_ROWS_PER_MERGE_TASK", rows_per_task)
    assert group_users_by_item(model.audience(list(range(7)), n=15)) == expected
