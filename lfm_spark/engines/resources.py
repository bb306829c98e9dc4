"""The cores and memory that are available to training."""

import contextlib
import math
import os
from dataclasses import dataclass
from pathlib import Path

import psutil

GIB = 2**30
_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Resources:
    """The capacity of an engine. An executor is one of Spark's executors, or the whole of a single machine."""

    is_local: bool  # everything runs on this machine, and tasks share its cores and memory
    executor_count: int
    executor_cores: int  # of one executor
    task_cores: int  # the most that one task can be given
    executor_memory: int | None  # bytes for the Python processes of one executor, where that is known


def _read_cgroup_limits(*files: str) -> list[int]:
    """Return the integers in a container's limit files, or an empty list if there is no such limit."""
    with contextlib.suppress(OSError, ValueError):
        return [int(token) for file in files for token in (_CGROUP / file).read_text().split()]
    return []


def get_machine_memory() -> int:
    """Return the bytes of physical memory, within a container's limit."""
    limits = _read_cgroup_limits("memory.max") + _read_cgroup_limits("memory/memory.limit_in_bytes")
    return int(min([psutil.virtual_memory().total, *limits]))


def get_machine_cores() -> int:
    """Return the number of cores that this process may use, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _read_cgroup_limits("cpu.max") or _read_cgroup_limits("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(cores, math.ceil(quota[0] / quota[1])) if quota and quota[0] > 0 else cores


def get_local_resources(memory_fraction: float) -> Resources:
    """Describe this machine as one executor, in which Python may use `memory_fraction` of the memory."""
    cores = get_machine_cores()
    return Resources(True, 1, cores, cores, int(get_machine_memory() * memory_fraction))
