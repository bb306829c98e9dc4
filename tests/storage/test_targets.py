"""Checks of the table that a run would replace."""

import pytest

from lfm_spark.errors import InputError
from lfm_spark.storage.targets import reject_overlapping_paths
from tests.support.publishing import TABLE_NAMES, publish_stub_tables


@pytest.mark.parametrize(("first", "second"), [(None, 1), (1, None)])
def test_dated_and_undated_runs_cannot_be_mixed(root, first, second):
    publish_stub_tables(root, "x", first)
    with pytest.raises(InputError, match="--run-date"):
        publish_stub_tables(root, "x", second)


def test_overlap_of_input_and_output_is_rejected_through_symlinks(root, tmp_path):
    (tmp_path / "events").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "events")
    (tmp_path / "lists").symlink_to(tmp_path / "out" / "recommendations")
    for source, output in [("events", "events"), ("events", "link/out"), ("link", "events/out"), ("ev*", "link/a/b")]:
        with pytest.raises(InputError, match="is inside the input"):
            reject_overlapping_paths([root / source], root / output, TABLE_NAMES)
    for source in ("out/recommendations/part-0", "lists"):
        with pytest.raises(InputError, match="would be replaced"):
            reject_overlapping_paths([root / source], root / "out", TABLE_NAMES)
    reject_overlapping_paths([root / "events", root / "out" / "samples"], root / "out", TABLE_NAMES)
    reject_overlapping_paths([root / "events"], root / "events2", TABLE_NAMES)
