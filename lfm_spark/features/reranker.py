"""The learned ranker of the second stage, and the choice between it, the first stage and the baselines."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lfm_spark.features.item_timing import HorizonTrendFeature
from lfm_spark.features.repeats import RepeatFeature, RepeatTimingFeature
from lfm_spark.features.trend import TrendFeature

FIRST_STAGE = "first_stage"
RERANKER = "reranker"
_METHOD_DESCRIPTIONS = {
    FIRST_STAGE: "the first stage",
    RERANKER: "the second stage",
    "trending": "decayed trending",
    "frequency": "decayed frequency",
}

_TRENDING_COLUMNS = (*HorizonTrendFeature.weight_names, *TrendFeature.weight_names)
_FREQUENCY_COLUMNS = (*RepeatTimingFeature.decayed_count_names, *RepeatFeature.decayed_count_names)
# The feature weights of each baseline. Trending items follow a user's own, whose counts may have decayed to near 0.
BASELINE_WEIGHTS = {f"trending:{name}": {name: 1.0} for name in _TRENDING_COLUMNS} | {
    f"frequency:{name}": {name: 10.0, "had": 10.0, "trend_medium": 0.01} for name in _FREQUENCY_COLUMNS
}


class Network(NamedTuple):
    """`linear . x + output . relu(hidden @ x + biases)`, for the feature values x. All arrays are float32."""

    linear: np.ndarray  # (columns,)
    hidden: np.ndarray  # (units, columns)
    biases: np.ndarray  # (units,)
    output: np.ndarray  # (units,)

    def compute_scores(self, values: np.ndarray) -> np.ndarray:
        """Return the (pairs,) scores of the (columns, pairs) `values`."""
        from lfm_spark.kernels.network import evaluate_network

        weights = np.vstack([self.hidden, self.linear])
        return evaluate_network(np.ascontiguousarray(values), weights, self.biases, self.output)


@dataclass(frozen=True)
class SecondStage:
    """What was fitted and measured for one kind of list: with repeats, or without."""

    columns: Sequence[str]  # the weight names of the networks' inputs
    networks: Sequence[Network]  # network k was not trained on the users of fold k
    ndcg_by_method: Mapping[str, float]  # of `FIRST_STAGE`, `RERANKER` and each baseline, on held-out users
    user_count: int  # that those figures rest on

    @property
    def method(self) -> str:
        """The method that ranks the lists. A tie goes to the first stage."""
        return max(self.ndcg_by_method, key=lambda method: (self.ndcg_by_method[method], method == FIRST_STAGE))

    def describe_choice(self) -> str:
        """Return the method in use and the NDCG that it was chosen by, for the log and the report."""
        method = self.method
        subject = _METHOD_DESCRIPTIONS[method.partition(":")[0]]
        other = RERANKER if method == FIRST_STAGE else FIRST_STAGE
        return (
            f"The lists are ranked by {subject}: NDCG {self.ndcg_by_method[method]:.4f} on {self.user_count:,} "
            f"held-out users, against {self.ndcg_by_method[other]:.4f} for {_METHOD_DESCRIPTIONS[other]}"
        )

    @cached_property
    def mean_network(self) -> Network:
        """The network whose score is the mean of the folds' scores."""
        linear, hidden, biases, output = zip(*self.networks, strict=True)
        mean_output = np.concatenate(output) / np.float32(len(output))
        return Network(np.mean(linear, axis=0), np.vstack(hidden), np.concatenate(biases), mean_output)

    def to_metadata(self) -> dict[str, Any]:
        """Return the fields for JSON. Each float32 is written with the fewest digits that identify it."""
        networks = [
            {name: array.astype(str).astype(float).tolist() for name, array in network._asdict().items()}
            for network in self.networks
        ]
        figures = {"method": self.method, "ndcg": dict(self.ndcg_by_method), "users": self.user_count}
        return figures | {"columns": list(self.columns), "networks": networks}

    @staticmethod
    def from_metadata(metadata: Mapping[str, Any]) -> SecondStage:
        networks = [
            Network(*(np.array(network[name], np.float32) for name in Network._fields))
            for network in metadata["networks"]
        ]
        return SecondStage(metadata["columns"], networks, metadata["ndcg"], metadata["users"])
