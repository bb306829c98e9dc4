"""Selection of the adapter for a table or a list of ids that the caller passes."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import pyarrow as pa

from lfm_spark.api.frames import Frame, FrameAdapter
from lfm_spark.api.local_frames import CONVERSION_ERRORS, ArrowFrame, PandasFrame, PolarsFrame, create_conversion_error
from lfm_spark.api.spark_frames import wrap_spark_frame
from lfm_spark.errors import InputError


def _is_instance(value: object, module: str, class_name: str) -> bool:
    """Test the class of `value` without importing a library that the caller does not use."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], class_name))


def wrap_frame(frame: Frame, table_name: str) -> FrameAdapter:
    """Return the adapter for `frame`. `table_name` is the subject of the error for an unsupported type."""
    if any(_is_instance(frame, module, "DataFrame") for module in ("pyspark.sql.connect.dataframe", "pyspark.sql")):
        return wrap_spark_frame(frame)
    if _is_instance(frame, "pandas", "DataFrame"):
        return PandasFrame.from_dataframe(frame)
    if (is_lazy := _is_instance(frame, "polars", "LazyFrame")) or _is_instance(frame, "polars", "DataFrame"):
        return PolarsFrame.from_dataframe(frame, returns_lazy=is_lazy)
    if isinstance(frame, pa.Table | pa.RecordBatch):
        return ArrowFrame.from_table(pa.table(frame))
    raise InputError(
        f"{table_name} is of type {type(frame).__name__}. Pass a Spark, pandas or Polars DataFrame, or an Arrow table."
    )


def wrap_id_list(value: Any, column: str) -> FrameAdapter | None:
    """Wrap a list, array or series of ids as a table with one column. Return None for any other type."""
    if _is_instance(value, "polars", "Series"):
        value = value.to_arrow()
    is_pandas = _is_instance(value, "pandas", "Series") or _is_instance(value, "pandas", "Index")
    if not is_pandas and not isinstance(value, list | tuple | set | range | np.ndarray | pa.Array | pa.ChunkedArray):
        return None
    try:
        ids = value if isinstance(value, pa.Array | pa.ChunkedArray) else pa.array(value, from_pandas=True)
    except CONVERSION_ERRORS as error:
        raise create_conversion_error(column, error) from None
    return ArrowFrame.from_table(pa.table({column: ids}))
