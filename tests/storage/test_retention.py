"""`output.keep_runs` applies to the tables and documents that a run does not write."""

import deltalake
import pyarrow as pa
import pytest

from lfm_spark.engines.embedded import EmbeddedEngine
from lfm_spark.engines.writing import write_table
from lfm_spark.storage.delta import create_deltalake_writer
from lfm_spark.storage.markers import SIGNATURE
from lfm_spark.storage.output import OutputTransaction
from lfm_spark.storage.run_dates import list_partition_dates
from tests.support.publishing import (
    TABLE_NAMES,
    get_january_date,
    publish_stub_tables,
    stage_stub_tables,
    write_stub_table,
)


def list_days(table):
    return [run_date.day for run_date in list_partition_dates(table)]


def format_run_id(day):
    return f"202401{day:02}T000000-0123abcd"


def test_dates_before_the_oldest_retained_run_expire_in_every_table(root):
    for day in (1, 2, 3):
        publish_stub_tables(root, "x", day, names=["audiences", "similar_items", "archived_audiences"])
        (root / "reports" / f"run_date=2024-01-0{day}" / "report.html").write_text(SIGNATURE)
    publish_stub_tables(root, "x", 1, names=["changed_recommendations"])
    (root / "similar_items" / "run_date=2024-01-01" / "notes.txt").write_text("unmanaged")
    (root / "samples" / "run_date=2024-01-01" / "_SUCCESS").write_text()
    publish_stub_tables(root, "x", 3, keep_runs=2)
    assert list_days(root / "audiences") == [1, 2, 3]  # there are fewer runs than `keep_runs`
    publish_stub_tables(root, "x", 4, keep_runs=2)
    assert list_days(root / "audiences") == list_days(root / "reports") == [3]
    assert not (root / "changed_recommendations").exists()
    assert list_days(root / "similar_items") == [1, 3]
    assert list_days(root / "samples") == [1]
    assert list_days(root / "archived_audiences") == [1, 2, 3]


def test_undated_tables_and_refused_runs_expire_by_the_start_of_their_run(root):
    write_stub_table(root / "model" / "run_date=2024-01-02", format_run_id(2), "x")
    for name, day in (("user_vectors", 1), ("audiences", 3)):
        write_stub_table(root / name, format_run_id(day), "x")
        (root / "refused" / f"{format_run_id(day)}.json").write_text(SIGNATURE)
    publish_stub_tables(root, "x", 4, keep_runs=2, names=["model"])
    assert not (root / "user_vectors").exists()
    assert (root / "audiences" / "_SUCCESS").exists()
    assert (root / "refused").list_names() == [f"{format_run_id(3)}.json"]


@pytest.mark.parametrize(("name", "other_name"), [TABLE_NAMES, TABLE_NAMES[::-1]])
def test_newest_model_and_lists_never_expire(root, name, other_name):
    for day in (1, 2):
        publish_stub_tables(root, "x", day)
    publish_stub_tables(root, "x", 3, keep_runs=1, names=["audiences"])
    assert list_days(root / other_name) == [1, 2]  # a derived table's retention applies to it alone
    publish_stub_tables(root, "x", 3, keep_runs=1, names=[name])
    assert list_days(root / other_name) == [2]


def test_input_of_the_run_does_not_expire(root):
    for day in (1, 2):
        publish_stub_tables(root, "x", day, names=["samples"])
    input_paths = [root / "samples" / "run_date=2024-01-02"]
    with OutputTransaction(root, ["model"], get_january_date(3), input_paths=input_paths) as output:
        stage_stub_tables(output, "x")
        output.publish(keep_runs=1)
    assert list_days(root / "samples") == [2]


@pytest.mark.parametrize(("days", "expected_count"), [((1, 2), 1), ((None,), 0)], ids=["dated", "undated"])
def test_rows_of_another_delta_table_expire(root, days, expected_count):
    engine = EmbeddedEngine()
    rows = pa.table({"user": [1]})
    name = "changed_recommendations"
    for day in days:
        writer = create_deltalake_writer(root)
        with OutputTransaction(root, [name], get_january_date(day), delta_writer=writer) as output:
            write_table(engine, engine.parallelize([rows]), rows.schema, output.get_staging_path(name), output.run_id)
            output.publish()
    publish_stub_tables(root, "x", 2, keep_runs=1)
    assert len(pa.table(deltalake.DeltaTable(str(root / name)).scan())) == expected_count
