"""Training settings with every default resolved, as plain values that tasks and stored models carry."""

from __future__ import annotations

from typing import NamedTuple


class Hyperparameters(NamedTuple):
    """The field names are stored, under `recipe` in `model.json`. Most are those of the settings."""

    explicit: bool  # whether the feedback is ratings
    loss: str
    solver: str
    factors: int  # the embedding dimension
    biased: bool  # whether users and items have learned biases
    epochs: int
    learning_rate: float
    adaptive: bool  # AdaGrad with a linearly decreasing learning rate, instead of plain SGD
    decay: float  # multiplies the learning rate of plain SGD after each epoch
    user_reg: float  # the L2 coefficient for each sample; with L-BFGS, for each vector
    item_reg: float
    shrinkage: float  # an additional L2 coefficient for each vector
    temperature: float  # of the softmax
    batch: int  # the number of chunks that share their negatives
    method: str  # of negative sampling
    ratio: float  # negatives for each positive, with a pointwise loss
    exponent: float  # negatives are drawn in proportion to popularity ** exponent
    per_batch: int  # negatives drawn for each batch
    redraw_every: int  # epochs between the draws of the `join` method; 0 draws once
    seed: int
    mean: float = 0.0  # added to every score; ratings are trained as (rating - mean) / scale
    scale: float = 1.0
    chunk: int = 16  # the maximum number of one user's positives in a chunk, which is one row of a batch

    def get_learning_rate(self, epoch: int) -> float:
        """Return the learning rate of the zero-based `epoch`."""
        return self.learning_rate * (1 - epoch / self.epochs if self.adaptive else self.decay**epoch)
