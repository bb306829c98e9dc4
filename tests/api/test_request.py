"""The arguments of a model's methods, and the rules and input filter that a model inherits."""

import json

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from lfm_spark import LFM, InputError, LFMModel
from lfm_spark.engines import selection
from tests.support import data

SHOP = data.generate_shop()


@pytest.fixture(scope="module")
def model():
    return LFM(factors=8).fit(SHOP)


@pytest.fixture(scope="module")
def published_with_rules(lfm, tmp_path_factory):
    """The output of a run with a block list, a cap and n=4."""
    directory = tmp_path_factory.mktemp("rules")
    blocked = data.write_parquet(directory / "blocked.parquet", item_id=range(0, 80, 8))
    items = data.write_parquet(directory / "items.parquet", item_id=range(80), brand=[i // 20 for i in range(80)])
    rules = [f"recommend.blocked_items={blocked}", f"items.path={items}", "recommend.cap_by=brand", "recommend.cap=1"]
    settings = [*data.SMALL_MODEL, *rules, "recommend.n=4"]
    input_path = data.write_parquet(directory / "shop.parquet", SHOP)
    lfm("run", "--input", input_path, "--output", directory / "out", sets=settings)
    return directory / "out"


def get_distinct_values(table, column="item_id"):
    return {row[column] for row in data.read_rows(table)}


def test_inherited_list_rules_apply_unless_overridden(published_with_rules):
    model = LFMModel.load(published_with_rules / "model", engine="embedded")
    blocked = set(range(0, 80, 8))
    expected = data.group_items_by_user(published_with_rules / "recommendations")
    assert data.group_items_by_user(model.recommend(SHOP)) == expected
    assert not blocked & get_distinct_values(model.explain(SHOP))
    assert not blocked & get_distinct_values(model.similar(), "similar_item_id")
    assert not blocked & get_distinct_values(model.export(SHOP)[1])
    assert get_distinct_values(model.audience([0, 1], SHOP, 5)) == {1}
    assert get_distinct_values(model.recommend(SHOP, blocked_items="")) >= blocked
    assert get_distinct_values(model.recommend(SHOP, blocked_items=[1])) & {0, 1} == {0}
    assert max(get_distinct_values(model.recommend(SHOP, 9), "rank")) == 4  # there are four brands
    assert max(get_distinct_values(model.recommend(SHOP, 9, cap_by=""), "rank")) == 9


def load_with_input_filter(model, directory, where="Consent and user_id != 2"):
    """Return `model` with an `input.where`, and a history that has the filter's column."""
    model.save(directory)
    metadata = json.loads((directory / "model.json").read_text())
    metadata["settings"]["input.where"] = where
    (directory / "model.json").write_text(json.dumps(metadata))
    return LFMModel.load(directory), SHOP.append_column("consent", pa.array(SHOP["user_id"].to_numpy() % 2 == 0))


@pytest.mark.end_to_end
def test_inherited_input_filter_applies_to_every_frame_type(model, frame, tmp_path):
    loaded, history = load_with_input_filter(model, tmp_path / "m")
    consenting = set(range(0, 240, 2)) - {2}
    assert get_distinct_values(loaded.recommend(frame(history), 1), "user_id") == consenting
    assert set(loaded.recommend(history.to_pandas(), 1)["user_id"]) == consenting
    assert len(loaded.recommend(history, 1, where="")) == len(loaded.recommend(SHOP, 1, where="")) == 240
    with pytest.raises(InputError, match=r'input\.where.*Consent.*where=""'):
        loaded.recommend(SHOP)


@pytest.fixture
def without_java(monkeypatch):
    monkeypatch.setattr(selection, "has_java", lambda: False)
    monkeypatch.setattr("lfm_spark.api.spark_frames.get_session_frame", lambda: None)


@pytest.mark.parametrize("convert", [pa.table, pa.Table.to_pandas, pl.from_arrow], ids=["arrow", "pandas", "polars"])
def test_plain_input_filter_needs_no_java(model, tmp_path, without_java, convert):
    loaded, history = load_with_input_filter(model, tmp_path / "m", "Consent and user_id != 2 AND shop IN ('a')")
    history = history.append_column("shop", pa.array(["a"] * len(history)))
    assert set(pa.table(loaded.recommend(convert(history), 1))["user_id"].to_pylist()) == set(range(0, 240, 2)) - {2}
    with pytest.raises(InputError, match=r'input\.where.*Consent.*where=""'):
        loaded.recommend(convert(SHOP))


def test_other_input_filter_is_rejected_without_java(model, tmp_path, without_java):
    loaded, history = load_with_input_filter(model, tmp_path / "m", "abs(user_id) != 2")
    with pytest.raises(InputError, match="Filter the rows yourself"):
        loaded.recommend(history)


def test_partial_history_requires_max_drop(model):
    recent = SHOP.filter(pc.field("timestamp") > data.START_TIMESTAMP + 7 * data.SECONDS_PER_DAY)
    with pytest.raises(InputError, match="max_drop=1"):
        model.recommend(recent)
    assert len(model.recommend(recent, max_drop=1)) == 2400


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.recommend(n=0), "recommend.n"),
        (lambda model: model.recommend(items=SHOP), "attributes="),
        (lambda model: model.recommend(attributes=["genre"]), "items="),
        (lambda model: model.recommend(where="consent"), "history="),
        (lambda model: model.recommend("events.parquet"), "of type str"),
        (lambda model: model.recommend(users=["a"]), "string"),
        (lambda model: model.similar(history=SHOP), "together"),
        (lambda model: model.transform(model.transform(SHOP)), "already has"),
    ],
)
def test_invalid_argument_is_rejected(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)
