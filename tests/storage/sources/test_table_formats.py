"""Delta tables are read as snapshots, and Iceberg and Hudi directories are rejected."""

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from lfm_spark import InputError
from tests.support import data
from tests.support.input_files import on_both_engines, write_modified_delta_table
from tests.support.reading import load_training_pairs, read_lists, read_model_json, run_training


@on_both_engines
def test_delta_table_gives_its_live_rows(lfm, tmp_path, sets):
    table = write_modified_delta_table(tmp_path / "in")
    run_training(lfm, tmp_path, table, sets=sets)
    assert read_lists(tmp_path) == {1: [2], 3: [1]}
    assert read_model_json(tmp_path)["input_versions"] == {str(table.resolve()): 2}


def test_delta_table_is_read_after_compaction_and_checkpoint(tmp_path):
    table = write_modified_delta_table(tmp_path / "in")
    new_rows = pa.table({"user_id": [4, 5], "item_id": [1, 1], "shop": ["a b"] * 2, "rating": [0, 1]})
    write_deltalake(table, new_rows, mode="append", schema_mode="merge")
    DeltaTable(table).optimize.compact()
    DeltaTable(table).create_checkpoint()
    assert sorted(load_training_pairs(table, columns__item="shop")[0]) == [(1, "a b"), (3, "50%"), (5, "a b")]
    DeltaTable(table).delete()
    with pytest.raises(InputError, match="no usable rows"):
        load_training_pairs(table)


@pytest.mark.parametrize("path", ["lake/in/*", "lake/in/shop=*/*.parquet", "lake/in/shop=old", "lake", "link"])
def test_delta_subpaths_and_parent_paths_are_rejected(lfm, tmp_path, path):
    table = write_modified_delta_table(tmp_path / "lake" / "in")
    (tmp_path / "link").symlink_to(table / "shop=old")
    assert "is a Delta table" in run_training(lfm, tmp_path, tmp_path / path, status=2)


def test_delta_table_with_unsupported_reader_feature_is_rejected(lfm, tmp_path):
    table = write_modified_delta_table(tmp_path / "in")
    features = '"readerFeatures":["futureFeature"],"writerFeatures":["futureFeature"]'
    protocol = '{"protocol":{"minReaderVersion":3,"minWriterVersion":7,' + features + "}}\n"
    (table / "_delta_log" / f"{3:020}.json").write_text(protocol)
    assert "futurefeature" in run_training(lfm, tmp_path, table, status=2).lower()


@pytest.mark.parametrize("marker", ["metadata/00001-a.metadata.json", ".hoodie/hoodie.properties"])
@pytest.mark.parametrize("path", ["", "data", "data/*.parquet", "data/a.parquet"])
def test_iceberg_and_hudi_directories_are_rejected(lfm, tmp_path, marker, path):
    data.write_parquet(tmp_path / "in" / "data" / "a.parquet", user_id=[1], item_id=[1])
    (tmp_path / "in" / marker).parent.mkdir()
    (tmp_path / "in" / marker).write_text("{}")
    assert "catalog" in run_training(lfm, tmp_path, tmp_path / "in" / path, status=2)
