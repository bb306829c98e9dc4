"""Grouped lists, `Recommender` and audiences: `python -m benchmarks.serving [groups] [service] [audience]`."""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks import datasets, generate
from benchmarks.commands import run_lfm, select_sections
from benchmarks.datasets import DATA_DIRECTORY, Split
from benchmarks.factor_metrics import to_matrix
from benchmarks.list_metrics import find_relevant_items, group_item_lists, group_item_sets, read_recommendations
from benchmarks.processes import run_process
from benchmarks.results import publish_table

AUDIENCE_ITEM_COUNT = 50
AUDIENCE_SIZE = 1000

UserLists = dict[Hashable, list[Hashable]]  # by item id


def measure_median_seconds(function: Callable[[Any], object], arguments: Iterable[Any]) -> float:
    """Call `function` once with each of `arguments`, and return the median duration."""
    durations = []
    for argument in arguments:
        start_time = time.perf_counter()
        function(argument)
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def benchmark_groups() -> None:
    """Time plain, grouped and capped lists for every user, from a fitted model to an in-memory table."""
    from lfm_spark import LFM

    model = LFM(epochs=6).fit(pq.read_table(generate.ensure_dataset("10m") / "train"))
    item_ids = model.item_factors["id"]
    rng = np.random.default_rng(0)
    categories = rng.integers(20, size=len(item_ids))
    brands = rng.zipf(1.5, len(item_ids)) % 200
    items = pa.table({"item_id": item_ids, "category": categories, "brand": brands})
    requests: dict[str, dict[str, Any]] = {
        "Top-10": {"n": 10},
        "20 groups of 5": {"n": 5, "items": items, "per": "category"},
        "Top-10, at most 2 per brand": {"n": 10, "items": items, "cap_by": "brand", "cap": 2},
    }
    durations = {
        label: measure_median_seconds(lambda keywords: model.recommend(**keywords), [request] * 3)
        for label, request in requests.items()
    }
    rows = [[label, f"{seconds:.2f}", f"{seconds / durations['Top-10']:.2f}×"] for label, seconds in durations.items()]
    publish_table("groups", ["Lists for 70,000 users", "Seconds", "Relative to top-10"], rows)


def compute_faiss_agreement(model_path: Path, train_path: Path, directory: Path) -> float:
    """Return the fraction of users whose top-10 from FAISS on the exported vectors equals that of `lfm recommend`."""
    import faiss

    paths = ("--model", model_path, "--output", directory)
    run_lfm("recommend", *paths, "--input", train_path, settings=["recommend.exclude_seen=false"])
    run_lfm("export", *paths)
    expected = read_recommendations(directory / "recommendations")
    users = pq.read_table(directory / "user_vectors")
    items = pq.read_table(directory / "item_vectors")
    item_vectors = to_matrix(items["vector"])
    index = faiss.IndexFlatIP(item_vectors.shape[1])
    index.add(item_vectors)
    _, item_indices = index.search(to_matrix(users["vector"]), 10)
    actual = items["item_id"].to_numpy()[item_indices].tolist()
    user_ids = users["user_id"].to_pylist()
    return float(np.mean([top_items == expected[user] for user, top_items in zip(user_ids, actual, strict=True)]))


def benchmark_service() -> None:
    """Time `Recommender` on Gowalla, and compare its lists and those of FAISS with the published ones."""
    from lfm_spark import Recommender

    train_path = DATA_DIRECTORY / "gowalla" / "train.parquet"
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, "model")
        run_lfm("run", "--input", train_path, "--output", directory)
        recommender = Recommender.load(model_path)
        load_script = "import sys; from lfm_spark import Recommender; Recommender.load(sys.argv[1])"
        load_argv = [sys.executable, "-c", load_script, model_path]
        load_seconds = statistics.median(run_process(load_argv)["process_seconds"] for _ in range(3))
        published = group_item_lists(pq.read_table(Path(directory, "recommendations")))
        histories = group_item_lists(pq.read_table(train_path))
        users = list(published)[::15]
        known_user_seconds = measure_median_seconds(recommender.recommend, users)
        fold_in_seconds = measure_median_seconds(lambda user: recommender.recommend(history=histories[user]), users)
        matches = [[item for item, _ in recommender.recommend(user)] == published[user] for user in users]
        faiss_agreement = compute_faiss_agreement(model_path, train_path, Path(directory, "export"))
    cells = {
        "Start Python and load": f"{load_seconds:.1f} s",
        "Known user": f"{known_user_seconds * 1e3:.2f} ms",
        "New history": f"{fold_in_seconds * 1e3:.2f} ms",
        "Lists equal to the table's": f"{np.mean(matches):.2%}",
        "Equal top-10 from FAISS": f"{faiss_agreement:.2%}",
    }
    publish_table("service", list(cells), [list(cells.values())], label_columns=0)


def build_lfm_audiences(split: Split, items: list[Hashable]) -> UserLists:
    with tempfile.TemporaryDirectory() as directory:
        train_path, _ = split.write_tables(Path(directory))
        items_path = Path(directory, "items.parquet")
        output_directory = Path(directory, "out")
        pq.write_table(pa.table({"item_id": items}), items_path)
        run_lfm("train", "--input", train_path, "--output", output_directory)
        paths = ("--model", output_directory / "model", "--items", items_path, "--output", output_directory)
        run_lfm("audience", *paths, settings=[f"audience.n={AUDIENCE_SIZE}"])
        audiences = pq.read_table(output_directory / "audiences").group_by("item_id").aggregate([("user_id", "list")])
    return dict(zip(audiences["item_id"].to_pylist(), audiences["user_id_list"].to_pylist(), strict=True))


def benchmark_audience() -> None:
    """Measure the recall of new buyers, for the training items that have the most of them after the cutoff."""
    split = datasets.split_by_time(datasets.load_event_log("Online Retail"))
    seen = group_item_sets(split.train)
    new_buyers = defaultdict(set)
    for user, new_items in find_relevant_items(split.test, split.train, seen).items():
        for item in new_items:
            new_buyers[item].add(user)
    candidates = set(split.train["item_id"].to_pylist()) & new_buyers.keys()
    items = sorted(candidates, key=lambda item: (-len(new_buyers[item]), item))[:AUDIENCE_ITEM_COUNT]
    row_counts = pc.value_counts(split.train["user_id"]).to_pylist()
    users_by_activity = [entry["values"] for entry in sorted(row_counts, key=lambda entry: -entry["counts"])]
    baseline = {item: [user for user in users_by_activity if item not in seen[user]][:AUDIENCE_SIZE] for item in items}
    buyer_count = sum(len(new_buyers[item]) for item in items)
    row = []
    for audiences in (baseline, build_lfm_audiences(split, items)):
        hit_count = sum(len(new_buyers[item].intersection(audiences[item])) for item in items)
        row.append(f"{hit_count / buyer_count:.1%}")
    publish_table("audience", ["The most active customers", "`lfm audience`"], [row], label_columns=0)


SECTIONS = {"groups": benchmark_groups, "service": benchmark_service, "audience": benchmark_audience}

if __name__ == "__main__":
    for run_section in select_sections(SECTIONS):
        run_section()
