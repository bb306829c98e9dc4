"""Garbage collection in a Python worker that is reused between tasks."""

import gc
import sys

_frozen_module_count = 0


def freeze_imported_modules() -> None:
    """Exclude newly imported libraries from garbage collection. Call it after a task's data are freed.

    PySpark collects after every task, and traversing Numba's objects takes longer than a small task does.
    """
    global _frozen_module_count
    if len(sys.modules) > _frozen_module_count:
        _frozen_module_count = len(sys.modules)
        gc.collect()
        gc.freeze()
