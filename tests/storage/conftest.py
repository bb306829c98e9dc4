import pytest

from lfm_spark.storage.paths import parse_local_path


@pytest.fixture
def root(tmp_path):
    """An empty output directory."""
    return parse_local_path(tmp_path)
