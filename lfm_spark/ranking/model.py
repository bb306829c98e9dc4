"""A trained model in memory or on an engine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from lfm_spark.datasets.history import History
from lfm_spark.engines.releasable import Releasable
from lfm_spark.models.factors import Factors
from lfm_spark.models.metadata import ModelMetadata
from lfm_spark.retrieval.item_clusters import ClusterCache
from lfm_spark.retrieval.user_encoder import UserEncoder

if TYPE_CHECKING:
    from lfm_spark.features.blend import Blend


@dataclass(frozen=True)
class TrainedModel(Releasable):
    """`history` is the training history, if it is loaded. Exiting a `with` block releases only the factors."""

    factors: Factors
    metadata: ModelMetadata
    blend: Blend | None = None
    history: History | None = None
    # Only for a model whose lists are not published: its clusters depend on the first request.
    cluster_cache: ClusterCache | None = None

    @property
    def newest_timestamp(self) -> int | None:
        """The time of the newest row that the model was trained on or advanced by, in microseconds since 1970."""
        trained = self.metadata.newest_timestamp
        activity = self.blend.statistics.activity if self.blend else None
        return max(trained, activity.newest_timestamp) if trained is not None and activity else trained

    def create_user_encoder(self) -> UserEncoder:
        factors = self.factors
        return UserEncoder(
            factors.items, factors.hyperparameters, self.metadata.window_start, self.metadata.newest_timestamp
        )

    def release(self) -> None:
        self.factors.users.release()
