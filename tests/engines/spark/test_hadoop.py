"""Hadoop operations that report failure by returning false."""

from unittest.mock import Mock

import pytest

from lfm_spark.engines.spark.hadoop import HadoopPath


@pytest.fixture
def failing_path(spark):
    """A path on a file system whose `mkdirs` and `delete` return false."""
    file_system = Mock(**{"mkdirs.return_value": False, "delete.return_value": False, "exists.return_value": True})
    return HadoopPath("viewfs://test/lake/table", spark, file_system)


def test_failed_mkdirs_is_an_error(failing_path):
    with pytest.raises(OSError, match="Could not create"):
        failing_path.make_directory()


def test_failed_delete_is_an_error_unless_the_path_is_absent(failing_path):
    with pytest.raises(OSError, match="Could not delete"):
        failing_path.delete()
    failing_path.fs.exists.return_value = False
    failing_path.delete()
