"""Written tables are readable by pyarrow, Polars, DuckDB and Spark."""

from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lfm_spark.engines import writing
from lfm_spark.engines.writing import _write_partition, write_table
from lfm_spark.errors import InputError
from lfm_spark.storage.markers import find_unmanaged_file, write_metadata_markers
from lfm_spark.storage.paths import parse_local_path

ROWS = pa.table(
    {
        "id": pa.array(["007", "7", "é"], pa.large_string()),
        "source": pa.array(["model", "popular", "model"]).dictionary_encode(),
        "price": [Decimal("1.50"), None, Decimal("2.25")],
        "factors": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32())),
        "when": pa.array([datetime(2024, 1, 1, tzinfo=UTC)] * 3, pa.timestamp("ns", "UTC")),
    }
)


SCHEMA = ROWS.schema.set(0, pa.field("id", pa.string())).set(1, pa.field("source", pa.string()))


@pytest.mark.parametrize("tables", [[ROWS[:2], ROWS[:0], ROWS[2:]], [ROWS[:0]], []], ids=["rows", "empty", "none"])
def test_every_reader_reads_a_written_table(embedded, tmp_path, tables):
    directory = parse_local_path(tmp_path / "table")
    files = write_table(embedded, embedded.parallelize(tables), SCHEMA, directory, "run")
    write_metadata_markers(directory, {"rows": 3, "note": "a.b"})
    expected = [row for table in tables for row in table.to_pylist()]
    assert len(files) == max(len(tables), 1)
    assert find_unmanaged_file(directory) is None
    assert pq.read_table(str(directory)).to_pylist() == expected
    assert pq.read_table(str(directory)).schema.types[:2] == [pa.string()] * 2
    assert pl.read_parquet(str(directory)).to_dicts() == expected
    assert duckdb.read_parquet(f"{directory}/*.parquet").select("id").fetchall() == [(row["id"],) for row in expected]


@pytest.mark.end_to_end
def test_retried_task_leaves_a_complete_table(spark, spark_engine, tmp_path):
    directory = parse_local_path(tmp_path / "table")
    write_partition = _write_partition

    def fail_first_attempt(table, name, **options):
        from pyspark import TaskContext

        write_partition(table, name, **options)
        if not TaskContext.get().attemptNumber():
            Path(options["directory"], "_temporary", f"partial-{name}").write_text("PAR1")
            (tmp_path / "failure-injected").touch()
            raise OSError("transient disk error")
        return name

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writing, "_write_partition", fail_first_attempt)
        patch.setattr(write_partition, "__qualname__", "original")  # so that it is pickled by value
        files = write_table(spark_engine, spark_engine.parallelize([ROWS[:2], ROWS[2:]]), SCHEMA, directory, "run")
    assert (tmp_path / "failure-injected").exists()
    write_metadata_markers(directory, {"note": "a=b"})
    assert [name for name in directory.list_names() if not name.startswith("_")] == files
    assert "_temporary" not in directory.list_names()
    df = spark.read.parquet(directory.uri).select("id", "source", "price", "factors")
    assert sorted(map(tuple, df.collect())) == [tuple(row.values())[:4] for row in ROWS.to_pylist()]


@pytest.mark.end_to_end
@pytest.mark.parametrize("ids", [[1], ["a"], [b"a"], [Decimal(2**64)]])
def test_arrow_and_spark_read_column_metadata(spark, embedded, tmp_path, ids):
    rows = pa.table({"id": ids, "label": pa.array([1], pa.int32())})
    directory = parse_local_path(tmp_path)
    metadata = {"lfm": "samples", "exponent": "0.5"}
    schema = rows.schema.set(1, rows.field("label").with_metadata(metadata))
    write_table(embedded, embedded.parallelize([rows]), schema, directory, "run")
    assert pq.read_table(tmp_path).field("label").metadata == schema.field("label").metadata
    df = spark.read.parquet(directory.uri)
    assert (df.schema["label"].metadata, df.first().id) == (metadata, ids[0])


@pytest.mark.parametrize("reported_files", [[], ["part-0"]])
def test_files_invisible_to_the_driver_are_rejected(embedded, tmp_path, monkeypatch, reported_files):
    monkeypatch.setattr(type(embedded), "write_parquet", lambda *_: reported_files)
    with pytest.raises(InputError, match="do not see the same files"):
        write_table(embedded, embedded.parallelize([ROWS]), SCHEMA, parse_local_path(tmp_path), "run")
    assert not list(tmp_path.iterdir())


def test_task_without_access_to_the_directory_writes_nothing(tmp_path):
    with pytest.raises(InputError, match="do not see the same files"):
        _write_partition(ROWS, "part-0", schema=SCHEMA, directory=str(tmp_path / "on-another-machine"))
    assert not list(tmp_path.iterdir())
