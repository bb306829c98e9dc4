"""The cost of an input's layout and of `input.where`, in whole `lfm run` processes on MovieLens 100K.

python -m benchmarks.inputs [files] [where]
"""

import itertools
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.commands import build_set_options, select_sections
from benchmarks.datasets import DATA_DIRECTORY
from benchmarks.processes import run_process
from benchmarks.results import publish_table

RATINGS_PATH = DATA_DIRECTORY / "ml-100k" / "ratings.parquet"
COLUMNS = ["user_id", "item_id", "rating", "timestamp"]
FILE_COUNT = 300

Writer = Callable[[pd.DataFrame, Path, int], object]  # takes rows, a path without an extension, and the file's index


def write_mixed_csv(rows: pd.DataFrame, path: Path, index: int) -> None:
    """Write one of 12 layouts: 3 delimiters, 2 column orders, and a header in lower or upper case."""
    delimiter, order, convert_case = list(itertools.product(",;\t", (1, -1), (str.lower, str.upper)))[index % 12]
    rows[COLUMNS[::order]].rename(columns=convert_case).to_csv(f"{path}.csv", sep=delimiter, index=False)


WRITERS: dict[str, Writer] = {
    "CSV": lambda rows, path, _: rows.to_csv(f"{path}.csv", index=False),
    "CSV in 12 layouts": write_mixed_csv,
    "JSON Lines": lambda rows, path, _: rows.to_json(f"{path}.jsonl", orient="records", lines=True),
    "Parquet": lambda rows, path, _: rows.to_parquet(f"{path}.parquet", index=False),
}


def time_run(input_path: Path, settings: Iterable[str] = ()) -> float:
    """Return the wall time of one `lfm run` process, in seconds."""
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = ["run", "--input", input_path, "--output", output_directory, *build_set_options(settings)]
        return run_process([sys.executable, "-m", "lfm_spark", *arguments])["process_seconds"]


def write_files(rows: pd.DataFrame, directory: Path, file_count: int, write: Writer) -> Path:
    directory.mkdir()
    for index, row_indices in enumerate(np.array_split(np.arange(len(rows)), file_count)):
        write(rows.iloc[row_indices], directory / f"part-{index:03}", index)
    return directory


def measure_small_files() -> None:
    rows = pd.read_parquet(RATINGS_PATH, columns=COLUMNS)
    table = []
    for name, write in WRITERS.items():
        with tempfile.TemporaryDirectory() as directory:
            inputs = [write_files(rows, Path(directory, str(count)), count, write) for count in (1, FILE_COUNT)]
            one, many = map(time_run, inputs)
        table.append([name, f"{one:.1f}", f"{many:.1f}", f"{many / one:.2f}×"])
    publish_table("small-files", ["Format", "One file (s)", f"{FILE_COUNT} files (s)", "Ratio"], table)


def measure_conditions() -> None:
    """Compare two conditions that keep every row, of which the second has a function and so needs Spark."""
    table = []
    for where, engine in (("", "embedded"), ("rating >= 1", "embedded"), ("abs(rating) >= 1", "Spark")):
        seconds = time_run(RATINGS_PATH, [f"input.where={where}"])
        table.append([f"`{where}`" if where else "None", engine, f"{seconds:.1f}"])
    publish_table("conditions", ["`input.where`", "Engine", "Seconds"], table, label_columns=2)


if __name__ == "__main__":
    time_run(RATINGS_PATH)  # fills the kernel cache
    for section in select_sections({"files": measure_small_files, "where": measure_conditions}):
        section()
