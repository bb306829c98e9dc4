"""`Recommender.recommend` returns a list or raises `InputError`, whatever its arguments are."""

import contextlib
import itertools
import math
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lfm_spark import InputError, Recommender
from tests.support import data
from tests.support.data import SMALL_MODEL

NAIVE = datetime(2024, 1, 20, 12)


@pytest.fixture(scope="module")
def recommender(published):
    return Recommender.load(published / "model")


@pytest.fixture(scope="module")
def ratings_recommender(lfm, tmp_path_factory):
    """A model of ratings with text ids and `recommend.per`."""
    directory = tmp_path_factory.mktemp("ratings")
    ratings = data.generate_ratings()[0].cast(pa.schema({"user_id": "string", "item_id": "string", "rating": "double"}))
    items = data.write_parquet(
        directory / "items.parquet", item_id=[str(item) for item in range(60)], kind=["a", "b"] * 30
    )
    sets = [*SMALL_MODEL, "feedback=explicit", f"items.path={items}", "recommend.per=kind"]
    path = data.write_parquet(directory / "in.parquet", ratings)
    lfm("train", "--input", path, "--output", directory / "output", sets=sets)
    return Recommender.load(directory / "output" / "model")


def build_timestamped_rows(*timestamps):
    return [{"item_id": item, "timestamp": timestamp} for item, timestamp in enumerate(timestamps)]


def test_columns_come_from_all_rows(recommender):
    actual = recommender.recommend(history=[{"item_id": 0}, {"item_id": 1, "rating": -1}])
    assert actual == recommender.recommend(history=[{"item_id": 0, "rating": 1}, {"item_id": 1, "rating": -1}])
    assert actual != recommender.recommend(history=[{"item_id": 0}, {"item_id": 1}])


def test_ratings_of_any_numeric_type_are_accepted(recommender):
    actual = recommender.recommend(history={0: Decimal(5), 1: np.float32(-1), 4: True})
    assert actual == recommender.recommend(history={0: 5, 1: -1, 4: 1})


def test_pandas_records_with_missing_values_match_the_frame(recommender):
    frame = pd.DataFrame({"item_id": [0, 1], "timestamp": [NAIVE, None], "note": ["gift", None]})
    assert recommender.recommend(history=frame.to_dict("records")) == recommender.recommend(history=frame)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"history": {1: "5"}}, "'5'.*finite number"),
        ({"history": {1: None}}, "None.*finite number"),
        ({"history": {1: math.nan}}, "nan.*finite number"),
        ({"history": {1: [5]}}, "finite number"),
        ({"history": build_timestamped_rows(NAIVE, "2024-01-21")}, "'timestamp'.*one type"),
        ({"history": build_timestamped_rows(NAIVE, data.START_TIMESTAMP)}, "'timestamp'.*one type"),
        ({"history": build_timestamped_rows(NAIVE, NAIVE.replace(tzinfo=UTC))}, "'timestamp'.*time zone"),
        ({"history": build_timestamped_rows(date(2024, 1, 20), NAIVE)}, "'timestamp'.*one type"),
        ({"history": [{"item_id": 1}, 2]}, r"history\[1\] is 2.*dictionary"),
        ({"history": [{1: 2}]}, "column names as text"),
        ({"history": pd.DataFrame({"item_id": [1, "a"]})}, "DataFrame cannot be read"),
        ({"history": np.array(1)}, "list of item ids"),
        ({"user": "\ud800"}, "invalid id.*model's type"),
        ({"n": np.array([1, 2])}, "from 1 to 1,000"),
    ],
)
def test_invalid_argument_raises_input_error(recommender, arguments, message):
    with pytest.raises(InputError, match=message):
        recommender.recommend(**arguments)


@pytest.mark.parametrize("rating", [2e38, -2e38, 2e18])
def test_rating_that_could_overflow_a_score_is_rejected(ratings_recommender, rating):
    for history in ({"1": rating}, [{"item_id": "1", "rating": rating}]):
        with pytest.raises(InputError, match=r"from -1e\+18 to 1e\+18"):
            ratings_recommender.recommend(history=history)


@pytest.mark.parametrize("rating", [1e18, -1e18])
def test_largest_rating_gives_finite_scores(ratings_recommender, rating):
    for history in ({"1": rating}, [{"item_id": str(item), "rating": rating * (-1) ** item} for item in range(30)]):
        scores = [score for _, score in ratings_recommender.recommend(history=history)]
        assert scores and np.isfinite(scores).all()


def test_history_iterator_is_not_read_past_the_limit(recommender):
    items = itertools.repeat(1, 200_000)
    with pytest.raises(InputError, match="limit is 100,000"):
        recommender.recommend(history=items)
    assert len(list(items)) == 99_999


UNUSUAL_VALUES = [
    *("\ud800", "", " ", "1", "a", "2024-01-20", 2**63, -(2**63), 10**400, 3e38, 1j, object(), int, range(3)),
    *(pd.NA, pd.NaT, pd.Timestamp("2024-01-20"), pd.Series([1, 2]), pl.Series([1]), pl.LazyFrame({"item_id": [1]})),
    *(np.array(1), np.array([1, 2]), np.ones((2, 2)), np.datetime64("2024-01-20"), np.uint64(2**63), np.float16(1)),
    *(np.timedelta64(1, "D"), pa.scalar(1), pa.array([1, None]), pa.record_batch([[1]], ["item_id"]), pa.table({})),
]
SCALARS = st.one_of(
    st.sampled_from(UNUSUAL_VALUES),
    st.integers(0, 80),
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.decimals(), st.fractions(), st.text(), st.binary()),
    *(st.dates(), st.times(), st.timedeltas(), st.datetimes(timezones=st.none() | st.just(UTC)), st.uuids()),
)
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.tuples(SCALARS, SCALARS)
ITEMS = st.sampled_from([1, 2, "1", "2"])
OPTIONAL_COLUMNS = dict.fromkeys(["user_id", "rating", "timestamp", "label", "RATING", 0, "\ud800"], VALUES)
ROWS = st.one_of(
    st.fixed_dictionaries({"item_id": ITEMS, "rating": st.floats() | VALUES}),
    st.fixed_dictionaries({"item_id": ITEMS, "timestamp": VALUES}),
    st.fixed_dictionaries({}, optional={"item_id": ITEMS | VALUES, **OPTIONAL_COLUMNS}),
)
HISTORIES = st.one_of(
    VALUES,
    st.dictionaries(ITEMS, st.floats() | VALUES, max_size=2),
    st.lists(ROWS, min_size=1, max_size=2),
    st.lists(ROWS | VALUES, max_size=3),
)


@pytest.mark.parametrize("fixture_name", ["recommender", "ratings_recommender"])
@pytest.mark.parametrize("name", ["user", "history", "n", "shelf"])
def test_any_value_gives_finite_scores_or_input_error(request, fixture_name, name):
    recommender = request.getfixturevalue(fixture_name)

    @settings(max_examples=300)
    @given(HISTORIES if name == "history" else VALUES)
    def check_value(value):
        try:
            result = recommender.recommend(**{name: value})
        except InputError:
            return
        assert result
        assert all(math.isfinite(score) for _, score in result)

    check_value()


@pytest.mark.parametrize("fixture_name", ["recommender", "ratings_recommender"])
@pytest.mark.parametrize("name", ["user", "history", "n", "shelf", "candidates", "exclude", "match", "basket"])
def test_every_unusual_value_gives_finite_scores_or_input_error(request, fixture_name, name):
    recommender = request.getfixturevalue(fixture_name)
    for value in [*UNUSUAL_VALUES, *([value] for value in UNUSUAL_VALUES)]:
        with contextlib.suppress(InputError):
            assert all(math.isfinite(score) for _, score in recommender.recommend(**{name: value})), value


def test_text_user_ids_are_found_in_every_partition(lfm, tmp_path):
    shop = data.generate_shop()
    users = [f"{'aZé中😀'[user % 5]}{user}" for user in shop["user_id"].to_pylist()]
    path = data.write_parquet(tmp_path / "shop.parquet", shop.set_column(0, "user_id", [users]))
    lfm("run", "--input", path, "--output", tmp_path / "output", sets=[*SMALL_MODEL, "train.blocks=3"])
    recommender = Recommender.load(tmp_path / "output" / "model")
    expected = data.group_items_by_user(tmp_path / "output" / "recommendations")
    assert {user: list(dict(recommender.recommend(user))) for user in expected} == expected
    assert recommender.recommend("A") == recommender.recommend("😁") == recommender.recommend()
