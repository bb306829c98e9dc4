"""`experiment.control_fraction`: the users who get the trending list, so that the monitor can measure a lift."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa

from lfm_spark.data.ids import hash_ids
from lfm_spark.kernels.hashing import mix_bits
from lfm_spark.rules.base import Rule, TableOpener

if TYPE_CHECKING:
    from lfm_spark.config.schema import Settings

_SALT = np.uint64(0x636F6E74726F6C)  # makes the group independent of the partitions and splits, which also hash ids


@dataclass(frozen=True)
class ControlGroupRule(Rule):
    """A user's group depends on the id and `fraction` alone. A larger fraction keeps every control user."""

    fraction: float

    @classmethod
    def from_settings(cls, settings: Settings, open_table: TableOpener) -> Self | None:
        fraction = settings.experiment.control_fraction
        return cls(fraction) if fraction else None

    def mark_control_users(self, users: pa.Array) -> np.ndarray:
        """Return a boolean mask of the keys `users`."""
        return np.asarray((mix_bits(hash_ids(users) ^ _SALT) >> np.uint64(11)) * 2.0**-53 < self.fraction)
