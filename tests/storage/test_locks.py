"""Locks and leases of concurrent runs."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lfm_spark.errors import LFMError
from lfm_spark.storage.locks import _get_host_id
from lfm_spark.storage.output import OutputTransaction
from tests.support.publishing import TABLE_NAMES, publish_stub_tables, read_complete_tables, stage_stub_tables


def test_training_runs_exclude_each_other(root):
    events = []

    def publish_run(text):
        with OutputTransaction(root, TABLE_NAMES, trains=True) as output:
            events.append(text)
            stage_stub_tables(output, text)
            time.sleep(0.2)
            output.publish()
            events.append(text)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(publish_run, "ab"))
    assert "".join(events) in ("aabb", "bbaa")
    assert read_complete_tables(root) == dict.fromkeys(TABLE_NAMES, events[-1] * 2)


def test_concurrent_runs_never_mix_their_tables(root):
    is_mixed = []

    def publish_run(text):
        for _ in range(4):
            with OutputTransaction(root, TABLE_NAMES) as output:
                stage_stub_tables(output, text)
                output.publish(
                    check_before_commit=lambda: is_mixed.append(len(set(read_complete_tables(root).values())) > 1)
                )

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(publish_run, "abc"))
    assert is_mixed == [False] * 12


def test_refresh_publishes_during_training_and_keeps_its_files(root):
    with OutputTransaction(root, TABLE_NAMES, trains=True) as training:
        stage_stub_tables(training, "training")
        (training.checkpoints / "epoch").write_text("kept")
        with OutputTransaction(root, TABLE_NAMES[:1], wait_seconds=0) as refresh:
            stage_stub_tables(refresh, "refresh")
            refresh.publish()
        assert read_complete_tables(root) == {"recommendations": "refreshrefresh"}
        with (
            pytest.raises(LFMError, match="still training"),
            OutputTransaction(root, TABLE_NAMES, wait_seconds=0, trains=True),
        ):
            pass
        assert (training.checkpoints / "epoch").read_text() == "kept"
        training.publish()
    assert read_complete_tables(root) == dict.fromkeys(TABLE_NAMES, "trainingtraining")


def test_approval_runs_under_the_lock_and_can_abort_the_commit(root):
    def open_second_transaction():
        with OutputTransaction(root, wait_seconds=0):
            pass

    publish_stub_tables(root, "old")
    with OutputTransaction(root, TABLE_NAMES) as output:
        stage_stub_tables(output, "new")
        with pytest.raises(LFMError, match="still writing"):
            output.publish(check_before_commit=open_second_transaction)
    assert read_complete_tables(root) == dict.fromkeys(TABLE_NAMES, "oldold")


def test_live_lock_blocks_and_stale_lock_is_taken_over(root, tmp_path):
    locks = tmp_path / "_work" / "locks"
    locks.mkdir(parents=True)
    (locks / "run.elsewhere.1").touch()
    with pytest.raises(LFMError, match="still writing"), OutputTransaction(root, TABLE_NAMES, wait_seconds=0):
        pass
    os.utime(locks / "run.elsewhere.1", (0, 0))
    with subprocess.Popen([sys.executable, "-c", ""]) as exited_process:
        (locks / f"run.{_get_host_id()}.{exited_process.pid}").touch()
    (root / "_work" / "training" / f"run.{_get_host_id()}.{exited_process.pid}").write_text()
    lock_files = []
    with OutputTransaction(root, TABLE_NAMES, wait_seconds=0) as output:
        stage_stub_tables(output, "new")
        output.publish(check_before_commit=lambda: lock_files.extend(locks.iterdir()))
    assert [file.name.partition(".")[0] for file in lock_files] == [output.run_id]
    assert not (root / "_work" / "training").list_names()


@pytest.mark.parametrize("lost_directory", ["leases", "locks"])
def test_run_that_lost_its_lease_or_lock_publishes_nothing(root, lost_directory):
    with OutputTransaction(root, TABLE_NAMES) as output:
        stage_stub_tables(output, "late")
        if lost_directory == "leases":
            (root / "_work" / "leases").delete()
        with pytest.raises(LFMError, match="took over"):
            output.publish(check_before_commit=(root / "_work" / "locks").delete if lost_directory == "locks" else None)
    assert read_complete_tables(root) == {}
