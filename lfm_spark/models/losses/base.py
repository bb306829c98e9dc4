"""The interface of a training loss: defaults, initialization, SGD step, fold-in and replica merge.

Implementations import their kernels inside the methods that run them, so that reading a model does not load Numba.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from lfm_spark.data.summary import DatasetSummary
from lfm_spark.models.hyperparameters import Hyperparameters

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings

DEFAULT_EPOCHS = 20


class LossDefaults(NamedTuple):
    """The hyperparameters that apply where no setting is given."""

    adaptive_learning_rate: float
    plain_learning_rate: float
    regularization: float = 0.0
    shrinkage: float = 0.0
    exponent: float = 1.0
    epochs: int = DEFAULT_EPOCHS  # of a cold start
    mean: float = 0.0
    scale: float = 1.0


class SearchRange(NamedTuple):
    """The values of one setting that `lfm tune` tries, on a log scale."""

    start: float
    low: float
    high: float

    @staticmethod
    def from_factor(start: float, factor: float) -> SearchRange:
        """Return the range from `start / factor` to `start * factor`, capped at 1000. A `start` of 0 becomes 0.001."""
        start = start or 0.001
        return SearchRange(start, start / factor, min(start * factor, 1000))

    @staticmethod
    def from_bounds(start: float, low: float, high: float) -> SearchRange:
        """Return the range from `low` to `high`, widened to include `start`."""
        return SearchRange(start, min(low, start), max(high, start))


class Parameters(NamedTuple):
    """The trainable arrays of some users or items. A step updates them in place."""

    matrix: np.ndarray  # float32 (ids, factors)
    state: np.ndarray  # float32 (ids, 4), with the columns of `kernels.optimizer_state`


class LabeledSamples(NamedTuple):
    """Ratings, or positives with negatives that are already drawn. Each array has one entry for each sample."""

    users: np.ndarray  # uint32 rows of the user parameters
    items: np.ndarray  # uint32 rows of the item parameters
    targets: np.ndarray | None  # float32
    weights: np.ndarray | None  # float32


class Positives(NamedTuple):
    """Interactions in CSR layout: user u has the ascending item rows `items[indptr[u]:indptr[u + 1]]`."""

    indptr: np.ndarray
    items: np.ndarray
    weights: np.ndarray | None  # float32, one for each entry of `items`


class NegativeSampler(NamedTuple):
    """The distribution and seeds of the negatives for one user partition in one tile and epoch."""

    alias_table: tuple[np.ndarray, np.ndarray]  # over the tile's item rows
    weight_fraction: float  # the tile's fraction of the whole catalog's sampling weight
    seed: np.uint64  # of the tile and epoch
    partition: int
    user_hashes: np.ndarray  # uint64 (users,)
    history_lengths: np.ndarray  # (users,) positives in all tiles


class StepResult(NamedTuple):
    """The summed loss of some samples, before the update."""

    total_loss: float
    sample_count: int


class FixedItems(NamedTuple):
    """The item side of a fold-in, in scoring units."""

    matrix: np.ndarray  # float32 (items, factors), read-only
    learned_bias: np.ndarray  # (items,)
    sampling_weights: np.ndarray  # (items,); an item with 0 is never a negative


# From histories, whose weights are never None, and their ratings if any, to factors (users, factors) and biases.
FoldInFunction = Callable[[Positives, np.ndarray | None], tuple[np.ndarray, np.ndarray | float]]


@dataclass(frozen=True)
class Loss(ABC):
    """Everything that training, fold-in, scoring and explanation need to know about one loss."""

    hyperparameters: Hyperparameters

    name: ClassVar[str]  # the value of `train.loss`
    supports_bias: ClassVar[bool] = True
    has_unit_factors: ClassVar[bool] = False  # whether every factor vector is kept at length 1
    shares_negatives: ClassVar[bool] = False  # whether a user's cost in a tile is independent of its positives there
    max_replicas: ClassVar[float] = math.inf  # of a default grid
    divergence_threshold: ClassVar[float] = math.inf  # a larger mean loss for each sample aborts training

    @classmethod
    @abstractmethod
    def get_defaults(cls, settings: Settings, summary: DatasetSummary, biased: bool, ratio: float) -> LossDefaults:
        """Return the defaults for a data set. `ratio` is the number of negatives for each positive."""

    @abstractmethod
    def get_search_space(self) -> dict[str, SearchRange]:
        """Return the settings of this loss that `lfm tune` varies, by dotted key."""

    @abstractmethod
    def initialize_factors(self, uniform: np.ndarray) -> np.ndarray:
        """Return initial factors from float32 (ids, factors) draws in [0, 1), which may be overwritten."""

    @abstractmethod
    def step(
        self, positives: Positives, sampler: NegativeSampler, users: Parameters, items: Parameters, epoch: int
    ) -> StepResult:
        """Draw negatives, and make one SGD pass over them and `positives`."""

    def step_on_samples(self, samples: LabeledSamples, users: Parameters, items: Parameters, epoch: int) -> StepResult:
        """Make one SGD pass over ratings, or over the samples of `negatives.method=join`."""
        raise NotImplementedError(f"The {self.name} loss draws its own negatives.")

    @abstractmethod
    def create_fold_in(self, items: FixedItems) -> FoldInFunction:
        """Return a thread-safe function that fits users to `items`. A user's result must not depend on other users."""

    def get_merge_limit(self, replica_count: int) -> float:
        """Return the largest fraction of the replicas' summed updates that a merge applies."""
        return 1.0

    @property
    def popularity_correction(self) -> float:
        """The multiple of ln(popularity) that scores gain, to undo the bias of popularity-weighted negatives."""
        return 0.0

    @property
    @abstractmethod
    def logit_scale(self) -> float:
        """The score difference that makes an item about e times as likely to be chosen."""

    @abstractmethod
    def compute_influence(self, scores: np.ndarray, ratings: np.ndarray | None, weights: np.ndarray) -> np.ndarray:
        """Return each training pair's influence on its user's factors, for explanations. All shapes are (pairs,)."""
