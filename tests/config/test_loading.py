"""Settings from TOML files, `--set` and Python keywords."""

import re
from datetime import date, datetime

import pytest

from lfm_spark import LFM, InputError
from lfm_spark.config.loading import SETTING_KEYS, format_toml, load_settings, override_settings
from tests.support.paths import REPOSITORY_ROOT


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ("model.factrs=8", "Did you mean 'model.factors'"),
        ("epochs=8", "Did you mean 'train.epochs'"),
        ("model.factors=many", "model.factors cannot be 'many'"),
        ("model.factors=5000", "less than or equal to 1024"),
        ("recommend.n=100000", "recommend.n"),
        ("negatives.ratio=1000", "negatives.ratio"),
        ("train.learning_rate=nan", "train.learning_rate"),
        ("input.timezone=Mars", "IANA"),
        ("output.table=a;drop", "output.table"),
        ("seed", "key=value"),
        ("train.loss=softmax negatives.ratio=2", "negatives.ratio does not apply to the softmax"),
        ("train.user_reg=0.1", "set train.loss=squared"),
        ("train.loss=logistic train.temperature=0.2", "train.temperature does not apply"),
        ("feedback=explicit negatives.method=join", "does not apply to ratings"),
        ("feedback=explicit train.decay=0.5", "train.steps=plain"),
        ("train.solver=lbfgs", "feedback=explicit"),
        ("negatives.ratio=2 negatives.redraw_every=2", "negatives.method=join"),
    ],
)
def test_invalid_setting_is_rejected_with_a_remedy(sets, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_settings(None, sets.split())


@pytest.mark.parametrize("setting", ["negatives.ratio=3", "negatives.method=join"])
def test_textbook_negatives_select_the_squared_loss(setting):
    assert (load_settings(None, []).loss, load_settings(None, [setting]).loss) == ("softmax", "squared")


def test_toml_with_bom_and_crlf_gives_the_same_settings(tmp_path):
    clean = REPOSITORY_ROOT / "conf" / "classic.toml"
    (tmp_path / "c.toml").write_bytes(b"\xef\xbb\xbf" + clean.read_bytes().replace(b"\n", b"\r\n"))
    assert load_settings(tmp_path / "c.toml", []) == load_settings(clean, [])


@pytest.mark.parametrize(
    ("text", "message"), [("[model", "not valid TOML"), ("model.factors = true", "model.factors cannot be True")]
)
def test_invalid_toml_is_rejected(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_settings(tmp_path / "c.toml", [])


@pytest.mark.parametrize("file", sorted((REPOSITORY_ROOT / "conf").glob("*.toml")), ids=lambda file: file.name)
def test_settings_round_trip_through_toml(tmp_path, file):
    settings = load_settings(file, ["input.where=name = \"é\" or x = 'a\\b'", "compare.methods=lfm,als"])
    (tmp_path / "c.toml").write_text(format_toml(settings), encoding="utf-8")
    assert load_settings(tmp_path / "c.toml", []) == settings


def test_cut_is_parsed_as_date_or_timestamp():
    settings = load_settings(None, ["evaluate.cuts=2024-01-05,20240108,2024-01-05T00:00:00"])
    assert settings.evaluate.cuts == [date(2024, 1, 5), date(2024, 1, 8), datetime(2024, 1, 5)]
    assert override_settings(settings, {}) == settings


def test_events_may_have_any_name(tmp_path):
    (tmp_path / "c.toml").write_text('columns.event = "type"\n[events.weights]\n"add to.cart" = 3\nview = 1\n')
    settings = load_settings(tmp_path / "c.toml", ["events.weights.view=0.5", "events.seen=buy, add to.cart"])
    assert settings.events.model_dump() == {"weights": {"add to.cart": 3, "view": 0.5}, "seen": ["buy", "add to.cart"]}
    (tmp_path / "c.toml").write_text(format_toml(settings))
    assert load_settings(tmp_path / "c.toml", []) == settings


def test_misspelled_keyword_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'factors'"):
        LFM(factor=3)


def test_every_setting_is_in_the_docs():
    page = (REPOSITORY_ROOT / "docs" / "settings.md").read_text()
    assert [key for key in SETTING_KEYS if f"`{key}`" not in page] == []
