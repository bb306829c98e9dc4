"""The registry of input formats as an extension point."""

from functools import partial

import pyarrow as pa
import pytest

from lfm_spark.storage.sources.formats import INPUT_FORMATS, InputFormat
from lfm_spark.storage.sources.fragment import DataFile, Fragment
from lfm_spark.storage.sources.listing import is_catalog_name
from tests.support import data
from tests.support.reading import load_training_pairs, read_lists, run_training


def read_arrow_batches(path, column_names):
    with pa.ipc.open_file(path) as reader:
        yield from reader.read_all().select(column_names).to_batches()


def open_arrow(path, options):
    with pa.ipc.open_file(path) as reader:
        table = reader.read_all()
    return DataFile(path, table.schema, [Fragment(len(table), partial(read_arrow_batches, path))])


def write_arrow(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)
    return path


@pytest.fixture
def arrow_format(monkeypatch):
    monkeypatch.setitem(INPUT_FORMATS, "arrow", InputFormat("arrow", (".arrow",), open_arrow))


@pytest.mark.parametrize("engine_name", ["embedded", pytest.param("spark", marks=pytest.mark.end_to_end)])
def test_registered_format_gives_the_same_lists_as_parquet(lfm, tmp_path, shop_file, arrow_format, engine_name):
    arrow_file = write_arrow(tmp_path / "shop.arrow", data.generate_shop())
    run_training(lfm, tmp_path / "arrow", arrow_file, sets=[f"engine={engine_name}"])
    run_training(lfm, tmp_path / "parquet", shop_file, sets=[f"engine={engine_name}"])
    assert read_lists(tmp_path / "arrow") == read_lists(tmp_path / "parquet") != {}


def test_registered_format_gets_partitions_and_schema_unification(tmp_path, arrow_format):
    write_arrow(tmp_path / "item_id=7" / "a.arrow", pa.table({"USER_ID": pa.array([1], pa.int32())}))
    data.write_parquet(tmp_path / "item_id=8" / "b.parquet", user_id=[2**40])
    pairs, _ = load_training_pairs(tmp_path)
    assert set(pairs) == {(1, 7), (2**40, 8)}


def test_registered_extension_is_not_a_catalog_name(request):
    assert is_catalog_name("events.arrow")
    request.getfixturevalue("arrow_format")
    assert not is_catalog_name("events.arrow")


@pytest.mark.parametrize("name", ["db.events", "catalog.db.events", "db.data", "db.dat", "csv.gz"])
def test_table_name_is_a_catalog_name(name):
    assert is_catalog_name(name)


@pytest.mark.parametrize("name", ["a.parquet", "a.PQ", "a.csv", "a.tsv.gz", "a.ndjson.zst", "lake/db.events", "events"])
def test_file_name_is_not_a_catalog_name(name):
    assert not is_catalog_name(name)
