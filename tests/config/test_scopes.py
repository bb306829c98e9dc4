"""Where a setting applies, and whether a model passes it on."""

import json

import pytest

from lfm_spark import InputError
from lfm_spark.config.loading import build_settings, get_explicit_settings
from lfm_spark.models.metadata import ModelMetadata
from lfm_spark.rules.inheritance import inherit_model_settings
from tests.support.commands import SHOP, WITHOUT_BLEND, read_model_json, run_on_table
from tests.support.data import SMALL_MODEL


@pytest.mark.parametrize(
    ("command", "setting"),
    [
        ("train", "output.table=db.lists"),
        ("train", "validation.fraction=0.2"),
        ("recommend", "model.factors=9"),
        ("recommend", "gate.min_vs_popular=2"),
        ("predict", "recommend.blocked_items=x"),
        ("explain", "output.layout=nested"),
        ("similar", "recommend.novelty=0.5"),
        ("export", "recommend.per=kind"),
        ("evaluate", "recommend.allowed_items=x"),
        ("evaluate", "evaluate.folds=3"),
        ("evaluate", "output.keep_runs=3"),
    ],
)
def test_unused_setting_is_rejected_after_set_and_logged_from_a_file(lfm, shop_file, out, tmp_path, command, setting):
    key, _, value = setting.partition("=")
    (tmp_path / "shared.toml").write_text(f"{key} = {json.dumps(value)}")
    model_options = [] if command in ("train", "evaluate") else ["--model", out / "model"]
    arguments = [command, *model_options, "--output", out, *([] if command == "similar" else ["--input", shop_file])]
    sets = [] if model_options else SMALL_MODEL
    assert key in lfm(*arguments, sets=[*sets, setting], status=2)
    assert key in lfm(*arguments, "--config", tmp_path / "shared.toml", sets=sets)


def test_quality_floor_without_validation_rows_is_rejected(lfm, tmp_path):
    sets = [*WITHOUT_BLEND, "gate.min_vs_popular=50"]
    assert "validation.split" in run_on_table(lfm, tmp_path, SHOP, sets=sets, status=2)


def build_metadata(published, settings):
    return ModelMetadata.model_validate(read_model_json(published / "model") | {"settings": settings})


@pytest.mark.parametrize(
    ("command", "inherited_keys"),
    [("recommend", {"input.where", "output.layout"}), ("explain", {"input.where"}), ("predict", set())],
)
def test_model_passes_on_the_settings_that_declare_it(published, command, inherited_keys):
    trained = {"seed": 1, "recommend.n": 5, "recommend.novelty": 0.5, "input.where": "x", "output.layout": "nested"}
    trained |= {"train.warm_start": True, "input.window_days": 3, "validation.split": "last", "gate.max_drop": 1}
    given = build_settings({"seed": 2, "recommend.n": 7})
    resolved = get_explicit_settings(inherit_model_settings(given, build_metadata(published, trained), command))
    expected = {"feedback": "implicit", "seed": 1, "recommend.n": 7, "recommend.novelty": 0.5}
    assert resolved == expected | {key: trained[key] for key in inherited_keys}


def test_unknown_rule_of_a_stored_model_is_rejected(published):
    with pytest.raises(InputError, match=r"recommend\.unknown_rule"):
        inherit_model_settings(build_settings({}), build_metadata(published, {"recommend.unknown_rule": "x"}))
