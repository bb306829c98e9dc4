"""The table layouts of lists."""

from tests.support import data


def test_nested_layout_has_same_lists_and_is_inherited(lfm, shop_file, published, tmp_path):
    lfm("run", "--input", shop_file, "--output", tmp_path, sets=[*data.SMALL_MODEL, "output.layout=nested"])
    lfm("recommend", "--model", tmp_path / "model", "--input", shop_file, "--output", tmp_path)
    nested = data.read_rows(tmp_path / "recommendations")
    flattened = [{"user_id": row["user_id"], **entry} for row in nested for entry in row["recommendations"]]
    assert len(nested) == 240
    assert flattened == data.read_rows(published / "recommendations")
