"""Whole-process times of the costliest cases: an empty kernel cache, a refresh of many users, and a large catalog.

python -m benchmarks.slow_cases [CHECKOUT]

With the checkout of another version, its runs alternate with this one's, and the ratios are printed too.
"""

import compileall
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks import large_catalog
from benchmarks.datasets import DATA_DIRECTORY
from benchmarks.processes import REPOSITORY_ROOT, build_environment
from benchmarks.results import format_table, publish_table

RUN_COUNT = 3


def time_command(checkout: Path, cache_directory: Path, *arguments: object) -> float:
    """Return the wall seconds of one `lfm` process of `checkout`."""
    environment = build_environment() | {"PYTHONPATH": str(checkout), "NUMBA_CACHE_DIR": str(cache_directory)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-m", "lfm_spark", *map(str, arguments)]
    start_time = time.perf_counter()
    subprocess.run(command, cwd=checkout, env=environment, capture_output=True, check=True)
    return time.perf_counter() - start_time


def measure_cases(checkouts: list[Path], directory: Path) -> dict[str, np.ndarray]:
    """Return each case's median seconds for each of `checkouts`."""

    def time_rounds(command: str, input_path: Path, caches: Sequence[int], has_model: bool = False) -> np.ndarray:
        """Run one round with each of the numbered kernel `caches`. `has_model` reads the input's first model."""
        seconds = np.empty((len(caches), len(checkouts)))
        for round_index, index in np.ndindex(seconds.shape):
            outputs = directory / f"{input_path.stem}-{index}"
            output = outputs / "0" if not outputs.exists() else Path(tempfile.mkdtemp(dir=outputs))
            model = ["--model", outputs / "0" / "model"] if has_model else []
            cache = directory / f"cache-{index}-{caches[round_index]}"
            arguments = [command, "--input", input_path, "--output", output, *model]
            seconds[round_index, index] = time_command(checkouts[index], cache, *arguments)
        return np.median(seconds, axis=0)

    sessions = DATA_DIRECTORY / "diginetica" / "train.parquet"
    pq.write_table(large_catalog.generate_log(), catalog := directory / "catalog.parquet")
    cases = {
        "MovieLens 100K, with an empty kernel cache": time_rounds("run", DATA_DIRECTORY / "ml-100k", range(RUN_COUNT)),
        "… and again": time_rounds("run", DATA_DIRECTORY / "ml-100k", range(RUN_COUNT)),
    }
    time_rounds("run", sessions, range(1))
    return cases | {
        "Refresh of Diginetica's 187,000 users": time_rounds("recommend", sessions, [0] * RUN_COUNT, has_model=True),
        "500,000 items": time_rounds("run", catalog, range(1)),
    }


def main(other_checkouts: list[str]) -> None:
    checkouts = [REPOSITORY_ROOT, *(Path(path).resolve() for path in other_checkouts)]
    for checkout in checkouts:  # an installed package has its bytecode
        compileall.compile_dir(checkout / "lfm_spark", quiet=1)
    with tempfile.TemporaryDirectory() as directory:
        cases = measure_cases(checkouts, Path(directory))
    publish_table("slow-cases", ["Case", "Seconds"], [[label, f"{times[0]:.1f}"] for label, times in cases.items()])
    for index, checkout in enumerate(checkouts[1:], 1):
        rows = [[label, f"{times[index]:.1f}", f"{times[index] / times[0]:.2f}×"] for label, times in cases.items()]
        print(format_table(["Case", f"Seconds of {checkout}", "Speed-up"], rows))


if __name__ == "__main__":
    main(sys.argv[1:])
