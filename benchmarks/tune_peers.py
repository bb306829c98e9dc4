"""Tune the peers on validation rows, never test rows, and record every trial in `peer_settings.json`.

    python -m benchmarks.tune_peers implicit gowalla yelp2018

An MLlib fit takes minutes, so its trials run on a surrogate that solves the same equations, and MLlib itself then
scores the best one. A search resumes from the recorded trials. Delete an entry to restart its search.
"""

import argparse
import itertools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
from pyspark.sql import SparkSession
from scipy import sparse
from threadpoolctl import threadpool_limits

from benchmarks import datasets, generate
from benchmarks.factor_metrics import FactorMatrices, IndexedSplit, compute_ranking_scores, compute_rmse, index_split
from benchmarks.peers import CORE_COUNT, FACTOR_COUNT, SETTINGS_PATH, mllib

PeerSettings = dict[str, Any]
CONJUGATE_GRADIENT_STEPS = 8
MAX_EVALUATED_USERS = 20_000  # of a generated data set

# The first trial of each search, which varies only `TUNED_SETTINGS`. On two cores MLlib's time barely depends on its
# blocks: 4 was the fastest of 2, 4 and 10, by under 10%.
INITIAL_SETTINGS: dict[str, dict[str, PeerSettings]] = {
    "implicit": {
        "ml-1m": {"regularization": 32.0, "alpha": 2.0, "iterations": 15},
        "gowalla": {"regularization": 32.0, "alpha": 32.0, "iterations": 15},
        "yelp2018": {"regularization": 64.0, "alpha": 16.0, "iterations": 15},
        "online-retail": {"regularization": 64.0, "alpha": 8.0, "iterations": 15},
        "10m": {"regularization": 64.0, "alpha": 4.0, "iterations": 15},
    },
    "libmf": {"10m": {"regularization": 0.05, "learning_rate": 0.1, "epochs": 20}},
    "mllib-explicit": {"10m": {"regularization": 0.05, "blocks": 4, "iterations": 10}},
    "mllib-implicit": {
        "yelp2018": {"regularization": 0.1, "alpha": 16.0, "blocks": 4, "iterations": 10},
        "10m": {"regularization": 0.02, "alpha": 2.0, "blocks": 4, "iterations": 10},
    },
}
TUNED_SETTINGS = ("regularization", "alpha", "learning_rate")


class TuningTask(NamedTuple):
    """The training rows, as Parquet and as a matrix, and the validation metric."""

    train_path: Path
    data: IndexedSplit
    metric: str
    score_factors: Callable[[FactorMatrices], float]


def list_neighbors(settings: PeerSettings, coarse: bool) -> list[PeerSettings]:
    """List the settings one step away, with each value scaled by a small factor.

    If `coarse` is true, the list starts with each value and each pair of values doubled or halved.
    """
    names = [name for name in TUNED_SETTINGS if name in settings]
    subsets = [subset for size in (1, 2) for subset in itertools.combinations(names, size)]
    steps = [(subset, scale) for subset in subsets for scale in (2.0, 0.5) if coarse]
    steps += [((name,), scale) for name in names for scale in ((1.4, 0.7) if coarse else (1.2, 0.8))]
    return [settings | {name: round(settings[name] * scale, 6) for name in subset} for subset, scale in steps]


def tune_peer(peer: str, dataset: str, data_directory: Path, max_trials: int, confirm: bool = True) -> None:
    """Hill-climb from the best trial until no neighbor is better or there are `max_trials` trials."""
    task = _load_task(peer, dataset, data_directory)
    entry = _read_entries().get(peer, {}).get(dataset, {})
    trials = entry.get("trials", [])
    select_best = min if task.metric == "rmse" else max
    coarse = peer != "mllib-explicit"  # LIBMF has the same objective, and its search found the region
    while len(trials) < max_trials:
        candidates = list_neighbors(entry["settings"], coarse) if trials else [INITIAL_SETTINGS[peer][dataset]]
        untried = [settings for settings in candidates if all(settings != trial["settings"] for trial in trials)]
        if not untried:
            break
        score = task.score_factors(_fit_peer(peer, task.data, untried[0]))
        trials.append({"settings": untried[0], task.metric: score})
        print(peer, dataset, trials[-1], flush=True)
        best_trial = select_best(trials, key=lambda trial: trial[task.metric])
        if best_trial["settings"] != entry.get("settings"):
            entry = dict(best_trial)
        _write_entry(peer, dataset, entry | {"trials": trials})
    if confirm and trials and peer.startswith("mllib") and "confirmed" not in entry:
        seconds, model = mllib.fit_model(_start_spark(), task.train_path, **entry["settings"])
        score = task.score_factors(mllib.collect_factors(model, task.data))
        print(peer, dataset, f"MLlib itself: {task.metric} {score} in {seconds:.0f} s", flush=True)
        _write_entry(peer, dataset, entry | {"confirmed": {task.metric: score}, "trials": trials})


def _load_task(peer: str, dataset: str, data_directory: Path) -> TuningTask:
    if dataset in generate.SHAPES:
        train_path = generate.ensure_dataset(dataset) / "train"
        split = datasets.load_generated_split(train_path.parent, "validation")
        n = 10
        max_users = MAX_EVALUATED_USERS
    else:
        split = datasets.create_validation_split(datasets.load_ranking_split(dataset, data_directory).train)
        train_path, _ = split.write_tables(generate.SCRATCH_DIRECTORY / f"{dataset}-validation")
        n = datasets.TOP_N[dataset]
        max_users = None
    data = index_split(split)
    explicit = peer in ("libmf", "mllib-explicit")

    def score_factors(factors: FactorMatrices) -> float:
        score = compute_rmse(data, factors) if explicit else compute_ranking_scores(data, factors, n, max_users).ndcg
        return round(score, 5)

    return TuningTask(train_path, data, "rmse" if explicit else f"ndcg@{n}", score_factors)


def _fit_peer(peer: str, data: IndexedSplit, settings: PeerSettings) -> FactorMatrices:
    """Fit one trial. A native peer is imported here, so that the other one need not be installed."""
    if peer == "implicit":
        from benchmarks.peers import implicit_als

        implicit_als.require_avx()
        return implicit_als.fit_model(data.train, **settings).factors
    if peer == "libmf":
        from benchmarks.peers import libmf

        return libmf.fit_model(data.train, **settings).factors
    return _fit_mllib_surrogate(data.train, settings)


def _fit_mllib_surrogate(train: sparse.csr_matrix, settings: PeerSettings) -> FactorMatrices:
    """Run MLlib's ALS algorithm, with a few conjugate gradient steps in place of each Cholesky solve."""
    users = np.random.default_rng(0).standard_normal((train.shape[0], FACTOR_COUNT), np.float32)
    users /= np.linalg.norm(users, axis=1, keepdims=True)
    items = np.zeros((train.shape[1], FACTOR_COUNT), np.float32)
    alpha = settings.get("alpha")
    regularization = settings["regularization"]
    for rows, factors, fixed in [(train.T.tocsr(), items, users), (train, users, items)] * settings["iterations"]:
        if alpha is None:
            gram = np.zeros((FACTOR_COUNT, FACTOR_COUNT), np.float32)
            weight = 1.0
            targets = rows.data
        else:
            gram = fixed.T @ fixed
            weight = alpha
            targets = np.full_like(rows.data, 1 + alpha)
        right_sides = sparse.csr_matrix((targets, rows.indices, rows.indptr), rows.shape) @ fixed
        with threadpool_limits(1, "blas"):
            _solve_rows(
                rows.indptr, rows.indices, factors, fixed, gram, right_sides, weight=weight, penalty=regularization
            )
    return FactorMatrices(users, items)


@numba.njit(parallel=True, fastmath=True)
def _solve_rows(
    indptr: np.ndarray,
    indices: np.ndarray,
    factors: np.ndarray,
    fixed: np.ndarray,
    gram: np.ndarray,
    right_sides: np.ndarray,
    weight: float,
    penalty: float,
) -> None:
    """Update each row x of `factors` toward the solution of (gram + weight Y'Y + penalty len(Y) I) x = b.

    Y is the rows of `fixed` that x's CSR row selects, and b is x's row of `right_sides`. The matrices are float32.
    """
    for row in numba.prange(len(factors)):
        y = fixed[indices[indptr[row] : indptr[row + 1]]]
        if len(y) == 0:
            factors[row] = 0
            continue
        matrix = gram + np.float32(weight) * (y.T @ y)
        for k in range(FACTOR_COUNT):
            matrix[k, k] += penalty * len(y)
        x = factors[row]
        residual = right_sides[row] - matrix @ x
        direction = residual.copy()
        squared_norm = residual @ residual
        for _ in range(CONJUGATE_GRADIENT_STEPS):
            if squared_norm < 1e-12:
                break
            product = matrix @ direction
            step_size = squared_norm / (direction @ product)
            for k in range(FACTOR_COUNT):
                x[k] += step_size * direction[k]
                residual[k] -= step_size * product[k]
            previous_squared_norm = squared_norm
            squared_norm = residual @ residual
            for k in range(FACTOR_COUNT):
                direction[k] = residual[k] + squared_norm / previous_squared_norm * direction[k]


def _start_spark() -> SparkSession:
    os.environ.update(OPENBLAS_NUM_THREADS="1", SPARK_LOCAL_IP="127.0.0.1")
    options: dict[str, Any] = {
        "spark.driver.memory": "8g",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "ERROR",
    }
    return SparkSession.builder.master(f"local[{CORE_COUNT}]").config(map=options).getOrCreate()


def _read_entries() -> dict[str, Any]:
    return json.loads(SETTINGS_PATH.read_text()) if SETTINGS_PATH.exists() else {}


def _write_entry(peer: str, dataset: str, entry: dict[str, Any]) -> None:
    entries = _read_entries()
    entries.setdefault(peer, {})[dataset] = entry
    SETTINGS_PATH.write_text(json.dumps(entries, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description="Tune a peer on validation rows.")
    parser.add_argument("peer", choices=INITIAL_SETTINGS)
    parser.add_argument("datasets", nargs="*", help="default: all of the peer's data sets")
    parser.add_argument("--data", type=Path, default=datasets.DATA_DIRECTORY, help="the directory of the public data")
    parser.add_argument("--trials", type=int, default=20, help="maximum trials per data set, including recorded ones")
    parser.add_argument("--no-confirm", action="store_true", help="skip the final fit with MLlib itself")
    options = parser.parse_args()
    peer_datasets = INITIAL_SETTINGS[options.peer]
    if set(options.datasets) - set(peer_datasets):
        parser.error(f"the data sets for {options.peer} are {', '.join(peer_datasets)}")
    for dataset in options.datasets or peer_datasets:
        tune_peer(options.peer, dataset, options.data, options.trials, confirm=not options.no_confirm)


if __name__ == "__main__":
    main()
