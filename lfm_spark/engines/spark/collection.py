"""A partitioned collection in Spark's cache and shuffle.

A stored value is one pickled *frame* under a 64-bit key: its column in the high half, and its partition index in the
low half. The JVM filters, routes and aligns frames by key without deserializing them. Chains of `map` and `zip` are
composed in Python and run in one `mapPartitions`, so a task starts one Python worker and reads only what it needs.
PySpark's own `filter`, `union` and `partitionBy` would each unpickle everything.

One task, which is one partition of the RDD, processes several partitions of the collection. Functions that run in a
task must not capture `self`, which holds the session.
"""

from __future__ import annotations

import collections
import functools
import itertools
import pickle
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import SparkSession

from lfm_spark.engines.base import PartitionedCollection, T, U, V, reduce_pairwise
from lfm_spark.engines.spark import cluster, jvm
from lfm_spark.engines.spark.failures import translate_spark_errors

StoredValues = dict[int, Any]  # one partition's stored values, by store id
Frames = Iterable[tuple[int, int, Any]]  # (column, receiving partition index, value)

_FIRST_KEY = 1 << 32  # Py4J would pass smaller keys as 32-bit integers
_HEADER = "!qii"  # the struct format of: store id, receiving partition index, sending partition index
_MAX_PARTITIONS_PER_TASK = 8  # they are in memory together
_FAN_IN = 16  # partitions reduced together; a power of two, so that the pairs are those of `reduce_pairwise`
_STREAM_ID = -1  # the store id of a DataFrame's batches
_store_ids = itertools.count(0, 1 << 20)


@dataclass(frozen=True)
class _Store:
    """Frames in the JVM. Those of partition k are in RDD partition k % task_count."""

    rdd: jvm.JavaObject  # JavaPairRDD[Long, Array[Byte]]
    id: int  # distinguishes the operands of a union
    task_count: int
    is_cached: bool = False
    has_partitioner: bool = True  # a union aligns its operands only if they have the same one


def _partition_by_key(spark: SparkSession, rdd: jvm.JavaObject, task_count: int) -> jvm.JavaObject:
    return rdd.partitionBy(jvm.get_java_class(spark, "PythonPartitioner")(task_count, 0))


def _choose_task_count(spark: SparkSession, partition_count: int) -> int:
    min_task_count = -(-partition_count // _MAX_PARTITIONS_PER_TASK)
    return min(partition_count, max(jvm.get_context(spark).defaultParallelism, min_task_count))


def _unpickle_frames(
    blobs: Iterable[bytes], indices: range, store_ids: list[int]
) -> Iterator[tuple[int, StoredValues]]:
    """Yield each partition's index and values, ordered by sender. Only one partition is unpickled at a time."""
    frames_by_partition = collections.defaultdict(list)
    for blob in blobs:
        store_id, index, sender = struct.unpack_from(_HEADER, blob)
        frames_by_partition[index].append((sender, store_id, memoryview(blob)[struct.calcsize(_HEADER) :]))
    for index in indices:
        stored: StoredValues = {store_id: [] for store_id in store_ids}
        frames = collections.deque(sorted(frames_by_partition.pop(index, []), key=lambda frame: frame[0]))
        while frames:
            _, store_id, content = frames.popleft()
            stored[store_id].append(pickle.loads(content))
        yield index, stored


@dataclass(frozen=True)
class SparkCollection(PartitionedCollection[T]):
    """Partition k is `compute(k, its stored values)`. They are in `stores`, or else in partition k of `stream`."""

    spark: SparkSession
    partition_count: int
    compute: Callable[[int, StoredValues], T]
    stores: tuple[_Store, ...] = ()
    stream: jvm.JavaObject = None
    on_release: Callable[[], object] | None = None

    @staticmethod
    def from_stream(
        spark: SparkSession, blobs: jvm.JavaObject, function: Callable[[Iterator[bytes]], U]
    ) -> PartitionedCollection[U]:
        """Apply `function` to each partition of an RDD of bytes."""
        partition_count = blobs.getNumPartitions()
        return SparkCollection(spark, partition_count, lambda _, stored: function(stored[_STREAM_ID]), stream=blobs)

    def _replace_compute(self, compute: Callable[[int, StoredValues], U]) -> PartitionedCollection[U]:
        return SparkCollection(self.spark, self.partition_count, compute, self.stores, self.stream)

    def map(self, function: Callable[[T], U]) -> PartitionedCollection[U]:
        compute = self.compute
        return self._replace_compute(lambda index, stored: function(compute(index, stored)))

    def zip(self, other: PartitionedCollection[U]) -> PartitionedCollection[tuple[T, U]]:
        if not isinstance(other, SparkCollection) or other.partition_count != self.partition_count:
            raise ValueError("zip needs collections of the same engine and partition_count")
        left = self if self.stream is None else self._to_single_store()
        right: SparkCollection[U] = other if other.stream is None else other._to_single_store()
        compute_left = left.compute
        compute_right = right.compute

        def compute_pair(index: int, stored: StoredValues) -> tuple[T, U]:
            return compute_left(index, stored), compute_right(index, stored)

        stores = {store.id: store for store in left.stores + right.stores}
        return SparkCollection(self.spark, self.partition_count, compute_pair, tuple(stores.values()))

    def shuffle(
        self,
        send: Callable[[T], Iterable[tuple[int, U]]],
        receive: Callable[[int, list[U]], V],
        partition_count: int,
        *,
        one_task_each: bool = False,
        cores: int = 1,
    ) -> PartitionedCollection[V]:
        def create_frames(_: int, value: T) -> Frames:
            return ((0, receiver, message) for receiver, message in send(value))

        spark = self.spark
        task_count = partition_count if one_task_each else _choose_task_count(spark, partition_count)
        outgoing = self._create_store(create_frames, keeps_partitioner=False, cores=cores)
        store_id = outgoing.id
        store = _Store(_partition_by_key(spark, outgoing.rdd, task_count), store_id, task_count)
        with translate_spark_errors():
            shuffle_id = jvm.write_shuffle(spark, store.rdd)
        return SparkCollection(
            spark,
            partition_count,
            lambda index, stored: receive(index, stored[store_id]),
            (store,),
            on_release=functools.partial(jvm.delete_shuffle, spark, shuffle_id),
        )

    def cache(self, name: str) -> PartitionedCollection[T]:
        return self._to_single_store()._persist_store(name)

    def cache_columns(
        self: SparkCollection[Sequence[U]], column_count: int, name: str
    ) -> list[PartitionedCollection[U]]:
        def create_frames(index: int, values: Sequence[U]) -> Frames:
            return ((column, index, values[column]) for column in range(column_count))

        store = self._create_store(create_frames)
        on_release = self._read_store(store)._persist_store(name).on_release

        def select_column(column: int) -> _Store:
            first_key = _FIRST_KEY + (column << 32)
            rdd = store.rdd.filterByRange(first_key, first_key + (1 << 32) - 1)
            return replace(store, rdd=rdd, id=store.id + column, is_cached=True)

        column_stores = map(select_column, range(column_count))
        return [replace(self._read_store(column_store), on_release=on_release) for column_store in column_stores]

    def truncate_lineage(self, name: str) -> PartitionedCollection[T]:
        return self._to_single_store()._persist_store(name, local_checkpoint=jvm.is_local(self.spark))

    def collect(self) -> list[T]:
        blobs = self.to_blobs(lambda index, value: [pickle.dumps((index, value), protocol=5)])
        with translate_spark_errors():
            values_by_index = dict(map(pickle.loads, jvm.collect_blobs(self.spark, blobs)))
        return [values_by_index[index] for index in range(self.partition_count)]

    def reduce(self, function: Callable[[T, T], T]) -> T:
        if self.partition_count <= _FAN_IN:
            return reduce_pairwise(self.collect(), function)
        compute = self.compute
        messages = self._replace_compute(lambda index, stored: [(index // _FAN_IN, compute(index, stored))])
        reducer_count = -(-self.partition_count // _FAN_IN)
        with messages.shuffle(iter, lambda _, values: reduce_pairwise(values, function), reducer_count) as partials:
            return partials.reduce(function)

    def release(self) -> None:
        if self.on_release:
            self.on_release()

    @functools.cached_property
    def _task_count(self) -> int:
        if self.stream is not None:
            return self.partition_count
        stored_task_count = max((store.task_count for store in self.stores), default=0)
        return stored_task_count or _choose_task_count(self.spark, self.partition_count)

    def _build_input_rdd(self) -> tuple[jvm.JavaObject, bool]:
        """Return the RDD of bytes that the tasks read, and whether it has a partitioner."""
        spark = self.spark
        stores = self.stores
        task_count = self._task_count
        if self.stream is not None:
            return self.stream, False
        drop_keys = jvm.get_java_class(spark, "PythonRDD").valueOfPair
        if not stores:
            return drop_keys(_partition_by_key(spark, jvm.create_empty_pair_rdd(spark), task_count)), True
        if len(stores) == 1:
            return drop_keys(stores[0].rdd), stores[0].has_partitioner
        aligned = {store.id: store for store in stores if store.has_partitioner and store.task_count == task_count}
        rdds = [
            store.rdd if store.id in aligned else _partition_by_key(spark, store.rdd, task_count) for store in stores
        ]
        blobs = drop_keys(functools.reduce(lambda left, right: left.union(right), rdds))
        cached = [store for store in aligned.values() if store.is_cached]
        if cached and len(cached) < len(stores) and not jvm.is_local(spark):
            return jvm.colocate_partitions(spark, blobs, cached[0].rdd), False
        return blobs, True

    def _build_output_rdd(
        self, function: Callable[[int, T], Iterable[bytes]], keeps_partitioner: bool, cores: int
    ) -> tuple[jvm.JavaObject, bool]:
        """Return a lazy RDD of the bytes that `function(index, value)` yields, and whether it has a partitioner."""
        compute = self.compute
        partition_count = self.partition_count
        task_count = self._task_count
        is_stream = self.stream is not None
        store_ids = [store.id for store in self.stores]

        def run_task(task_index: int, blobs: Iterator[bytes]) -> Iterator[bytes]:
            indices = range(task_index, partition_count, task_count)
            inputs = [(task_index, {_STREAM_ID: blobs})] if is_stream else _unpickle_frames(blobs, indices, store_ids)
            for index, stored in inputs:
                yield from function(index, compute(index, stored))
            collections.deque(blobs, maxlen=0)  # Spark discards a worker that leaves input unread

        input_rdd, has_partitioner = self._build_input_rdd()
        profile = cluster.get_task_profile(self.spark, cores) if cores > 1 else None
        rdd = jvm.map_partitions(self.spark, input_rdd, run_task, keeps_partitioner, profile)
        return rdd, keeps_partitioner and has_partitioner

    def to_blobs(self, function: Callable[[int, T], Iterable[bytes]]) -> jvm.JavaObject:
        """Return a lazy RDD of the bytes that `function(index, value)` yields for each partition."""
        return self._build_output_rdd(function, keeps_partitioner=False, cores=1)[0]

    def _create_store(
        self, create_frames: Callable[[int, T], Frames], keeps_partitioner: bool = True, cores: int = 1
    ) -> _Store:
        """Return a lazy store of the frames. With `keeps_partitioner`, each frame's receiver must be its sender."""
        store_id = next(_store_ids)

        def serialize_frames(index: int, value: T) -> Iterator[bytes]:
            for column, receiver, content in create_frames(index, value):
                yield struct.pack("!q", _FIRST_KEY + (column << 32) + int(receiver))
                yield struct.pack(_HEADER, store_id + column, receiver, index) + pickle.dumps(content, protocol=5)

        keys_and_frames, has_partitioner = self._build_output_rdd(serialize_frames, keeps_partitioner, cores)
        pairs = jvm.get_java_class(self.spark, "PairwiseRDD")(keys_and_frames.rdd()).asJavaPairRDD()
        return _Store(pairs, store_id, self._task_count, has_partitioner=has_partitioner)

    def _read_store(self, store: _Store) -> SparkCollection[Any]:
        """Return the collection of a store that has one frame for each partition."""
        store_id = store.id
        return SparkCollection(self.spark, self.partition_count, lambda _, stored: stored[store_id][0], (store,))

    def _to_single_store(self) -> SparkCollection[T]:
        return self._read_store(self._create_store(lambda index, value: [(0, index, value)]))

    def _persist_store(self, name: str, local_checkpoint: bool = False) -> SparkCollection[T]:
        """Compute this collection's only store now, and keep it in Spark's cache."""
        (store,) = self.stores
        unpersist = functools.partial(store.rdd.unpersist, False)
        cached = replace(self, stores=(replace(store, is_cached=True),), on_release=unpersist)
        jvm.persist_rdd(self.spark, store.rdd, name)
        if local_checkpoint:
            store.rdd.rdd().localCheckpoint()
        try:
            with translate_spark_errors():
                store.rdd.count()
        except BaseException:
            cached.release()
            raise
        return cached
