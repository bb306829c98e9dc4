"""Standard errors and paired confidence intervals of the primary metric."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lfm_spark.evaluation.metrics import get_primary_metric
from lfm_spark.evaluation.scoring import MIN_USERS, MethodScore
from lfm_spark.models.validation_result import Metrics

Z_95 = 1.96


class StandardError(NamedTuple):
    value: float
    user_count: int  # the sample size


def compute_standard_error(
    scores: Sequence[MethodScore], other_scores: Sequence[MethodScore] = (), *, bessel_correction: bool = False
) -> StandardError:
    """Compute the standard error of the primary metric's mean over folds, given one score for each fold.

    With `other_scores`, it is that of the paired difference. A user who is in several folds is one sample.
    """
    by_fold = [score.influences for score in scores]
    if other_scores:
        by_fold = [a.zip_with(b.influences, operator.sub) for a, b in zip(by_fold, other_scores, strict=True)]
    influences = functools.reduce(lambda a, b: a.zip_with(b, operator.add), by_fold)
    user_count, variance = influences.map(lambda part: np.array([len(part.users), np.square(part.values).sum()])).sum()
    if bessel_correction:
        variance = variance * user_count / max(user_count - 1, 1)
    return StandardError(math.sqrt(variance) / len(scores), int(user_count))


def compute_confidence_interval(difference: float, standard_error: float | None) -> Metrics:
    """Return `difference`, with the `low` and `high` bounds of its 95% interval if `standard_error` is known."""
    if standard_error is None:
        return {"difference": difference}
    margin = Z_95 * standard_error
    return {"difference": difference, "low": difference - margin, "high": difference + margin}


def compute_paired_difference(scores: Sequence[MethodScore], other_scores: Sequence[MethodScore]) -> Metrics:
    """Compute the mean over folds of the primary metric of `scores` minus that of `other_scores`.

    The result has a paired 95% interval unless there are fewer than `MIN_USERS` users.
    """
    folds = zip(scores, other_scores, strict=True)
    total = sum(get_primary_metric(a.metrics)[1] - get_primary_metric(b.metrics)[1] for a, b in folds)
    error = compute_standard_error(scores, other_scores, bessel_correction=True)
    return compute_confidence_interval(total / len(scores), error.value if error.user_count >= MIN_USERS else None)
