"""CSV files as pandas and spreadsheets export them."""

import gzip

import pyarrow as pa
import pytest

from tests.support import data
from tests.support.reading import load_training_pairs, run_training


def format_csv(table, separator=",", newline="\n", quote=""):
    rows = [table.column_names, *(row.values() for row in table.to_pylist())]
    return "".join(separator.join(f"{quote}{value}{quote}" for value in row) + newline for row in rows)


CSV_ENCODERS = {
    "plain.csv": lambda table: format_csv(table).encode(),
    "tabs [1].tsv.gz": lambda table: gzip.compress(format_csv(table, "\t").encode()),
    "spreadsheet.CSV": lambda table: format_csv(table, ";", "\r\n", '"').encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", CSV_ENCODERS)
@pytest.mark.parametrize("format_item", [lambda item: item, lambda item: f"{item:03}"], ids=["integers", "007"])
def test_csv_gives_the_same_lists_as_parquet(lfm, tmp_path, name, format_item):
    table = data.generate_shop(user_count=40)
    table = table.set_column(1, "item_id", pa.array([format_item(item) for item in table["item_id"].to_pylist()]))
    (tmp_path / name).write_bytes(CSV_ENCODERS[name](table))
    run_training(lfm, tmp_path / "a", tmp_path / name)
    run_training(lfm, tmp_path / "b", data.write_parquet(tmp_path / "in.parquet", table))
    assert data.read_rows(tmp_path / "a/out/recommendations") == data.read_rows(tmp_path / "b/out/recommendations")


def test_csv_with_index_column_float_ids_and_padding_is_read(tmp_path):
    (tmp_path / "in.csv").write_text(",user_id, item_id\n0,17850.0, 1\n1,, 2\n")
    assert load_training_pairs(tmp_path / "in.csv") == ({(17850, 1): (None, None)}, {"read": 2, "no user id": 1})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("user_id,item_id\n1,café\n".encode("cp1252"), "Save it as UTF-8"),
        ("user_id,item_id\n1,2\n".encode("utf-16"), "Save it as UTF-8"),
        (b"user_id,item_id\n" + b"1,2\n" * 30_000 + b"3,4,5\n", "Line: 30002"),
    ],
    ids=["cp1252", "utf-16", "late long row"],
)
def test_csv_with_wrong_encoding_or_field_count_is_rejected(lfm, tmp_path, content, message):
    (tmp_path / "in.csv").write_bytes(content)
    assert message in run_training(lfm, tmp_path, tmp_path / "in.csv", status=2)
