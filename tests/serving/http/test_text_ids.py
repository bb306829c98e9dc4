"""Ids of every type survive the round trip through text."""

import json
import uuid
from decimal import Decimal

import pyarrow as pa
import pytest

from lfm_spark import InputError, Recommender
from lfm_spark.data.id_columns import IdColumn
from lfm_spark.serving.http.service import ModelService
from lfm_spark.serving.http.text_ids import format_id, parse_ids
from tests.support import data
from tests.support.commands import WITHOUT_BLEND, run_on_table

DECIMAL = pa.decimal128(20, 2)


def parse_id(data_type, value):
    return parse_ids(IdColumn("id", data_type), [value], "user")[0]


@pytest.mark.parametrize(
    ("data_type", "value", "expected"),
    [
        (pa.int64(), 7, 7),
        (pa.int64(), 7.0, 7),
        (pa.int64(), "-7", -7),
        (pa.int64(), 2**63 - 1, 2**63 - 1),
        (pa.float64(), "7.0", 7),
        (DECIMAL, 7.5, Decimal("7.50")),
        (DECIMAL, "7", Decimal("7.00")),
        (pa.string(), 7, "7"),
        (pa.string(), " 007", " 007"),
        (pa.binary(), "00FF-10", b"\x00\xff\x10"),
    ],
)
def test_parse_ids_accepts_numbers_and_other_spellings(data_type, value, expected):
    assert parse_id(data_type, value) == expected


@pytest.mark.parametrize(
    ("data_type", "value"),
    [
        *((pa.int64(), value) for value in ("guest", "", "007", "0x7", "7\n", "\u0667", 7.5, 2**63, float(2**53))),
        *((DECIMAL, value) for value in ("7.501", "NaN", "", 12345678901234567.25)),
        (pa.string(), "\ud800"),
        (pa.binary(), "abc"),
    ],
)
def test_parse_ids_rejects_values_outside_the_type(data_type, value):
    with pytest.raises(InputError, match=r"^user has"):
        parse_id(data_type, value)


def test_format_id_spells_boolean_shelves_as_json_does():
    assert [format_id(value) for value in (True, False)] == ["true", "false"]


@pytest.mark.parametrize(
    ("data_type", "create_id", "create_text"),
    [
        (pa.int32(), int, str),
        (pa.int64(), lambda k: 2**62 + k, lambda k: str(2**62 + k)),
        (pa.uint64(), lambda k: 2**63 + k, lambda k: str(2**63 + k)),
        (pa.float64(), float, str),
        (pa.decimal128(20, 8), lambda k: Decimal(k) / 10**8, lambda k: f"0.{k:08}"),
        (pa.decimal128(10, 0), lambda k: Decimal(100 * k), lambda k: str(100 * k)),
        (pa.string(), "{:03}".format, "{:03}".format),
        (pa.binary(), lambda k: bytes([255, k]), "ff{:02x}".format),
        ("uuid", lambda k: uuid.UUID(int=k).bytes, lambda k: str(uuid.UUID(int=k))),
    ],
    ids=["int32", "int64", "uint64", "double", "decimal", "whole_decimal", "padded", "binary", "uuid"],
)
def test_service_returns_published_list_for_each_id_type(lfm, tmp_path, data_type, create_id, create_text):
    if data_type == "uuid":
        if not hasattr(pa, "uuid"):
            pytest.skip("this pyarrow has no UUID type")
        data_type = pa.uuid()
    shop = data.generate_shop()
    columns = {name: pa.array(map(create_id, shop[name].to_pylist()), data_type) for name in ("user_id", "item_id")}
    run_on_table(lfm, tmp_path, pa.table(columns), sets=WITHOUT_BLEND)
    service = ModelService(Recommender.load(tmp_path / "out" / "model"), None)

    def request_items(**parameters):
        return [row["item"] for row in json.loads(service.recommend_items([parameters])[0])["items"]]

    published = data.group_items_by_user(tmp_path / "out" / "recommendations")
    user_id = sorted(published)[5]
    user = create_text(5)
    items = request_items(user=user)
    assert items == [format_id(item) for item in published[user_id]]
    assert set(items) < set(map(create_text, range(80)))
    assert request_items(user=user, candidates=items[:3], exclude=items[:1]) == items[1:3]
    assert request_items(history=[{"item_id": items[0]}]) == request_items(history=items[:1]) != request_items()
