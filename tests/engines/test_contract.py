"""The contract of `engines.base`, on both engines."""

import pyarrow as pa
import pytest

from lfm_spark.engines.base import reduce_pairwise
from lfm_spark.errors import InputError
from lfm_spark.storage.sources.source import create_memory_source
from tests.support import data

pytestmark = pytest.mark.end_to_end


def test_map_and_zip_preserve_partition_indices(engine):
    offset = engine.broadcast(100)
    with engine.parallelize(range(5)).cache("values") as values:
        squares = values.map(lambda k: k * k)
        combined = squares.zip(engine.parallelize("abcde")).zip_with(values, lambda pair, k: (*pair, k + offset.value))
        assert combined.collect() == [(0, "a", 100), (1, "b", 101), (4, "c", 102), (9, "d", 103), (16, "e", 104)]
        with pytest.raises(ValueError, match="zip"):
            values.zip(engine.parallelize([1]))


def test_shuffle_is_eager_and_orders_messages_by_sender(engine):
    accumulator = engine.create_accumulator()

    def send_messages(k):
        accumulator.add(k, -k)
        return [(k % 2, (k, "first")), (k % 2, (k, "second"))]

    values = engine.parallelize(range(5))
    with values.shuffle(send_messages, lambda index, messages: (index, messages), 3, one_task_each=True) as partitions:
        assert accumulator.get_values() == [0, -1, -2, -3, -4]
        expected = [
            (index, [(k, label) for k in range(5) if k % 2 == index for label in ("first", "second")])
            for index in range(3)
        ]
        with engine.parallelize("abc").cache("in fewer tasks") as letters:
            assert partitions.zip(letters).collect() == list(zip(expected, "abc", strict=True))


def test_reduce_combines_in_the_same_order_on_any_engine(engine):
    def format_pair(left, right):
        return f"({left} {right})"

    assert reduce_pairwise("abcde", format_pair) == "(((a b) (c d)) e)"
    assert engine.parallelize(range(37)).reduce(format_pair) == reduce_pairwise(range(37), format_pair)


def test_cached_columns_are_read_separately(engine):
    small, large = engine.parallelize(range(3)).map(lambda k: (k, 10 * k)).cache_columns(2, "columns")
    with small:
        assert large.zip(small).collect() == [(0, 0), (10, 1), (20, 2)]


def test_truncated_collection_outlives_the_release_of_its_source(engine):
    with engine.parallelize([1, 2]).shuffle(lambda k: [(0, k)], lambda _, messages: sum(messages), 1) as total:
        total.map(str).release()
        truncated = total.truncate_lineage("total")
    with truncated:
        assert truncated.collect() == [3]


def test_task_error_keeps_its_type_and_message(engine):
    def raise_input_error(_):
        raise InputError("Invalid value.")

    with pytest.raises(InputError, match=r"^Invalid value\.$"):
        engine.parallelize([1]).map(raise_input_error).collect()


def test_table_is_scanned_and_written(engine, tmp_path):
    table = pa.table({"a": range(100), "b": [str(k) for k in range(100)]})
    expected = table.select(["b"])
    schema = expected.schema
    input_table = engine.open_source(create_memory_source(table))
    partitions = input_table.scan(["b"], lambda batches: pa.Table.from_batches(batches, schema))
    names = engine.write_parquet(partitions, schema, engine.resolve_path(str(tmp_path / "t")))
    assert [row for name in names for row in data.read_rows(tmp_path / "t" / name)] == expected.to_pylist()


def test_dataframe_round_trip(spark_engine):
    df = spark_engine.spark.range(0, 10, numPartitions=3).selectExpr("id", "array(string(id)) AS `a.b`")
    table = spark_engine.from_dataframe(df)
    schema = table.schema
    partitions = table.scan(schema.names, lambda batches: pa.Table.from_batches(batches, schema))
    assert spark_engine.to_dataframe(partitions, schema).collect() == df.collect()
    assert partitions.map(len).zip(spark_engine.parallelize("abc")).collect() == [(3, "a"), (3, "b"), (4, "c")]
    assert spark_engine.from_dataframe(df.where("false")).scan(["id"], list).collect() == [[]]
