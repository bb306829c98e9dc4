"""Output transactions on stub tables: cleanup, retention, `_LATEST`, readers and documents."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest

from lfm_spark.errors import InputError
from lfm_spark.storage.markers import SIGNATURE, mark_complete
from lfm_spark.storage.output import OutputTransaction, read_published, replace_table
from lfm_spark.storage.paths import LocalPath
from lfm_spark.storage.run_dates import find_latest_table, list_complete_dates, list_partition_dates
from tests.support.publishing import (
    TABLE_NAMES,
    publish_stub_tables,
    read_complete_tables,
    stage_stub_tables,
    write_stub_table,
)


def test_cleanup_keeps_unmanaged_files_in_the_work_directory(root, tmp_path):
    work = root / "_work"
    unmanaged_paths = [
        "notes.txt",
        "backup/a",
        "checkpoints/weights.bin",
        "checkpoints/fit/notes",
        "locks/readme.txt",
    ]
    for path in [*unmanaged_paths, "20240101T000000-0123abcd/new/model/part-0"]:
        (work / path).write_text("x")
    mark_complete(work / "checkpoints" / "fit" / "epoch-00003" / "users", "checkpoint")  # the layout of release 0.1
    with OutputTransaction(root, TABLE_NAMES, trains=True) as output:
        (output.checkpoints / "fit" / "epoch").write_text()
        stage_stub_tables(output, "new")
        output.publish()
        output.clear_checkpoints()
    remaining = [
        str(path.relative_to(tmp_path / "_work")) for path in (tmp_path / "_work").rglob("*") if path.is_file()
    ]
    assert sorted(remaining) == sorted(unmanaged_paths)


def test_retention_keeps_unmanaged_files_and_backfill_keeps_the_pointer(root):
    for day in (2, 3, 4):
        publish_stub_tables(root, "x", day)
    (root / "model" / "run_date=2024-01-02" / "notes.txt").write_text("unmanaged")
    publish_stub_tables(root, "x", 5, keep_runs=2)
    publish_stub_tables(root, "x", 1, keep_runs=2)
    days = {name: [day.day for day in list_complete_dates(root / name)] for name in TABLE_NAMES}
    assert days == {"recommendations": [1, 4, 5], "model": [1, 2, 4, 5]}
    assert (root / "_LATEST").read_text() == "2024-01-05\n"


def test_pointer_follows_the_lists_and_never_decreases_without_them(root):
    publish_stub_tables(root, "x", 5, names=["model"])
    publish_stub_tables(root, "x", 3, names=["samples"])
    assert (root / "_LATEST").read_text() == "2024-01-05\n"
    publish_stub_tables(root, "x", 6)
    publish_stub_tables(root, "x", 7, names=["model"])
    assert (root / "_LATEST").read_text() == "2024-01-06\n"


def test_future_date_is_rejected_and_ignored_if_already_published(root):
    with pytest.raises(InputError, match="future"), OutputTransaction(root, TABLE_NAMES, date(2442, 1, 28)):
        pass
    publish_stub_tables(root, "x", 1)
    for name in TABLE_NAMES:
        write_stub_table(root / name / "run_date=2442-01-28", "run", "mistyped")
    (root / "_LATEST").write_text("2442-01-28\n")
    publish_stub_tables(root, "x", 2, keep_runs=2)
    assert [day.day for day in list_partition_dates(root / "model")] == [1, 2, 28]
    assert (root / "_LATEST").read_text() == "2024-01-02\n"
    assert find_latest_table(root / "model").name == "run_date=2024-01-02"


@pytest.mark.parametrize("read_fails", [False, True])
def test_read_interrupted_by_a_commit_is_retried(root, read_fails):
    publish_stub_tables(root, "old")
    calls = []

    def read_during_commit(directory):
        first = (directory / "part-0-x").read_text()
        calls.append(first)
        if len(calls) == 1:
            publish_stub_tables(root, "new")
            if read_fails:
                raise FileNotFoundError
        return first + (directory / "part-1-x").read_text()

    assert read_published(root / "model", None, read_during_commit) == "newnew"
    with pytest.raises(FileNotFoundError):
        read_published(root / "model", None, lambda directory: (directory / "absent").read_text())


def test_reader_waits_for_a_live_commit_and_writes_nothing(root, monkeypatch):
    publish_stub_tables(root, "old")
    reached_second_phase = threading.Event()
    writer_threads = set()
    rename = LocalPath.rename
    write_text = LocalPath.write_text

    def record_write(*arguments):
        writer_threads.add(threading.get_ident())
        write_text(*arguments)

    def rename_and_pause(source, target):
        rename(source, target)
        if target.name == "swap.2-in":
            reached_second_phase.set()
            time.sleep(0.3)

    monkeypatch.setattr(LocalPath, "rename", rename_and_pause)
    monkeypatch.setattr(LocalPath, "write_text", record_write)
    publisher = threading.Thread(target=publish_stub_tables, args=(root, "new"))
    publisher.start()
    assert reached_second_phase.wait(30)
    assert read_published(root / "model", None, lambda directory: (directory / "part-0-x").read_text()) == "new"
    publisher.join()
    assert writer_threads == {publisher.ident}


def test_sibling_tables_are_replaced_concurrently(root):
    def save_table(index):
        replace_table(root / str(index % 4), lambda directory, run_id: write_stub_table(directory, run_id, "x"))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save_table, range(24)))
    assert read_complete_tables(root) == dict.fromkeys("0123", "xx")
    assert root.list_names() == list("0123")


def test_replace_table_follows_a_symlink_and_rejects_an_unmanaged_directory(root, tmp_path):
    def save_table(target):
        replace_table(target, lambda directory, run_id: write_stub_table(directory, run_id, "new"))

    write_stub_table(root / "real" / "model", "run", "old")
    (tmp_path / "link").symlink_to(tmp_path / "real" / "model")
    save_table(root / "link")
    assert (tmp_path / "link").is_symlink()
    assert read_complete_tables(root / "real") == {"model": "newnew"}
    with pytest.raises(InputError, match="not written by lfm-spark"):
        save_table(root / "real")


def test_only_managed_documents_are_replaced_or_removed(root):
    with OutputTransaction(root) as output:
        output.write_document(output.get_document_path("report.html"), SIGNATURE)
        (root / "metrics.json").write_text("unmanaged")
        with pytest.raises(InputError, match="not written by lfm-spark"):
            output.get_document_path("metrics.json")
        for name in ("report.html", "metrics.json", "absent"):
            output.remove_document(name)
    assert root.list_names() == ["_work", "metrics.json"]
