"""The HTML report."""

import pyarrow as pa
import pytest

from lfm_spark.reporting import html
from tests.support import data


@pytest.fixture
def input_with_markup(tmp_path):
    """Return an input file whose user ids contain HTML."""
    table = data.generate_shop()
    users = pa.array([f"<script>'someone{user}" for user in table["user_id"].to_pylist()])
    return data.write_parquet(tmp_path / "in.parquet", table.set_column(0, "user_id", users))


def test_report_escapes_ids_and_titles(lfm, input_with_markup, tmp_path):
    titles = [f'<img src="x"> {item}' for item in range(80)]
    items_path = data.write_parquet(tmp_path / "items.parquet", item_id=range(80), title=titles)
    sets = ["model.factors=8", f"items.path={items_path}", "validation.split=random", "validation.every=20"]
    sets += ["blend.split=none", "output.report_users=true"]
    lfm("run", "--input", input_with_markup, "--output", tmp_path / "out", sets=sets)
    page = (tmp_path / "out" / "report.html").read_text()
    assert [text for text in ("<script", "<img", "http") if text in page] == []
    for text in ("&lt;script&gt;", "&lt;img src=", "Validation NDCG", "Most popular", "Class 2"):
        assert text in page


@pytest.mark.parametrize("command", ["run", "evaluate", "compare"])
def test_evaluation_starts_with_conclusion_and_omits_user_ids(lfm, input_with_markup, tmp_path, command):
    sets = ["model.factors=8", "engine=embedded"]
    lfm(command, "--input", input_with_markup, "--output", tmp_path / "out", sets=sets)
    page = (tmp_path / "out" / "report.html").read_text()
    heading = "<h2>The model on held-out rows</h2>\n" if command == "run" else "</h1>\n"
    assert page.partition(heading)[2].startswith('<p class="verdict">LFM ')
    assert [text for text in ("Trending", "What it means", "followers") if text not in page] == []
    assert [text for text in ("someone", "Sample users") if text in page] == []


@pytest.mark.parametrize("command", ["run", "evaluate"])
def test_stale_report_is_removed_when_reports_are_disabled(lfm, shop_file, tmp_path, command):
    lfm(command, "--input", shop_file, "--output", tmp_path, sets=["model.factors=8"])
    assert (tmp_path / "report.html").exists()
    lfm(command, "--input", shop_file, "--output", tmp_path, sets=data.SMALL_MODEL)
    assert not (tmp_path / "report.html").exists()


def test_report_error_does_not_fail_the_run(lfm, shop_file, tmp_path, monkeypatch):
    arguments = ("run", "--input", shop_file, "--output", tmp_path)
    lfm(*arguments, sets=["model.factors=8"])
    monkeypatch.setattr(html, "cluster_items", lambda _: 1 / 0)
    assert "no report: division by zero" in lfm(*arguments, sets=["model.factors=8"])
    assert len(data.read_rows(tmp_path / "recommendations")) == 2400
    assert not (tmp_path / "report.html").exists()


@pytest.mark.parametrize("is_enabled", [True, False])
def test_foreign_report_file_is_preserved(lfm, shop_file, tmp_path, is_enabled):
    (tmp_path / "report.html").write_text("foreign")
    sets = ["model.factors=8", f"output.report={is_enabled}"]
    output = lfm("run", "--input", shop_file, "--output", tmp_path, sets=sets)
    assert ("no report" in output) == is_enabled
    assert (tmp_path / "report.html").read_text() == "foreign"
