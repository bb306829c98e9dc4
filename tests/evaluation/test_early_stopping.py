"""Early stopping trains on all rows equally, so it is no worse than training without it."""

import pytest

from lfm_spark import LFM, rating_metrics
from tests.support import data


def test_model_equals_a_fit_without_early_stopping_when_the_last_check_is_best():
    train, _ = data.generate_ratings()
    options = {"feedback": "explicit", "factors": 8, "epochs": 10, "shrinkage": 0.5}
    early_stopped = LFM(**options, validation_split="random").fit(train)
    assert data.read_factors(early_stopped) == data.read_factors(LFM(**options).fit(train))


@pytest.mark.parametrize("steps", ["adaptive", "plain"])
def test_early_stopping_lowers_the_error_of_an_overfitting_schedule(steps):
    train, test = data.generate_ratings(300, 100, density=0.2, noise=1.0)
    options = {"feedback": "explicit", "steps": steps, "shrinkage": 0, "epochs": 40, "user_reg": 0.01, "item_reg": 0.01}
    options["learning_rate"] = 0.1
    early_stopped = LFM(**options, validation_split="random").fit(train)
    errors = [rating_metrics(model.transform(test))["rmse"] for model in (early_stopped, LFM(**options).fit(train))]
    assert errors[0] < 0.97 * errors[1]
