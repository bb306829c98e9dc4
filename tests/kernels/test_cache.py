"""The disk cache of compiled kernels, tested in subprocesses on a copy of the package with three small kernels."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lfm_spark
from lfm_spark.kernels import hashing

PACKAGE = hashing.__package__
PROBE = f"""
import numpy as np
from {PACKAGE}.hashing import GOLDEN_GAMMA
from {PACKAGE}.jit import compile_kernel

@compile_kernel
def get_constant():
    return GOLDEN_GAMMA

@compile_kernel
def double_value(value):
    return value + value

@compile_kernel
def get_element(values, index):
    return values[index]
"""
ORIGINAL = 0x9E3779B97F4A7C15
UPGRADED = 0x9E3779B97F4A7C17
CALL = "print([probe.get_constant(), len(probe.get_constant.stats.cache_hits)])"


@pytest.fixture
def package_directory(tmp_path):
    """The kernel package's directory in a copy of lfm_spark."""
    shutil.copytree(lfm_spark.__path__[0], tmp_path / "site/lfm_spark", ignore=shutil.ignore_patterns("__pycache__"))
    directory = tmp_path.joinpath("site", *PACKAGE.split("."))
    (directory / "probe.py").write_text(PROBE)
    return directory


@pytest.fixture
def run_python(package_directory, tmp_path):
    """Run code with `probe` imported, and return the JSON that it prints."""

    def run_code(code, prelude="", **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
        environment |= {"PYTHONPATH": tmp_path / "site", "NUMBA_CACHE_DIR": tmp_path / "cache"} | variables
        command = [sys.executable, "-B", "-c", f"{prelude}\nfrom {PACKAGE} import probe\n{code}"]
        result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run_code


def list_entries(tmp_path):
    return [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def upgrade_hashing(package_directory):
    """Change a constant in hashing.py, keeping the file's size and modification time."""
    path = package_directory / "hashing.py"
    status = path.stat()
    path.write_text(path.read_text().replace(f"{ORIGINAL:X}", f"{UPGRADED:X}"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_changing_an_imported_module_invalidates_the_entry(run_python, package_directory):
    assert run_python(CALL) == [ORIGINAL, 0]
    assert run_python(CALL) == [ORIGINAL, 1]
    upgrade_hashing(package_directory)
    assert run_python(CALL) == [UPGRADED, 0]


def test_process_started_before_an_upgrade_does_not_cache_old_code(run_python):
    prelude = (
        f"import pathlib; from {PACKAGE} import hashing; path = pathlib.Path(hashing.__file__)\n"
        f"path.write_text(path.read_text().replace('{ORIGINAL:X}', '{UPGRADED:X}'))"
    )
    assert run_python(CALL, prelude) == [ORIGINAL, 0]
    assert run_python(CALL) == [UPGRADED, 0]


def test_bounds_checking_does_not_load_unchecked_code(run_python):
    code = "try: print(probe.get_element(probe.np.arange(4)[:2], 3))\nexcept IndexError: print('\"IndexError\"')"
    assert run_python(code) == 3
    assert run_python(code, NUMBA_BOUNDSCHECK="1") == "IndexError"


def test_concurrent_saves_of_two_signatures_do_not_collide(run_python):
    """Each process reports its renames without doing them, and the test interleaves them."""
    code = (
        "import json, os; renames = []; os.replace = lambda *paths: renames.append(list(map(str, paths)))\n"
        "probe.double_value({}); print(json.dumps(renames))"
    )
    integer_renames = run_python(code.format(1))
    float_renames = run_python(code.format(1.5))
    for source, target in [float_renames[0], *integer_renames, *float_renames[1:]]:
        os.replace(source, target)
    code = "print([probe.double_value(2**60 + 1), probe.double_value(0.25), len(probe.double_value.stats.cache_hits)])"
    assert run_python(code) == [2**61 + 2, 0.5, 2]


@pytest.mark.parametrize("kept_fraction", [0, 0.5], ids=["empty", "truncated"])
def test_corrupt_entry_is_a_miss_and_is_replaced(run_python, tmp_path, kept_fraction):
    run_python(CALL)
    for path in list_entries(tmp_path):
        os.truncate(path, int(path.stat().st_size * kept_fraction))
    assert run_python(CALL) == [ORIGINAL, 0]
    assert run_python(CALL) == [ORIGINAL, 1]


def test_entry_that_cannot_be_read_or_replaced_is_a_miss(run_python, tmp_path):
    run_python(CALL)
    for path in list_entries(tmp_path):
        path.unlink()
        path.mkdir()
    assert run_python(CALL) == [ORIGINAL, 0]


def test_least_recently_used_entries_are_evicted(run_python, tmp_path):
    run_python(CALL)
    used_entry = list_entries(tmp_path)[0]
    os.utime(used_entry, (0, 0))
    for index in (1, 2):
        path = used_entry.with_name(f"stale-{index}")
        path.touch()
        os.truncate(path, 40 << 20)
        os.utime(path, (index, index))
    assert run_python(f"{CALL}; probe.double_value(1)") == [ORIGINAL, 1]
    assert [path.name for path in used_entry.parent.glob("stale-*")] == ["stale-2"]
    assert used_entry.exists()


def test_kernels_run_without_a_writable_directory(run_python, package_directory):
    regular_file = package_directory / "__pycache__"  # unlike permissions, this stops root too
    regular_file.touch()
    variables = dict.fromkeys(("NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"), regular_file)
    assert run_python(CALL, **variables) == [ORIGINAL, 0]


@pytest.mark.parametrize("archive_name", ["package.zip", "package.whl"])
def test_kernels_in_an_archive_are_cached_and_invalidated(run_python, package_directory, tmp_path, archive_name):
    def create_archive():
        return Path(shutil.make_archive(tmp_path / "built", "zip", tmp_path / "site")).replace(tmp_path / archive_name)

    variables = {"PYTHONPATH": create_archive(), "NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": tmp_path, "HOME": tmp_path}
    assert run_python(CALL, **variables) == [ORIGINAL, 0]
    assert run_python(CALL, **variables) == [ORIGINAL, 1]
    upgrade_hashing(package_directory)
    create_archive()
    assert run_python(CALL, **variables) == [UPGRADED, 0]


def test_kernel_package_imports_no_module_outside_the_cache_key():
    imported = set()
    for path in Path(hashing.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {prefix + alias.name for alias in node.names}
    imported.discard("lfm_spark.compat")  # only for the BLAS thread limit, which is not compiled
    assert [name for name in imported if name.startswith("lfm_spark") and not name.startswith(f"{PACKAGE}.")] == []
