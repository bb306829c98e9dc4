"""The pyspark.ml parameters that are generated from a constructor's keywords."""

import inspect
import json
import re

import numpy as np
import pytest
from pyspark.ml import recommendation
from pyspark.ml.tuning import ParamGridBuilder

from lfm_spark import LFM, InputError
from lfm_spark.als import ALS
from lfm_spark.config.loading import KEYS_BY_KEYWORD
from lfm_spark.config.schema import Settings


def test_signature_has_every_setting_with_its_default():
    arguments = inspect.signature(LFM).parameters
    assert arguments.keys() == KEYS_BY_KEYWORD.keys()
    for name, key in KEYS_BY_KEYWORD.items():
        expected = None if Settings().get_value(key) in ({}, []) else Settings().get_value(key)
        assert arguments[name].default == LFM().getOrDefault(name) == expected, name


@pytest.mark.parametrize(
    ("param", "expected"),
    [
        (LFM.factors, "The dimension of each factor vector."),
        (LFM.user_reg, "Regularization per sample. Not supported by the softmax."),
        (LFM.item_reg, "Regularization per sample. Not supported by the softmax."),
        (LFM.validation_patience, "The number of checks without improvement after which training stops."),
        (ALS.predictionCol, "The column that `transform` adds."),
    ],
)
def test_param_doc_is_its_docstring_entry(param, expected):
    assert param.doc == expected


@pytest.mark.parametrize("estimator_class", [LFM, ALS])
def test_every_param_is_documented_with_full_sentences(estimator_class):
    assert [param.name for param in estimator_class().params if not re.fullmatch(r".+ .+\.", param.doc)] == []


def test_numpy_parameter_values_are_preserved_by_copy_and_save(tmp_path):
    lfm = LFM(factors=np.int64(8), event_col="type", event_weights={"view": np.float32(0.5)}).setEpochs(np.uint8(3))
    lfm.setParams(seen_events=np.array(["buy"]), exponent=np.float64(1))
    [grid] = ParamGridBuilder().addGrid(lfm.batch, np.array([16])).build()
    assert json.dumps(list(grid.values())) == "[16]"
    copied = lfm.copy(grid).setUserCol("customer")
    copied.save(tmp_path / "lfm")
    loaded = LFM.load(tmp_path / "lfm")
    assert (loaded.uid, loaded.settings) == (lfm.uid, copied.settings)
    assert (loaded.getBatch(), loaded.getEventWeights(), loaded.getSeenEvents()) == (16, {"view": 0.5}, ["buy"])
    assert (lfm.getUserCol(), lfm.isSet("user_col"), lfm.getBatch()) == ("user_id", False, None)
    with pytest.raises(InputError, match=r"contains a saved lfm_spark\.LFM"):
        ALS.load(tmp_path / "lfm")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"rank": 8}, "Did you mean 'factors'"),
        ({"maxIter": 8}, "Did you mean 'epochs'"),
        ({"factor": 8}, "Did you mean 'factors'"),
        ({"factors": 0}, "model.factors cannot be 0"),
        ({"ratio": 2, "temperature": 0.1}, "does not apply"),
    ],
)
def test_invalid_keyword_is_rejected_immediately(keywords, message):
    lfm = LFM()
    for set_params in (LFM, lfm.setParams):
        with pytest.raises(InputError, match=message):
            set_params(**keywords)
    assert lfm.settings == Settings()


def test_every_mllib_parameter_name_has_a_hint():
    for name in inspect.signature(recommendation.ALS).parameters.keys() - {"seed"}:
        with pytest.raises(InputError, match=r"lfm_spark\.als\.ALS"):
            LFM(**{name: 1})
