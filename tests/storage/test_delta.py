"""Lists as a Delta table: one commit for each run, which replaces only its date and is atomic with the model."""

import itertools
import stat
from pathlib import Path
from urllib.parse import unquote

import deltalake
import duckdb
import polars as pl
import pyarrow as pa
import pytest

from lfm_spark.engines.embedded import EmbeddedEngine
from lfm_spark.engines.writing import write_table
from lfm_spark.errors import InputError
from lfm_spark.storage.delta import create_deltalake_writer
from lfm_spark.storage.output import OutputTransaction, recover_enclosing_output
from lfm_spark.storage.paths import LocalPath, parse_local_path
from tests.support import publishing
from tests.support.publishing import TABLE_NAMES, ProcessKilled, get_january_date, inject_failure, read_complete_tables


@pytest.fixture
def root(tmp_path):
    return parse_local_path(tmp_path / "a b")


def create_transaction(root, day=None):
    return OutputTransaction(root, TABLE_NAMES, get_january_date(day), delta_writer=create_deltalake_writer(root))


def stage_tables(output, text, column="item"):
    engine = EmbeddedEngine()
    rows = pa.table({"user": [1, 2], column: [text, text]})
    tables = engine.parallelize([rows[:1], rows[1:]])
    write_table(engine, tables, rows.schema, output.get_staging_path(TABLE_NAMES[0]), output.run_id)
    output.write_table_metadata(TABLE_NAMES[0], {"text": text, "rows": 2})
    publishing.write_stub_table(output.get_staging_path("model"), output.run_id, str(text))


def publish_delta_run(root, text, day=None, keep_runs=None, column="item"):
    with create_transaction(root, day) as output:
        stage_tables(output, text, column)
        output.publish(keep_runs)


def replay_log(directory):
    """Read the table with DuckDB and no Delta library: the last checkpoint, then the later commits."""
    log = Path(directory, "_delta_log")
    live_files = set()
    checkpoint_name = ""
    for checkpoint in sorted(log.glob("*.checkpoint.parquet"))[-1:]:
        added = duckdb.read_parquet(str(checkpoint)).filter('"add" IS NOT NULL').select('"add".path')
        live_files = {path for (path,) in added.fetchall()}
        checkpoint_name = checkpoint.name
    for commit in sorted(file for file in log.glob("*.json") if file.name[:20] > checkpoint_name[:20]):
        columns = {"add": "STRUCT(path TEXT)", "remove": "STRUCT(path TEXT)"}
        actions = duckdb.read_json(str(commit), format="newline_delimited", columns=columns).fetchall()
        live_files -= {removed["path"] for _, removed in actions if removed}
        live_files |= {added["path"] for added, _ in actions if added}
    return duckdb.read_parquet([f"{directory}/{unquote(path)}" for path in live_files], hive_partitioning=True)


def read_items_by_day(root):
    """Return the item of each day, and assert that Polars and DuckDB read the same rows."""
    directory = str(root / "recommendations")
    rows = pl.read_delta(directory)
    assert sorted(rows.rows()) == sorted(replay_log(directory).select(", ".join(rows.columns)).fetchall())
    assert len(rows) == 2 * (rows["run_date"].n_unique() if "run_date" in rows.columns else 1)
    return {row["run_date"].day if "run_date" in row else None: row["item"] for row in rows.to_dicts()}


def test_each_run_is_one_commit_that_replaces_its_own_date(root):
    for text, day in (("a", 1), ("b", 2), ("c", 3), ("again", 2)):
        publish_delta_run(root, text, day)
    assert read_items_by_day(root) == {1: "a", 2: "again", 3: "c"}
    outputs = [OutputTransaction(root, TABLE_NAMES, get_january_date(day)) for day in (1, 2, 9)]
    assert [output.read_table_metadata(TABLE_NAMES[0])["text"] for output in outputs] == ["a", "again", "c"]
    assert (root / "_LATEST").read_text() == "2024-01-03\n"
    publish_delta_run(root, "d", 4, keep_runs=2)
    assert read_items_by_day(root) == {3: "c", 4: "d"}
    assert sorted(read_complete_tables(root)) == ["model/run_date=2024-01-03", "model/run_date=2024-01-04"]
    assert deltalake.DeltaTable(str(root / TABLE_NAMES[0])).version() == 4


def test_publishing_continues_after_delete_compaction_checkpoint_and_vacuum(root):
    publish_delta_run(root, "a", 1)
    publish_delta_run(root, "b", 2)
    table = deltalake.DeltaTable(str(root / TABLE_NAMES[0]))
    deleted_rows = pl.read_delta(str(root / TABLE_NAMES[0])).filter(user=1)
    table.delete("user = 1")
    deltalake.write_deltalake(table, deleted_rows.to_arrow(), mode="append")
    assert table.optimize.compact()["numFilesRemoved"] == 4
    table.create_checkpoint()
    table.vacuum(0, dry_run=False, enforce_retention_duration=False, full=True)
    assert OutputTransaction(root).read_table_metadata(TABLE_NAMES[0]) == {"text": "b", "rows": 2}
    for version in range(3):  # as log cleanup eventually does
        (root / TABLE_NAMES[0] / "_delta_log" / f"{version:020}.json").delete()
    assert read_items_by_day(root) == {1: "a", 2: "b"}
    publish_delta_run(root, "c", 3, keep_runs=2)
    assert read_items_by_day(root) == {2: "b", 3: "c"}


def test_schema_change_replaces_an_undated_table_and_is_rejected_in_a_dated_one(root):
    publish_delta_run(root / "undated", "a", column="sku")
    publish_delta_run(root / "undated", "b")
    assert read_items_by_day(root / "undated") == {None: "b"}
    publish_delta_run(root / "dated", "a", 1)
    with pytest.raises(InputError, match="columns or their types"):
        publish_delta_run(root / "dated", "b", 2, column="sku")
    assert read_items_by_day(root / "dated") == {1: "a"}
    assert list(read_complete_tables(root / "dated")) == ["model/run_date=2024-01-01"]


def test_id_type_change_is_rejected_instead_of_cast(root):
    with create_transaction(root, 1) as output:
        stage_tables(output, 7)
        output.publish()
    with pytest.raises(InputError, match="columns or their types"):
        publish_delta_run(root, "007", 2)
    assert read_items_by_day(root) == {1: 7}


@pytest.mark.parametrize("error", [ProcessKilled, OSError])
def test_model_matches_the_delta_commit_after_a_failure_at_any_step(root, monkeypatch, error):
    outcomes = set()
    for step in itertools.count():
        directory = root / str(step)
        publish_delta_run(directory, "old")
        with create_transaction(directory) as output, monkeypatch.context() as patch:
            stage_tables(output, "new")
            inject_failure(patch, LocalPath, step, error, is_permanent=error is ProcessKilled)
            try:
                output.publish()
                break
            except error:
                pass
        recover_enclosing_output(directory / "model")
        (text,) = set(pl.read_delta(str(directory / TABLE_NAMES[0]))["item"])
        assert read_complete_tables(directory) == {"model": text * 2}
        outcomes.add(text)
    assert outcomes == {"old", "new"}


@pytest.mark.parametrize("day", [None, 1])
def test_mixed_formats_mixed_dating_and_unmanaged_tables_are_rejected(root, day):
    publish_delta_run(root / "delta", "a", day)
    with pytest.raises(InputError, match="is a Delta table"):
        publishing.publish_stub_tables(root / "delta", "b", day)
    with pytest.raises(InputError, match="--run-date"):
        publish_delta_run(root / "delta", "b", None if day else 1)
    publishing.publish_stub_tables(root / "parquet", "a", day)
    with pytest.raises(InputError, match="is a Parquet table"):
        publish_delta_run(root / "parquet", "b", day)
    deltalake.write_deltalake(str(root / "unmanaged" / TABLE_NAMES[0]), pa.table({"user": [1]}))
    for publish_run in (publish_delta_run, publishing.publish_stub_tables):
        with pytest.raises(InputError, match="not written by lfm-spark"):
            publish_run(root / "unmanaged", "b", day)


def test_new_files_inherit_the_permissions_of_existing_files(root):
    publish_delta_run(root, "a", 1)
    table = Path(str(root / TABLE_NAMES[0]))
    for path in table.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    publish_delta_run(root, "b", 2)
    assert {stat.S_IMODE(path.stat().st_mode) for path in table.rglob("*")} == {0o600, 0o700}
