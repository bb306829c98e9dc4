"""The kernel tests pass with Numba's bounds checking enabled."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("cpu_variables", [{}, {"NUMBA_CPU_NAME": "generic"}], ids=["native", "generic"])
def test_kernels_stay_within_array_bounds(tmp_path, cpu_variables):
    env = os.environ | cpu_variables | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    options = ["-q", f"--ignore={__file__}", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *options, Path(__file__).parent]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
