"""Paths, globs, partition directories and schema unification of local files."""

import uuid
from datetime import UTC, datetime, time

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lfm_spark import InputError
from tests.support import data
from tests.support.input_files import INVALID_INPUTS, LAYOUT_WRITERS, on_both_engines, write_invalid_input
from tests.support.reading import load_training_pairs, read_lists, read_model_json, run_training


@on_both_engines
@pytest.mark.parametrize("case", INVALID_INPUTS)
def test_invalid_input_is_rejected_with_its_path(lfm, tmp_path, case, sets):
    path, message = write_invalid_input(case, tmp_path / "in")
    assert message in run_training(lfm, tmp_path, path, sets=sets, status=2)


@pytest.mark.end_to_end
@pytest.mark.parametrize("where", ["no_such_column > 1", "user_id >", "1); DROP TABLE x; --"])
def test_invalid_where_condition_is_rejected(lfm, shop_file, tmp_path, where):
    assert "input.where" in run_training(lfm, tmp_path, shop_file, sets=[f"input.where={where}"], status=2)


@pytest.mark.parametrize(
    ("sets", "pair_count"),
    [
        ([], 2400),
        (["input.where=day IS NULL OR day > 1"], 1800),
        pytest.param(["input.where=day IS NULL OR day > 1", "engine=spark"], 1800, marks=pytest.mark.slow),
    ],
)
def test_partitions_globs_and_special_characters_in_paths_are_read(lfm, tmp_path, sets, pair_count):
    table = data.generate_shop()
    root = tmp_path / "données 書"
    data.write_parquet(root / "hive [1]" / "day=1" / "a.parquet", table[:600])
    data.write_parquet(root / "hive [1]" / "day=2" / "a.parquet", table[600:1200])
    int32_schema = table.schema.set(0, pa.field("user_id", pa.int32()))
    data.write_parquet(root / "other" / "day=3" / "a.parquet", table[1200:1800].cast(int32_schema))
    data.write_parquet(root / "g1.parquet", table[1800:2100])
    data.write_parquet(root / "g2.parquet", table[2100:])
    names = ("hive [1]", "other", "g*.parquet", "g{1,2}.parquet")
    output_directory = tmp_path / "out [é] 100%"
    paths = [part for name in names for part in ("--input", root / name)]
    output = lfm("run", *paths, "--output", output_directory, sets=[*data.SMALL_MODEL, *sets])
    assert f"{pair_count:,} rows read; {pair_count:,} pairs" in output
    lfm("similar", "--model", output_directory / "model", "--output", output_directory)


@on_both_engines
@pytest.mark.parametrize("write_layout", LAYOUT_WRITERS)
def test_every_row_of_directory_is_read(lfm, tmp_path, write_layout, sets):
    expected = write_layout(tmp_path / "in")
    assert set(load_training_pairs(tmp_path / "in")[0]) == expected
    run_training(lfm, tmp_path, tmp_path / "in", sets=sets)
    assert read_model_json(tmp_path)["pairs"] == len(expected)


def test_symbolic_links_are_followed_except_cycles(tmp_path):
    data.write_parquet(tmp_path / "elsewhere" / "a.parquet", user_id=[1], item_id=[1])
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "in" / "loop").symlink_to(tmp_path / "in")
    assert load_training_pairs(tmp_path / "in")[1] == {"read": 1}


def test_column_types_are_unified_across_files(tmp_path):
    timestamp = datetime(2024, 1, 1, tzinfo=UTC)
    data.write_parquet(tmp_path / "0.parquet", user_id=pa.array([], pa.string()), item_id=pa.nulls(0))
    data.write_parquet(
        tmp_path / "a.parquet",
        user_id=pa.array([1], pa.int32()),
        item_id=["x"],
        rating=[4],
        unused=[1],
        timestamp=pa.array([timestamp], pa.timestamp("us", "UTC")),
    )
    data.write_parquet(
        tmp_path / "b.parquet",
        ITEM_ID=pa.array(["y"]).dictionary_encode(),
        user_id=[2**40],
        rating=[4.5],
        unused=["a"],
        timestamp=pa.array([int(timestamp.timestamp()) * 10**9 + 1], pa.timestamp("ns")),
    )
    micros = timestamp.timestamp() * 10**6
    assert load_training_pairs(tmp_path, feedback="explicit")[0] == {(1, "x"): (4, micros), (2**40, "y"): (4.5, micros)}
    with pytest.raises(InputError, match="a time zone in some files and none in others"):
        load_training_pairs(tmp_path, input__timezone="Asia/Tokyo")


def test_struct_fields_are_unified_across_files(tmp_path):
    data.write_parquet(tmp_path / "a.parquet", ctx=[{"uid": 1}], item_id=[1])
    data.write_parquet(tmp_path / "b.parquet", ctx=[{"device": "tv", "uid": 2}, None], item_id=[1, 1])
    assert sorted(load_training_pairs(tmp_path, columns__user="ctx.uid")[0]) == [(1, 1), (2, 1)]


@pytest.mark.parametrize(
    "sets", [[], pytest.param(["input.where=user_id IS NOT NULL", "engine=spark"], marks=pytest.mark.end_to_end)]
)
def test_uuid_ids_are_read_beside_columns_that_spark_cannot_read(lfm, tmp_path, sets):
    users = [str(uuid.UUID(int=index * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128)) for index in (1, 2)]
    rows = "SELECT unnest($1)::UUID user_id, unnest([1, 2]) item_id, uuid() trace, $2 clock, INTERVAL 1 MONTH AS span"
    duckdb.sql(rows, params=[[*users], time(12)]).write_parquet(str(tmp_path / "in.parquet"))
    run_training(lfm, tmp_path, tmp_path / "in.parquet", sets=sets)
    assert read_lists(tmp_path) == {users[0]: [2], users[1]: [1]}


@pytest.mark.parametrize("codec", ["brotli", "lz4", "zstd", "gzip"])
def test_parquet_codecs_and_float16_are_read(lfm, tmp_path, codec):
    table = pa.table({"user_id": [1, 2], "item_id": [1, 1], "rating": np.array([0, 2.5], np.float16)})
    pq.write_table(table, tmp_path / "in.parquet", compression=codec)
    run_training(lfm, tmp_path, tmp_path / "in.parquet")
    assert read_model_json(tmp_path)["rows"] == {"read": 2, "rating at or below 0": 1}


def test_untyped_ids_match_model_id_type(lfm, tmp_path):
    file = data.write_parquet(tmp_path / "in.parquet", user_id=[1, 2, 3], item_id=["7", "007", "a"])
    (tmp_path / "blocked.csv").write_text("item_id\n7\n")
    data.write_parquet(tmp_path / "users" / "user_id=3" / "a.parquet", note=["x"])
    rules = [f"recommend.blocked_items={tmp_path / 'blocked.csv'}", f"recommend.users={tmp_path / 'users'}"]
    run_training(lfm, tmp_path, file, sets=rules)
    assert read_lists(tmp_path) == {3: ["007"]}


@pytest.mark.slow
@on_both_engines
def test_5000_small_files_are_read(lfm, tmp_path, sets):
    for index in range(5000):
        data.write_parquet(tmp_path / "in" / f"{index}.parquet", user_id=[index % 500], item_id=[index // 100])
    run_training(lfm, tmp_path, tmp_path / "in", sets=sets)
    assert read_model_json(tmp_path)["pairs"] == 5000
