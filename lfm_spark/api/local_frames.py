"""Adapters for Arrow, pandas and Polars tables. pandas and Polars are used only if the caller has imported them."""

from __future__ import annotations

import contextlib
import sys
import uuid
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from lfm_spark.api.frames import Frame, FrameAdapter, IdType
from lfm_spark.data.columns import find_field
from lfm_spark.errors import InputError

CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)


def create_conversion_error(column: str, cause: object) -> InputError:
    return InputError(f"Column {column!r} cannot be read ({cause}). Convert it to one primitive type, such as string.")


def _cast_ids(ids: pa.Array, arrow_type: pa.DataType) -> pa.Array:
    """Cast `ids` to `arrow_type`. Return them unchanged if that type cannot represent them all."""
    with contextlib.suppress(*CONVERSION_ERRORS):
        if pa.types.is_dictionary(arrow_type):
            return ids.cast(arrow_type.value_type).dictionary_encode().cast(arrow_type)
        if getattr(arrow_type, "extension_name", None) == "arrow.uuid":
            encoded = ids.dictionary_encode()
            distinct_bytes = [uuid.UUID(text).bytes for text in encoded.dictionary.to_pylist()]
            storage = pa.array(distinct_bytes, arrow_type.storage_type).take(encoded.indices)
            return pa.ExtensionArray.from_storage(arrow_type, storage)
        return ids.cast(arrow_type)
    return ids


def _cast_id_columns(table: pa.Table, id_types: Mapping[str, IdType]) -> pa.Table:
    """Cast the columns that `id_types` names, including the struct fields of nested lists."""

    def cast_column(name: str, values: pa.Array) -> pa.Array:
        if pa.types.is_list(values.type) and pa.types.is_struct(values.type.value_type):
            names = [field.name for field in values.type.value_type]
            fields = list(map(cast_column, names, values.values.flatten()))
            return pa.ListArray.from_arrays(values.offsets, pa.StructArray.from_arrays(fields, names))
        return _cast_ids(values, id_types[name].arrow) if name in id_types else values

    return pa.table({name: cast_column(name, table[name].combine_chunks()) for name in table.schema.names})


class LocalFrame(FrameAdapter):
    """A table in this process, whose rows are ordered."""

    @abstractmethod
    def append_column(self, name: str, values: pa.Array, row_mask: np.ndarray | None = None) -> Frame:
        """Return the caller's table with one more column, filtered by the boolean (rows,) `row_mask` if given."""

    def materialize_rows(self) -> LocalFrame:
        """Return an adapter of the same rows whose order is the same on every read."""
        return self


class ArrowFrame(LocalFrame):
    @classmethod
    def from_table(cls, table: pa.Table) -> Self:
        return cls(table, table.schema)

    def fetch_columns(self, columns: Sequence[str]) -> pa.Table:
        return self.frame.select(list(columns))

    def from_arrow(self, table: pa.Table, id_types: Mapping[str, IdType]) -> Frame:
        return _cast_id_columns(table, id_types)

    def append_column(self, name: str, values: pa.Array, row_mask: np.ndarray | None = None) -> Frame:
        frame = self.frame.append_column(name, values)
        return frame if row_mask is None else frame.filter(pa.array(row_mask))


class PandasFrame(LocalFrame):
    @classmethod
    def from_dataframe(cls, frame: Frame) -> Self:
        def infer_arrow_type(column: Any) -> pa.DataType:
            with contextlib.suppress(*CONVERSION_ERRORS):
                if column.dtype == object:
                    return pa.infer_type(column.to_numpy(), from_pandas=True)
                return pa.array(column.iloc[:0]).type
            return pa.null()

        return cls(frame, pa.schema([(str(name), infer_arrow_type(column)) for name, column in frame.items()]))

    def _get_series(self, name: str) -> Any:
        return self.frame.iloc[:, self.schema.get_field_index(name)]

    def fetch_columns(self, columns: Sequence[str]) -> pa.Table:
        def convert_column(name: str) -> pa.Array:
            try:
                values = pa.array(self._get_series(name), from_pandas=True)
                return values.cast(self.schema.field(name).type)
            except CONVERSION_ERRORS as error:
                raise create_conversion_error(name, error) from None

        return pa.table({name: convert_column(name) for name in columns})

    def get_id_type(self, name: str) -> IdType | None:
        field = find_field(self.schema, name)
        if field is None or field.name not in self.schema.names:
            return super().get_id_type(name)
        return IdType(field.type, self._get_series(field.name).dtype)

    def from_arrow(self, table: pa.Table, id_types: Mapping[str, IdType]) -> Frame:
        pandas = sys.modules["pandas"]
        table = _cast_id_columns(table, id_types)
        frame = table.to_pandas()
        for name, (arrow_type, dtype) in id_types.items():
            if name not in frame or table[name].type != arrow_type:
                continue
            if isinstance(dtype, pandas.CategoricalDtype):
                if frame[name].cat.categories.isin(dtype.categories).all():
                    frame[name] = frame[name].cat.set_categories(dtype.categories, ordered=dtype.ordered)
            elif hasattr(dtype, "__from_arrow__"):
                frame[name] = dtype.__from_arrow__(table[name])
            elif pandas.api.types.is_object_dtype(dtype):  # `to_pandas` gives strings the `str` dtype
                frame[name] = frame[name].astype(object)
        return frame

    def append_column(self, name: str, values: pa.Array, row_mask: np.ndarray | None = None) -> Frame:
        frame = self.frame.copy(deep=False)
        frame[name] = values.to_numpy(zero_copy_only=False, writable=True)
        return frame if row_mask is None else frame[row_mask]

    def _create_empty_frame(self) -> Frame:
        return self.frame.iloc[:0].copy()


@dataclass(frozen=True, eq=False)
class PolarsFrame(LocalFrame):
    """`frame` is always a LazyFrame."""

    dtypes: dict[str, Any]
    returns_lazy: bool

    @classmethod
    def from_dataframe(cls, frame: Frame, returns_lazy: bool) -> Self:
        polars = sys.modules["polars"]

        def infer_arrow_type(dtype: Any) -> pa.DataType:
            with contextlib.suppress(*CONVERSION_ERRORS):
                if dtype != polars.Object:  # Arrow would get the objects' addresses
                    return polars.Series([], dtype=dtype).to_arrow().type
            return pa.null()

        dtypes = dict(frame.collect_schema())
        schema = pa.schema({name: infer_arrow_type(dtype) for name, dtype in dtypes.items()})
        return cls(frame.lazy(), schema, dtypes, returns_lazy)

    def fetch_columns(self, columns: Sequence[str]) -> pa.Table:
        polars = sys.modules["polars"]
        for name in columns:
            if self.schema.field(name).type == pa.null() and self.dtypes[name] != polars.Null:
                raise create_conversion_error(name, f"it is of type {self.dtypes[name]}")
        # Select by index, because Polars may interpret a name as a pattern.
        selectors = [polars.nth(self.schema.get_field_index(name)) for name in columns]
        return self.frame.select(selectors).collect().to_arrow()

    def get_id_type(self, name: str) -> IdType | None:
        field = find_field(self.schema, name)
        return None if field is None else IdType(field.type, self.dtypes.get(field.name))

    def from_arrow(self, table: pa.Table, id_types: Mapping[str, IdType]) -> Frame:
        polars = sys.modules["polars"]
        frame = polars.from_arrow(_cast_id_columns(table, id_types))
        for name, (_, dtype) in id_types.items():
            if name in frame.columns and isinstance(dtype, polars.DataType):
                with contextlib.suppress(polars.exceptions.PolarsError):
                    frame = frame.with_columns(frame[name].cast(dtype))
        return frame.lazy() if self.returns_lazy else frame

    def materialize_rows(self) -> LocalFrame:
        return PolarsFrame.from_dataframe(self.frame.collect(), self.returns_lazy)

    def append_column(self, name: str, values: pa.Array, row_mask: np.ndarray | None = None) -> Frame:
        frame = self.frame.collect().with_columns(sys.modules["polars"].Series(name, values))
        frame = frame if row_mask is None else frame.filter(row_mask)
        return frame.lazy() if self.returns_lazy else frame
