"""Files on a Hadoop file system are read and rejected as local files are."""

import uuid

import pyarrow as pa
import pytest

from lfm_spark import InputError
from tests.support import data
from tests.support.input_files import LAYOUT_WRITERS, write_invalid_input, write_modified_delta_table
from tests.support.reading import load_test_history, load_training_pairs


@pytest.fixture
def remote_uri(spark, tmp_path):
    """The URI of `tmp_path` on a file system that only Hadoop knows."""
    name = uuid.uuid4().hex
    spark.conf.set(f"fs.viewfs.mounttable.{name}.link./lake", tmp_path.as_uri())
    return f"viewfs://{name}/lake"


@pytest.mark.slow
@pytest.mark.parametrize("write_layout", LAYOUT_WRITERS)
def test_hadoop_reads_directory_as_pyarrow_does(spark_engine, remote_uri, tmp_path, write_layout):
    expected = write_layout(tmp_path / "in [é]")
    assert set(load_training_pairs(f"{remote_uri}/in [é]", engine=spark_engine)[0]) == expected


@pytest.mark.slow
def test_hadoop_files_combine_with_catalog_table_and_local_files(spark, spark_engine, remote_uri, tmp_path):
    for day in (1, 2):
        data.write_parquet(tmp_path / "in" / f"day={day}" / "a.parquet", user_id=[day], item_id=[1])
    local = data.write_parquet(tmp_path / "a.parquet", user_id=pa.array([3], pa.int32()), item_id=[1], day=[5])
    spark.sql("CREATE OR REPLACE GLOBAL TEMP VIEW more_rows AS SELECT 4 user_id, 1 item_id, 9 day")
    paths = [f"{remote_uri}/in/day=*", local, "global_temp.more_rows"]
    pairs, _ = load_training_pairs(paths, engine=spark_engine, input__where="day > 1")
    assert sorted(pairs) == [(2, 1), (3, 1), (4, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["missing", "empty", "json", "truncated", "renamed", "mixed types"])
def test_hadoop_rejects_invalid_input_with_its_path(spark_engine, remote_uri, tmp_path, case):
    path, message = write_invalid_input(case, tmp_path / "in")
    with pytest.raises(InputError, match="'user_id': bigint in some and string" if case == "mixed types" else message):
        load_test_history(f"{remote_uri}/{path.relative_to(tmp_path)}", engine=spark_engine)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["delta", "delta/shop=*", "iceberg", "iceberg/data"])
def test_hadoop_rejects_table_formats(spark_engine, remote_uri, tmp_path, path):
    write_modified_delta_table(tmp_path / "delta")
    data.write_parquet(tmp_path / "iceberg" / "data" / "a.parquet", user_id=[1], item_id=[1])
    data.write_parquet(tmp_path / "iceberg" / "metadata" / "v1.metadata.json", a=[1])
    with pytest.raises(InputError, match=r"is (a Delta|an Iceberg) table"):
        load_test_history(f"{remote_uri}/{path}", engine=spark_engine)
