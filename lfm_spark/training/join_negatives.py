"""`negatives.method=join`: exact, balanced, popularity-weighted negatives, drawn in Spark SQL.

Each user has one request row, with the items that are excluded so far. A round explodes that row into draws, joins them
to the alias table, and keeps the first ones that are new. It makes enough draws that few users get too few negatives,
and those users take part in another round. If a user would need more draws than there are items, every item gets an
exponential key instead, and the smallest keys win (Efraimidis and Spirakis, 2006). Both give the same distribution.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from lfm_spark.data.ids import group_rows, hash_ids, narrow_indices
from lfm_spark.data.interactions import Interactions
from lfm_spark.data.rows import EncodedRows, build_events
from lfm_spark.data.summary import ItemCatalog, compute_sampling_weights
from lfm_spark.engines.base import Broadcast, PartitionedCollection
from lfm_spark.engines.spark import jvm
from lfm_spark.engines.spark.engine import SparkEngine
from lfm_spark.kernels.hashing import derive_seed, mix_bits

_DRAWS_PER_TASK = 1 << 21  # a task holds its draws as Java objects
_DRAW_MARGIN = 5  # the surplus of a round's draws, in standard deviations
_REQUEST_SCHEMA = pa.schema(
    {
        "user": pa.int64(),  # partition << 32 | user index
        "seed": pa.int64(),
        "missing_count": pa.int32(),
        "draw_count": pa.int32(),  # the number of items, for a user who gets exponential keys
        "excluded": pa.list_(pa.int32()),
    }
)
_ALIAS_SCHEMA = pa.schema(
    {"slot": pa.int32(), "threshold": pa.float64(), "alias": pa.int32(), "probability": pa.float64()}
)
# Spark's fallback to sort-based aggregation would be slower, and would lose the order of the draws.
_SQL_SETTINGS = {"spark.sql.objectHashAggregate.sortBased.fallbackThreshold": str(1 << 30)}


class _Negatives(NamedTuple):
    """A batch of negatives of one user partition."""

    users: np.ndarray  # indices into the partition's users
    items: np.ndarray  # indices into `_SamplingDistribution.ids`


@dataclass(frozen=True)
class _SamplingDistribution:
    """The items that can be drawn, and the expected number of distinct items as a function of the number of draws."""

    ids: pa.Array
    probabilities: np.ndarray  # (ids,)
    draw_counts: np.ndarray  # ascending interpolation points
    distinct_counts: np.ndarray  # the expectation at each of `draw_counts`
    margin: float

    @staticmethod
    def from_catalog(catalog: ItemCatalog, exponent: float) -> _SamplingDistribution:
        weights = compute_sampling_weights(catalog.popularity, exponent)
        probabilities = weights[weights > 0] / weights.sum()
        draw_counts = np.geomspace(1, len(probabilities), 48)
        values, multiplicities = np.unique(probabilities, return_counts=True)
        distinct_counts = np.array([-np.expm1(-count * values) @ multiplicities for count in draw_counts])
        ids = catalog.ids.filter(pa.array(weights > 0))
        return _SamplingDistribution(ids, probabilities, draw_counts, distinct_counts, _DRAW_MARGIN)

    def estimate_draw_counts(
        self, missing_counts: np.ndarray, excluded: Interactions, excluded_indices: np.ndarray
    ) -> np.ndarray:
        """Return (users,) draw counts, at most `len(ids)`, that very likely give `missing_counts` new items."""
        target_counts = missing_counts + self.margin * (np.sqrt(missing_counts) + 1)
        # The upper bound assumes that every excluded item is drawn.
        upper_bounds = np.interp(target_counts + excluded.counts, self.distinct_counts, self.draw_counts)
        probabilities = self.probabilities[excluded_indices]
        rejected_counts = excluded.sum_by_user(-np.expm1(-np.repeat(upper_bounds, excluded.counts) * probabilities))
        return np.asarray(np.rint(np.interp(target_counts + rejected_counts, self.distinct_counts, self.draw_counts)))


def _replace_values(pairs: Interactions, values: np.ndarray | None, weights: np.ndarray | None) -> Interactions:
    """Return the same pairs with only these arrays."""
    return Interactions(
        pairs.partition, pairs.users, pairs.items, pairs.indptr, pairs.item_indices, values, weights=weights
    )


def _build_requests(
    samples: Interactions, distribution: _SamplingDistribution, ratio: float, seed: np.uint64
) -> pa.Table:
    """Return a row for each user who has too few negatives."""
    assert samples.values is not None
    positive_counts = samples.sum_by_user(samples.values.astype(np.int64))
    missing_counts = np.floor(ratio * positive_counts + 0.5) - (samples.counts - positive_counts)
    if not (missing_counts > 0).any():
        return _REQUEST_SCHEMA.empty_table()
    excluded = _replace_values(samples, None, None).filter_items(distribution.ids)
    missing_counts = np.minimum(missing_counts, len(distribution.ids) - excluded.counts)
    user_indices = np.flatnonzero(missing_counts > 0)
    excluded = excluded.take_users(user_indices)
    missing_counts = missing_counts[user_indices]
    excluded_indices = excluded.find_item_indices(distribution.ids)
    columns = [
        (samples.partition << 32) + user_indices,
        mix_bits(hash_ids(excluded.users) ^ seed).view(np.int64),
        missing_counts.astype(np.int32),
        distribution.estimate_draw_counts(missing_counts, excluded, excluded_indices).astype(np.int32),
        pa.ListArray.from_arrays(excluded.indptr.astype(np.int32), excluded_indices.astype(np.int32)),
    ]
    return pa.table(columns, schema=_REQUEST_SCHEMA)


def _build_alias_frame(engine: SparkEngine, distribution: Broadcast[_SamplingDistribution]) -> DataFrame:
    """Return one row for each slot of the alias table. `slot` is also the index of the item with that `probability`."""

    def build_table(_: None) -> pa.Table:
        from lfm_spark.kernels.sampling import build_alias_table

        probabilities = distribution.value.probabilities
        thresholds, choices = build_alias_table(np.arange(len(probabilities)), probabilities)
        return pa.table([choices[:, 0], thresholds, choices[:, 1], probabilities], names=_ALIAS_SCHEMA.names)

    return engine.to_dataframe(engine.parallelize([None]).map(build_table), _ALIAS_SCHEMA)


def _build_round_query(requests: DataFrame, alias_frame: DataFrame, item_count: int) -> DataFrame:
    """Return each `user` with the list of this round's `negatives`. `requests` must be partitioned by user."""
    exploded = requests.selectExpr(
        "user", "seed", f"draw_count = {item_count} AS uses_keys", "explode(sequence(0, draw_count - 1)) AS draw"
    )
    slots = exploded.selectExpr(
        "user",
        "uses_keys",
        f"IF(uses_keys, draw, int(pmod(xxhash64(seed, draw), {item_count}))) AS slot",
        "(shiftrightunsigned(xxhash64(draw, seed), 12) + 0.5D) / 4503599627370496D AS uniform_value",
    )
    # The sort key is in the high bits of a long and the item in the low bits, so sorting the longs orders the items.
    sort_key = "bigint((ln(-ln(uniform_value) / probability) + 100) * 1e7)"
    draws = slots.join(F.broadcast(alias_frame), "slot", "inner").selectExpr(
        "user",
        "IF(uses_keys, NULL, IF(uniform_value < threshold, slot, alias)) AS item",
        f"IF(uses_keys, shiftleft({sort_key}, 32) + slot, NULL) AS keyed_item",
    )
    # There is no shuffle between the explode and this aggregate, so a user's draws stay in order.
    candidates = draws.groupBy("user").agg(
        F.collect_list("item").alias("items"), F.collect_list("keyed_item").alias("keyed_items")
    )
    ordered_items = "IF(size(items) > 0, items, transform(sort_array(keyed_items), x -> int(x & 2147483647)))"
    return candidates.join(requests.hint("shuffle_hash"), "user", "inner").selectExpr(
        "user", f"slice(array_except({ordered_items}, excluded), 1, missing_count) AS negatives"
    )


def _run_round_query(
    engine: SparkEngine, query: DataFrame, partition_count: int, item_count: int
) -> PartitionedCollection[list[_Negatives]]:
    """Run `query`, and shuffle its negatives to their users' partitions."""

    def split_by_partition(batches: Iterator[pa.RecordBatch]) -> list[tuple[int, _Negatives]]:
        messages = []
        for batch in batches:
            for partition, rows in enumerate(group_rows(batch["user"].to_numpy() >> 32, partition_count)):
                if len(rows):
                    users = batch["user"].to_numpy()[rows].astype(np.uint32)
                    lists = batch["negatives"].take(rows)
                    users = np.repeat(narrow_indices(users, int(users.max()) + 1), lists.value_lengths().to_numpy())
                    items = narrow_indices(lists.flatten().to_numpy(), item_count)
                    messages.append((partition, _Negatives(users, items)))
        return messages

    with jvm.override_sql_settings(engine.spark, _SQL_SETTINGS):
        scanned = engine.from_dataframe(query).scan(["user", "negatives"], split_by_partition)
        return scanned.shuffle(lambda messages: messages, lambda _, messages: messages, partition_count)


def _label_positives(pairs: Interactions) -> Interactions:
    return _replace_values(pairs, np.ones(len(pairs.item_indices), np.float32), pairs.weights)


def _append_negatives(samples: Interactions, batches: list[_Negatives], item_ids: pa.Array) -> Interactions:
    """Return `samples` with the negatives of `batches`, which get label 0 and weight 1."""
    if not batches:
        return samples
    users, items = (np.concatenate(arrays) for arrays in zip(*batches, strict=True))
    negatives = EncodedRows(samples.users, item_ids, users, items, {"values": np.zeros(len(users), np.float32)})
    if len(item_ids) > len(items):
        negatives = negatives.take_rows(np.arange(len(items)))  # drops the unused ids
    combined = build_events(samples.partition, [EncodedRows.from_interactions(samples), negatives])
    return _replace_values(combined, combined.values, combined.weights)


def draw_negatives(
    engine: SparkEngine,
    pairs: PartitionedCollection[Interactions],
    catalog: ItemCatalog,
    ratio: float,
    exponent: float,
    *seed_parts: int,
) -> PartitionedCollection[Interactions]:
    """Return cached samples: `pairs` with value 1, and distinct unseen negatives with value 0.

    Each user gets `round(ratio * positives)` negatives, or all unseen items if there are fewer.
    """
    distribution = engine.broadcast(_SamplingDistribution.from_catalog(catalog, exponent))
    resources = engine.get_resources()
    core_count = resources.executor_count * resources.executor_cores
    alias_frame = _build_alias_frame(engine, distribution)
    item_count = len(distribution.value.ids)

    def run_round(
        samples: PartitionedCollection[Interactions], seed: np.uint64
    ) -> PartitionedCollection[Interactions] | None:
        """Return the cached samples after one more round, or None if every user has enough negatives."""
        requests = samples.map(lambda part: _build_requests(part, distribution.value, ratio, seed)).cache("requests")
        with requests:
            draw_count = requests.map(lambda table: int(table["draw_count"].to_numpy().sum(dtype=np.int64))).sum()
            if not draw_count:
                return None
            task_count = max(-(-draw_count // _DRAWS_PER_TASK), min(core_count, draw_count >> 16))
            request_frame = engine.to_dataframe(requests, _REQUEST_SCHEMA).repartition(task_count, "user")
            query = _build_round_query(request_frame, alias_frame, item_count)
            with _run_round_query(engine, query, pairs.partition_count, item_count) as negatives:
                extended = samples.zip(negatives).map(lambda parts: _append_negatives(*parts, distribution.value.ids))
                return extended.cache("samples")

    samples = pairs.map(_label_positives)
    round_count = 0
    try:
        while (next_samples := run_round(samples, derive_seed(*seed_parts, round_count))) is not None:
            samples.release()
            samples = next_samples
            round_count += 1
    except BaseException:
        samples.release()
        raise
    return samples if round_count else samples.cache("samples")
