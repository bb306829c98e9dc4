"""Paths that a catalog table cannot point at."""


def test_catalog_path_with_colon_and_glob_is_refused_before_any_work(lfm, published, shop_file, tmp_path):
    output_directory = tmp_path / "12:00 [a]"
    arguments = ("--model", published / "model", "--input", shop_file, "--output", output_directory)
    assert "colon" in lfm("recommend", *arguments, sets=["output.table=default.colon_and_glob"], status=2)
    assert not output_directory.exists()
