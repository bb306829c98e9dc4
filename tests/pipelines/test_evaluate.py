"""The commands `evaluate` and `compare`."""

import pyarrow as pa
import pytest

from lfm_spark import LFM, rating_metrics, split
from tests.support import data
from tests.support.evaluation import read_metrics_file


@pytest.fixture(scope="module")
def split_paths(tmp_path_factory):
    """Return the (train, test) files of a random split."""
    directory = tmp_path_factory.mktemp("split")
    train, test = split(data.generate_shop(), "random")[0]
    return data.write_parquet(directory / "train.parquet", train), data.write_parquet(directory / "test.parquet", test)


@pytest.mark.parametrize("biased", [True, False])
def test_rating_errors_match_transform_with_cold_start_rows(lfm, tmp_path, biased):
    train, test = data.generate_ratings()
    train = train.filter((train["user_id"].to_numpy() < 110) & (train["item_id"].to_numpy() < 55))
    expected = rating_metrics(LFM(feedback="explicit", factors=8, biased=biased).fit(train).transform(test))
    train_path = data.write_parquet(tmp_path / "train.parquet", train)
    test_path = data.write_parquet(tmp_path / "test.parquet", test)
    sets = ["feedback=explicit", f"model.biased={biased}", *data.SMALL_MODEL]
    lfm("evaluate", "--input", train_path, "--test", test_path, "--output", tmp_path, sets=sets)
    actual = read_metrics_file(tmp_path)["metrics"]["LFM"]
    assert (actual["rmse"], actual["mae"]) == pytest.approx((expected["rmse"], expected["mae"]), rel=1e-5)


@pytest.mark.parametrize("engine_name", ["embedded", pytest.param("spark", marks=pytest.mark.slow)])
def test_compare_reports_every_method_that_the_engine_supports(lfm, shop_file, tmp_path, engine_name):
    sets = ["model.factors=8", "evaluate.split=random", f"engine={engine_name}"]
    output = lfm("compare", "--input", shop_file, "--output", tmp_path, sets=sets)
    metrics = read_metrics_file(tmp_path)["metrics"]
    assert ("MLlib ALS is skipped" in output) == (engine_name == "embedded")
    for name in ("LFM", "UserCF", "ItemCF", *(["MLlib ALS"] if engine_name == "spark" else [])):
        assert metrics[name]["ndcg"] > 3 * metrics["Most popular"]["ndcg"]
        assert metrics[name]["model_mb"] > 0
        assert name in output
        assert name in (tmp_path / "report.html").read_text()


def test_embedded_engine_rejects_explicit_request_for_als(lfm, shop_file):
    output = lfm("compare", "--input", shop_file, status=2, sets=["compare.methods=als", "engine=embedded"])
    assert "engine=spark" in output


def test_kfold_evaluation_of_ratings_reports_each_fold(lfm, tmp_path):
    path = data.write_parquet(tmp_path / "in.parquet", data.generate_ratings()[0])
    sets = ["feedback=explicit", "evaluate.split=kfold", "evaluate.folds=3", *data.SMALL_MODEL]
    lfm("evaluate", "--input", path, "--output", tmp_path / "out", sets=sets)
    result = read_metrics_file(tmp_path / "out")
    assert len({fold["rmse"] for fold in result["folds"]["LFM"]}) == 3
    assert result["metrics"]["LFM"]["rmse"] < 0.7 * result["metrics"]["Mean rating"]["rmse"]
    assert result["verdict"].startswith("LFM beats Mean rating by ")


@pytest.mark.parametrize("layout", ["rows", "nested"])
def test_stored_model_and_its_lists_have_equal_ndcg(lfm, split_paths, tmp_path, layout):
    train_path, test_path = split_paths
    lfm("run", "--input", train_path, "--output", tmp_path, sets=[*data.SMALL_MODEL, f"output.layout={layout}"])
    arguments = ("--test", test_path, "--recommendations", tmp_path / "recommendations")
    lfm("evaluate", "--input", train_path, "--model", tmp_path / "model", "--output", tmp_path, *arguments)
    metrics = read_metrics_file(tmp_path)["metrics"]
    assert metrics["Given lists"]["ndcg"] == pytest.approx(metrics["LFM"]["ndcg"])
    assert f"{metrics['LFM']['ndcg']:.4f}" in lfm("evaluate", *arguments)


def test_stored_model_folds_in_unknown_users(lfm, split_paths, tmp_path):
    train, test = (pa.Table.from_pylist(data.read_rows(path)) for path in split_paths)
    known_path = data.write_parquet(tmp_path / "known.parquet", train.filter(train["user_id"].to_numpy() < 160))
    unknown_path = data.write_parquet(tmp_path / "unknown.parquet", test.filter(test["user_id"].to_numpy() >= 160))
    output_directory = tmp_path / "out"
    lfm("train", "--input", known_path, "--output", output_directory, sets=["model.factors=8"])
    arguments = ("--input", split_paths[0], "--model", output_directory / "model", "--test", unknown_path)
    lfm("evaluate", *arguments, "--output", output_directory)
    metrics = read_metrics_file(output_directory)["metrics"]
    assert metrics["LFM"]["ndcg"] > 3 * metrics["Most popular"]["ndcg"]


@pytest.mark.parametrize("exclude_seen", [True, False])
def test_stored_model_is_not_tested_on_its_training_rows(lfm, split_paths, shop_file, tmp_path, exclude_seen):
    train_path, test_path = split_paths
    lfm("train", "--input", shop_file, "--output", tmp_path, sets=["model.factors=8"])
    arguments = ("--input", train_path, "--test", test_path, "--model", tmp_path / "model")
    output = lfm("evaluate", *arguments, status=2, sets=[f"recommend.exclude_seen={exclude_seen}"])
    assert "the model trained on" in output
