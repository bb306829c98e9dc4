"""Negative sampling in plain Spark SQL: one draw for each positive, distinct, and an anti-join.

It is not exact: duplicate draws and draws of seen items are dropped, and not resampled.
"""

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

SLOT_COUNT = 1_000_000  # each item gets slots in proportion to its popularity


def draw_samples(positives: DataFrame) -> DataFrame:
    """Return the positives and their negatives as `user_id`, `item_id` and `label`. The positives must be distinct."""
    scale = SLOT_COUNT / positives.count()
    cumulative_count = F.sum("count").over(Window.orderBy("item_id"))
    first_slot = F.floor((cumulative_count - F.col("count")) * scale).alias("first")
    stop_slot = F.floor(cumulative_count * scale).alias("stop")
    ranges = positives.groupBy("item_id").count().select("item_id", first_slot, stop_slot)
    slots = ranges.where("stop > first").selectExpr("item_id", "explode(sequence(first, stop - 1)) AS slot")
    drawn_slots = positives.select("user_id", F.floor(F.rand(0) * SLOT_COUNT).alias("slot"))
    draws = drawn_slots.join(F.broadcast(slots), "slot", "inner")
    negatives = draws.select("user_id", "item_id").distinct().join(positives, ["user_id", "item_id"], "left_anti")
    return positives.withColumn("label", F.lit(1)).union(negatives.withColumn("label", F.lit(0)))
