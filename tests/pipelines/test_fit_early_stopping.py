"""Early stopping of a rating model that overfits."""

from lfm_spark.datasets.loading import load_history
from lfm_spark.pipelines.fit import fit_model
from tests.support import data
from tests.support.training import build_test_settings, collect_embeddings


def test_early_stopping_selects_best_epoch_and_trains_on_every_row(embedded, tmp_path):
    table = data.generate_ratings(density=0.15, noise=0.6)[0]
    keywords = {"user_reg": 0, "item_reg": 0, "shrinkage": 0, "epochs": 100, "validation_every": 4}
    settings = build_test_settings(feedback="explicit", validation_split="random", validation_fraction=0.2, **keywords)
    input_table = embedded.read_table([data.write_parquet(tmp_path / "ratings.parquet", table)])
    model = fit_model(load_history(embedded, input_table, settings), settings)
    validation = model.metadata.validation
    assert validation.best_epoch == min(validation.curve, key=lambda point: point[1])[0]
    assert validation.curve[-1][0] == validation.best_epoch + 12 < 100
    users, _ = collect_embeddings(model.factors)
    assert users.counts.sum() == len(table)
