"""The commands that derive other tables than the lists from a stored model."""

import pytest

from lfm_spark.cli import launch
from lfm_spark.cli.app import app
from tests.support import data


def test_predict_similar_and_explain_publish_their_tables(lfm, shop_file, out):
    options = ("--model", out / "model", "--output", out)
    lfm("predict", *options, "--input", shop_file)
    lfm("similar", *options, sets=["recommend.n=2"])
    lfm("explain", *options, "--input", shop_file, sets=["recommend.reasons=1"])
    assert list(data.read_rows(out / "predictions")[0]) == ["user_id", "item_id", "timestamp", "prediction"]
    similar_items = data.group_items_by_user(out / "similar_items", "item_id", "similar_item_id")
    assert data.compute_category_precision(similar_items) == 1
    reasons = data.group_items_by_user(out / "explanations", "item_id", "because_item_id")
    assert data.compute_category_precision(reasons) > 0.95


def test_predict_reads_rows_up_to_the_run_date(lfm, shop_file, published, tmp_path):
    options = ("--model", published / "model", "--input", shop_file, "--output", tmp_path)
    lfm("predict", *options, "--run-date", "2024-01-03")
    assert len(data.read_rows(tmp_path / "predictions")) == 3 * 240


def test_command_restarts_if_model_is_replaced_after_settings_are_resolved(lfm, shop_file, out, monkeypatch):
    def publish_new_model(*_):
        monkeypatch.undo()
        sets = ["--set", "model.factors=8", "--set", "recommend.n=3"]
        app(["run", "--input", shop_file, "--output", str(out), *sets], standalone_mode=False)

    monkeypatch.setattr(launch, "find_spark_reason", publish_new_model)
    assert "starting again" in lfm("similar", "--model", out / "model", "--output", out)
    assert len(data.read_rows(out / "similar_items")) == 80 * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "sets"),
    [
        ("recommend", ["recommend.per=kind", "recommend.cap_by=brand", "recommend.cap=1", "output.layout=nested"]),
        ("predict", []),
        ("explain", ["items.attributes=kind"]),
        ("similar", []),
        ("similar", ["similar.by=together"]),
        ("audience", ["items.attributes=kind"]),
        ("export", []),
    ],
    ids=str,
)
def test_both_engines_derive_identical_tables(lfm, published, tmp_path, command, sets):
    brands = [item % 7 for item in range(82)]
    items = data.write_parquet(tmp_path / "items.parquet", item_id=range(82), kind=["a", "b"] * 41, brand=brands)
    options = ["--model", published / "model"]
    if command != "similar":
        options += ["--input", data.write_parquet(tmp_path / "in.parquet", data.generate_shop(user_count=250))]
    if command == "audience":
        options += ["--items", items]
    rows_by_engine = {}
    for engine in ("embedded", "spark"):
        lfm(command, *options, "--output", tmp_path / engine, sets=[*sets, f"items.path={items}", f"engine={engine}"])
        tables = sorted(path for path in (tmp_path / engine).iterdir() if not path.name.startswith("_"))
        rows_by_engine[engine] = [sorted(map(str, data.read_rows(table))) for table in tables]
    assert rows_by_engine["embedded"] == rows_by_engine["spark"]
    assert all(rows_by_engine["embedded"])
