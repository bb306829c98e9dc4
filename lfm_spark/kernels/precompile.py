"""Compiling the ranking kernels into the disk cache in child processes, since Numba's compiler lock is per process.

The parent never waits for them: it compiles whatever is not in the cache when it needs it.
"""

import atexit
import functools
import gc
import os
import subprocess
import sys
import threading

from lfm_spark.kernels.signatures import RANKING_SIGNATURES

_MAX_PROCESS_COUNT = 3  # these finish before the parent has compiled the training kernels


def _stop_process(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with process:  # closes the pipe, and reaps the process
        pass


@functools.cache
def start_compiler_processes(spare_core_count: int) -> list[subprocess.Popen[bytes]]:
    """Start and return processes that divide the missing cache entries among them. They end with this process."""
    if getattr(sys, "frozen", False):  # `sys.executable` is the application, not Python
        return []
    missing_paths = {
        str(index): path
        for index, (kernel, signature) in enumerate(RANKING_SIGNATURES.items())
        if (path := kernel._cache.find_missing_entry(signature, kernel.targetctx.codegen()))
    }
    indices = list(missing_paths)
    process_count = min(spare_core_count, _MAX_PROCESS_COUNT, len(indices))
    processes = []
    for first in range(process_count):
        variables = {
            "NUMBA_CACHE_DIR": str(missing_paths[indices[first]].parents[1]),
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONOPTIMIZE": str(sys.flags.optimize),  # a part of the cache key
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *indices[first::process_count]],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        atexit.register(_stop_process, process)
        processes.append(process)
    return processes


def _exit_with_parent() -> None:
    """Exit at the end of standard input, which comes even if the parent is killed."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _compile_kernels(indices: list[int]) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.disable()
    entries = list(RANKING_SIGNATURES.items())
    for index in indices:
        kernel, signature = entries[index]
        kernel.compile(signature)
    os._exit(0)  # the interpreter's finalization would take longer than a kernel


if __name__ == "__main__":
    _compile_kernels(list(map(int, sys.argv[1:])))
