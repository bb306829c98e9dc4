"""Exported vectors give the model's dense scores in a vector index."""

import re

import faiss
import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.support import data
from tests.support.data import SMALL_MODEL
from tests.support.paths import REPOSITORY_ROOT

PAGE = REPOSITORY_ROOT / "docs" / "service.md"


@pytest.mark.parametrize("feedback", ["implicit", "explicit"])
def test_faiss_on_exported_vectors_gives_dense_top_10(lfm, tmp_path, feedback):
    path = data.write_parquet(tmp_path / "in.parquet", data.generate_ratings()[0])
    blocked = data.write_parquet(tmp_path / "blocked.parquet", item_id=[3])
    rules = ["recommend.exclude_seen=false", f"recommend.blocked_items={blocked}", f"feedback={feedback}"]
    output_directory = tmp_path / "output"
    lfm("run", "--input", path, "--output", output_directory, sets=[*SMALL_MODEL, *rules])
    lfm("export", "--model", output_directory / "model", "--output", output_directory)
    users = pq.read_table(output_directory / "user_vectors")
    items = pq.read_table(output_directory / "item_vectors")
    index = faiss.IndexFlatIP(10)
    index.add(np.array(items["vector"].to_pylist(), np.float32))
    scores, item_indices = index.search(np.array(users["vector"].to_pylist(), np.float32), 10)
    actual = dict(zip(users["user_id"].to_pylist(), items["item_id"].to_numpy()[item_indices].tolist(), strict=True))
    assert actual == data.group_items_by_user(output_directory / "recommendations")
    np.testing.assert_allclose(scores.ravel(), pq.read_table(output_directory / "recommendations")["score"], atol=1e-5)


def test_exported_vectors_of_first_stage_omit_only_sparse_scores(lfm, shop_file, published, tmp_path):
    model = published / "model"
    lfm("export", "--model", model, "--output", tmp_path)
    users = {row["user_id"]: np.array(row["vector"]) for row in data.read_rows(tmp_path / "user_vectors")}
    items = {row["item_id"]: np.array(row["vector"]) for row in data.read_rows(tmp_path / "item_vectors")}
    lfm(
        "recommend",
        "--model",
        model,
        "--input",
        shop_file,
        "--output",
        tmp_path,
        sets=["recommend.n=80", "blend.rerank=false"],
    )
    # No transition crosses categories, so these rows have no sparse score.
    rows = [row for row in data.read_rows(tmp_path / "recommendations") if row["user_id"] % 4 != row["item_id"] % 4]
    assert len(rows) == 240 * 60
    dense_scores = [users[row["user_id"]] @ items[row["item_id"]] for row in rows]
    np.testing.assert_allclose(dense_scores, [row["score"] for row in rows], atol=1e-4)


@pytest.mark.parametrize("run_dates", [[None], ["2024-01-08", "2024-01-10"]], ids=["undated", "dated"])
def test_documented_faiss_example_returns_newest_lists(lfm, tmp_path, monkeypatch, run_dates):
    shop = data.generate_shop()
    shop = shop.set_column(1, "item_id", [[f"sku{item}" for item in shop["item_id"].to_pylist()]])
    path = data.write_parquet(tmp_path / "shop.parquet", shop)
    output_directory = tmp_path / "lake" / "lfm"
    sets = [*SMALL_MODEL, "model.factors=64", "blend.split=none", "recommend.exclude_seen=false"]
    for run_date in run_dates:
        options = ["--output", output_directory, *(["--run-date", run_date] if run_date else [])]
        lfm("run", "--input", path, *options, sets=sets)
        lfm("export", "--model", output_directory / "model", *options)
    (example,) = [code for code in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S) if "faiss" in code]
    monkeypatch.chdir(tmp_path)
    variables = {}
    exec(example, variables)

    assert variables["index"].ntotal == 80
    actual = dict(zip(variables["user_ids"].tolist(), variables["top_items"].tolist(), strict=True))
    assert actual == data.group_items_by_user(
        output_directory / "recommendations" / (f"run_date={run_date}" if run_date else "")
    )
