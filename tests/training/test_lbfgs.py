"""The L-BFGS solver for ratings."""

import numpy as np
import pytest
from scipy.optimize import minimize

from lfm_spark.errors import InputError
from lfm_spark.training import lbfgs
from tests.support import data
from tests.support.training import collect_embeddings, fit_factors


def test_lbfgs_reaches_loss_of_dense_solver(embedded):
    table = data.generate_ratings(12, 9, density=0.8, noise=0.2)[0]
    keywords = {"factors": 3, "user_reg": 1, "item_reg": 2, "epochs": 200}
    factors = fit_factors(embedded, table, 3, feedback="explicit", solver="lbfgs", **keywords)
    user_rows, item_rows, ratings = (column.to_numpy() for column in table.columns)
    scale = ratings.std()
    targets = (ratings - ratings.mean()) / scale

    def compute_objective(point):
        users, items = np.split(point.reshape(-1, 4), [12])
        predictions = users[:, :3] @ items[:, :3].T + users[:, 3:] + items[:, 3]
        penalty = np.square(users).sum() + 2 * np.square(items).sum()
        return np.square(predictions[user_rows, item_rows] - targets).sum() + penalty

    expected = minimize(compute_objective, np.random.default_rng(0).normal(0, 0.1, 21 * 4), method="BFGS").fun
    solution = [np.column_stack([part.matrix / scale**0.5, part.bias / scale]) for part in collect_embeddings(factors)]
    assert compute_objective(np.concatenate(solution)) == pytest.approx(expected, rel=1e-4)
    assert factors.losses[-1] * len(table) == pytest.approx(expected, rel=1e-4)


def test_lbfgs_rejects_large_model(embedded, monkeypatch):
    monkeypatch.setattr(lbfgs, "MAX_PARAMETERS", 1000)
    with pytest.raises(InputError, match=r"train\.solver=dsgd"):
        fit_factors(embedded, data.generate_ratings()[0], feedback="explicit", solver="lbfgs")
