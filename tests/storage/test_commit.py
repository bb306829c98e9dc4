"""The journaled commit and its recovery, with injected failures."""

import itertools

import pytest

from lfm_spark.errors import InputError
from lfm_spark.storage.commit import has_pending_commit
from lfm_spark.storage.output import recover_enclosing_output, replace_table
from lfm_spark.storage.paths import LocalPath
from tests.support.publishing import (
    ProcessKilled,
    check_commit_failures,
    inject_failure,
    read_complete_tables,
    write_interrupted_commit,
    write_stub_table,
)


@pytest.mark.parametrize("day", [None, 2])
@pytest.mark.parametrize("is_atomic", [True, False])
@pytest.mark.parametrize("error", [ProcessKilled, OSError])
def test_failure_at_any_step_leaves_one_complete_run(root, monkeypatch, error, is_atomic, day):
    monkeypatch.setattr(LocalPath, "renames_atomically", is_atomic)
    check_commit_failures(root, monkeypatch, error, day, itertools.count())


def test_replace_table_survives_any_failure_and_leaves_no_work_directory(root, monkeypatch):
    def save_table(target, text):
        replace_table(target, lambda directory, run_id: write_stub_table(directory, run_id, text))

    for step in itertools.count():
        target = root / str(step) / "saved"
        save_table(target, "old")
        with monkeypatch.context() as patch:
            inject_failure(patch, LocalPath, step, OSError, is_permanent=False)
            try:
                save_table(target, "new")
                break
            except (OSError, InputError):
                pass
        recover_enclosing_output(target)
        assert read_complete_tables(target.parent) in ({"saved": "oldold"}, {"saved": "newnew"})
        save_table(target, "newer")
        assert target.parent.list_names() == ["saved"]
    assert step > 0  # a failure was injected
    assert read_complete_tables(target.parent) == {"saved": "newnew"}


@pytest.mark.parametrize("text", ["", "[]", '{"run_id": "r", "entries": [], "expired": ["../elsewhere"]}'])
def test_damaged_journal_is_rejected(root, text):
    (root / "_work" / "swap.3-done").write_text(text)
    with pytest.raises(InputError, match="damaged"):
        recover_enclosing_output(root / "model")


def test_interrupted_commit_of_first_release_is_completed(root):
    write_interrupted_commit(root)
    recover_enclosing_output(root / "model" / "run_date=2024-01-02")
    assert not has_pending_commit(root)
    assert (root / "_LATEST").read_text() == "2024-01-02\n"
