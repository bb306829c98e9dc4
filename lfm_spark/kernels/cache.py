"""The disk cache of compiled kernels, in place of Numba's.

Numba's checks only the file that defines a kernel, not the files of the functions and constants compiled into it,
and its index file has a race between processes. Here each entry is one file, named by a hash of all its inputs.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, config, serialize
from numba.misc.appdirs import user_cache_dir

from lfm_spark.kernels import sources

MAX_CACHE_BYTES = 64 << 20
_DIRECTORY_NAME = "lfm-kernels"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# The Numba settings that change generated code. The processor and its features are in `magic_tuple`.
_CODEGEN_SETTINGS = (
    "BOUNDSCHECK",
    "DEBUGINFO_DEFAULT",
    "DEBUG_JIT",
    "DEBUG_NRT",
    "ENABLE_AVX",
    "EXTEND_VARIABLE_LIFETIMES",
    "LLVM_REFPRUNE_FLAGS",
    "LLVM_REFPRUNE_PASS",
    "LOOP_VECTORIZE",
    "OPT",
    "SLP_VECTORIZE",
    "USING_SVML",
)


@functools.cache
def _find_cache_directory() -> Path | None:
    """Create the cache directory under the first writable of the locations that Numba uses, or return None."""
    for parent in filter(None, (config.CACHE_DIR, Path(__file__).parent / "__pycache__", user_cache_dir("numba"))):
        directory = Path(parent, _DIRECTORY_NAME).absolute()
        with contextlib.suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
            return directory
    return None


def _compute_checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used files beyond `MAX_CACHE_BYTES`, abandoned temporary files included."""
    statuses = {}
    for path in directory.iterdir():
        with contextlib.suppress(FileNotFoundError):  # another process renamed or evicted it
            statuses[path] = path.stat()
    total_bytes = 0
    for path in sorted(statuses, key=lambda path: statuses[path].st_mtime, reverse=True):
        total_bytes += statuses[path].st_size
        if total_bytes > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """The cache of one function's dispatcher. An I/O error is a miss, or an entry that is not saved."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _get_entry_path(self, signature: Any, codegen: Any) -> Path | None:
        """Return the path of the entry for `signature`, or None if the digest does not describe the loaded code."""
        directory = _find_cache_directory()
        is_in_package = self._function.__module__.startswith(f"{__package__}.")
        if not directory or not is_in_package or sources.hash_sources() != sources.DIGEST_AT_IMPORT:
            return None
        key = (
            sources.DIGEST_AT_IMPORT,
            self._function.__module__,
            self._function.__qualname__,
            signature,
            codegen.magic_tuple(),
            [sys.version, sys.flags.optimize, numba.__version__, llvmlite.__version__, np.__version__],
            [getattr(config, name, None) for name in _CODEGEN_SETTINGS],
        )
        return directory / hashlib.sha256(repr(key).encode()).hexdigest()

    def find_missing_entry(self, signature: Any, codegen: Any) -> Path | None:
        """Return the path of the entry for `signature`, if it can be saved and does not exist yet."""
        path = self._get_entry_path(signature, codegen)
        return None if not path or path.exists() else path

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Return the compiled function for `signature`, or None if its entry is missing or corrupt."""
        target_context.refresh()
        try:
            path = self._get_entry_path(signature, target_context.codegen())
            if not path:
                return None
            content = path.read_bytes()
        except OSError:
            return None
        payload = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] != _compute_checksum(path, payload):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # eviction goes by modification time
        return compiler.CompileResult._rebuild(target_context, *pickle.loads(payload))

    def save_overload(self, signature: Any, result: Any) -> None:
        """Write the entry for `signature` atomically, and evict old entries."""
        if result.library.has_dynamic_globals:  # addresses that are valid only in this process
            return
        with contextlib.suppress(OSError):
            if path := self._get_entry_path(signature, result.codegen):
                payload = serialize.dumps(result._reduce())
                path.parent.mkdir(parents=True, exist_ok=True)
                temporary_path = path.with_name(f"{uuid.uuid4().hex}.tmp")
                temporary_path.write_bytes(_compute_checksum(path, payload) + payload)
                temporary_path.replace(path)
                _evict_entries(path.parent)
