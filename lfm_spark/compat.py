"""Every branch on the version of a library or of Spark. Delete one when pyproject.toml's lower bound passes it.

Every layer imports this module, so it imports no library at module level.
"""

from __future__ import annotations

import re
from fractions import Fraction
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import duckdb
    import pyarrow as pa


def _parse_version(version: str) -> tuple[int, ...]:
    """Return the major, minor and patch numbers of a version such as `3.5.0-amzn-1`."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


def count_pyspark_memory_shares(spark_version: str, executor_cores: int, task_cpus: Fraction) -> int:
    """Return the number by which Spark divides `spark.executor.pyspark.memory` to limit one Python worker.

    From Spark 4.3 it is the executor's task slots. Before, it is the executor's cores, whatever `task_cpus` is.
    """
    if _parse_version(spark_version) < (4, 3):
        return executor_cores
    return max(executor_cores // task_cpus, 1)


def supports_task_profiles_in_containers(spark_version: str) -> bool:
    """Return whether YARN and Kubernetes take a task resource profile without dynamic allocation, as from 3.5.1."""
    return _parse_version(spark_version) >= (3, 5, 1)


def supports_arrow_tables(connect_frame: Any) -> bool:
    """Return whether the Spark Connect client has `toArrow` and takes Arrow in `createDataFrame`, as from Spark 4."""
    return hasattr(type(connect_frame), "toArrow")


def collect_arrow_table(connect_frame: Any) -> pa.Table:
    """Return the rows of a Spark Connect DataFrame as an Arrow table."""
    return connect_frame.toArrow() if supports_arrow_tables(connect_frame) else connect_frame._to_table()[0]


def open_arrow_reader(relation: duckdb.DuckDBPyRelation, batch_size: int) -> pa.RecordBatchReader:
    """Return a reader of `relation` in batches of `batch_size` rows. DuckDB 1.5 renamed the method."""
    open_reader = getattr(relation, "to_arrow_reader", None) or relation.fetch_arrow_reader
    return open_reader(batch_size)


def cast_array(array: pa.Array, target_type: pa.DataType) -> pa.Array:
    """Return `array` cast to `target_type`. pyarrow 15 cannot cast float16, so NumPy widens that first."""
    import pyarrow as pa

    if array.type == pa.float16():
        null_mask = array.is_null().to_numpy(zero_copy_only=False)
        array = pa.array(array.to_numpy(zero_copy_only=False).astype("float32"), mask=null_mask)
    return array.cast(target_type)


def set_thread_count(library_controller: Any, thread_count: int) -> None:
    """Set a native library's thread count, and let any thread set it again.

    From threadpoolctl 3.8, a controller ignores every thread but the first that used it, until that is cleared.
    """
    library_controller.set_num_threads(thread_count)
    if hasattr(library_controller, "clear_controlling_thread"):
        library_controller.clear_controlling_thread()
