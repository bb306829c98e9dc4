"""The cores and memory that a session can use, and the diagnosis of out-of-memory errors."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

from pyspark.resource import ResourceProfile, ResourceProfileBuilder, TaskResourceRequests
from pyspark.sql import SparkSession

from lfm_spark import compat
from lfm_spark.engines.resources import Resources, get_local_resources
from lfm_spark.engines.spark import jvm
from lfm_spark.errors import LFMError

_MIB = 1 << 20
_LOCAL_MEMORY_FRACTION = 0.5  # of the machine's memory; the JVM has the rest
_IMPORT_BYTES = 600 * _MIB  # of address space, in each Python worker
_MAX_EXECUTOR_LIMIT = 256  # a larger spark.dynamicAllocation.maxExecutors only means "no limit"


def _parse_bytes(size: str) -> int:
    """Parse one of Spark's memory settings, such as `4g`, into bytes. A bare number is in MiB."""
    number, unit = re.findall(r"(\d+)\s*([a-z]?)", size.lower())[0]
    return int(number) << 10 * "bkmgtp".index(unit or "m")


def _get_memory_overhead(conf: Mapping[str, str], master: str) -> int | None:
    """Return the non-heap bytes of an executor's container. Only YARN and Kubernetes have a default."""
    if overhead := conf.get("spark.executor.memoryOverhead") or conf.get("spark.yarn.executor.memoryOverhead"):
        return _parse_bytes(overhead)
    is_kubernetes = master.startswith("k8s://")
    if not is_kubernetes and master != "yarn":
        return None
    # On Kubernetes, Spark sets this to 0.4 for a Python job in cluster mode. In client mode it stays unset.
    default = conf.get("spark.kubernetes.memoryOverheadFactor", "0.1") if is_kubernetes else "0.1"
    factor = float(conf.get("spark.executor.memoryOverheadFactor", default))
    minimum = _parse_bytes(conf.get("spark.executor.minMemoryOverhead", "384m"))
    return max(int(_parse_bytes(conf.get("spark.executor.memory", "1g")) * factor), minimum)


def _parse_task_cpus(conf: Mapping[str, str]) -> Fraction:
    """Return `spark.task.cpus` exactly. From Spark 4.3 it can be fractional."""
    return Fraction(conf.get("spark.task.cpus", "1"))


def _get_task_cores(conf: Mapping[str, str]) -> int:
    """Return `spark.task.cpus` rounded up: a task that Spark counts as half a core still runs a thread."""
    return math.ceil(_parse_task_cpus(conf))


def compute_resources(conf: Mapping[str, str], version: str, live_cores: Sequence[int]) -> Resources:
    """Compute a session's resources from its settings, Spark's version and the core count of each live executor."""
    master = conf["spark.master"]
    if local_match := re.fullmatch(r"local(?:\[\s*(\*|\d+).*)?", master):
        machine = get_local_resources(_LOCAL_MEMORY_FRACTION)
        cores = machine.executor_cores if local_match[1] == "*" else int(local_match[1] or 1)
        return replace(machine, executor_cores=cores, task_cores=cores)

    is_dynamic = conf.get("spark.dynamicAllocation.enabled", "").lower() == "true"
    executor_counts = [1, len(live_cores), int(conf.get("spark.executor.instances", 0))]
    if is_dynamic:
        min_count, initial_count, max_count = (
            int(conf.get(f"spark.dynamicAllocation.{bound}Executors", 0)) for bound in ("min", "initial", "max")
        )
        executor_counts += [min_count, initial_count, max_count if max_count <= _MAX_EXECUTOR_LIMIT else 0]
    cores = min(live_cores, default=0) or int(conf.get("spark.executor.cores", 1))
    if cluster_match := re.fullmatch(r"local-cluster\[\s*(\d+)\s*,\s*(\d+).*", master):
        cores = int(conf.get("spark.executor.cores", cluster_match[2]))
        executor_counts = [int(cluster_match[1]) * max(int(cluster_match[2]) // cores, 1)]

    task_cpus = min(_get_task_cores(conf), cores)
    if limit := _parse_bytes(conf.get("spark.executor.pyspark.memory", "0")):
        # Each Python worker gets one share of this, in whole MiB of address space.
        share_count = compat.count_pyspark_memory_shares(version, cores, _parse_task_cpus(conf))
        memory = max(limit // _MIB // share_count * _MIB - _IMPORT_BYTES, 64 * _MIB) * (cores // task_cpus)
        return Resources(False, max(executor_counts), cores, task_cpus, memory)
    has_containers = master == "yarn" or master.startswith("k8s://")
    is_standalone = master.startswith(("spark://", "local-cluster"))
    # Under dynamic allocation a profile would get executors of its own, away from the cached interactions.
    supports_profiles = is_standalone or (has_containers and compat.supports_task_profiles_in_containers(version))
    task_cores = cores if supports_profiles and not is_dynamic else task_cpus
    return Resources(False, max(executor_counts), cores, task_cores, _get_memory_overhead(conf, master))


@functools.lru_cache(maxsize=1)
def _get_conf(spark: SparkSession) -> dict[str, str]:
    return dict(jvm.get_context(spark).getConf().getAll())


def get_resources(spark: SparkSession) -> Resources:
    """Return the session's current resources. They change under dynamic allocation."""
    live_cores = [] if jvm.is_local(spark) else jvm.get_executor_cores(spark)
    return compute_resources(_get_conf(spark), spark.version, live_cores)


@functools.lru_cache(maxsize=16)  # Spark keeps every profile that it is given
def get_task_profile(spark: SparkSession, cores: int) -> ResourceProfile | None:
    """Return a request for up to `cores` cores per task, or None if Spark would reject it or never satisfy it."""
    resources = get_resources(spark)
    cores = min(cores, resources.task_cores)
    if resources.is_local or cores <= _get_task_cores(_get_conf(spark)):
        return None
    return ResourceProfileBuilder().require(TaskResourceRequests().cpus(cores)).build


_PYTHON_REMEDY = "Raise spark.executor.memoryOverhead, which is Python's memory, or lower spark.executor.cores."
_MEMORY_ERRORS = {
    r"exceeding (physical |virtual )?memory limits|beyond (the ')?(physical|virtual)'? memory|OOMKilled"
    r"|exit (code|status)(:| is)? \(?(137|-10[34])\b|exited with code 137": (
        f"An executor was killed, most likely for using more memory than its container has. {_PYTHON_REMEDY}"
    ),
    r"OutOfMemoryError: (Java heap space|GC overhead)|exit(ed with)? code:? 52\b": (
        "Spark's JVM ran out of memory. Raise spark.executor.memory, or on a local master spark.driver.memory."
    ),
    r"(?<!OutOf)MemoryError|failed to map segment|Cannot allocate memory": (
        "A Python worker could not get memory. Raise or unset spark.executor.pyspark.memory, of which each worker "
        "gets one share; where it is not set, raise spark.executor.memoryOverhead."
    ),
    r"Python worker exited unexpectedly": (
        f"A Python worker died, most likely killed for using too much memory. {_PYTHON_REMEDY} On one machine, "
        "raise train.blocks. Set spark.python.worker.faulthandler.enabled=true to see any other cause."
    ),
}


def diagnose_memory_error(text: str) -> LFMError | None:
    """Return an error that names the setting to raise, if Spark's message `text` indicates insufficient memory."""
    for pattern, message in _MEMORY_ERRORS.items():
        if re.search(pattern, text, re.IGNORECASE):
            return LFMError(message)
    return None
