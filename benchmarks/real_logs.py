"""Whole-process times on real logs, beside a plain `implicit` script: `python -m benchmarks.real_logs [tune] [time]`.

`tune` chooses both sides' settings on an earlier period. Its results are stored, so that `time` can be repeated alone.
"""

import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import datasets
from benchmarks.commands import build_set_options, select_sections
from benchmarks.list_metrics import compute_ndcg, find_relevant_items, group_item_sets, read_recommendations
from benchmarks.processes import Result, run_process
from benchmarks.replay import Cut, Replay, list_cuts
from benchmarks.results import ResultStore, publish_table

RUN_COUNT = 3
PEER_GRID = [(64, 4), (16, 16), (2, 45), (16, 256)]  # regularization and alpha
LFM_GRID = [
    *(["blend.split=none", f"train.epochs={epochs}"] for epochs in (3, 6, 12)),
    *(["blend.split=none", "model.factors=32", f"train.epochs={epochs}"] for epochs in (3, 6)),
    *(["blend.rerank=false", f"model.factors={factors}", "train.epochs=2"] for factors in (16, 64)),
]
STORE = ResultStore("real-logs")


def hold_out_last_rows(rows: pa.Table) -> Cut:
    """Hold out the last row of each of the newest tenth of the sessions, if its item is new to the session."""
    rows = rows.sort_by([("user_id", "ascending"), ("timestamp", "ascending")])
    users = rows["user_id"].to_numpy()
    is_held_out = np.append(users[1:] != users[:-1], True) & (users > np.quantile(users, 0.9))
    train = rows.filter(~is_held_out)
    excluded = group_item_sets(train)
    return Cut(train, find_relevant_items(rows.filter(is_held_out), train, excluded), excluded)


def iterate_cuts(is_validation: bool) -> Iterator[tuple[str, Cut]]:
    sessions = hold_out_last_rows(pq.read_table(datasets.DATA_DIRECTORY / "diginetica" / "train.parquet"))
    yield "Diginetica", hold_out_last_rows(sessions.train) if is_validation else sessions
    yield "Complete Journey", list_cuts(Replay("Complete Journey", 7, 1), offset=int(is_validation))[0]


def measure_process(cut: Cut, build_argv: Callable[[Path, Path], list[object]]) -> Result:
    """Time a process that reads the cut's rows and writes `recommendations` in a directory, and score those."""
    with tempfile.TemporaryDirectory() as directory:
        pq.write_table(cut.train, input_path := Path(directory, "rows.parquet"))
        (output_directory := Path(directory, "out")).mkdir()
        result = run_process([sys.executable, "-m", *build_argv(input_path, output_directory)])
        ndcg = compute_ndcg(read_recommendations(output_directory / "recommendations"), cut.relevant)
    return {"seconds": result["process_seconds"], "peak_gb": result["peak_gb"], "ndcg": float(ndcg.mean())}


def measure_script(cut: Cut, settings: list[float]) -> Result:
    module = "benchmarks.peers.implicit_script"
    return measure_process(cut, lambda rows, output: [module, rows, output / "recommendations", *settings])


def measure_lfm(cut: Cut, settings: list[str]) -> Result:
    options = build_set_options(settings)
    return measure_process(
        cut, lambda rows, output: ["lfm_spark", "run", "--input", rows, "--output", output, *options]
    )


def tune_settings() -> None:
    """Store the script's best settings, and the fastest of `LFM_GRID` that reaches their NDCG."""
    for title, cut in iterate_cuts(is_validation=True):
        ndcg_by_settings = {settings: measure_script(cut, settings)["ndcg"] for settings in PEER_GRID}
        print(title, ndcg_by_settings, flush=True)
        best = max(ndcg_by_settings, key=ndcg_by_settings.get)
        results = [(measure_lfm(cut, settings), settings) for settings in LFM_GRID]
        print(*results, sep="\n", flush=True)
        matches = [(run["seconds"], settings) for run, settings in results if run["ndcg"] >= ndcg_by_settings[best]]
        matched = min(matches, default=(0, []))[1]
        STORE.add_run(title, {"script": best, "lfm": matched})


def time_runs() -> None:
    rows = []
    for title, cut in iterate_cuts(is_validation=False):
        settings = STORE.read_runs(title)[-1]
        rounds = [
            (measure_script(cut, settings["script"]), measure_lfm(cut, []), measure_lfm(cut, settings["lfm"]))
            for _ in range(RUN_COUNT)
        ]
        script, *results = (
            {name: statistics.median(run[name] for run in runs) for name in runs[0]}
            for runs in zip(*rounds, strict=True)
        )
        labels = ("defaults", ", ".join(f"`{setting}`" for setting in settings["lfm"]))
        for label, result in zip(labels, results, strict=True):
            seconds, ndcg, memory = (
                f"{script[name]:.{digits}f} / {result[name]:.{digits}f}"
                for name, digits in (("seconds", 1), ("ndcg", 4), ("peak_gb", 1))
            )
            rows.append([title, label, seconds, f"**{script['seconds'] / result['seconds']:.1f}×**", ndcg, memory])
    publish_table("real-logs", ["Data", "Settings", "Seconds", "Speed-up", "NDCG@10", "Peak GB"], rows, label_columns=2)


if __name__ == "__main__":
    for run_section in select_sections({"tune": tune_settings, "time": time_runs}):
        run_section()
