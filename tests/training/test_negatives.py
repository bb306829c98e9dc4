"""The counts and the distribution of the negatives of the `join` and `block` methods."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from lfm_spark.data.summary import compute_sampling_weights
from lfm_spark.errors import SparkRequiredError
from lfm_spark.models.defaults import resolve_hyperparameters
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.models.grid import Grid
from lfm_spark.models.losses.base import StepResult
from lfm_spark.models.losses.pointwise import PointwiseLoss
from lfm_spark.training import join_negatives
from lfm_spark.training.block import build_block_trainer
from lfm_spark.training.cells import ItemLayout
from lfm_spark.training.join_negatives import draw_negatives
from lfm_spark.training.schedule import TrainingContext
from tests.support import data
from tests.support.training import build_dataset, build_test_settings, fit_factors

POPULARITY = 10 * np.arange(1, 49)


def create_table(users, items):
    return pa.table({"user_id": users, "item_id": items})


def generate_single_item_users(popularity):
    items = np.repeat(np.arange(len(popularity)), popularity)
    return create_table(np.arange(len(items)), items)


def generate_skewed_histories():
    """Return each user's set of items, from 1 item to the whole catalog of 600, and the same as a table."""
    rng = np.random.default_rng(0)
    weights = 1 / np.arange(1, 601) ** 1.5
    histories = {
        user: set(rng.choice(600, length, replace=False, p=weights / weights.sum()).tolist())
        for user, length in enumerate([600, 599, 400, *range(1, 90)])
    }
    users = [user for user, items in histories.items() for _ in items]
    return histories, create_table(users, [item for items in histories.values() for item in items])


def draw_negatives_by_user(engine, table, ratio, exponent, partition_count=3):
    dataset = build_dataset(engine, table, partition_count)
    with draw_negatives(engine, dataset.pairs, dataset.summary.catalog, ratio, exponent, 7) as samples:
        partitions = samples.collect()
    assert sum(pairs.values.sum() for pairs in partitions) == len(table)
    negatives = defaultdict(list)
    for pairs in partitions:
        users, items = pairs.filter_rows(pairs.values == 0).get_id_columns()
        for user, item in zip(users.to_pylist(), items.to_pylist(), strict=True):
            negatives[user].append(item)
    return negatives


def assert_popularity_weighted(negatives, exponent):
    """Check one negative for each user of `generate_single_item_users(POPULARITY)`."""
    probabilities = POPULARITY**exponent / (POPULARITY**exponent).sum()
    renormalized_counts = POPULARITY / (1 - probabilities)  # a user's own item is excluded
    expected = probabilities * (renormalized_counts.sum() - renormalized_counts)
    actual = np.bincount(negatives, minlength=len(POPULARITY))
    assert np.square(actual - expected) @ (1 / expected) < 95  # chi-squared with 47 degrees of freedom, p = 1 / 20,000


def test_join_method_requires_spark(embedded):
    with pytest.raises(SparkRequiredError, match="engine=spark"):
        fit_factors(embedded, data.generate_shop(), method="join")


@pytest.mark.parametrize("exponent", [1, pytest.param(0.5, marks=pytest.mark.slow)])
def test_join_negatives_are_popularity_weighted(spark_engine, exponent):
    negatives = draw_negatives_by_user(spark_engine, generate_single_item_users(POPULARITY), 1, exponent)
    assert_popularity_weighted([item for items in negatives.values() for item in items], exponent)


@pytest.mark.slow
def test_exponential_keys_are_popularity_weighted(spark_engine):
    table = generate_single_item_users([400, 800, 1200, 1600])  # fewer items than the minimum number of draws
    negatives = draw_negatives_by_user(spark_engine, table, 1, 1)
    counts = Counter(negatives[user][0] for user in range(2400, 4000))
    assert [counts[item] / 1600 for item in range(4)] == pytest.approx([1 / 6, 2 / 6, 3 / 6, 0], abs=0.04)


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    ("ratio", "margin"), [(3, 5), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(0.5, 5), (1, 0.1)])]
)
def test_join_counts_are_exact(spark_engine, ratio, margin, monkeypatch):
    """With a small margin, many users need a second round."""
    histories, table = generate_skewed_histories()
    monkeypatch.setattr(join_negatives, "_DRAW_MARGIN", margin)
    negatives = draw_negatives_by_user(spark_engine, table, ratio, 1)
    for user, items in histories.items():
        expected_count = min(int(ratio * len(items) + 0.5), 600 - len(items))
        assert len(set(negatives[user]) - items) == len(negatives[user]) == expected_count


@pytest.mark.slow
def test_join_negatives_do_not_depend_on_partitioning(spark_engine):
    _, table = generate_skewed_histories()
    expected = draw_negatives_by_user(spark_engine, table, 1, 1, partition_count=1)
    assert draw_negatives_by_user(spark_engine, table, 1, 1, partition_count=5) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("items", "expected_weights"), [([5, 6], [3, 1, 1, 3]), ([5, 5], [3, 3])])
def test_join_keeps_weights_with_and_without_unseen_items(spark_engine, items, expected_weights):
    dataset = build_dataset(spark_engine, create_table([1, 2], items), 1)
    weighted_pairs = dataset.pairs.map(lambda pairs: replace(pairs, weights=np.full(2, 3, np.float32)))
    with draw_negatives(spark_engine, weighted_pairs, dataset.summary.catalog, 1, 1, 7) as samples:
        assert samples.collect()[0].weights.tolist() == expected_weights


@pytest.mark.parametrize("blocks", [1, 2, 3])
def test_block_negatives_are_balanced_and_popularity_weighted(embedded, blocks, monkeypatch):
    dataset = build_dataset(embedded, generate_single_item_users(POPULARITY), 6)
    hyperparameters = resolve_hyperparameters(build_test_settings(ratio=1), dataset.summary)
    grid = Grid(blocks, 1, dataset.partition_count)
    layout = ItemLayout.from_catalog(grid, dataset.summary.catalog)
    context = TrainingContext(hyperparameters, grid, compute_sampling_weights(layout.catalog.popularity, 1).sum())
    negatives = []

    def record_negatives(_loss, samples, *_):
        item_ids = np.concatenate([items.ids for items in trainer.items])
        negatives.extend(item_ids[samples.items[samples.targets == 0]])
        return StepResult(0.0, 0)

    monkeypatch.setattr(PointwiseLoss, "step_on_samples", record_negatives)
    for stratum, block in np.ndindex(blocks, blocks):
        shifts = context.get_shifts(0, stratum)
        slices = [index for index in range(grid.slices) if grid.get_slice_owner(index, shifts) == block]
        partitions = dataset.pairs.collect()[block::blocks]
        embeddings = [*map(Embeddings.create_for_users, partitions), *map(layout.get_slice_items, slices)]
        cells = [cell for pairs in partitions for cell in layout.split_into_cells(pairs) if cell.item_slice in slices]
        trainer = build_block_trainer(context, block, [part.initialize(hyperparameters) for part in embeddings], cells)
        trainer.train(0, stratum)
    assert len(negatives) == pytest.approx(dataset.summary.pair_count, rel=0.025)
    assert_popularity_weighted(negatives, 1)
