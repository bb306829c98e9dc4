"""Local and Hadoop paths behave identically."""

import itertools
import os
import stat

import pytest

from lfm_spark.storage.paths import parse_local_path
from tests.support.publishing import (
    TABLE_NAMES,
    ProcessKilled,
    check_commit_failures,
    publish_stub_tables,
    read_complete_tables,
)


def create_hadoop_path(spark, directory):
    """Return a `HadoopPath` on the local disk, which substitutes for HDFS."""
    from lfm_spark.engines.spark import jvm
    from lfm_spark.engines.spark.hadoop import HadoopPath

    file_system = jvm.get_java_class(spark, "org.apache.hadoop.fs.FileSystem").getLocal(jvm.get_hadoop_conf(spark))
    return HadoopPath(f"file:{directory}", spark, file_system.getRawFileSystem())


@pytest.fixture(params=["local", pytest.param("hadoop", marks=pytest.mark.end_to_end)])
def root(request, tmp_path):
    directory = tmp_path / "a b%20é[1]"
    if request.param == "local":
        return parse_local_path(directory)
    return create_hadoop_path(request.getfixturevalue("spark"), directory)


def test_file_and_directory_operations(root):
    file = root / "x" / "x"
    assert (file.exists(), root.list_names(), file.parent.parent) == (False, [], root)
    with pytest.raises(FileNotFoundError):
        file.get_modified_time()
    file.write_text("één")
    (root / "y").write_text("other")
    assert (file.read_text(), file.list_names(), file.parent.list_names(), root.list_names()) == (
        "één",
        [],
        ["x"],
        ["x", "y"],
    )
    file.parent.delete_if_empty()
    file.rename(root / "y")
    file.parent.delete_if_empty()
    assert (root.list_names(), (root / "y").read_text()) == (["y"], "één")
    with pytest.raises(OSError, match="x"):
        file.rename(root / "y")
    assert (root / "y").exists()
    root.delete()
    root.delete()
    assert not root.exists()


def test_replaced_table_keeps_its_modes(root):
    publish_stub_tables(root, "old")
    (root / "model").set_mode(0o700)
    (root / "model" / "part-0-x").set_mode(0o600)
    publish_stub_tables(root, "new")
    modes = [stat.S_IMODE(os.stat(f"{root}/model/{name}").st_mode) for name in ("", "part-0-x")]
    assert modes == [0o700, 0o600]
    assert read_complete_tables(root) == dict.fromkeys(TABLE_NAMES, "newnew")


@pytest.mark.slow
def test_kill_at_any_commit_step_through_hadoop_leaves_one_complete_run(spark, tmp_path, monkeypatch):
    check_commit_failures(create_hadoop_path(spark, tmp_path), monkeypatch, ProcessKilled, 2, itertools.count())


def test_parse_local_path_normalizes_local_paths_and_rejects_other_schemes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "deep" / "er").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "deep" / "er")
    for text in ("a", "./a/", "b/../a", f"file:{tmp_path}/a", f"file://{tmp_path}/a", "link/../../a", tmp_path / "a"):
        assert str(parse_local_path(text)) == f"{tmp_path}/a"
    assert str(parse_local_path("12:30/a..")) == f"{tmp_path}/12:30/a.."
    assert [parse_local_path(text) for text in ("s3a://bucket/a", "hdfs:///a", "dbfs:/a")] == [None] * 3
    assert str(parse_local_path("/a").parent.parent) == "/"
