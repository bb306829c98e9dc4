"""The command `demo`."""

import pytest

from tests.support.evaluation import read_metrics_file


@pytest.mark.parametrize("engine_name", ["embedded", pytest.param("spark", marks=pytest.mark.slow)])
def test_demo_recommends_purchased_genres_and_outperforms_baselines(lfm, tmp_path, engine_name):
    output = lfm("demo", "--output", tmp_path, sets=["model.factors=8", f"engine={engine_name}"])
    samples = output.split(" bought\n")[1:]
    assert len(samples) == 3
    for sample in samples:
        purchases, recommendations = sample.split("and might like\n")
        top_genre = recommendations.splitlines()[0].rpartition("(")[2]
        assert top_genre in purchases
    assert "<title>Your lists, " in (tmp_path / "report.html").read_text()
    differences = read_metrics_file(tmp_path)["differences"]
    assert all(differences[name]["low"] > 0.03 for name in ("Time-blind LFM", "Trending", "Most popular"))
