"""Sparse matrices whose columns are items."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lfm_spark.data.ids import compute_offsets


class CsrMatrix(NamedTuple):
    """Row r has the entries `indptr[r]:indptr[r + 1]`, with each item at most once."""

    indptr: np.ndarray  # int64 (rows + 1,)
    indices: np.ndarray  # int32 (entries,)
    values: np.ndarray  # float32 (entries,); `gather_values` also accepts (columns, entries)

    @staticmethod
    def stack_rows(matrices: Sequence[CsrMatrix]) -> CsrMatrix:
        """Stack the rows of `matrices`."""
        if len(matrices) == 1:
            return matrices[0]
        indptr = compute_offsets(np.concatenate([np.diff(matrix.indptr) for matrix in matrices]))
        indices = np.concatenate([matrix.indices for matrix in matrices])
        return CsrMatrix(indptr, indices, np.concatenate([matrix.values for matrix in matrices]))

    @staticmethod
    def from_list_arrays(indices: pa.ChunkedArray, values: pa.ChunkedArray) -> CsrMatrix:
        """Invert `to_list_arrays`."""
        index_lists = indices.combine_chunks()
        return CsrMatrix(
            compute_offsets(index_lists.value_lengths().to_numpy()),
            np.array(index_lists.flatten().to_numpy(), np.int32),
            np.array(values.combine_chunks().flatten().to_numpy(), np.float32),
        )

    def to_list_arrays(self) -> list[pa.Array]:
        """Return the indices and the values as Arrow lists, with one list for each row."""
        return [pa.LargeListArray.from_arrays(self.indptr, array) for array in (self.indices, self.values)]

    def take_rows(self, rows: np.ndarray) -> CsrMatrix:
        """Return the given rows, in that order."""
        counts = self.indptr[rows + 1] - self.indptr[rows]
        indptr = compute_offsets(counts)
        entries = np.arange(indptr[-1]) + np.repeat(self.indptr[rows] - indptr[:-1], counts)
        return CsrMatrix(indptr, self.indices[entries], self.values[entries])

    def add_matrix(self, other: CsrMatrix, item_count: int) -> CsrMatrix:
        """Return the sum of two (rows, item_count) matrices. It is fastest if `other` has fewer entries."""
        from lfm_spark.kernels.sparse import add_matrices

        return CsrMatrix(*add_matrices(*self, *other, item_count))

    def get_values(self, rows: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the value at each (`rows[k]`, `items[k]`), or 0, by binary search. Each row's items must ascend."""
        from lfm_spark.kernels.sparse import search_entries

        entries = search_entries(self.indptr, self.indices, rows.astype(np.int32), items.astype(np.int32))
        return self._take_values(entries)

    def gather_values(self, indptr: np.ndarray, items: np.ndarray, item_count: int) -> np.ndarray:
        """Return row r's value for each of `items[indptr[r]:indptr[r + 1]]`, or 0. Items may be in any order."""
        from lfm_spark.kernels.sparse import match_entries

        entries = match_entries(self.indptr, self.indices, indptr.astype(np.int64), items.astype(np.int32), item_count)
        return self._take_values(entries)

    def _take_values(self, entries: np.ndarray) -> np.ndarray:
        if not len(self.indices):
            return np.zeros((*self.values.shape[:-1], len(entries)), np.float32)
        return np.asarray(np.take(self.values, entries, axis=-1, mode="clip") * (entries >= 0), np.float32)


def compute_pair_products(
    left: np.ndarray, left_rows: np.ndarray, right: np.ndarray, right_rows: np.ndarray
) -> np.ndarray:
    """Return the inner product of `left[left_rows[k]]` and `right[right_rows[k]]`, for each k."""
    from lfm_spark.kernels.features import compute_row_products

    left = np.ascontiguousarray(left, np.float32)
    right = np.ascontiguousarray(right, np.float32)
    return compute_row_products(left, left_rows.astype(np.int32), right, right_rows.astype(np.int32))
