"""Requests to a real server on loopback."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lfm_spark import Recommender
from lfm_spark.serving.arguments import MAX_LIST_LENGTH
from lfm_spark.serving.http.guard import MAX_BODY_BYTES
from lfm_spark.serving.http.schemas import RecommendationBody, Recommendations, SimilarItems
from tests.support import data
from tests.support.commands import SHOP, replace_column, run_on_table
from tests.support.http import TIMEOUT_SECONDS, start_server

pytestmark = pytest.mark.slow

USERS = [f"é/{index:03} &+%?" for index in range(240)]
FIRST_ITEM = 2**62  # JavaScript would round these ids
ITEMS = [FIRST_ITEM + index for index in range(80)]
JSON_HEADERS = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def output_directory(lfm, tmp_path_factory):
    """A run with text user ids, 64-bit item ids, integer shelves and two stores."""
    directory = tmp_path_factory.mktemp("http")
    shop = replace_column(SHOP, "user_id", pa.array(USERS).take(SHOP["user_id"]))
    shop = replace_column(shop, "item_id", SHOP["item_id"].to_numpy() + FIRST_ITEM)
    items = data.write_parquet(
        directory / "items.parquet", item_id=ITEMS, aisle=[1, 2, 3, 4] * 20, store=["north"] * 60 + ["south"] * 20
    )
    users = data.write_parquet(directory / "users.parquet", user_id=USERS, store=["north"] * len(USERS))
    rules = [f"items.path={items}", f"users.path={users}", "recommend.per=aisle", "recommend.match=store"]
    run_on_table(lfm, directory, shop, sets=[*data.SMALL_MODEL, *rules, "recommend.n=3"])
    return directory / "out"


@pytest.fixture(scope="module")
def server(output_directory):
    with start_server(output_directory / "model", output_directory.parent / "log", "--workers", "1") as server:
        yield server
    assert server.log_path.read_text().count("\n") == 1  # no request and no error is logged


@pytest.fixture(scope="module")
def recommender(output_directory):
    return Recommender.load(output_directory / "model")


def convert_rows(rows):
    return [{"item": str(row.item), "score": row.score, "source": row.source, "shelf": str(row.shelf)} for row in rows]


def test_get_equals_published_table(server, output_directory):
    table = pq.read_table(output_directory / "recommendations").sort_by([("aisle", "ascending"), ("rank", "ascending")])
    published = table.to_pylist()
    for user in USERS:
        expected = [(str(row["aisle"]), str(row["item_id"])) for row in published if row["user_id"] == user]
        assert len(expected) == 12
        assert [(row["shelf"], row["item"]) for row in server.get_items(user=user)] == expected


def test_get_takes_repeated_shelves_and_match_values(server, recommender):
    expected = recommender.recommend_rows(USERS[1], n=2, shelf=[3, 2], match=["south", "east"])
    assert len(expected) == 4
    assert server.get_items(user=USERS[1], n=2, shelf=["3", "2"], match=["south", "east"]) == convert_rows(expected)


@pytest.mark.parametrize(
    "arguments",
    [
        {"user": USERS[1], "shelf": 2, "history": None},
        {"user": "unknown", "match": "south"},
        {"history": ITEMS[1:10:4], "match": "north"},
        {"history": {ITEMS[1]: 1, ITEMS[5]: 0.0}, "match": "north"},
        {"history": [{"item_id": ITEMS[1], "timestamp": data.START_TIMESTAMP}], "match": "north"},
        {"user": USERS[1], "candidates": [*ITEMS[50:70], 7], "exclude": ITEMS[50:54]},
        {"user": USERS[1], "basket": ITEMS[1:10:4], "n": 2},
    ],
)
def test_post_equals_recommender_with_ids_as_numbers_or_text(server, recommender, arguments):
    expected = convert_rows(recommender.recommend_rows(**arguments))
    assert expected
    assert server.post_items(**arguments) == expected
    with_text_ids = json.loads(json.dumps(arguments), parse_int=lambda text: text if len(text) > 15 else int(text))
    assert server.post_items(**with_text_ids) == expected


def test_invalid_request_fails_alone_among_concurrent_ones(server):
    paths = [f"/recommendations?{query}" for query in ("match=north", "match=south", "shelf=9", "match=north&n=1")]
    paths += [f"/similar?item={item}" for item in (ITEMS[0], 7)]

    def get_result(path):
        response = server.client.get(path)
        return response.status_code, [row["item"] for row in response.json().get("items", [])]

    expected = list(map(get_result, paths))
    assert [status for status, _ in expected] == [200, 200, 422, 200, 200, 404]
    with ThreadPoolExecutor(12) as executor:
        assert list(executor.map(get_result, paths * 20)) == expected * 20


def test_lists_at_the_limit_are_accepted(server):
    unknown_items = [str(2**61 + index) for index in range(MAX_LIST_LENGTH)]
    expected = server.post_items(user=USERS[1], candidates=ITEMS, history=[])
    candidates = ITEMS + unknown_items[len(ITEMS) :]
    assert server.post_items(user=USERS[1], candidates=candidates, history=[], exclude=unknown_items) == expected


def test_empty_candidates_give_empty_list(server):
    assert server.post_items(user=USERS[1], candidates=[]) == []


def test_similar_equals_recommender(server, recommender):
    expected = [{"item": str(item), "score": score} for item, score in recommender.similar(ITEMS[1], 4)]
    assert server.get_items("/similar", item=ITEMS[1], n=4) == expected


def test_responses_match_openapi_schema(server, recommender):
    schema = server.client.get("/openapi.json").json()
    assert set(schema["paths"]) == {"/recommendations", "/similar", "/health"}
    parameters = schema["paths"]["/similar"]["get"]["parameters"]
    assert {parameter["name"]: parameter["required"] for parameter in parameters} == {"item": True, "n": False}
    assert "/openapi.json" in server.client.get("/docs").text
    for model, path in ((Recommendations, "/recommendations?match=north"), (SimilarItems, f"/similar?item={ITEMS[0]}")):
        assert model.model_validate_json(server.client.get(path).content).run_id == recommender.run_id


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/recommendations?usr=1", 422, "unknown parameter 'usr'"),
        ("/recommendations?exclude=1", 422, "unknown parameter 'exclude'"),
        ("/recommendations?user=1&user=2", 422, "repeats the parameter 'user'"),
        ("/recommendations?user=", 422, "blank id"),
        ("/recommendations?n=1001", 422, "n: Input should be less than or equal to 1000"),
        ("/recommendations?n=ten", 422, "n: Input should be a valid integer"),
        ("/recommendations?shelf=9", 422, "no shelf '9'"),
        ("/similar", 422, "item: Field required"),
        ("/similar?item=tea", 422, "model's type, bigint"),
        ("/similar?item=7", 404, "7"),
        ("/recommend", 404, "Not Found"),
    ],
)
def test_invalid_get_reports_cause(server, path, status, cause):
    response = server.client.get(path)
    assert response.status_code == status
    assert cause in response.json()["detail"]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ('{"user": ', 400, "not valid JSON"),
        pytest.param(b'{"user": "\xff"}', 400, "parsing the body", id="encoding"),
        ("", 422, "body: Field required"),
        ("[]", 422, "body: Input should be"),
        ('{"excluded": [1]}', 422, "unknown parameter 'excluded'"),
        ('{"user": true}', 422, "user: Input should be a string or a number"),
        ('{"user": NaN}', 422, "user: Input should be a string or a number"),
        ('{"user": "\\ud800"}', 422, "user"),
        ('{"n": true}', 422, "n: Input should be a valid integer"),
        ('{"exclude": "1"}', 422, "exclude: Input should be a valid list"),
        ('{"exclude": ["007"]}', 422, "exclude has an invalid id"),
        ('{"basket": [1, null]}', 422, "basket.1: Input should be a string or a number"),
        ('{"history": {"1": "good"}}', 422, "history.1: Input should be a valid number"),
        ('{"history": [{"sku": 1}]}', 422, "item_id"),
        *(
            pytest.param(json.dumps({name: [1] * (MAX_LIST_LENGTH + 1)}), 422, "at most 10000 items", id=name)
            for name in ("history", "candidates", "exclude", "basket", "shelf", "match")
        ),
    ],
)
def test_invalid_post_reports_cause(server, body, status, cause):
    response = server.client.post("/recommendations", content=body, headers=JSON_HEADERS)
    assert response.status_code == status
    assert cause in response.json()["detail"]


def test_parameters_that_would_be_ignored_are_rejected(server):
    assert server.client.post("/recommendations?user=1", json={}).status_code == 422
    assert server.client.request("GET", "/recommendations", json={"exclude": [1]}).status_code == 422
    assert server.client.post("/recommendations", data={"user": "1"}).status_code == 415


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from([*ITEMS[:3], "\ud800"])
ROWS = st.dictionaries(st.sampled_from(["item_id", "ITEM_ID", "timestamp", "user_id", str(ITEMS[0]), ""]), SCALARS)


@given(st.sampled_from(list(RecommendationBody.model_fields)), SCALARS | ROWS | st.lists(SCALARS) | st.lists(ROWS))
def test_no_parameter_value_causes_server_error(server, name, value):
    response = server.client.post("/recommendations", content=json.dumps({name: value}), headers=JSON_HEADERS)
    assert response.status_code in (200, 422)


@pytest.mark.parametrize("is_chunked", [False, True])
def test_large_body_is_refused_before_it_ends(server, is_chunked):
    size = MAX_BODY_BYTES + 1
    connection = http.client.HTTPConnection("127.0.0.1", server.client.base_url.port, timeout=TIMEOUT_SECONDS)
    headers = {"Transfer-Encoding": "chunked"} if is_chunked else {"Content-Length": str(size)}
    connection.request("POST", "/recommendations", headers=JSON_HEADERS | headers)
    if is_chunked:
        connection.send(b"%x\r\n%s\r\n" % (size, b" " * size))
    response = connection.getresponse()
    assert response.status == 413
    assert "1,048,576 bytes" in json.load(response)["detail"]
    connection.close()


def test_body_at_the_limit_is_accepted(server):
    response = server.client.post("/recommendations", content="{}".ljust(MAX_BODY_BYTES), headers=JSON_HEADERS)
    assert response.status_code == 200


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:80", 200), ("[::1]:80", 200), ("127.0.0.1", 200), ("shop.test", 403), ("127.0.0.1.shop.test", 403)],
)
def test_host_header_must_name_loopback(server, host, status):
    assert server.client.get("/recommendations", headers={"Host": host}).status_code == status
