"""Stub tables and failure injection for the tests of publishing, on any `StoragePath`."""

import itertools
from datetime import date

from lfm_spark.storage.markers import mark_complete
from lfm_spark.storage.output import OutputTransaction, recover_enclosing_output
from lfm_spark.storage.permissions import list_tree

TABLE_NAMES = ("recommendations", "model")


class ProcessKilled(BaseException):
    """Simulates a kill: `except Exception` does not catch it."""


def get_january_date(day):
    return day and date(2024, 1, day)


def write_stub_table(directory, run_id, text):
    for file in ("part-0-x", "part-1-x"):
        (directory / file).write_text(text)
    (directory / "_PARTS_x").write_text()
    mark_complete(directory, run_id)


def stage_stub_tables(output, text):
    for name in output.table_names:
        write_stub_table(output.get_staging_path(name), output.run_id, text)


def publish_stub_tables(root, text, day=None, keep_runs=None, names=TABLE_NAMES):
    with OutputTransaction(root, names, get_january_date(day)) as output:
        stage_stub_tables(output, text)
        output.publish(keep_runs)


def read_complete_tables(root):
    """Return the content of every table that is marked complete, by relative path."""
    files = [file for child in root.list_children() if child.name != "_work" for file in list_tree(child)]
    return {
        marker.parent.uri.removeprefix(f"{root.uri}/"): "".join(
            part.read_text() for part in marker.parent.list_children() if part.name.startswith("part-")
        )
        for marker in files
        if marker.name == "_SUCCESS"
    }


def inject_failure(patch, path_class, step, error, is_permanent):
    """Raise `error` at write operation number `step` on `path_class`. If `is_permanent`, also at every later one."""
    counter = itertools.count()
    for method in (path_class.rename, path_class.write_text, path_class.delete, path_class.make_directory):

        def call_or_fail(path, *arguments, original=method):
            if "/_work/locks" in path.uri:  # a killed process leaves a stale lock, which is equivalent to none
                return original(path, *arguments)
            if (index := next(counter)) == step or (is_permanent and index > step):
                raise error
            return original(path, *arguments)

        patch.setattr(path_class, method.__name__, call_or_fail)


def check_commit_failures(base_directory, monkeypatch, error, day, steps):
    """Inject `error` at each of `steps` of a commit, until one is past its end. One complete run must remain."""
    old = {f"{name}/run_date=2024-01-01" if day else name: "oldold" for name in TABLE_NAMES}
    new = {f"{name}/run_date=2024-01-02" if day else name: "newnew" for name in TABLE_NAMES}
    outcomes = []
    for step in steps:
        root = base_directory / str(step)
        publish_stub_tables(root, "old", day and 1)
        with OutputTransaction(root, TABLE_NAMES, get_january_date(day)) as output, monkeypatch.context() as patch:
            stage_stub_tables(output, "new")
            inject_failure(patch, type(root), step, error, is_permanent=error is ProcessKilled)
            try:
                output.publish(day and 1)
                break
            except error:
                pass
        visible = read_complete_tables(root)
        assert set(visible.values()) <= {"oldold", "newnew"}
        assert day or len(set(visible.values())) <= 1
        recover_enclosing_output(root / "model")
        visible = read_complete_tables(root)
        outcomes.append(visible == new)
        assert visible in (old, new)
        assert not day or (root / "_LATEST").read_text() == f"2024-01-0{1 + outcomes[-1]}\n"
    assert read_complete_tables(root) == new
    assert set(outcomes) == {False, True}


def write_interrupted_commit(root):
    """Write the state in which release 0.1 remaining its second run on S3A: committed, except for `_LATEST`."""
    publish_stub_tables(root, "old", 1)
    run_id = "20240102T000000-0123abcd"
    for name in TABLE_NAMES:
        write_stub_table(root / name / "run_date=2024-01-02", run_id, "new")
    (root / "_work" / run_id / "_LATEST").write_text("2024-01-02\n")
    entries = ", ".join(f'"{name}/run_date=2024-01-02"' for name in TABLE_NAMES)
    (root / "_work" / "swap.3-done").write_text(f'{{"run_id": "{run_id}", "entries": [{entries}], "expired": []}}')
