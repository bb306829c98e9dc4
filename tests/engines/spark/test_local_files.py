"""Local files on a cluster. Deleting a file after `scan` stands for executors that do not have it."""

import os

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from lfm_spark.engines.spark import jvm, local_files
from lfm_spark.errors import InputError

TABLE = pa.table({"user_id": ["a", "b", None], "item_id": [1, 2, 3]})


@pytest.fixture(params=[("rows.parquet", pq.write_table), ("rows.csv", pyarrow.csv.write_csv)], ids=["parquet", "csv"])
def path(request, tmp_path, monkeypatch):
    monkeypatch.setattr(jvm, "is_local", lambda _: False)
    name, write_table = request.param
    write_table(TABLE, tmp_path / name)
    return str(tmp_path / name)


def scan_rows(engine, path):
    return engine.read_table([path]).scan(
        TABLE.column_names, lambda batches: pa.Table.from_batches(batches).to_pylist()
    )


def test_small_table_is_read_by_the_driver(spark_engine, embedded, path):
    expected = scan_rows(embedded, path).collect()
    rows = scan_rows(spark_engine, path)
    os.remove(path)
    assert rows.collect() == expected


def test_large_table_must_be_on_the_executors(spark_engine, embedded, path, monkeypatch):
    monkeypatch.setattr(local_files, "MAX_DRIVER_ROWS", len(TABLE) - 1)
    rows = scan_rows(spark_engine, path)
    assert rows.collect() == scan_rows(embedded, path).collect()
    os.remove(path)
    with pytest.raises(InputError, match=f"The driver sees {path}, and an executor does not"):
        rows.collect()
