"""Each supported frame type is accepted, and results have the same type."""

import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from lfm_spark import LFM, InputError, ranking_metrics, rating_metrics, split
from tests.support import data

SHOP = data.generate_shop()
CONVERTERS = {
    "arrow": lambda table: table,
    "pandas": lambda table: table.to_pandas(),
    "polars": pl.from_arrow,
    "lazy": lambda table: pl.from_arrow(table).lazy(),
}


@pytest.fixture(scope="module")
def model():
    return LFM(factors=8).fit(SHOP)


def to_records(table):
    if isinstance(table, pd.DataFrame):
        return table.to_dict("records")
    return table.to_pylist() if isinstance(table, pa.Table) else table.lazy().collect().to_dicts()


@pytest.mark.parametrize("frame_type", CONVERTERS)
def test_results_have_input_frame_type_and_equal_values(model, frame_type):
    table = CONVERTERS[frame_type](SHOP)
    fitted = LFM(factors=8).fit(table)
    [(train, test)] = split(table, "last")
    results = [fitted.recommend(), model.recommend(table), model.transform(table), fitted.similar(2), train, test]
    results += [fitted.explain(n=1), fitted.audience([1], n=2), *fitted.export(), fitted.user_factors]
    assert {type(result) for result in results} == {type(table)}
    assert to_records(results[0]) == to_records(results[1]) == to_records(model.recommend())
    assert to_records(results[2]) == to_records(model.transform(SHOP))
    assert ranking_metrics(model.recommend(table, exclude_seen=False), test, train)["test_users"] == 240
    assert rating_metrics(results[2], "prediction")["rmse"] == 0


@pytest.mark.parametrize("frame_type", CONVERTERS)
def test_transform_preserves_row_order(frame_type):
    model = LFM(factors=8, blocks=3).fit(SHOP)
    lists = model.recommend(n=2)
    shuffled = lists.take(np.random.default_rng(0).permutation(len(lists)))
    actual = to_records(model.transform(CONVERTERS[frame_type](shuffled)))
    assert [row["prediction"] for row in actual] == pytest.approx(shuffled["score"].to_pylist(), abs=1e-4)
    assert to_records(model.transform(CONVERTERS[frame_type](shuffled[:0]))) == []


def test_transform_preserves_pandas_index_and_non_arrow_columns(model):
    table = SHOP.to_pandas().assign(note=[object(), 1, "a"] * 800)
    table[7] = 1j
    table.index = pd.Index(["x", "y"] * 1200, name="duplicate")
    original = table.copy()
    scored = LFM(factors=8).fit(table).transform(table)
    pd.testing.assert_frame_equal(scored.drop(columns="prediction"), original)
    pd.testing.assert_frame_equal(table, original)
    assert scored["prediction"].tolist() == model.transform(SHOP)["prediction"].to_pylist()


def test_lazy_frame_computes_only_required_columns(model):
    table = pl.from_arrow(SHOP).lazy().with_columns(broken=pl.col("timestamp").cast(pl.Int8))
    with pytest.raises(pl.exceptions.PolarsError):
        table.collect()
    assert to_records(model.recommend(table)) == to_records(model.recommend())


def format_ids(ids):
    return [f"{value:03}" for value in ids]


PANDAS_ID_CONVERTERS = {
    "uint8": lambda ids: pd.Series(ids, dtype="uint8"),
    "uint64": lambda ids: pd.Series(ids.astype("uint64") + np.uint64(2**63)),
    "nullable": lambda ids: pd.Series(ids, dtype="Int32"),
    "float": lambda ids: pd.Series(ids, dtype="float64"),
    "object": lambda ids: pd.Series(format_ids(ids), dtype=object),
    "string": lambda ids: pd.Series(format_ids(ids), dtype="string"),
    "arrow": lambda ids: pd.Series(format_ids(ids), dtype=pd.ArrowDtype(pa.large_string())),
    "category": lambda ids: pd.Series(format_ids(ids), dtype="category"),
    "decimal": lambda ids: pd.Series([Decimal(int(value)) / 4 for value in ids]),
}


@pytest.mark.parametrize("id_type", PANDAS_ID_CONVERTERS)
def test_pandas_id_dtypes_are_preserved(id_type):
    table = pd.DataFrame(
        {name: PANDAS_ID_CONVERTERS[id_type](SHOP[name].to_numpy()) for name in ("user_id", "item_id")}
    )
    model = LFM(factors=8, epochs=1).fit(table)
    lists = model.recommend(table, 70)
    assert lists.dtypes[:2].tolist() == table.dtypes.tolist()
    assert model.similar(1)["similar_item_id"].dtype == model.item_factors["id"].dtype == table["item_id"].dtype
    assert len(pd.concat([lists[table.columns], table]).drop_duplicates()) == 240 * 80
    assert model.transform(lists)["prediction"].tolist() == pytest.approx(lists["score"].tolist(), abs=1e-5)


@pytest.mark.parametrize("dtype", [pl.UInt64, pl.Int16, pl.String, pl.Categorical, pl.Enum(list(map(str, range(240))))])
def test_polars_id_dtypes_are_preserved(dtype):
    table = pl.from_arrow(SHOP).select(pl.col("user_id", "item_id").cast(pl.String).cast(dtype))
    lists = LFM(factors=8, epochs=1).fit(table).recommend(n=70)
    assert pl.concat([lists.select(table.columns), table]).n_unique() == 240 * 80


def test_arrow_id_types_are_preserved_in_nested_lists():
    users = pa.array(format_ids(SHOP["user_id"].to_pylist()), pa.large_string()).dictionary_encode()
    table = pa.table({"USER_ID": users, "item_id": SHOP["item_id"].cast(pa.uint64())})
    lists = LFM(factors=8, epochs=1).fit(table).recommend(layout="nested")
    assert lists.schema.field("USER_ID").type == users.type
    assert lists.schema.field("recommendations").type.value_type["item_id"].type == pa.uint64()


@pytest.mark.skipif(not hasattr(pa, "uuid"), reason="the UUID type requires pyarrow 18")
def test_uuid_type_is_preserved():
    ids = pa.array([uuid.UUID(int=value).bytes for value in SHOP["user_id"].to_pylist()], pa.uuid())
    lists = LFM(factors=8, epochs=1).fit(SHOP.set_column(0, "user_id", ids)).recommend(n=1)
    assert set(lists["user_id"].to_pylist()) == set(ids.to_pylist())


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"user_id": [1, "1"], "item_id": [1, 2]}),
        pd.DataFrame({"user_id": ["1", 1], "item_id": [1, 2]}),
        pd.DataFrame({"user_id": [1, 2**70], "item_id": [1, 2]}),
        pl.DataFrame({"user_id": pl.Series([object(), object()], dtype=pl.Object), "item_id": [1, 2]}),
    ],
)
def test_unconvertible_id_column_is_rejected_by_name(table):
    with pytest.raises(InputError, match="'user_id' cannot be read"):
        LFM(factors=8).fit(table)


@pytest.mark.parametrize("ids", [[3, 1], {1, 3}, np.array([1, 3], "int32"), pd.Series([1, 3, None]), pl.Series([1, 3])])
def test_id_list_is_accepted_as_table(model, ids):
    assert model.recommend(n=1, users=ids, blocked_items=[])["user_id"].to_pylist() == [1, 3]


@pytest.mark.end_to_end
def test_transform_preserves_spark_schema(spark, model):
    plain = spark.createDataFrame(
        [(1, 5, [1.5], (None, Decimal("1.50"))), (None, 5, None, None), (1, 5, [], ("a", None))],
        "user_id int, item_id long not null, xs array<double>, `a.b` struct<t: string, d: decimal(5, 2)>",
    ).withMetadata("xs", {"ml_attr": {"size": 1}})
    vector = spark.createDataFrame([(Vectors.dense(1, 2), {"k": 1})], ["features", "tags"])
    expected = sorted(model.transform(pa.table({"user_id": [1, None, 1], "item_id": [5] * 3}))[2].to_pylist())
    for df in (plain.select("*", F.lit(1).alias("duplicate"), F.lit(2).alias("duplicate")), plain.crossJoin(vector)):
        scored = model.transform(df)
        actual = scored.collect()
        assert scored.schema.fields[:-1] == df.schema.fields
        assert sorted(str(row[:-1]) for row in actual) == sorted(str(row[:]) for row in df.collect())
        assert sorted(row[-1] for row in actual) == expected


@pytest.mark.slow
def test_engine_parameter_overrides_default_of_frame_type(model, shop):
    embedded = LFM(factors=8, engine="embedded").fit(shop)
    on_spark = LFM(factors=8, engine="spark").fit(SHOP)
    assert [fitted._handle.model.factors.engine.name for fitted in (embedded, on_spark)] == ["embedded", "spark"]
    lists = embedded.recommend(blocked_items=[0])
    assert isinstance(lists, DataFrame)
    spark_lists = on_spark.recommend(SHOP, blocked_items=shop.where("item_id = 0").select("item_id"))
    assert data.group_items_by_user(lists) == data.group_items_by_user(spark_lists)
    assert on_spark.transform(SHOP) == model.transform(SHOP)
    assert embedded.transform(shop).count() == 2400
