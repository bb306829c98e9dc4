"""Id columns of every supported type, and their lookup by name."""

import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lfm_spark import LFM, InputError, LFMModel
from lfm_spark.data.id_columns import IdColumn
from tests.support import data
from tests.support.reading import (
    load_training_pairs,
    read_lists,
    run_training,
)

NAN = float("nan")
IDS = [
    (pa.array([1, 2**32 + 1, 2**53, 2**53 + 1, -5, -(2**63)]), pa.int64()),
    (pa.array([0, 1, 2**32 - 1], pa.uint32()), pa.int64()),
    (pa.array([0, 2**63, 2**64 - 1], pa.uint64()), pa.decimal128(20, 0)),
    (pa.array([Decimal("1.50"), Decimal("1.05"), Decimal("0.00")]), pa.decimal128(3, 2)),
    (pa.array([Decimal(0), Decimal("1E-9"), Decimal(7)], pa.decimal128(38, 10)), pa.decimal128(38, 10)),
    (pa.array([Decimal(1), Decimal(-2), Decimal(10**9)], pa.decimal128(10, 0)), pa.decimal128(10, 0)),
    (pa.array([b"\x00", b"\x00\x00", b"\xff"]), pa.binary()),
    (pa.array(["007", "7", "a", "A", "a ", "書", "🙂", "'; DROP --"]).dictionary_encode(), pa.string()),
    (pa.array([1.0, 2.0, 2.0**53, 2.0**60]), pa.float64()),
    (pa.array([1, 2, 3], pa.int16()), pa.int16()),
]


@pytest.mark.parametrize(("ids", "stored_type"), IDS, ids=[str(ids.type) for ids, _ in IDS])
def test_ids_round_trip_distinct_and_in_stored_type(lfm, ids, stored_type, tmp_path):
    file = data.write_parquet(tmp_path / "in.parquet", user_id=ids, item_id=ids)
    run_training(lfm, tmp_path, file)
    lfm("recommend", "--model", tmp_path / "out" / "model", "--input", file, "--output", tmp_path / "again")
    table = pq.read_table(tmp_path / "again" / "recommendations")
    assert table.schema.types[:2] == [stored_type, stored_type]
    values = ids.to_pylist()
    pairs = [(row["user_id"], row["item_id"]) for row in table.to_pylist() if row["source"] == "model"]
    assert sorted(pairs) == sorted((user, item) for user in values for item in values if user != item)


@pytest.mark.end_to_end
def test_keys_equal_spark_casts(spark, frame):
    """Format 1 hashed the keys that Spark's casts made."""
    from lfm_spark.engines.spark.jvm import override_sql_settings

    for ids, _ in IDS[1:6]:
        column = IdColumn("id", ids.type)
        df = frame(id=ids)
        with override_sql_settings(spark, {"spark.sql.ansi.enabled": "true"}):
            cast = df.select(df.id.cast("string" if column.key_type == pa.string() else "long")).collect()
        assert column.encode_ids(ids).to_pylist() == [row[0] for row in cast]
        assert column.type_name == df.schema[0].dataType.jsonValue()
        assert IdColumn.from_type_name("id", column.type_name).stored_type == column.stored_type


@pytest.mark.slow
@pytest.mark.parametrize("ids", [ids for ids, _ in IDS], ids=lambda ids: str(ids.type))
def test_spark_dataframe_ids_keep_their_type(frame, ids, tmp_path):
    df = frame(user_id=ids, item_id=ids)
    LFM(factors=8, epochs=1, tiles=2).fit(df).save(str(tmp_path / "m"))
    lists = LFMModel.load(str(tmp_path / "m")).recommend(df)
    assert lists.dtypes[:2] == df.dtypes
    expected = df.select("user_id").crossJoin(df.select("item_id")).where("user_id != item_id")
    assert sorted(lists.where("source = 'model'").select("user_id", "item_id").collect()) == sorted(expected.collect())


def test_300k_uuids_stay_distinct():
    users = [str(uuid.UUID(int=index * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128)) for index in range(300_000)]
    model = LFM(factors=8, epochs=1).fit(pa.table({"user_id": users, "item_id": np.arange(300_000) % 5}))
    assert sorted(model.user_factors["id"].to_pylist()) == sorted(users)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"userId": [1], "movieId": [1]}, r"userId, movieId.*--set columns\.user=userId"),
        ({"user_id": [1], "movieId": [1]}, r"--set columns\.item=movieId"),
        ({"ctx": [{"user": 1}], "item_id": [1]}, r"--set columns\.user=ctx\.user"),
        ({"user_id": [1], "USER_ID": [2], "item_id": [1]}, "Several columns"),
        ({"user_id": [1.5], "item_id": [1]}, "'1.5', which is not an integer"),
        ({"user_id": [float("inf")], "item_id": [1]}, "'inf', which is not an integer"),
        ({"user_id": [[1]], "item_id": [1]}, "array<bigint>"),
        ({"user_id": [None], "item_id": [1]}, "no usable rows.*no user id"),
        ({"user_id": [1], "item_id": [1], "label": [0]}, "--samples"),
        ({"user_id": [1], "item_id": [1], "label": [0], "day": [1]}, r"columns\.rating=label"),
        ({"user_id": [1], "item_id": [1], "rating": ["4,5"]}, "'4,5', which is not a number"),
        ({"user_id": [1], "item_id": [1], "rating": ["n/a"]}, "'n/a'"),
        ({"user_id": [1], "item_id": [1], "rating": [[1]]}, "cannot hold ratings"),
        ({"user_id": [1], "item_id": [1], "rating": [0]}, "no usable rows.*at or below 0"),
    ],
)
def test_invalid_columns_are_rejected_with_remedy(columns, message):
    with pytest.raises(InputError, match=message):
        LFM(factors=8).fit(pa.table(columns))


@pytest.fixture(params=["arrow", pytest.param("spark", marks=pytest.mark.end_to_end)])
def create_table(request):
    return (lambda **columns: pa.table(columns)) if request.param == "arrow" else request.getfixturevalue("frame")


def test_column_names_may_contain_special_characters(create_table):
    df = create_table(**{"User_ID": [1, 2], "the.`item` id": [1, 2], "nested": [{"a": [1]}] * 2, "score": [1, 2]})
    model = LFM(factors=8, epochs=1, item_col="the.`item` id").fit(df)
    assert data.group_items_by_user(model.recommend(df), "User_ID", "the.`item` id") == {1: [2], 2: [1]}
    assert list(data.read_rows(model.transform(df))[0]) == [*data.read_rows(df)[0], "prediction"]
    with pytest.raises(InputError, match="cannot be called 'score'"):
        LFM(item_col="score").fit(df)


def test_ids_may_be_struct_fields(create_table):
    df = create_table(ctx=[{"UID": "a", "n": 1}, {"UID": "b", "n": 1}, None], item_id=[1, 2, 3])
    model = LFM(factors=8, epochs=1, user_col="ctx.uid").fit(df)
    assert model.record.rows["no user id"] == 1
    assert data.group_items_by_user(model.recommend(df), "ctx.UID") == {"a": [2], "b": [1]}
    assert sum(np.isfinite(row["prediction"] or NAN) for row in data.read_rows(model.transform(df))) >= 2


def test_request_accepts_numeric_id_types_and_rejects_strings():
    def cast_ids(data_type):
        return shop.cast(pa.schema({"user_id": data_type, "item_id": data_type, "timestamp": pa.int64()}))

    shop = data.generate_shop()
    model = LFM(factors=8, epochs=1).fit(shop)
    with pytest.raises(InputError, match=r"string.*bigint"):
        model.recommend(cast_ids(pa.string()))
    expected = data.group_items_by_user(model.recommend(shop))
    for data_type in (pa.int32(), pa.uint64(), pa.float64()):
        assert data.group_items_by_user(model.recommend(cast_ids(data_type))) == expected


def test_large_integer_ids_beside_float_ids_stay_exact(lfm, tmp_path):
    exact = data.write_parquet(tmp_path / "a.parquet", user_id=[2**53, 2**53 + 1], item_id=[1, 2])
    floats = data.write_parquet(tmp_path / "b.parquet", user_id=[7.0, NAN], item_id=[3, 3])
    run_training(lfm, tmp_path, floats, exact)
    assert set(read_lists(tmp_path)) == {7, 2**53, 2**53 + 1}
    with pytest.raises(InputError, match=r"'0\.5', which is not an integer"):
        load_training_pairs([exact, data.write_parquet(tmp_path / "c.parquet", user_id=[0.5], item_id=[3])])
