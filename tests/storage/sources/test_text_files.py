"""CSV and JSON Lines files give the expected rows, or are rejected with the cause and the remedy."""

import gzip
import re
import shlex
import uuid

import pyarrow as pa
import pytest

from lfm_spark.errors import InputError
from tests.support import data
from tests.support.reading import load_training_pairs, read_lists, read_model_json, run_training

HEADER = "user_id,item_id\n"
CLEAN_PAIRS = {(1, "a"), (2, "b")}
MANY_ROWS = "".join(f"{index},i{index % 9}\n" for index in range(40_000))


def write_file(directory, content, name="in.csv"):
    path = directory / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read_pairs(path, **settings):
    return set(load_training_pairs(path, **settings)[0])


READABLE_FILES = {
    "apostrophes.csv": (
        "user_id,item_id,title\n1,10,Heat\n1,11,'Til Morning\n2,10,Heat\n3,13,Still Rollin'\n4,10,Heat\n",
        {(1, 10), (1, 11), (2, 10), (3, 13), (4, 10)},
    ),
    "comment.csv": ("# export\nitem_id,user_id\n#a,1\nb,2\nC#,3\n", {(1, "#a"), (2, "b"), (3, "C#")}),
    "comment-with-names.csv": ("# sorted by user_id, item_id\n" + HEADER + "1,a\n2,b\n", CLEAN_PAIRS),
    "title.csv": ("Orders by user_id\n\n" + HEADER + "1,a\n2,b\n", CLEAN_PAIRS),
    "padded-title.csv": ('"Orders ""A",,\r\n,,\nuser_id,item_id,n\n1,a,3\n2,b,3\n', CLEAN_PAIRS),
    "line-of-spaces.csv": (HEADER + "1,a\n  \n2,b\n\t", CLEAN_PAIRS),
    "padded-header.csv": ("user_id, item_id\n1,a\n2,b\n", CLEAN_PAIRS),
    "padded-fields.csv": ("user_id, item_id\n1, a\n2, b\n3, NULL\n", CLEAN_PAIRS),
    "mixed-line-endings.csv": ("user_id,item_id\r\n1,a\n2,b\r\n", CLEAN_PAIRS),
    "semicolons.csv": ("user_id;item_id;price, net\n1;a;1,5\n2;b;2,5\n", CLEAN_PAIRS),
    "spaces.txt": ("user_id item_id rating\n1 a 2.5\n2 b 4\n", CLEAN_PAIRS),
    "colons.dat": ("user_id::item_id\n1::a\n2::b\n", CLEAN_PAIRS),
    "it's.tsv.gz": (gzip.compress(b"user_id\titem_id\n1\ta\n2\tb"), CLEAN_PAIRS),
    "null-markers.csv": (
        HEADER + "1,10\nNULL,10\n\\N,11\nNA,12\nnan,1\nNone,1\n3,null\n3,10\n",
        {(1, 10), (3, 10)},
    ),
    "events.jsonl": ('{"user_id":1,"item_id":"a"}\n\n{"item_id":"b","user_id":2.0,"tags":["x"]}\n', CLEAN_PAIRS),
}

REJECTED_FILES = {
    "short-row.csv": (HEADER + "1,part #1\n2,part #2\n3,part #3\n4,C#\n#N/A\n", "Line: 6"),
    "second-header.csv": (HEADER + "1,a\n2,b\nuser_id,item_id,shop\n3,c,x\n4,d,x\n", "Line: 4"),
    "repeated-header.csv": (HEADER + "1,a\n\n\ufeffuser_id,item_id\n3,c\n", "Line 4 .* repeats the header"),
    "sorted.csv": ("1,a\n2,b\n" + HEADER + "3,c\n", "row on line 1, above its header on line 3"),
    "total.csv": ("user_id,item_id,rating\n1,2,3\nTotal,50000,\n", "Line 3 .* footer"),
    "summe.csv": ("user_id,item_id,rating\n" + "1,2,3\n" * 30 + "Gesamt,,90\n", "Line 32 .* footer"),
    "quote-in-id.csv": (HEADER + '1,a\n2,"b\n3,c\n4,d"\n', "Line 3 .* line break in the id column 'item_id'"),
    "quote-in-title.csv": (
        'user_id,item_id,title\n1,a,"x\ny"\n2,b,"Heat\n' + "3,c,x\n" * 3000 + '4,d,12"\n',
        "Line 4 .* over 100 line breaks in 'title'",
    ),
    "rounded.csv": (HEADER + "1,4006381333931\n2,4.00638E+12\n", "Line 3 .* spreadsheet rounds"),
    "replaced.csv": (HEADER + "1,caf\ufffd\n", "Line 2 .* U\\+FFFD"),
    "cp1252.csv": ((HEADER + MANY_ROWS + "1,café\n").encode("cp1252"), "input.encoding=cp1252"),
    "utf-16.csv": ((HEADER + "1,a\n").encode("utf-16-le"), "input.encoding=utf-16"),
    "truncated.csv.zst": (
        pa.compress(("user_id,item_id\n" + "1,23456789\n" * 400_000).encode(), "zstd", asbytes=True)[:-3],
        "Truncated compressed stream",
    ),
    "blank-lines.csv": ("\n" * 100 + HEADER + "1,a\n", "100 blank lines"),
    "orders.xlsx": (b"PK\x03\x04", "Save it as CSV"),
    "truncated.jsonl": ('{"user_id":1,"item_id":"a"}\n{"user_id":2,"it', "truncated.jsonl cannot be read as JSON"),
}


@pytest.mark.parametrize("name", READABLE_FILES)
def test_file_gives_its_rows(tmp_path, name):
    content, expected = READABLE_FILES[name]
    assert read_pairs(write_file(tmp_path, content, name)) == expected


@pytest.mark.parametrize("name", REJECTED_FILES)
def test_corrupt_file_is_rejected_with_cause(lfm, tmp_path, name):
    content, message = REJECTED_FILES[name]
    assert re.search(message, run_training(lfm, tmp_path, write_file(tmp_path, content, name), status=2))


def test_late_quote_is_read_like_an_early_one(tmp_path):
    pairs = read_pairs(write_file(tmp_path, HEADER + MANY_ROWS + '1,"i5"\n2,"pan, large"\n'))
    assert {item for _, item in pairs} == {"pan, large", *(f"i{index}" for index in range(9))}


def test_last_row_with_text_id_is_not_a_footer(tmp_path):
    assert read_pairs(write_file(tmp_path, HEADER + "1,2\n" * 30 + "guest,2\n")) == {("1", 2), ("guest", 2)}


def test_single_column_is_not_split(lfm, tmp_path):
    log = data.write_parquet(tmp_path / "in.parquet", user_id=["auth0|1", "auth0|2", "auth0|3"], item_id=[1, 2, 3])
    users = write_file(tmp_path, "user_id\nauth0|1\nauth0|2\n")
    run_training(lfm, tmp_path, log, sets=[f"recommend.users={users}"])
    assert set(read_lists(tmp_path)) == {"auth0|1", "auth0|2"}


def test_block_list_with_apostrophes_blocks_every_item(lfm, tmp_path):
    log = data.write_parquet(tmp_path / "in.parquet", user_id=[1, 2, 3, 4, 5, 6], item_id=[1, 2, 3, 4, 5, 6])
    blocked = write_file(tmp_path, "item_id,title\n1,Heat\n2,'Til Morning\n3,Harbour\n4,Still Rollin'\n")
    run_training(lfm, tmp_path, log, sets=[f"recommend.blocked_items={blocked}"])
    assert {item for items in read_lists(tmp_path).values() for item in items} == {5, 6}


def test_null_markers_are_counted_and_can_be_overridden(lfm, tmp_path):
    path = write_file(tmp_path, HEADER + "1,10\n2,11\nNULL,10\n\\N,11\nNA,12\n3,null\n3,10\n")
    run_training(lfm, tmp_path, path)
    assert read_model_json(tmp_path)["rows"] == {"read": 7, "no user id": 3, "no item id": 1}
    assert {user for user, _ in read_pairs(path, input__null_values=["NULL", "1"])} == {"2", "3", "\\N", "NA"}
    assert len(read_pairs(path, input__null_values=[])) == 7


def test_ambiguous_marker_is_a_value_among_words_and_null_among_numbers(tmp_path):
    path = write_file(tmp_path, "user_id,item_id,kind,n\n1,a,None,1\n2,b,view,NA\n")
    assert read_pairs(path, columns__event="kind", columns__weight="n", events__weights={"None": 0}) == {(2, "b")}


@pytest.mark.parametrize(
    ("name", "delimiter"), [("u.data", "\t"), ("ratings.dat", "::"), ("a.txt", " "), ("a.csv", ",")]
)
def test_headerless_file_error_suggests_working_setting(lfm, tmp_path, name, delimiter):
    content = "10 20 4 881250949\n11 21 3 881250950\n12 20 5 881250951\n".replace(" ", delimiter)
    path = write_file(tmp_path, content, name)
    (setting,) = shlex.split(re.search(r"--set (\S+)", run_training(lfm, tmp_path, path, status=2))[1])
    assert setting == "input.column_names=user_id,item_id,rating,timestamp"
    run_training(lfm, tmp_path, path, sets=[setting])
    assert read_model_json(tmp_path)["pairs"] == 3


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be"])
def test_encoding_setting_is_applied(tmp_path, encoding):
    path = write_file(tmp_path, (HEADER + "1,café €\r\n").encode(encoding))
    assert read_pairs(path, input__encoding=encoding) == {(1, "café €")}


@pytest.mark.parametrize(
    ("value", "delimiter"), [("tab", "\t"), ("\\t", "\t"), ("\t", "\t"), ("space", " "), (" ", " "), ("~~", "~~")]
)
def test_format_and_delimiter_can_be_set(lfm, tmp_path, value, delimiter):
    path = write_file(tmp_path, f"1{delimiter}a,x\n2{delimiter}b,x\n", "part-00000")
    run_training(
        lfm, tmp_path, path, sets=["input.format=csv", f"input.delimiter={value}", "input.column_names=user_id,item_id"]
    )
    assert read_lists(tmp_path) == {1: ["b,x"], 2: ["a,x"]}


@pytest.mark.parametrize("setting", ["delimiter=comma", 'delimiter="', "encoding=hex", "column_names=a,A"])
def test_invalid_setting_is_rejected(lfm, tmp_path, setting):
    output = run_training(lfm, tmp_path, write_file(tmp_path, HEADER + "1,a\n"), sets=[f"input.{setting}"], status=2)
    assert f"input.{setting.partition('=')[0]} cannot be" in output


def test_empty_values_reset_inherited_settings(lfm, tmp_path):
    path = write_file(tmp_path, "1~a\n2~b\n".encode("utf-16"), "log")
    settings = {"format": "csv", "delimiter": "~", "encoding": "utf-16", "column_names": "user_id,item_id"}
    run_training(lfm, tmp_path, path, sets=[f"input.{key}={value}" for key, value in settings.items()])
    command = ["recommend", "--model", tmp_path / "out" / "model", "--output", tmp_path / "next" / "out", "--input"]
    lfm(*command, path)
    lfm(*command, write_file(tmp_path, HEADER + "1,a\n2,b\n"), sets=[f"input.{key}=" for key in settings])
    assert read_lists(tmp_path / "next") == {1: ["b"], 2: ["a"]}


def test_json_keeps_strings_and_nested_ids(tmp_path):
    lines = '{"ctx":{"uid":1},"item_id":"7"}\n' * 30_000 + '{"ctx":{"uid":2,"more":{}},"item_id":"NA","rating":2}\n'
    assert read_pairs(write_file(tmp_path, lines, "a.ndjson"), columns__user="ctx.uid") == {(1, "7"), (2, "NA")}


@pytest.fixture(params=["whole", "streamed"])
def remote_directory(request, spark, tmp_path, monkeypatch):
    """The URI of `tmp_path` through Hadoop. Streamed files are split into many blocks."""
    name = uuid.uuid4().hex
    spark.conf.set(f"fs.viewfs.mounttable.{name}.link./lake", tmp_path.as_uri())
    if request.param == "streamed":
        monkeypatch.setattr("lfm_spark.engines.spark.remote_text.MAX_WHOLE_FILE_BYTES", 0)
        spark.conf.set("spark.sql.files.maxPartitionBytes", "20")
    yield f"viewfs://{name}/lake"
    spark.conf.unset("spark.sql.files.maxPartitionBytes")


@pytest.mark.slow
def test_hadoop_gives_the_same_rows(spark_engine, remote_directory, tmp_path):
    for index, (name, (content, expected)) in enumerate(READABLE_FILES.items()):
        if expected == CLEAN_PAIRS:
            directory = tmp_path / "a+b %20 [é]" / f"day={index}"
            directory.mkdir(parents=True)
            write_file(directory, content, name)
    pairs, counts = load_training_pairs(f"{remote_directory}/a+b %20 [é]", engine=spark_engine)
    assert set(pairs) == CLEAN_PAIRS
    assert counts == load_training_pairs(tmp_path / "a+b %20 [é]")[1]


@pytest.mark.slow
def test_hadoop_applies_encoding_setting_or_rejects_file(spark_engine, remote_directory, tmp_path):
    for encoding in ("cp1252", "utf-16"):
        write_file(tmp_path, (HEADER + "1,café\n2,b\n").encode(encoding), f"{encoding}.csv")
        uri = f"{remote_directory}/{encoding}.csv"
        with pytest.raises(InputError, match=f"{uri} is not text .*input.encoding"):
            load_training_pairs(uri, engine=spark_engine)
        pairs = read_pairs(uri, engine=spark_engine, input__encoding=encoding, input__where="user_id < 2")
        assert pairs == {(1, "café")}
