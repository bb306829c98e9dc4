"""The effect of single options: `python -m benchmarks.ablations [fold-in] [cold-start] [novelty] [warm-start]`."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import datasets
from benchmarks.commands import collect_metrics, run_lfm, select_sections
from benchmarks.datasets import DATA_DIRECTORY, PAIR_COLUMNS
from benchmarks.results import publish_table
from lfm_spark import LFM, LFMModel, ranking_metrics

DATASETS = ("ml-1m", "gowalla")
KEYWORDS_BY_LOSS = {"softmax": {}, "logistic": {"loss": "logistic"}}
ORDERS_PATH = DATA_DIRECTORY / "online-retail" / "orders.parquet"


def load_pairs(dataset: str) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Load the training and test pairs of a random split, without timestamps."""
    split = datasets.load_ranking_split(dataset)
    train, test = (pl.DataFrame(table.select(PAIR_COLUMNS)).sort(PAIR_COLUMNS) for table in split)
    return train, test


def build_holdout_filter(rows: pl.DataFrame, column: str) -> pl.Expr:
    """Return an expression that is true for a random tenth of the ids in `column`."""
    ids = rows[column].unique().sort().to_numpy()
    return pl.col(column).is_in(np.random.default_rng(0).permutation(ids)[::10].tolist())


def score_pairs(model: LFMModel, history: pl.DataFrame, pairs: pl.DataFrame) -> dict[int, float]:
    """Return the score of each user's one pair in `pairs`, if it is in the user's top 1,000."""
    lists = model.recommend(history, 1000).join(pairs, PAIR_COLUMNS, "semi")
    return dict(lists.select("user_id", "score").rows())


def compute_explanation_fidelity(model: LFMModel, history: pl.DataFrame) -> float:
    """Return the fraction of users for whom removing the top reason lowers a score more than removing another item."""
    reasons = model.explain(history, 10, reasons=1).filter(pl.col("rank") == 1 + pl.col("user_id") % 10)
    top_reasons = reasons.select("user_id", item_id="because_item_id")
    without_reason = history.join(top_reasons, PAIR_COLUMNS, "anti").sort(PAIR_COLUMNS)
    shuffled = without_reason[np.random.default_rng(0).permutation(len(without_reason))]
    without_random_item = history.join(shuffled.unique("user_id", keep="first"), PAIR_COLUMNS, "anti")
    ablated_scores = score_pairs(model, without_reason, reasons)
    control_scores = score_pairs(model, without_random_item, reasons)
    lower_count = sum(ablated_scores.get(user, float("-inf")) < score for user, score in control_scores.items())
    return lower_count / len(reasons)


def benchmark_fold_in() -> None:
    rows = []
    for dataset in DATASETS:
        train, test = load_pairs(dataset)
        is_held_out = build_holdout_filter(train, "user_id")
        history = train.filter(is_held_out)
        relevant = test.filter(is_held_out)
        for loss, keywords in KEYWORDS_BY_LOSS.items():
            full_model = LFM(**keywords).fit(train)
            holdout_model = LFM(**keywords).fit(train.filter(~is_held_out))
            trained_ndcg = ranking_metrics(full_model.recommend(history), relevant)["ndcg"]
            fold_in_ndcg = ranking_metrics(holdout_model.recommend(history), relevant)["ndcg"]
            fidelity = compute_explanation_fidelity(full_model, history)
            ndcg_cells = [f"{trained_ndcg:.4f}", f"{fold_in_ndcg:.4f}", f"{fold_in_ndcg / trained_ndcg:.1%}"]
            rows.append([dataset, loss, *ndcg_cells, f"{fidelity:.1%}"])
    header = ["Data", "Loss", "NDCG@10, trained", "Folded in", "Ratio", "Top reason matters more"]
    publish_table("fold-in", header, rows, label_columns=2)


def benchmark_cold_start() -> None:
    train, test = load_pairs("ml-1m")
    items = pl.read_parquet(DATA_DIRECTORY / "ml-1m" / "items.parquet")
    is_held_out = build_holdout_filter(train, "item_id")
    history = train.filter(~is_held_out)
    relevant = pl.concat([train, test]).filter(is_held_out)
    cold_items = relevant.select("item_id").unique().sort("item_id")
    genre_lists = LFM().fit(history).recommend(history, items=items, attributes=["genres"], allowed_items=cold_items)
    all_pairs = history.select("user_id").unique().join(cold_items, how="cross").sort(PAIR_COLUMNS)
    random_lists = all_pairs.with_columns(score=np.random.default_rng(0).random(len(all_pairs)))
    genre_ndcg = ranking_metrics(genre_lists, relevant)["ndcg"]
    random_ndcg = ranking_metrics(random_lists, relevant)["ndcg"]
    row = [f"{genre_ndcg:.4f}", f"{random_ndcg:.4f}", f"{genre_ndcg / random_ndcg:.1f}×"]
    publish_table("cold-start", ["NDCG@10, by genre", "Random order", "Ratio"], [row], label_columns=0)


def benchmark_novelty() -> None:
    rows = []
    for dataset in DATASETS:
        train, test = load_pairs(dataset)
        model = LFM().fit(train)
        for novelty in (0, 0.25, 0.5, 1):
            metrics = ranking_metrics(model.recommend(train, novelty=novelty), test, train)
            cells = [f"{metrics['ndcg']:.4f}", f"{metrics['coverage']:.1%}", f"{metrics['popularity']:.2f}"]
            rows.append([dataset, str(novelty), *cells])
    publish_table("novelty", ["Data", "`recommend.novelty`", "NDCG@10", "Coverage", "Popularity"], rows)


def evaluate_daily_runs(directory: Path, run_dates: Sequence[str], seed: int, test_path: Path) -> tuple[int, float]:
    """Run `lfm run` on each date with warm starts. Return the last model's epoch count and NDCG@10."""
    settings = ["columns.rating=quantity", "train.warm_start=true", f"seed={seed}", "output.report=false"]
    for run_date in run_dates:
        run_lfm("run", "--input", ORDERS_PATH, "--output", directory, "--run-date", run_date, settings=settings)
    model_path = directory / "model" / f"run_date={run_dates[-1]}"
    history_options = ("--input", ORDERS_PATH, "--run-date", run_dates[-1])
    metrics = collect_metrics("evaluate", *history_options, "--model", model_path, "--test", test_path)
    return len(json.loads((model_path / "model.json").read_text())["losses"]), metrics["LFM"]["ndcg"]


def benchmark_warm_start() -> None:
    """Compare one run on Online Retail with two consecutive daily runs, on the orders of the following weeks."""
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        test_path = Path(directory, "test.parquet")
        is_test = pl.col("timestamp") >= 1321401600  # 2011-11-16 UTC
        pl.read_parquet(ORDERS_PATH).filter(is_test).write_parquet(test_path)
        for label, run_dates in {"Cold": ["2011-11-15"], "Warm": ["2011-11-14", "2011-11-15"]}.items():
            runs = [
                evaluate_daily_runs(Path(directory, f"{label}-{seed}"), run_dates, seed, test_path)
                for seed in (1, 2, 3)
            ]
            epoch_count = runs[0][0]
            rows.append([label, str(epoch_count), *(f"{ndcg:.4f}" for _, ndcg in runs)])
    publish_table("warm-start", ["Start", "Epochs", "NDCG@10, seed 1", "2", "3"], rows)


SECTIONS = {
    "fold-in": benchmark_fold_in,
    "cold-start": benchmark_cold_start,
    "novelty": benchmark_novelty,
    "warm-start": benchmark_warm_start,
}

if __name__ == "__main__":
    for run_section in select_sections(SECTIONS):
        run_section()
