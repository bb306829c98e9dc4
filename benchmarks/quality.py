"""Quality on random splits, against baselines: `python -m benchmarks.quality [ranking] [classic] [ratings]`."""

import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from benchmarks import datasets, factor_metrics, peers
from benchmarks.commands import collect_metrics, run_lfm, select_sections
from benchmarks.datasets import Split
from benchmarks.generate import SCRATCH_DIRECTORY
from benchmarks.processes import REPOSITORY_ROOT
from benchmarks.results import publish_table

CLASSIC_CONFIG = ("--config", REPOSITORY_ROOT / "conf" / "classic.toml")
EMBEDDED_ENGINE = "engine=embedded"  # also after the `join` draw has started Spark in this process


def write_split(name: str, split: Split) -> tuple[Path, Path]:
    return split.write_tables(SCRATCH_DIRECTORY / "splits" / name)


def evaluate_run(
    paths: tuple[Path, Path], n: int, *arguments: object, settings: tuple[str, ...] = ()
) -> dict[str, dict[str, Any]]:
    """Run `lfm run`. Return the metrics of its table as "Given lists", and of the baseline as "Most popular"."""
    train_path, test_path = paths
    base_settings = [f"recommend.n={n}", EMBEDDED_ENGINE]
    with tempfile.TemporaryDirectory() as directory:
        run_lfm("run", "--input", train_path, "--output", directory, *arguments, settings=[*base_settings, *settings])
        test_options = ("--test", test_path, "--recommendations", f"{directory}/recommendations")
        return collect_metrics("evaluate", "--input", train_path, *test_options, settings=base_settings)


def sample_items(split: Split, item_count: int) -> Split:
    """Keep only the rows of `item_count` random training items."""
    items = np.random.default_rng(0).choice(pc.unique(split.train["item_id"]).sort(), item_count, replace=False)
    return Split(*(table.filter(pc.field("item_id").isin(items)) for table in split))


def evaluate_implicit_als(dataset: str, split: Split, n: int) -> dict[str, float]:
    from benchmarks.peers import implicit_als

    data = factor_metrics.index_split(split)
    fit = implicit_als.fit_model(data.train, **peers.read_tuned_settings("implicit", dataset))
    scores = factor_metrics.compute_ranking_scores(data, fit.factors, n)
    return {"ndcg": scores.ndcg, "recall_per_user": scores.recall}


def benchmark_ranking() -> None:
    splits = {dataset: datasets.load_ranking_split(dataset) for dataset in datasets.TOP_N}
    splits["ml-1m, 200 items"] = sample_items(splits["ml-1m"], 200)
    rows = []
    for dataset, split in splits.items():
        paths = write_split(dataset, split)
        n = datasets.TOP_N.get(dataset, 10)
        als_metrics = evaluate_implicit_als(dataset, split, n) if dataset in datasets.TOP_N else None
        default_run = evaluate_run(paths, n)
        four_block_run = evaluate_run(paths, n, settings=("train.blocks=4",))
        columns = [default_run["Most popular"], als_metrics, default_run["Given lists"], four_block_run["Given lists"]]
        for label, key in (("NDCG", "ndcg"), ("Recall", "recall_per_user")):
            rows.append([dataset, f"{label}@{n}", *(f"{metrics[key]:.4f}" if metrics else "" for metrics in columns)])
        print(rows[-2:], flush=True)
    header = ["Data", "Metric", "Most popular", "`implicit` ALS, tuned", "LFM", "LFM, 4 blocks"]
    publish_table("ranking", header, rows, label_columns=2)


def benchmark_classic() -> None:
    """Compare conf/classic.toml, at several negative ratios, with the default model and the neighborhood baselines."""
    paths = write_split("ml-1m", datasets.load_ranking_split("ml-1m"))
    compare_settings = ["compare.methods=popular,itemcf,usercf,lfm", EMBEDDED_ENGINE]
    metrics_by_method = collect_metrics("compare", "--input", paths[0], "--test", paths[1], settings=compare_settings)
    variants: dict[str, tuple[str, ...]] = {"Classic, `join` drawn once": ("engine=spark",)}
    for ratio in (1, 2, 3, 5, 10, 20):
        variants[f"Classic, `block`, ratio {ratio}"] = ("negatives.method=block", f"negatives.ratio={ratio}")
    for method, settings in variants.items():
        metrics_by_method[method] = evaluate_run(paths, 10, *CLASSIC_CONFIG, settings=settings)["Given lists"]
    rows = []
    for method, metrics in metrics_by_method.items():
        percentages = [f"{metrics[key]:.2%}" for key in ("precision_pooled", "recall_pooled", "coverage")]
        rows.append([method, *percentages, f"{metrics['popularity']:.2f}"])
    publish_table("classic", ["Method", "Precision", "Recall", "Coverage", "Popularity"], rows)


def benchmark_ratings() -> None:
    from benchmarks.peers import surprise_svd

    folds_by_label = {f"{dataset}, five folds": datasets.load_folds(dataset) for dataset in datasets.RATING_DATASETS}
    folds_by_label["ml-1m, test file"] = [datasets.load_ranking_split("ml-1m")]
    settings = ["feedback=explicit", EMBEDDED_ENGINE]
    rows = []
    for label, folds in folds_by_label.items():
        fold_rmses = []
        for fold in folds:
            train_path, test_path = write_split("fold", fold)
            metrics = collect_metrics("evaluate", "--input", train_path, "--test", test_path, settings=settings)
            fold_rmses.append((metrics["Mean rating"]["rmse"], surprise_svd.compute_rmse(fold), metrics["LFM"]["rmse"]))
        rows.append([label, *(f"{statistics.mean(column):.4f}" for column in zip(*fold_rmses, strict=True))])
    publish_table("ratings", ["RMSE", "Mean rating", "Surprise SVD", "LFM"], rows)


SECTIONS = {"ranking": benchmark_ranking, "classic": benchmark_classic, "ratings": benchmark_ratings}

if __name__ == "__main__":
    for run_section in select_sections(SECTIONS):
        run_section()
