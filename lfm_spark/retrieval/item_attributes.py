"""The item table: its attribute values, and the embeddings of cold-start items that they predict."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lfm_spark.data.columns import decode_array, get_column, is_list, is_text, require_field, to_mask
from lfm_spark.data.id_columns import IdColumn
from lfm_spark.data.ids import find_indices
from lfm_spark.data.sparse import CsrMatrix
from lfm_spark.errors import InputError
from lfm_spark.features.item_attributes import ItemAttributes
from lfm_spark.kernels.optimizer_state import BIAS
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.retrieval.attribute_encoding import encode_attribute

if TYPE_CHECKING:
    from scipy import sparse

ITEM_TABLE_NAME = "The item table"
_MAX_SPARSE_FEATURES = 4096  # only the most frequent are used, which bounds the size of the Gram matrix
_RIDGE_PENALTY = 2.0


class _AttributeFeatures(NamedTuple):
    """The regression features of each row of an item table."""

    sparse_matrix: sparse.csr_array  # float64 (rows, sparse features)
    dense_matrix: np.ndarray  # float64 (rows, dense features)
    is_example: np.ndarray  # (rows,) mask of the trained items that have a feature
    is_cold_start: np.ndarray  # (rows,) mask of the other items that have a feature


def _predict_by_ridge_regression(features: _AttributeFeatures, targets: np.ndarray) -> np.ndarray:
    """Fit the (examples, columns) `targets`, and return float32 (cold-start items, columns)."""
    dense = np.column_stack([features.dense_matrix, np.ones(len(features.dense_matrix))])
    train_sparse = features.sparse_matrix[features.is_example]
    train_dense = dense[features.is_example]
    cross = train_sparse.T @ train_dense
    gram = np.block([[(train_sparse.T @ train_sparse).toarray(), cross], [cross.T, train_dense.T @ train_dense]])
    gram[np.diag_indices(len(gram) - 1)] += _RIDGE_PENALTY  # the last feature is the intercept
    weights = np.linalg.solve(gram, np.vstack([train_sparse.T @ targets, train_dense.T @ targets]))
    sparse_weights, dense_weights = np.split(weights, [features.sparse_matrix.shape[1]])
    rows = features.is_cold_start
    return np.asarray(features.sparse_matrix[rows] @ sparse_weights + dense[rows] @ dense_weights, np.float32)


def split_values(values: pa.Array, name: str, setting: str, separator: str | None) -> tuple[np.ndarray, pa.Array]:
    """Return the row index and the value of each entry of the column `name`, except null and blank ones.

    With a `separator`, a row may have several entries: an array, or a text that it delimits.
    """
    rows = np.arange(len(values))
    if separator and is_text(values.type):
        values = pc.split_pattern(values, separator)
    if separator and is_list(values.type):
        rows = np.repeat(rows, pc.list_value_length(values).fill_null(0).to_numpy())
        values = decode_array(values.flatten())
    if pa.types.is_nested(values.type):
        expected = "a text, a number or an array of them" if separator else "one text or number for each item"
        raise InputError(f"Column {name!r} of {setting} is nested. Give {expected}.")
    is_present = pc.invert(pc.is_null(values, nan_is_null=True))
    if is_text(values.type):
        values = pc.utf8_trim_whitespace(values)
        is_present = pc.not_equal(values, "").fill_null(False)
    return rows[to_mask(is_present)], values.filter(is_present)


@dataclass(frozen=True)
class ItemTable:
    """One row for each item, ascending by `ids`. `separator` delimits the values within a text."""

    ids: pa.Array
    table: pa.Table
    separator: str

    @staticmethod
    def from_table(table: pa.Table, item: IdColumn, separator: str) -> ItemTable:
        """Sort `table` by id and drop null ids. Raise InputError if an id has several rows."""
        keys = item.encode_ids(table[item.name])
        order = pc.sort_indices(keys)[: len(keys) - keys.null_count]
        ids = keys.take(order)
        if len(duplicates := ids[1:].filter(pc.equal(ids[1:], ids[:-1]))):
            raise InputError(
                f"{ITEM_TABLE_NAME} has several rows for {len(pc.unique(duplicates)):,} item(s), such as "
                f"{duplicates[0].as_py()!r}. Keep one row for each item, with several values in an array or joined by "
                f"{separator!r}."
            )
        return ItemTable(ids, table.take(order), separator)

    def get_column(self, name: str, setting: str) -> tuple[pa.Field, pa.Array]:
        """Return the field and the values of the column `name`, which is the value of `setting`."""
        field = require_field(self.table.schema, name, setting, ITEM_TABLE_NAME)
        return field, get_column(self.table, field.name)

    def get_values(self, name: str, setting: str, allows_lists: bool = True) -> tuple[np.ndarray, pa.Array]:
        """Return the result of `split_values` for the column `name`."""
        return split_values(self.get_column(name, setting)[1], name, setting, self.separator if allows_lists else None)

    def _encode_features(self, names: Sequence[str], is_trained: np.ndarray) -> _AttributeFeatures:
        """Encode the columns `names`. Sparse features that no trained item has are dropped."""
        from scipy import sparse

        sparse_blocks = [sparse.csr_array((len(self.ids), 0))]
        dense_blocks = [np.zeros((len(self.ids), 0))]
        for name in names:
            column = require_field(self.table.schema, name, "items.attributes", ITEM_TABLE_NAME)
            column_sparse, column_dense = encode_attribute(
                column, *self.get_values(name, "items.attributes"), is_trained
            )
            sparse_blocks += column_sparse
            dense_blocks += column_dense
        sparse_features = sparse.hstack(sparse_blocks, format="csr", dtype=np.float64)
        dense_features = np.hstack(dense_blocks)
        has_dense_feature = dense_features.any(axis=1)
        is_example = is_trained & ((sparse_features.sum(axis=1) > 0) | has_dense_feature)
        frequencies = sparse_features[is_example].sum(axis=0)
        feature_count = min(_MAX_SPARSE_FEATURES, np.count_nonzero(frequencies))
        sparse_features = sparse_features[:, np.argsort(-frequencies, kind="stable")[:feature_count]]
        is_cold_start = ~is_trained & ((sparse_features.sum(axis=1) > 0) | has_dense_feature)
        return _AttributeFeatures(sparse_features, dense_features, is_example, is_cold_start)

    def compute_tfidf_vectors(self, names: Sequence[str]) -> ItemAttributes:
        """Return a vector of the attribute columns `names` for each item. It depends on this table alone."""
        from scipy import sparse

        features = self._encode_features(names, np.ones(len(self.ids), bool))
        inverse_frequencies = np.log((1 + len(self.ids)) / (1 + features.sparse_matrix.sum(axis=0))) + 1
        dense_scale = inverse_frequencies.mean() if len(inverse_frequencies) else 1
        blocks = [features.sparse_matrix * inverse_frequencies, sparse.csr_array(features.dense_matrix * dense_scale)]
        vectors = sparse.csr_array(sparse.hstack(blocks, format="csr"))
        norms = np.sqrt(np.maximum(vectors.power(2).sum(axis=1), 1e-20))
        values = (vectors.data / np.repeat(norms, np.diff(vectors.indptr))).astype(np.float32)
        matrix = CsrMatrix(vectors.indptr.astype(np.int64), vectors.indices.astype(np.int32), values)
        return ItemAttributes(list(names), self.ids, matrix, vectors.shape[1])

    def find_cold_start_ids(self, names: Sequence[str], catalog: pa.Array, keeps_all: bool = False) -> pa.Array:
        """Return the ids that `embed_cold_start_items` would embed for a model of `catalog`."""
        is_trained = find_indices(self.ids, catalog) >= 0
        is_added = ~is_trained if keeps_all else self._encode_features(names, is_trained).is_cold_start
        return self.ids.filter(pa.array(is_added))

    def embed_cold_start_items(self, names: Sequence[str], trained: Embeddings, keeps_all: bool = False) -> Embeddings:
        """Predict the factors and the bias of the items that `trained` lacks, from the attribute columns `names`.

        An item that has no attribute in common with a trained one is dropped, or with `keeps_all` gets zeros.
        """
        trained_rows = find_indices(self.ids, trained.ids)
        features = self._encode_features(names, trained_rows >= 0)
        is_added = trained_rows < 0 if keeps_all else features.is_cold_start
        predictions = np.zeros((is_added.sum(), trained.matrix.shape[1] + 1), np.float32)
        if features.is_cold_start.any():
            targets = np.column_stack([trained.matrix, trained.bias])[trained_rows[features.is_example]]
            predictions[features.is_cold_start[is_added]] = _predict_by_ridge_regression(features, targets)
        ids = self.ids.filter(pa.array(is_added))
        embeddings = Embeddings.create_for_items(trained.partition, ids, np.zeros(len(ids), np.int64))
        embeddings.state[:, BIAS] = predictions[:, -1]
        return replace(embeddings, matrix=predictions[:, :-1])
