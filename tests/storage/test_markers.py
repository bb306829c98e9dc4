"""Marker files: table metadata, and the detection of unmanaged files."""

import pytest

from lfm_spark.errors import InputError
from lfm_spark.storage.markers import find_unmanaged_file
from lfm_spark.storage.output import OutputTransaction
from lfm_spark.storage.paths import parse_local_path
from tests.support import data
from tests.support.paths import FIXTURE_DIRECTORY
from tests.support.publishing import (
    TABLE_NAMES,
    get_january_date,
    publish_stub_tables,
    read_complete_tables,
    stage_stub_tables,
    write_stub_table,
)


@pytest.mark.parametrize("path", ["model/notes.parquet", "recommendations/part-9-y", "recommendations/sub/file"])
@pytest.mark.parametrize("published", [False, True])
def test_unmanaged_files_are_never_replaced(root, tmp_path, path, published):
    if published:
        publish_stub_tables(root, "old")
    (root / path).write_text("unmanaged")
    before = data.snapshot_files(tmp_path)
    with pytest.raises(InputError, match="not written by lfm-spark"):
        publish_stub_tables(root, "new")
    assert data.snapshot_files(tmp_path) == before


def test_committer_files_and_model_tables_are_managed(root):
    publish_stub_tables(root, "old")
    committer_files = ["_temporary/0/_temporary/part-0", "_started_123", "_committed_123", "_committed_vacuum9"]
    for name in [*committer_files, "__magic/x", "_temporary_$folder$"]:
        (root / "recommendations" / name).write_text("{}")
    for name in ("users", "items", "history", "blend"):
        write_stub_table(root / "model" / name, "run", "old")
    (root / "model" / "metadata" / "part-00000").write_text("{}")
    for name in ("history", "metadata"):
        unmanaged_file = root / "model" / name / "notes.txt"
        unmanaged_file.write_text("unmanaged")
        assert find_unmanaged_file(root / "model") == unmanaged_file
        unmanaged_file.delete()
    publish_stub_tables(root, "new")
    assert read_complete_tables(root) == dict.fromkeys(TABLE_NAMES, "newnew")


def test_metadata_is_that_of_the_newest_table_up_to_the_run_date(root):
    def create_metadata(day):
        return {"scope": "all", "users": day, "rows_seen": -day, "text": "007", "odd": "a=b/c-1 %.parquet"}

    for day in (2, 4):
        with OutputTransaction(root, TABLE_NAMES, get_january_date(day)) as output:
            stage_stub_tables(output, "x")
            output.write_table_metadata("recommendations", {"users": 0, "text": 1})
            output.write_table_metadata("recommendations", create_metadata(day))
            output.publish()

    def read_metadata(day, **options):
        output = OutputTransaction(root, TABLE_NAMES, get_january_date(day))
        return output.read_table_metadata("recommendations", **options)

    assert [read_metadata(day) for day in (1, 3, 4, None)] == [
        {},
        create_metadata(2),
        create_metadata(4),
        create_metadata(4),
    ]
    assert read_metadata(1, any_date=True) == create_metadata(4)
    table = root / "recommendations" / "run_date=2024-01-04"
    assert not any("=" in name for name in table.list_names())  # Spark would read such a file
    assert find_unmanaged_file(table) is None


def test_metadata_of_first_release_is_read():
    fixture = parse_local_path(FIXTURE_DIRECTORY / "format-1")
    assert OutputTransaction(fixture).read_table_metadata("recommendations") == {"scope": "all", "users": 12}
