"""Speed against other libraries: `python -m benchmarks.speed [--keep]`.

Runs alternate between the peers and lfm-spark. `--keep` resumes an interrupted benchmark, and adds the missing runs.
"""

import shutil
import sys
from typing import Any, NamedTuple

from benchmarks.processes import run_workload
from benchmarks.results import ResultStore, publish_table

GENERATED = {"dataset": "10m"}
RATINGS = GENERATED | {"explicit": True}
EMBEDDED_RATINGS = RATINGS | {"engine": "embedded"}
YELP = {"dataset": "yelp2018", "explicit": False}
GOWALLA = {"dataset": "gowalla", "explicit": False}

# Like the peers' settings, these were chosen on validation rows: a short training that matched the peer there.
MATCH_MLLIB = {"epochs": 4, "learning_rate": 0.2, "user_reg": 0.02, "item_reg": 0.02, "shrinkage": 3}
MATCH_LIBMF = {"epochs": 16, "tiles": 8, "learning_rate": 0.12, "user_reg": 0.028, "item_reg": 0.028, "shrinkage": 3}
MATCH_IMPLICIT = {"settings": ["train.epochs=6"]}


class Workload(NamedTuple):
    """A call of a function in `benchmarks.workloads`."""

    function: str
    arguments: dict[str, Any]
    run_count: int = 1
    warm_cache: bool = True


class Comparison(NamedTuple):
    """A table row that compares two entries of `WORKLOADS`."""

    label: str
    peer: str
    peer_key: str
    lfm_key: str
    quality_metric: str | None = None


WORKLOADS = {
    "mllib-ratings": Workload("time_mllib_fit", RATINGS, run_count=2),
    "embedded-ratings": Workload("time_api_fit", EMBEDDED_RATINGS | MATCH_MLLIB, run_count=3),
    "embedded-ratings-cold": Workload("time_api_fit", EMBEDDED_RATINGS | MATCH_MLLIB, warm_cache=False, run_count=2),
    "embedded-ratings-default": Workload("time_api_fit", EMBEDDED_RATINGS, run_count=2),
    "job-ratings": Workload("time_job_fit", GENERATED | MATCH_MLLIB, run_count=3),
    "job-ratings-cold": Workload("time_job_fit", GENERATED | MATCH_MLLIB, warm_cache=False, run_count=2),
    "frame-ratings": Workload("time_api_fit", RATINGS | MATCH_MLLIB, run_count=2),
    "frame-ratings-default": Workload("time_api_fit", RATINGS, run_count=2),
    "mllib-cluster": Workload("time_mllib_fit", RATINGS | {"cluster": True}),
    "job-cluster": Workload("time_job_fit", GENERATED | MATCH_MLLIB | {"cluster": True}, run_count=3),
    "mllib-yelp2018": Workload("time_mllib_fit", YELP),
    "frame-yelp2018": Workload("time_api_fit", YELP | {"epochs": 6}),
    "mllib-top": Workload("time_mllib_recommend", GENERATED),
    "job-top": Workload("time_job_recommend", GENERATED),
    "frame-top": Workload("time_api_recommend", GENERATED),
    "mllib-top-defaults": Workload("time_mllib_recommend", GENERATED | {"spark_defaults": True}),
    "frame-top-defaults": Workload("time_api_recommend", GENERATED | {"spark_defaults": True}),
    "plain-join": Workload("time_negative_sampling", {"plain_sql": True}),
    "lfm-join": Workload("time_negative_sampling", {"plain_sql": False}),
    "script": Workload("time_implicit_script", GENERATED, run_count=3),
    "run": Workload("time_lfm_run", GENERATED, run_count=3),
    "run-cold": Workload("time_lfm_run", GENERATED | {"warm_cache": False}),
    "run-matched": Workload("time_lfm_run", GENERATED | MATCH_IMPLICIT, run_count=3),
    "libmf": Workload("time_native_training", RATINGS, run_count=3),
    "training-ratings": Workload("time_lfm_training", RATINGS | MATCH_LIBMF, run_count=3),
    "implicit-gowalla": Workload("time_native_training", GOWALLA),
    "training-gowalla": Workload("time_lfm_training", GOWALLA | {"epochs": 3}),
    "implicit-yelp2018": Workload("time_native_training", YELP),
    "training-yelp2018": Workload("time_lfm_training", YELP | {"epochs": 5}),
}

TABLES = {
    "embedded": [
        Comparison("Fit 10M ratings", "MLlib", "mllib-ratings", "embedded-ratings", "RMSE"),
        Comparison("… with an empty Numba cache", "MLlib", "mllib-ratings", "embedded-ratings-cold", "RMSE"),
        Comparison("… with default settings", "MLlib", "mllib-ratings", "embedded-ratings-default", "RMSE"),
        Comparison("10M implicit rows to top-10, whole process", "`implicit`", "script", "run-matched", "NDCG@10"),
        Comparison("… with default settings", "`implicit`", "script", "run", "NDCG@10"),
        Comparison("… and an empty Numba cache", "`implicit`", "script", "run-cold", "NDCG@10"),
        Comparison("Training alone, 10M ratings", "LIBMF", "libmf", "training-ratings", "RMSE"),
        Comparison("Training alone, Gowalla", "`implicit`", "implicit-gowalla", "training-gowalla", "NDCG@20"),
        Comparison("Training alone, Yelp2018", "`implicit`", "implicit-yelp2018", "training-yelp2018", "NDCG@20"),
    ],
    "spark": [
        Comparison("Fit 10M ratings, as a job", "MLlib", "mllib-ratings", "job-ratings", "RMSE"),
        Comparison("… with an empty Numba cache", "MLlib", "mllib-ratings", "job-ratings-cold", "RMSE"),
        Comparison("… on two executors", "MLlib", "mllib-cluster", "job-cluster", "RMSE"),
        Comparison("Fit a DataFrame of 10M ratings", "MLlib", "mllib-ratings", "frame-ratings", "RMSE"),
        Comparison("… with default settings", "MLlib", "mllib-ratings", "frame-ratings-default", "RMSE"),
        Comparison("Fit a DataFrame of Yelp2018", "MLlib", "mllib-yelp2018", "frame-yelp2018", "NDCG@20"),
        Comparison("Top-10 written, as a job", "MLlib", "mllib-top", "job-top"),
        Comparison("Top-10 written through a DataFrame", "MLlib", "mllib-top", "frame-top"),
        Comparison("… in a session with Spark's defaults", "MLlib", "mllib-top-defaults", "frame-top-defaults"),
        Comparison("One `join` draw, 10M", "plain SQL", "plain-join", "lfm-join", "negatives per positive"),
    ],
}
HEADER = ["Work", "Peer", "Seconds", "Speed-up", "Quality", "Peak GB", "Runs"]


def format_comparison(store: ResultStore, comparison: Comparison) -> list[str]:
    """Return the cells of a table row. Each pair of figures is peer / lfm-spark."""
    keys = (comparison.peer_key, comparison.lfm_key)

    def format_medians(field: str, digits: int) -> str:
        return " / ".join(f"{store.compute_median(key, field):.{digits}f}" for key in keys)

    peer_seconds, lfm_seconds = (store.compute_median(key, "seconds") for key in keys)
    return [
        comparison.label,
        comparison.peer,
        format_medians("seconds", 1 if lfm_seconds >= 1 else 2),
        f"**{peer_seconds / lfm_seconds:.1f}×**",
        f"{comparison.quality_metric} {format_medians('quality', 4)}" if comparison.quality_metric else "",
        format_medians("peak_gb", 1),
        " / ".join(str(len(store.read_runs(key))) for key in keys),
    ]


def main() -> None:
    store = ResultStore("speed")
    if "--keep" not in sys.argv and store.directory.exists():
        shutil.rmtree(store.directory)
    for run_index in range(max(workload.run_count for workload in WORKLOADS.values())):
        for key, workload in WORKLOADS.items():
            if len(store.read_runs(key)) <= run_index < workload.run_count:
                store.add_run(key, run_workload(workload.function, workload.arguments, workload.warm_cache))
    for name, comparisons in TABLES.items():
        rows = [format_comparison(store, comparison) for comparison in comparisons]
        publish_table(name, HEADER, rows, label_columns=2)


if __name__ == "__main__":
    main()
