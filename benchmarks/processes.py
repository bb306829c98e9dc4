"""Run a command in a subprocess, and measure its wall time and peak memory."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
BIN_DIRECTORY = Path(sys.executable).parent
_POLL_SECONDS = 0.25

Result = dict[str, Any]


@dataclass
class PeakMemory:
    """Peak resident memory in GB."""

    peak_gb: float = 0.0  # the process and all of its descendants
    driver_gb: float = 0.0  # the process alone


def _poll_memory(process: psutil.Process, memory: PeakMemory) -> None:
    while process.is_running():
        with contextlib.suppress(psutil.Error):  # a worker may exit while it is being read
            sizes = [member.memory_info().rss / 1e9 for member in (process, *process.children(recursive=True))]
            memory.peak_gb = max(memory.peak_gb, sum(sizes))
            memory.driver_gb = max(memory.driver_gb, sizes[0])
        time.sleep(_POLL_SECONDS)


def start_memory_monitor(pid: int | None = None) -> PeakMemory:
    """Return the peak memory of process `pid` (by default this one), which a thread updates until it exits."""
    memory = PeakMemory()
    threading.Thread(target=_poll_memory, args=(psutil.Process(pid), memory), daemon=True).start()
    return memory


def build_environment() -> dict[str, str]:
    """Return the environment of a subprocess whose Spark is local and uses this Python."""
    return os.environ | {
        "SPARK_LOCAL_IP": "127.0.0.1",
        "PYSPARK_PYTHON": sys.executable,
        "PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}",
    }


def run_process(argv: Sequence[object], warm_cache: bool = True) -> Result:
    """Run a command and return its `process_seconds`, `peak_gb`, `driver_gb` and `output` (stdout and stderr).

    If `warm_cache` is false, Numba starts with an empty cache.
    """
    environment = build_environment() | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": str(REPOSITORY_ROOT)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    with tempfile.TemporaryDirectory() as cache_directory:
        if not warm_cache:
            environment["NUMBA_CACHE_DIR"] = cache_directory
        start_time = time.perf_counter()
        child = subprocess.Popen(
            list(map(str, argv)),
            cwd=REPOSITORY_ROOT,
            env=environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        memory = start_memory_monitor(child.pid)
        output = child.communicate()[0]
    if child.returncode:
        raise RuntimeError(f"{argv} exited with status {child.returncode}:\n{output[-3000:]}")
    return {"process_seconds": time.perf_counter() - start_time, **vars(memory), "output": output}


def run_workload(name: str, arguments: Mapping[str, Any], warm_cache: bool = True) -> Result:
    """Run a function of `benchmarks.workloads` in a subprocess. Its own measurements override the external ones."""
    result = run_process([sys.executable, "-m", "benchmarks.workloads", name, json.dumps(arguments)], warm_cache)
    reported = next(line for line in result.pop("output").splitlines() if line.startswith('{"'))
    return result | json.loads(reported)
