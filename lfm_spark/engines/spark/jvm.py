"""Every use of a classic session's private attributes. The tests run it on Spark 3.5 and 4."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from pyspark import RDD, SparkConf, SparkContext
from pyspark.resource import ResourceProfile
from pyspark.serializers import NoOpSerializer
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from lfm_spark.engines.spark.worker import freeze_imported_modules
from lfm_spark.errors import InputError

JavaObject = Any  # a Py4J handle

_settings_lock = threading.RLock()


def get_context(spark: SparkSession) -> SparkContext:
    """Return the context of a classic session, or raise `InputError` for any other session."""
    try:
        return spark.sparkContext
    except Exception:
        raise InputError(
            "The Spark engine needs RDDs, which Spark Connect and Databricks serverless or standard access mode "
            "do not have. Use engine=embedded, a classic session or a dedicated cluster."
        ) from None


def _get_scala_context(spark: SparkSession) -> JavaObject:
    return get_context(spark)._jsc.sc()


def get_submitted_conf() -> SparkConf:
    """Return the settings that `spark-submit` was given, before a context exists."""
    SparkContext._ensure_initialized()
    return SparkConf()


def get_hadoop_conf(spark: SparkSession) -> JavaObject:
    return spark._jsparkSession.sessionState().newHadoopConf()


@functools.cache
def _load_java_class(sc: SparkContext, name: str) -> JavaObject:
    return functools.reduce(getattr, name.split("."), sc._jvm)


def get_java_class(spark: SparkSession, name: str) -> JavaObject:
    """Return a JVM class. The result is cached, because a lookup makes one JVM call for each component of `name`."""
    return _load_java_class(get_context(spark), name)


def is_local(spark: SparkSession) -> bool:
    """Return whether tasks run inside the driver's JVM, so that no executor can be lost."""
    return bool(_get_scala_context(spark).isLocal())


def get_executor_cores(spark: SparkSession) -> list[int]:
    """Return the core count of each live executor."""
    summaries = _get_scala_context(spark).statusStore().executorList(True)
    executors = (summaries.apply(index) for index in range(summaries.size()))
    return [executor.totalCores() for executor in executors if executor.id() != "driver"]


@contextlib.contextmanager
def override_sql_settings(spark: SparkSession, settings: dict[str, str]) -> Iterator[None]:
    """Set the session's `settings` for the duration of the block, and restore them afterwards."""
    with _settings_lock:
        conf = spark._jsparkSession.sessionState().conf()
        previous_values = {key: spark.conf.get(key) for key in settings if conf.contains(key)}
        try:
            for key, value in settings.items():
                spark.conf.set(key, value)
            yield
        finally:
            for key in settings:
                if key in previous_values:
                    spark.conf.set(key, str(previous_values[key]))
                else:
                    spark.conf.unset(key)


def to_arrow_batches(df: DataFrame, batch_size: int) -> JavaObject:
    """Return an RDD of serialized record batches. This is cheaper than `mapInArrow`, and needs no pandas."""
    settings = {
        "spark.sql.execution.arrow.maxRecordsPerBatch": str(batch_size),
        "spark.sql.execution.arrow.useLargeVarTypes": "false",
    }
    with override_sql_settings(df.sparkSession, settings):
        return df._jdf.toArrowBatchRdd().toJavaRDD()


def from_arrow_batches(spark: SparkSession, batches: JavaObject, schema: StructType) -> DataFrame:
    java_schema = spark._jsparkSession.parseDataType(schema.json())
    utils = get_java_class(spark, "org.apache.spark.sql.api.r.SQLUtils")
    return DataFrame(utils.toDataFrame(batches, java_schema, spark._jsparkSession), spark)


def map_partitions(
    spark: SparkSession,
    blobs: JavaObject,
    function: Callable[[int, Any], Iterator[bytes]],
    keeps_partitioner: bool = False,
    profile: ResourceProfile | None = None,
) -> JavaObject:
    """Apply `mapPartitionsWithIndex` from an RDD of bytes to an RDD of bytes, with no serializer in between."""

    def run_task(index: int, inputs: Any) -> Iterator[bytes]:
        yield from function(index, inputs)
        freeze_imported_modules()

    rdd: Any = RDD(blobs, get_context(spark), NoOpSerializer()).mapPartitionsWithIndex(run_task, keeps_partitioner)
    rdd._bypass_serializer = True
    return rdd._jrdd.withResources(profile._java_resource_profile) if profile else rdd._jrdd


def colocate_partitions(spark: SparkSession, blobs: JavaObject, cached: JavaObject) -> JavaObject:
    """Return `blobs`, with each partition's task preferring the executor that holds that partition of `cached`.

    A union prefers only a host, and another executor there would fetch the whole cached partition at every stage.
    A Cartesian product prefers the location of its first operand, which here has one element for each partition.
    """
    partition_count = blobs.getNumPartitions()
    diagonal_indices = [index * partition_count + index for index in range(partition_count)]
    diagonal = get_java_class(spark, "PythonUtils").toSeq(diagonal_indices).toSet()
    product = cached.glom().cartesian(blobs)
    pruned = get_java_class(spark, "org.apache.spark.rdd.PartitionPruningRDD").create(product.rdd(), diagonal)
    return get_java_class(spark, "PythonRDD").valueOfPair(product.wrapRDD(pruned))


def create_empty_pair_rdd(spark: SparkSession) -> JavaObject:
    """Return a pair RDD with no partitions."""
    empty_rdd = get_context(spark)._jsc.emptyRDD()
    return get_java_class(spark, "org.apache.spark.api.java.JavaPairRDD").fromJavaRDD(empty_rdd)


def collect_blobs(spark: SparkSession, blobs: JavaObject) -> list[bytes]:
    return RDD(blobs, get_context(spark), NoOpSerializer()).collect()


def persist_rdd(spark: SparkSession, rdd: JavaObject, name: str) -> None:
    storage_level = get_java_class(spark, "org.apache.spark.api.java.StorageLevels").MEMORY_AND_DISK
    rdd.setName(f"lfm: {name}").persist(storage_level)


def write_shuffle(spark: SparkSession, shuffled: JavaObject) -> int:
    """Run the map stage of a shuffle, and return its id. An action would also read it all back."""
    dependency = shuffled.rdd().dependencies().head()
    _get_scala_context(spark).submitMapStage(dependency).get()
    return int(dependency.shuffleId())


def delete_shuffle(spark: SparkSession, shuffle_id: int) -> None:
    """Free a shuffle's files now. Spark would wait for a garbage collection on the driver."""
    cleaner = _get_scala_context(spark).cleaner()
    if cleaner.isDefined():
        cleaner.get().doCleanupShuffle(shuffle_id, False)
