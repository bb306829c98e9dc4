"""A table that a common library writes as text reads back as the same rows."""

import csv
import json

import duckdb
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lfm_spark.storage.sources.files import open_files
from lfm_spark.storage.sources.options import ReadOptions

FRAGMENTS = [*"'\"#,;|\t \\aé€7\u2028\U0001f600", "::", '""', "007", "NA", "null", "user_id", "--", "/*"]
WORDS = st.lists(st.sampled_from(FRAGMENTS), max_size=4).map("".join)
# The x keeps a value from being a number or a null marker, which are read as such.
TEXT_IDS = st.builds("{}x{}".format, WORDS, WORDS)
TITLES = st.none() | st.builds("{}{}{}".format, TEXT_IDS, st.sampled_from(["", "\n", "\n\n", "\r\n"]), WORDS)
ID_TYPES = st.sampled_from([TEXT_IDS, st.integers(-(2**63), 2**63 - 1), st.integers(0, 99).map("{:03}".format)])


@st.composite
def generate_table(draw):
    columns = {"user_id": draw(ID_TYPES), "item_id": draw(ID_TYPES), "title": TITLES}
    rows = draw(st.lists(st.fixed_dictionaries(columns), min_size=1, max_size=8))
    names = draw(st.permutations(list(columns)) | st.just(["item_id"]))
    return pa.Table.from_pylist(rows).select(names)


def write_with_pandas(table, path, delimiter):
    pytest.importorskip("pandas")
    table.to_pandas().to_csv(path, sep=delimiter, index=False)


def write_with_polars(table, path, delimiter):
    pytest.importorskip("polars").from_arrow(table).write_csv(path, separator=delimiter)


def write_with_duckdb(table, path, delimiter):
    duckdb.from_arrow(table).write_csv(str(path), sep=delimiter)


def write_with_csv(table, path, delimiter, quoting=csv.QUOTE_MINIMAL):
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, table.column_names, delimiter=delimiter, quoting=quoting)
        writer.writeheader()
        writer.writerows(table.to_pylist())


def write_all_quoted(table, path, delimiter):
    write_with_csv(table, path, delimiter, csv.QUOTE_ALL)


def read_rows(path):
    source = open_files([str(path)], ReadOptions(id_columns=("user_id", "item_id")))
    splits = source.create_splits(source.schema.names, 1)
    return [row for read_split in splits for batch in read_split() for row in batch.to_pylist()]


@pytest.mark.parametrize(
    "write_table", [write_with_pandas, write_with_polars, write_with_duckdb, write_with_csv, write_all_quoted]
)
@given(table=generate_table(), delimiter=st.sampled_from(",\t;|"))
def test_csv_round_trip_preserves_rows(tmp_path_factory, write_table, table, delimiter):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    write_table(table, path, delimiter if table.num_columns > 1 else ",")
    assert read_rows(path) == table.to_pylist()


@given(table=generate_table(), ensure_ascii=st.booleans())
def test_jsonl_round_trip_preserves_rows(tmp_path_factory, table, ensure_ascii):
    path = tmp_path_factory.mktemp("table") / "table.jsonl"
    path.write_text("".join(json.dumps(row, ensure_ascii=ensure_ascii) + "\n" for row in table.to_pylist()), "utf-8")
    assert read_rows(path) == table.to_pylist()
