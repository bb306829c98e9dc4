"""The processes that fill the kernel cache. Each test has its own cache, and a parent that runs under `python -c`."""

import contextlib
import json
import os
import subprocess
import sys
import time

import psutil
import pytest

from lfm_spark.kernels.signatures import RANKING_SIGNATURES

pytestmark = pytest.mark.slow

PRELUDE = """
import json, os, signal
from lfm_spark.kernels.precompile import start_compiler_processes
from lfm_spark.kernels.signatures import RANKING_SIGNATURES
"""


@pytest.fixture
def run_python(tmp_path):
    """Run code, and return the JSON of its last line of output."""

    def run_code(code, *options):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, *options, "-c", PRELUDE + code]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.stdout, result.stderr
        return json.loads(result.stdout.splitlines()[-1])

    return run_code


def test_parent_loads_what_the_processes_compile_and_later_starts_none(run_python):
    code = """
from lfm_spark.kernels import sparse
kernels = [sparse.search_entries, sparse.add_columns]
for kernel, signature in RANKING_SIGNATURES.items():  # only these two are missing
    path = kernel._cache.find_missing_entry(signature, kernel.targetctx.codegen())
    if path and kernel not in kernels:
        path.touch()
statuses = [process.wait() for process in start_compiler_processes(8)]
for kernel in kernels:
    kernel.compile(RANKING_SIGNATURES[kernel])
print(json.dumps([statuses, [len(kernel.stats.cache_hits) for kernel in kernels]]))
"""
    assert run_python(code, "-O") == [[0, 0], [1, 1]]
    assert run_python(code, "-O") == [[], [1, 1]]


@pytest.mark.parametrize("last_statement", ["pass", "os.kill(os.getpid(), signal.SIGKILL)"], ids=["exit", "kill"])
def test_process_ends_with_its_parent(run_python, tmp_path, last_statement):
    pid = run_python(f"print(start_compiler_processes(1)[0].pid, flush=True); {last_statement}")
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while process.status() != psutil.STATUS_ZOMBIE:  # a surviving process would end too, but with a full cache
            time.sleep(0.05)
    assert len(list(tmp_path.glob("cache/*/*"))) < len(RANKING_SIGNATURES) // 2


def test_no_process_starts_without_a_spare_core_or_a_writable_cache(run_python):
    code = """
from lfm_spark.kernels import cache
processes = start_compiler_processes(0)
cache._find_cache_directory = lambda: None
print(len(processes + start_compiler_processes(1)))
"""
    assert run_python(code) == 0
