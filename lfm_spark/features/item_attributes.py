"""The attribute vectors that a blend stores for `AttributeSimilarityFeature`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from lfm_spark.data.ids import find_indices
from lfm_spark.data.sparse import CsrMatrix


@dataclass(frozen=True)
class ItemAttributes:
    """The TF-IDF vector of each item's attributes, with length 1, or 0 if it has none."""

    names: Sequence[str]  # the value of `items.attributes`
    ids: pa.Array
    matrix: CsrMatrix  # (ids, column_count)
    column_count: int

    def select_items(self, ids: pa.Array) -> ItemAttributes:
        """Return a row for each of `ids`. That of an unknown item is empty."""
        padded = self.matrix._replace(indptr=np.append(self.matrix.indptr, self.matrix.indptr[-1]))
        rows = find_indices(ids, self.ids)
        return replace(self, ids=ids, matrix=padded.take_rows(np.where(rows < 0, len(self.ids), rows)))

    def to_columns(self) -> dict[str, pa.Array]:
        """Return the columns of the table `blend`."""
        return dict(zip(("attributes", "attribute_values"), self.matrix.to_list_arrays(), strict=True))

    def to_metadata(self) -> dict[str, Any]:
        return {"names": list(self.names), "column_count": self.column_count}

    @staticmethod
    def from_table(ids: pa.Array, table: pa.Table, metadata: Mapping[str, Any]) -> ItemAttributes:
        """Invert `to_columns` and `to_metadata`."""
        matrix = CsrMatrix.from_list_arrays(table["attributes"], table["attribute_values"])
        return ItemAttributes(metadata["names"], ids, matrix, metadata["column_count"])
