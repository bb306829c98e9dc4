"""The sparse matrix products of UserCF and ItemCF with cosine similarity."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
from scipy import sparse

from lfm_spark.data.interactions import Interactions
from lfm_spark.data.sparse import CsrMatrix
from lfm_spark.retrieval.top_k import score_by_rows, select_top_k


def to_binary_matrix(pairs: Interactions, catalog: pa.Array) -> sparse.csr_array:
    """Return the float32 (users, catalog) matrix with a 1 for each pair."""
    ones = np.ones(len(pairs.item_indices), np.float32)
    return sparse.csr_array((ones, pairs.find_item_indices(catalog), pairs.indptr), (len(pairs.users), len(catalog)))


def _normalize_binary_rows(matrix: sparse.csr_array) -> sparse.csr_array:
    """Scale each nonzero row of a binary matrix to unit length."""
    return sparse.csr_array(matrix.multiply(1 / np.sqrt(np.maximum(matrix.sum(axis=1), 1))[:, None]))


def _select_top_products(
    left: sparse.csr_array, right: sparse.csr_array, n: int, excluded: tuple[np.ndarray, np.ndarray]
) -> CsrMatrix:
    """Return the `n` largest positive entries in each row of `left @ right`. `excluded` is CSR (indptr, columns)."""
    columns = np.arange(right.shape[1], dtype=np.int32)
    blocks = score_by_rows(lambda rows: (left[rows] @ right).toarray(), left.shape[0], columns)
    return select_top_k(blocks, left.shape[0], n, excluded=excluded)


def find_nearest_rows(matrix: sparse.csr_array, rows: np.ndarray, k: int) -> sparse.csr_array:
    """Return the (rows, all rows) cosines of each of `rows` with the `k` nearest other rows of a binary `matrix`."""
    vectors = _normalize_binary_rows(matrix)
    diagonal = (np.arange(len(rows) + 1), rows)
    indptr, neighbors, cosines = _select_top_products(vectors[rows], vectors.T.tocsr(), k, excluded=diagonal)
    return sparse.csr_array((cosines, neighbors, indptr), (len(rows), matrix.shape[0]))


def select_top_items(
    left: sparse.csr_array, right: sparse.csr_array, excluded_items: Interactions, catalog: pa.Array, n: int
) -> Interactions:
    """Return the top `n` lists by the scores `left @ right`, of shape (users of `excluded_items`, catalog)."""
    excluded = excluded_items.filter_items(catalog)
    top = _select_top_products(left, right, n, (excluded.indptr, excluded.find_item_indices(catalog)))
    return Interactions(excluded.partition, excluded.users, catalog, *top)
