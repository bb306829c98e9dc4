"""Many small files share queries, and give the rows and the errors of files that are read one at a time."""

import gzip
import json

import pyarrow as pa
import pytest

from lfm_spark.errors import InputError
from lfm_spark.storage.sources import csv_files, files, jsonl, small_files, text
from lfm_spark.storage.sources.options import ReadOptions
from tests.storage.sources.test_text_files import HEADER, READABLE_FILES, REJECTED_FILES, write_file
from tests.support import data

OPTIONS = ReadOptions(id_columns=("user_id", "item_id"))
VARIED_FILES = {
    "plain.csv": "user_id,item_id,rating\n1,10,5\n2,11,NA\n",
    "fractions.csv": "user_id,item_id,rating\n3,007,4.5\n",
    "words.csv": "user_id,item_id,region\n4,12,NA\n4,13,EU\n",
    "only-marker.csv": "USER_ID,Item_Id,region\n5,12,NA\n",
    "swapped.csv": "item_id,user_id,rating\n14,6,3",
    "reversed.csv": "rating;item_id;user_id\r\n2;15;7\r\n",
    "only-header.csv": "user_id,item_id,rating\n",
    "blank.csv": "\n\n",
    "quoted-return.csv": 'user_id,item_id,title\r\n8,16,"a\r\n \r\nb"\r\n',
    "spaces.csv": "user_id,item_id,title\n9,17,c\n  \n",
    "like-another-header.csv": "user_id,item_id,rating\nregion1234,item_id,1\n",
    "one-text-id.csv": "user_id,item_id,rating\n" + "1,2,3\n" * 30 + "guest,2,3\n",
    "compressed [1].csv.gz": gzip.compress(b"user_id,item_id,rating\n10,18,1\n"),
    "integers.jsonl": '{"user_id":11,"item_id":19,"rating":1}\n',
    "fractions.jsonl": '\ufeff{"user_id":12,"item_id":20,"rating":1.5}\r\n',
    "strings.jsonl": '{"user_id":"013","item_id":21,"ctx":{"a":[1]}}\n',
    "file-index.jsonl": '{"user_id":14,"item_id":22,"file_index":7}\n',
    "blank.jsonl": " \n",
}


def read_directory(directory):
    source = files.open_files([str(directory)], OPTIONS)
    batches = [batch for read_split in source.create_splits(source.schema.names, 2) for batch in read_split()]
    return pa.Table.from_batches(batches)


def disable_batching(monkeypatch):
    monkeypatch.setattr(small_files, "_MAX_BATCH_BYTES", 0)
    monkeypatch.setattr(files, "BATCH_ROWS", 0)


@pytest.mark.parametrize(
    "contents",
    [VARIED_FILES, {name: content for name, (content, _) in READABLE_FILES.items()}],
    ids=["varied", "readable"],
)
def test_batches_give_the_rows_of_single_files_in_order(tmp_path, monkeypatch, contents):
    for day in (1, 2):
        (directory := tmp_path / f"day={day}").mkdir()
        for name, content in contents.items():
            write_file(directory, content, name)
    actual = read_directory(tmp_path)
    disable_batching(monkeypatch)
    assert actual.equals(read_directory(tmp_path), check_metadata=True)


@pytest.mark.parametrize("name", REJECTED_FILES)
def test_first_invalid_file_gets_its_own_error(tmp_path, name):
    path = write_file(tmp_path, REJECTED_FILES[name][0], name)
    with pytest.raises(InputError) as expected:
        read_directory(path)
    write_file(tmp_path, HEADER + "1,a\n", "0.csv")
    write_file(tmp_path, "user_id,item_id,rating\n1,a,2\n", "1.csv")
    write_file(tmp_path, '{"user_id":1,"item_id":"a"}\n', "2.jsonl")
    write_file(tmp_path, HEADER + "1,a,extra\n", "zz.csv")
    with pytest.raises(InputError) as actual:
        read_directory(tmp_path)
    assert str(actual.value) == str(expected.value)


def test_query_and_batch_counts_do_not_grow_with_the_files(tmp_path, monkeypatch):
    for index in range(20):
        write_file(tmp_path, f"{HEADER}{index},1\n", f"{index}-a.csv")
        write_file(tmp_path, f"item_id;user_id\n2;{index}\n", f"{index}-b.csv")
        write_file(tmp_path, json.dumps({"user_id": index, "item_id": 3}), f"{index}-c.jsonl")
        data.write_parquet(tmp_path / f"{index}-d.parquet", user_id=[index], item_id=[4])
    queries = []
    for module in (csv_files, jsonl):
        monkeypatch.setattr(module, "open_query", lambda query: queries.append(query) or text.open_query(query))
    rows = read_directory(tmp_path)
    assert rows["item_id"].to_pylist() == [1, 2, 3, 4] * 20
    assert rows["item_id"].num_chunks == 1
    assert len(queries) == 7  # to open and to read each CSV layout, and one more for JSON's keys


def test_file_that_changes_after_opening_is_not_confused_with_others(tmp_path):
    for day in (1, 2):
        (tmp_path / f"day={day}").mkdir()
        path = write_file(tmp_path / f"day={day}", f"{HEADER}{day},1\n")
    (read_split,) = files.open_files([str(tmp_path)], OPTIONS).create_splits(["user_id", "day"], 1)
    write_file(tmp_path / "day=1", HEADER + "1,1\n1,2\n")
    assert pa.Table.from_batches(read_split()).to_pydict() == {"user_id": [1, 1, 2], "day": [1, 1, 2]}
    path.write_text(HEADER + "2\n")
    with pytest.raises(InputError, match=f"{path} changed while it was read"):
        list(read_split())


def test_rows_keep_their_file_when_threads_read_files_out_of_order(tmp_path):
    row_count = 400
    for index in range(120):
        rows = [("user_id", "item_id"), *((index, item) for item in range(row_count))]
        step = 1 if index % 3 else -1
        write_file(tmp_path, "".join("{},{}\n".format(*row[::step]) for row in rows), f"{index:03}.csv")
    assert read_directory(tmp_path).to_pydict() == {
        "user_id": [index for index in range(120) for _ in range(row_count)],
        "item_id": list(range(row_count)) * 120,
    }
