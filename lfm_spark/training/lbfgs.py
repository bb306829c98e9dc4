"""Full-batch L-BFGS for ratings: the engine sums the loss and the gradient, and SciPy steps on the driver.

The objective is `sum e^2 + user_reg |P|^2 + item_reg |Q|^2` on standardized ratings, with the biases included in the
norms. The driver holds about 30 copies of the model, hence the limit on its size.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lfm_spark.data.interactions import Interactions
from lfm_spark.datasets.history import Dataset
from lfm_spark.errors import InputError
from lfm_spark.kernels.optimizer_state import BIAS
from lfm_spark.models.embeddings import Embeddings
from lfm_spark.models.factors import Factors
from lfm_spark.models.grid import Grid
from lfm_spark.models.hyperparameters import Hyperparameters
from lfm_spark.training.dsgd import log_epoch

MAX_PARAMETERS = 10_000_000


@dataclass(frozen=True)
class _PartialObjective:
    """The summed squared error of consecutive user partitions, and its gradient."""

    loss: float
    user_gradient: np.ndarray  # (users of these partitions, factors + 1)
    item_gradient: np.ndarray  # (items, factors + 1)

    def __add__(self, other: _PartialObjective) -> _PartialObjective:
        user_gradient = np.concatenate([self.user_gradient, other.user_gradient])
        return _PartialObjective(self.loss + other.loss, user_gradient, self.item_gradient + other.item_gradient)


def fit_lbfgs(data: Dataset, hyperparameters: Hyperparameters) -> Factors:
    """Minimize the objective for at most `hyperparameters.epochs` iterations. The caller releases the result."""
    from scipy.optimize import minimize

    engine = data.engine
    summary = data.summary
    catalog = summary.catalog
    width = hyperparameters.factors + 1  # the bias is last
    parameter_count = (summary.user_count + len(catalog)) * width
    if parameter_count > MAX_PARAMETERS:
        raise InputError(
            f"train.solver=lbfgs keeps the model on the driver and is limited to {MAX_PARAMETERS:,} parameters; "
            f"this one has {parameter_count:,}. Use train.solver=dsgd, or lower model.factors."
        )
    # The parameter matrix has the rows of each user partition, then those of the items.
    parts = [
        *data.pairs.map(Embeddings.create_for_users).collect(),
        Embeddings.create_for_items(0, catalog.ids, catalog.popularity),
    ]
    parts = [part.initialize(hyperparameters) for part in parts]
    offsets = [0, *itertools.accumulate(len(part.ids) for part in parts)]
    item_offset = offsets[-2]
    item_ids = engine.broadcast(catalog.ids)
    is_user = np.arange(offsets[-1]) < item_offset
    regularization = np.where(is_user, hyperparameters.user_reg, hyperparameters.item_reg)[:, None]
    # Optimizing parameters / preconditioner equalizes the curvature of rare and frequent ids.
    preconditioner = 1 / np.sqrt(np.concatenate([part.counts for part in parts])[:, None] + regularization + 1)
    losses: list[float] = []

    def compute_objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = point.reshape(-1, width) * preconditioner

        def evaluate_partition(pairs: Interactions) -> _PartialObjective:
            from lfm_spark.kernels.pointwise import add_gradient

            assert pairs.values is not None
            user_parameters = parameters[offsets[pairs.partition] : offsets[pairs.partition + 1]]
            local_parameters = np.concatenate([user_parameters, parameters[item_offset:]])
            users = pairs.user_indices.astype(np.int64)
            items = pairs.find_item_indices(item_ids.value).astype(np.int64) + len(pairs.users)
            targets = (pairs.values.astype(np.float64) - hyperparameters.mean) / hyperparameters.scale
            local_gradient = np.zeros_like(local_parameters)
            loss = add_gradient(users, items, targets, local_parameters, local_gradient)
            return _PartialObjective(loss, *np.split(local_gradient, [len(pairs.users)]))

        total = data.pairs.map(evaluate_partition).sum()
        gradient = np.concatenate([total.user_gradient, total.item_gradient]) + 2 * regularization * parameters
        gradient[:, -1] *= hyperparameters.biased
        penalty = (regularization * parameters * parameters).sum()
        return float(total.loss + penalty), (gradient * preconditioner).ravel()

    def record_iteration(intermediate_result: Any) -> None:  # SciPy requires this parameter name
        losses.append(intermediate_result.fun / summary.pair_count)
        log_epoch(len(losses), hyperparameters.epochs, losses[-1], "L-BFGS")

    start = np.concatenate([np.column_stack([part.matrix, part.bias]) for part in parts]) / preconditioner
    options = {"maxiter": hyperparameters.epochs, "ftol": 1e-10}
    result = minimize(
        compute_objective, start.ravel(), jac=True, method="L-BFGS-B", callback=record_iteration, options=options
    )
    fitted = []
    for part, rows in zip(parts, np.split(result.x.reshape(-1, width) * preconditioner, offsets[1:-1]), strict=True):
        part.state[:, BIAS] = rows[:, -1]
        fitted.append(replace(part, matrix=rows[:, :-1].astype(np.float32)).to_scoring_units(hyperparameters))
    users = engine.parallelize(fitted[:-1]).cache("factors")
    return Factors(engine, data.ids, users, fitted[-1], hyperparameters, Grid(1, 1, data.partition_count), losses)
