"""Quality metrics of any factor model, in NumPy and SciPy. They share no code with the package that they evaluate."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from benchmarks.datasets import Split

_SCORES_PER_BATCH = 8_000_000


class IndexedSplit(NamedTuple):
    """A split as float32 (users, items) matrices of ratings, or of ones. Row u belongs to `user_ids[u]`."""

    train: sparse.csr_matrix
    test: sparse.csr_matrix
    user_ids: pa.Array
    item_ids: pa.Array


class FactorMatrices(NamedTuple):
    """Factors in the index order of an `IndexedSplit`. A score is the dot product of two rows."""

    users: np.ndarray  # (users, factors)
    items: np.ndarray  # (items, factors)


class BiasedFactors(NamedTuple):
    """The user or item parameters of a model with bias terms."""

    ids: pa.Array
    matrix: np.ndarray  # (len(ids), factors)
    bias: np.ndarray  # (len(ids),)


class TimedFit(NamedTuple):
    """The training time of a model, and its factors."""

    seconds: float
    factors: FactorMatrices


class RankingScores(NamedTuple):
    """Means over the users with test rows."""

    ndcg: float
    recall: float


def index_split(split: Split) -> IndexedSplit:
    """Index the ids of both tables in sorted order. Pairs must be distinct."""
    user_ids, item_ids = (
        pc.unique(pa.chunked_array(split.train[name].chunks + split.test[name].chunks)).sort()
        for name in ("user_id", "item_id")
    )

    def build_matrix(table: pa.Table) -> sparse.csr_matrix:
        users = pc.index_in(table["user_id"], user_ids).to_numpy()
        items = pc.index_in(table["item_id"], item_ids).to_numpy()
        values = table["rating"].to_numpy() if "rating" in table.column_names else np.ones(len(table))
        return sparse.csr_matrix((values, (users, items)), (len(user_ids), len(item_ids)), np.float32)

    return IndexedSplit(build_matrix(split.train), build_matrix(split.test), user_ids, item_ids)


def to_matrix(vectors: pa.ChunkedArray) -> np.ndarray:
    """Convert a column of equal-length lists to a (rows, length) array."""
    return pc.list_flatten(vectors).to_numpy().reshape(len(vectors), -1)


def align_rows(matrix: np.ndarray, row_ids: pa.Array, ids: pa.Array) -> np.ndarray:
    """Return the rows of `matrix` as float32, in the order of `ids`. An id that is not in `row_ids` gets zeros."""
    aligned = np.zeros((len(ids), matrix.shape[1]), np.float32)
    aligned[pc.index_in(row_ids, ids.cast(row_ids.type)).to_numpy()] = matrix
    return aligned


def align_biased_factors(users: BiasedFactors, items: BiasedFactors, mean: float, data: IndexedSplit) -> FactorMatrices:
    """Align a model with `data`, and append two factors that add `mean` and both biases to each dot product."""
    user_matrix = np.column_stack([users.matrix, users.bias + mean, np.ones(len(users.ids))])
    item_matrix = np.column_stack([items.matrix, np.ones(len(items.ids)), items.bias])
    return FactorMatrices(
        align_rows(user_matrix, users.ids, data.user_ids), align_rows(item_matrix, items.ids, data.item_ids)
    )


def compute_ranking_scores(
    data: IndexedSplit, factors: FactorMatrices, n: int, max_users: int | None = None, seed: int = 0
) -> RankingScores:
    """Compute NDCG@n and Recall@n over the training catalog, excluding each user's training items.

    Every test row is a positive with gain 1, and the ideal list has min(n, test rows) hits. Test rows of
    users or items without training rows are misses. `max_users` limits the evaluation to a random sample.
    """
    if not (np.isfinite(factors.users).all() and np.isfinite(factors.items).all()):
        raise ValueError("the factors are not finite: training diverged")
    users = np.flatnonzero(data.test.getnnz(axis=1))
    if max_users is not None and max_users < len(users):
        users = np.random.default_rng(seed).choice(users, max_users, replace=False)
    cold_items = np.flatnonzero(data.train.getnnz(axis=0) == 0)
    n = min(n, len(factors.items))
    discounts = 1 / np.log2(np.arange(2, n + 2))
    batch_size = max(1, _SCORES_PER_BATCH // len(factors.items))
    ndcg_sum = 0.0
    recall_sum = 0.0
    for batch in np.split(users, range(batch_size, len(users), batch_size)):
        train = data.train[batch].tocoo()
        test = data.test[batch].tocoo()
        scores = factors.users[batch] @ factors.items.T
        scores[train.row, train.col] = -np.inf
        scores[:, cold_items] = -np.inf
        scores[train.getnnz(axis=1) == 0] = -np.inf
        top_items = np.argpartition(scores, -n, axis=1)[:, -n:]
        top_items = np.take_along_axis(top_items, np.argsort(-np.take_along_axis(scores, top_items, 1), axis=1), 1)
        is_relevant = np.zeros(scores.shape, bool)
        is_relevant[test.row, test.col] = np.isfinite(scores[test.row, test.col])
        hits = np.take_along_axis(is_relevant, top_items, 1)
        test_counts = test.getnnz(axis=1)
        ndcg_sum += (hits @ discounts / np.cumsum(discounts)[np.minimum(test_counts, n) - 1]).sum()
        recall_sum += (hits.sum(axis=1) / test_counts).sum()
    return RankingScores(float(ndcg_sum / len(users)), float(recall_sum / len(users)))


def compute_rmse(data: IndexedSplit, factors: FactorMatrices) -> float:
    """Compute the RMSE of dot products clipped to the training range. Cold users and items get the training mean."""
    test = data.test.tocoo()
    train_ratings = data.train.data
    predictions = np.einsum("ij,ij->i", factors.users[test.row], factors.items[test.col])
    is_cold = (data.train.getnnz(axis=1)[test.row] == 0) | (data.train.getnnz(axis=0)[test.col] == 0)
    predictions[is_cold] = train_ratings.mean(dtype=np.float64)
    errors = predictions.clip(train_ratings.min(), train_ratings.max()) - test.data
    return float(np.sqrt(np.mean(np.square(errors), dtype=np.float64)))
