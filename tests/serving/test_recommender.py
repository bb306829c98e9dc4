"""`Recommender`: a published model inside a service."""

import doctest
import shutil
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from lfm_spark import InputError, Recommender
from lfm_spark.serving import recommender as recommender_module
from tests.support import data
from tests.support.data import SMALL_MODEL
from tests.support.paths import FIXTURE_DIRECTORY

FORMAT_1 = FIXTURE_DIRECTORY / "format-1"


def read_scored_lists(directory):
    lists = defaultdict(list)
    for row in data.read_rows(directory):
        lists[row["user_id"]].append((row["item_id"], pytest.approx(row["score"], abs=1e-4)))
    return lists


@pytest.fixture(scope="module")
def output_directory(lfm, shop_file, tmp_path_factory):
    directory = tmp_path_factory.mktemp("service")
    blocked = data.write_parquet(directory / "blocked.parquet", item_id=[0, 13, 2])
    excluded = data.write_parquet(directory / "excluded.parquet", user_id=[4] * 15, item_id=range(0, 60, 4))
    rules = [f"recommend.blocked_items={blocked}", f"recommend.exclusions={excluded}", "recommend.n=6"]
    lfm("run", "--input", shop_file, "--output", directory / "lake" / "lfm", sets=[*SMALL_MODEL, *rules])
    return directory / "lake" / "lfm"


def test_known_user_gets_published_list_on_any_thread(output_directory):
    recommender = Recommender.load(output_directory / "model")
    expected = read_scored_lists(output_directory / "recommendations")
    with ThreadPoolExecutor(4) as pool:
        assert dict(zip(expected, pool.map(recommender.recommend, expected), strict=True)) == expected
    assert recommender.recommend(user=np.int32(7), n=2) == expected[7][:2]


def test_changed_history_or_basket_gets_list_of_recommend_command(lfm, output_directory, tmp_path):
    timestamps = data.START_TIMESTAMP + np.arange(4) + 20 * data.SECONDS_PER_DAY
    new_rows = pa.table({"user_id": [4, 900, 900, 900], "item_id": [1, 7, 3, 11], "timestamp": timestamps})
    history = pa.concat_tables([data.generate_shop(), new_rows])
    path = data.write_parquet(tmp_path / "history.parquet", history)
    directory = shutil.copytree(output_directory, tmp_path / "out")
    lfm("recommend", "--model", directory / "model", "--input", path, "--output", directory)
    recommender = Recommender.load(directory / "model")
    expected = read_scored_lists(directory / "recommendations")

    for user in (4, 5, 900):
        rows = history.filter(pc.field("user_id") == user)
        for argument in (None, rows, rows.drop(["user_id"]).to_pylist(), rows.to_pandas()):
            assert recommender.recommend(user, argument) == expected[user]
    basket = recommender.recommend(history=[7, 3, 12345, 11])
    assert basket == [(item, pytest.approx(score.expected, abs=1e-3)) for item, score in expected[900]]
    assert recommender.recommend(user=12345) == recommender.recommend(history=[]) == recommender.recommend()
    assert len(recommender.recommend()) == 6


def test_ratings_model_with_text_ids_and_candidate_groups_gives_published_lists(lfm, tmp_path):
    ratings = data.generate_ratings()[0]
    ratings = ratings.set_column(1, "item_id", ratings["item_id"].cast("string"))
    items = data.write_parquet(tmp_path / "items.parquet", item_id=[str(k) for k in range(60)], kind=["a", "b"] * 30)
    sets = [*SMALL_MODEL, "feedback=explicit", f"items.path={items}", "recommend.per=kind", "recommend.n=2"]
    lfm("run", "--input", data.write_parquet(tmp_path / "in.parquet", ratings), "--output", tmp_path / "out", sets=sets)
    recommender = Recommender.load(tmp_path / "out" / "model")
    expected = read_scored_lists(tmp_path / "out" / "recommendations")
    history = {row["item_id"]: row["rating"] for row in ratings.to_pylist() if row["user_id"] == 3}
    assert recommender.recommend(3) == recommender.recommend(3, history) == expected[3]
    assert recommender.recommend(3, shelf="b") == expected[3][2:]
    with pytest.raises(InputError, match="rating for each item"):
        recommender.recommend(history=["1"])


def test_refresh_loads_new_model_during_requests(lfm, shop_file, tmp_path):
    command = ("run", "--input", shop_file, "--output", tmp_path, "--run-date")
    lfm(*command, "2024-01-05", sets=SMALL_MODEL)
    recommender = Recommender.load(tmp_path / "model")
    assert not recommender.refresh()
    lfm(*command, "2024-01-10", sets=[*SMALL_MODEL, "output.keep_runs=1"])
    new = read_scored_lists(tmp_path / "recommendations")[1]
    old = recommender.recommend(1)
    with ThreadPoolExecutor(2) as pool:
        responses = pool.map(recommender.recommend, [1] * 200)
        assert recommender.refresh()
    assert all(response in (old, new) for response in responses)
    assert recommender.recommend(1) == new != old


def test_format_1_model_requires_history_argument():
    recommender = Recommender.load(FORMAT_1 / "model")
    lists = read_scored_lists(FORMAT_1 / "recommendations")
    for user, history in data.group_items_by_user(FORMAT_1 / "history.parquet").items():
        assert recommender.recommend(user, history) == lists[user]
    with pytest.raises(InputError, match="history="):
        recommender.recommend(user)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"user": "7"}, "string.*bigint"),
        ({"history": [1, "a"]}, "the model's type"),
        ({"history": "abc"}, "list of item ids"),
        ({"history": [1, None]}, "missing"),
        ({"history": range(100_001)}, "limit is 100,000"),
        ({"n": 0}, "from 1 to 1,000"),
        ({"n": 2.5}, "from 1 to 1,000"),
        ({"shelf": "a"}, "shelf needs a model with recommend.per"),
    ],
)
def test_invalid_argument_raises_input_error(output_directory, arguments, message):
    with pytest.raises(InputError, match=message):
        Recommender.load(output_directory / "model").recommend(**arguments)


def test_recommender_runs_without_pyspark(output_directory):
    code = "import sys; sys.modules['pyspark'] = None; from lfm_spark import Recommender; "
    code += "print(len(Recommender.load(sys.argv[1]).recommend(history=[3])))"
    assert (
        subprocess.run([sys.executable, "-c", code, output_directory / "model"], capture_output=True).stdout == b"6\n"
    )


def test_docstring_examples_run(output_directory, monkeypatch):
    monkeypatch.chdir(output_directory.parents[1])
    failed, attempted = doctest.testmod(recommender_module)
    assert (failed, attempted > 3) == (0, True)


def test_input_filter_applies_to_history_of_rows(output_directory):
    recommender = Recommender.load(output_directory / "model", where="consent AND shop != 'test'")
    rows = [
        {"item_id": 4, "consent": True, "shop": "web"},
        {"item_id": 5, "consent": True, "shop": "test"},
        {"item_id": 6, "shop": "web"},
    ]
    unfiltered = Recommender.load(output_directory / "model")
    assert recommender.recommend(history=rows) == unfiltered.recommend(history=rows[:1])
    assert recommender.recommend(history=rows) != unfiltered.recommend(history=rows)
    assert recommender.recommend(history=rows[1:]) == unfiltered.recommend(history=[])
    with pytest.raises(InputError, match=r"column 'consent'.*where="):
        recommender.recommend(history=rows[2:])
    with pytest.raises(InputError, match=r"input\.where needs Spark"):
        Recommender.load(output_directory / "model", where="abs(item_id) > 4").recommend(history=rows)
