"""The effects of commands on an output directory: modes, unmanaged files, dates, formats and concurrent runs."""

import contextlib
import os
import shutil
import stat
import tempfile
from pathlib import Path

import deltalake
import polars as pl
import pyarrow.parquet as pq
import pytest

from lfm_spark.storage.output import OutputTransaction
from lfm_spark.storage.paths import parse_local_path
from tests.support import data
from tests.support.publishing import TABLE_NAMES

FAST_SETTINGS = ("model.factors=8", "train.epochs=2", "recommend.n=3")


NO_TIMESTAMPS = "columns.timestamp="


NOBODY_ID = 65534


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_pipeline(lfm, shop_file, out):
    """A function that runs `lfm run`, and returns its output."""

    def run_command(day=None, *, sets=(), status=0, output=out, source=shop_file):
        date_options = ("--run-date", day) if day else ()
        sets = (*FAST_SETTINGS, NO_TIMESTAMPS, *sets)
        return lfm("run", "--input", source, "--output", output, *date_options, sets=sets, status=status)

    return run_command


@contextlib.contextmanager
def override_umask(mask):
    previous_mask = os.umask(mask)
    try:
        yield
    finally:
        os.umask(previous_mask)


def get_shared_bits(directory):
    """Return the union of the group and other bits of everything at or below `directory`."""
    bits = 0
    for path in (directory, *directory.rglob("*")):
        bits |= stat.S_IMODE(path.stat().st_mode) & 0o077
    return bits


@pytest.mark.parametrize(
    "setting",
    ["output.format=parquet", "output.format=delta", pytest.param("engine=spark", marks=pytest.mark.end_to_end)],
)
@pytest.mark.parametrize("mask", [0o077, 0o027])
def test_permissions_respect_the_umask(run_pipeline, out, request, setting, mask):
    if setting == "engine=spark":
        request.getfixturevalue("spark")  # its workers start with another umask than the driver's
    with override_umask(mask):
        run_pipeline("2024-01-01", sets=[setting])
    assert get_shared_bits(out) == 0o077 & ~mask


@pytest.mark.parametrize("days", [(None, None), ("2024-01-01", "2024-01-02")])
def test_permissions_do_not_exceed_those_of_replaced_files(run_pipeline, out, monkeypatch, days):
    staging_modes = []
    publish = OutputTransaction.publish

    def record_modes_and_publish(output, *arguments):
        for directory in (output.staging_directory, output.checkpoints):
            staging_modes.append(stat.S_IMODE(os.stat(str(directory)).st_mode))
        publish(output, *arguments)

    def get_table_path(name, day):
        return out / name / f"run_date={day}" if day else out / name

    def get_report_path(day):
        return get_table_path("reports", day) / "report.html" if day else out / "report.html"

    with override_umask(0o022):
        run_pipeline(days[0])
        get_table_path("recommendations", days[0]).chmod(0o700)
        for file in (*get_table_path("model", days[0]).glob("users/part-*"), get_report_path(days[0])):
            file.chmod(0o640)
        monkeypatch.setattr(OutputTransaction, "publish", record_modes_and_publish)
        run_pipeline(days[1])
    model = get_table_path("model", days[1])
    paths = (
        get_table_path("recommendations", days[1]),
        *model.glob("users/part-00000*"),
        get_report_path(days[1]),
        model / "items",
    )
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o640, 0o640, 0o755]
    assert staging_modes == [0o700, 0o700]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a directory to any group")
def test_replaced_table_keeps_its_group(run_pipeline, out):
    with override_umask(0o022):
        run_pipeline()
        os.chown(out / "recommendations", -1, NOBODY_ID)
        (out / "recommendations").chmod(0o750)
        run_pipeline()
    status = (out / "recommendations").stat()
    assert (status.st_gid, stat.S_IMODE(status.st_mode)) == (NOBODY_ID, 0o750)


@pytest.fixture
def shared_directory(shop_file):
    """A directory that any user can access, with the input in it."""
    with override_umask(0o022), tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o777)
        shutil.copyfile(shop_file, Path(directory, "shop.parquet"))
        yield Path(directory)
        for path in Path(directory).rglob("*"):
            path.chmod(0o700)


@contextlib.contextmanager
def drop_privileges():
    """Run the block as an unprivileged user, because root ignores modes."""
    user = os.geteuid()
    os.seteuid(user or NOBODY_ID)
    try:
        yield
    finally:
        os.seteuid(user)


def test_read_only_output_is_an_input_error_and_its_model_is_readable(lfm, run_pipeline, shared_directory):
    source = shared_directory / "shop.parquet"
    out = shared_directory / "out"
    run_pipeline(output=out, source=source)
    lfm("similar", "--model", out / "model", "--output", shared_directory / "first")
    for path in (out, *out.rglob("*")):
        path.chmod(0o555)
    before = data.snapshot_files(out)
    with drop_privileges():
        messages = [run_pipeline(output=directory, source=source, status=2) for directory in (out, out / "below")]
        lfm("similar", "--model", out / "model", "--output", shared_directory / "second")
    assert all("Cannot write to" in text for text in messages)
    assert data.snapshot_files(out) == before


def test_unmanaged_files_in_the_work_directory_are_kept(run_pipeline, out):
    unmanaged_files = [
        out / "_work" / path for path in ("notes.txt", "checkpoints/weights.bin", "checkpoints/epoch-00001/x")
    ]
    for file in unmanaged_files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("unmanaged")
    assert "checkpoint after" in run_pipeline(sets=["train.checkpoint_seconds=0"])
    assert sorted(path for path in (out / "_work").rglob("*") if path.is_file()) == sorted(unmanaged_files)


@pytest.mark.parametrize(
    ("linked", "day"),
    [
        ("recommendations", None),
        ("model/users", None),
        ("model", "2024-01-01"),
        ("model/run_date=2024-01-01", "2024-01-01"),
    ],
)
def test_symlinked_table_is_rejected(run_pipeline, out, tmp_path, linked, day):
    run_pipeline(day)
    (out / linked).rename(tmp_path / "served")
    (out / linked).symlink_to(tmp_path / "served")
    before = data.snapshot_files(tmp_path)
    assert "symbolic link" in run_pipeline(day, status=2)
    assert (out / linked).is_symlink()
    assert data.snapshot_files(tmp_path) == before


def test_symlinked_output_is_followed_unless_inside_the_input(run_pipeline, shop_file, tmp_path):
    for name in ("real", "events"):
        (tmp_path / name).mkdir()
        (tmp_path / f"to-{name}").symlink_to(tmp_path / name)
    shutil.copy(shop_file, tmp_path / "events")
    run_pipeline(output=tmp_path / "to-real")
    assert len(pq.read_table(tmp_path / "real" / "recommendations")) == 240 * 3
    assert "inside the input" in run_pipeline(
        output=tmp_path / "to-events" / "out", source=tmp_path / "events", status=2
    )
    assert os.listdir(tmp_path / "events") == [Path(shop_file).name]


def test_rerun_without_a_report_deletes_the_stale_report(run_pipeline, out):
    run_pipeline()
    assert (out / "report.html").exists()
    run_pipeline(sets=["output.report=false"])
    assert not (out / "report.html").exists()


def test_future_date_is_rejected_and_ignored_if_already_published(run_pipeline, out):
    run_pipeline("2024-01-01")
    before = data.snapshot_files(out)
    assert "future" in run_pipeline("2442-01-28", sets=["output.keep_runs=1"], status=2)
    assert data.snapshot_files(out) == before
    for name in TABLE_NAMES:
        shutil.copytree(out / name / "run_date=2024-01-01", out / name / "run_date=2442-01-28")
    (out / "_LATEST").write_text("2442-01-28\n")
    assert "in the future and is ignored" in run_pipeline("2024-01-02", sets=["output.keep_runs=2"])
    assert (out / "_LATEST").read_text() == "2024-01-02\n"
    assert len(os.listdir(out / "recommendations")) == 3


@pytest.mark.parametrize("output_format", ["parquet", "delta"])
def test_refresh_of_a_dated_output_succeeds_during_training(lfm, run_pipeline, shop_file, out, output_format):
    sets = [f"output.format={output_format}", "output.wait_minutes=0"]
    for day in ("2024-01-01", "2024-01-02"):
        run_pipeline(day, sets=sets)
    with OutputTransaction(parse_local_path(out), trains=True):
        assert "still training" in run_pipeline("2024-01-03", sets=sets, status=1)
        refresh = ("recommend", "--model", out / "model", "--input", shop_file, "--output", out)
        lfm(*refresh, sets=[*sets, "recommend.n=4"])
    lists = (pl.read_delta if output_format == "delta" else pl.read_parquet)(str(out / "recommendations"))
    assert {day.day: rank for day, rank in lists.group_by("run_date").agg(pl.max("rank")).rows()} == {1: 3, 2: 4}
    assert (out / "_LATEST").read_text() == "2024-01-02\n"


@pytest.mark.parametrize("layout", ["rows", "nested"])
def test_delta_has_the_same_lists_and_a_gated_run_makes_no_commit(run_pipeline, out, tmp_path, layout):
    sets = [f"output.layout={layout}", "output.format=delta"]
    run_pipeline(output=tmp_path / "plain", sets=sets[:1])
    for day in ("2024-01-01", "2024-01-02"):
        run_pipeline(day, sets=sets)
    small_input = data.write_parquet(tmp_path / "few.parquet", data.generate_shop(user_count=40))
    run_pipeline("2024-01-03", sets=sets, source=small_input, status=3)
    assert deltalake.DeltaTable(out / "recommendations").version() == 1
    lists = pl.read_delta(str(out / "recommendations")).filter(pl.col("run_date").dt.day() == 2).drop("run_date")
    expected = pl.read_parquet(tmp_path / "plain" / "recommendations")
    assert lists.sort("user_id", maintain_order=True).equals(expected.sort("user_id", maintain_order=True))
    assert "is a Delta table" in run_pipeline("2024-01-03", status=2)


@pytest.mark.end_to_end
@pytest.mark.parametrize("layout", ["rows", "nested"])
def test_catalog_table_follows_the_published_directory(run_pipeline, spark, tmp_path, layout):
    name = f"default.lists_{layout}"
    out = tmp_path / "it's ${spark.master} out"
    table = data.generate_shop().select([0, 1]).rename_columns(["user_id", "the: item"])
    source = data.write_parquet(tmp_path / "input.parquet", table)
    sets = [f"output.table={name}", f"output.layout={layout}", "output.keep_runs=1", "columns.item=the: item"]
    for day in ("2024-01-01", "2024-01-02"):
        run_pipeline(day, sets=sets, output=out, source=source)
        rows = spark.table(name).collect()
        assert {str(row.run_date) for row in rows} == {day}
        assert len(rows) == 240 * (3 if layout == "rows" else 1)
    assert "exists" in run_pipeline(sets=sets[:1], output=tmp_path / "other", status=2)
    spark.sql(f"DROP TABLE {name}")
