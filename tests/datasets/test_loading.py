"""Loading partitions users evenly, ignores row order and evaluates its input once."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from lfm_spark import LFM, split
from tests.support import data
from tests.support.reading import (
    collect_entries,
    load_test_history,
)


def test_multiples_of_1024_are_partitioned_evenly():
    history = load_test_history({"user_id": np.arange(8000) * 1024, "item_id": [1] * 8000}, train__blocks=8)
    sizes = [len(events.users) for events in history.events.collect()]
    assert len(sizes) >= 8
    assert max(sizes) < 1.2 * min(sizes)


def test_history_is_independent_of_row_order_and_batching():
    table = data.generate_shop().append_column("rating", pa.array(np.arange(2400) % 3))
    table = pa.concat_tables([table, table.set_column(2, "timestamp", pc.add(table["timestamp"], 5))[:900]])
    shuffled = pa.Table.from_batches(table.take(np.random.default_rng(0).permutation(len(table))).to_batches(7))
    expected = collect_entries(load_test_history(table).events, "timestamps", "is_positive")
    assert collect_entries(load_test_history(shuffled).events, "timestamps", "is_positive") == expected


@pytest.mark.end_to_end
def test_dataframe_is_evaluated_once(spark, shop):
    row_counter = spark.sparkContext.accumulator(0)

    def count_rows(rows):
        for row in rows:
            row_counter.add(1)
            yield row

    LFM(factors=8, epochs=1).fit(spark.createDataFrame(shop.rdd.mapPartitions(count_rows), shop.schema))
    assert row_counter.value == 2400


@pytest.mark.slow
def test_nondeterministic_dataframe_with_retried_task_gives_consistent_counts(spark, shop):
    from pyspark import TaskContext

    def sample_and_fail_once(rows):
        for index, row in enumerate(rows):
            if index == 500 and TaskContext.get().attemptNumber() == 0:
                raise RuntimeError("injected failure")
            if random.random() < 0.8:
                yield row

    df = spark.createDataFrame(shop.repartition(2).sample(0.9).rdd.mapPartitions(sample_and_fail_once), shop.schema)
    model = LFM(factors=8, blocks=2, epochs=2).fit(df)
    totals = (model.user_factors.agg({"history_count": "sum"}), model.item_factors.agg({"popularity": "sum"}))
    assert [total.first()[0] for total in totals] == [model.record.pairs] * 2
    train, test = split(df)[0]
    assert train.intersect(test).isEmpty()
