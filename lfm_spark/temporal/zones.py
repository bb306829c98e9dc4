"""Time zones from the `tzdata` package alone, so that the driver and every executor apply the same rules.

`ZoneInfo(name)` and Arrow prefer the host's database, which may be outdated, and Arrow applies no rules after 2037.
"""

from bisect import bisect_left
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache
from importlib import resources
from itertools import pairwise
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

_SECONDS_PER_DAY = 86_400
_MICROS_PER_SECOND = 10**6
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DAY_RANGE = (-719_000, 2_932_000)  # days since 1970, within the years that `datetime` supports


@cache
def get_zone_names() -> frozenset[str]:
    """Return the IANA names that `load_zone` accepts."""
    return frozenset((resources.files("tzdata") / "zones").read_text(encoding="utf-8").split())


@cache
def load_zone(name: str) -> tzinfo:
    """Load the zone `name`, which must be one of `get_zone_names()`. The result cannot be pickled."""
    if name == "UTC":
        return UTC
    with (resources.files("tzdata") / "zoneinfo" / name).open("rb") as file:
        return ZoneInfo.from_file(file, name)


def convert_local_to_utc(micros: np.ndarray, zone_name: str) -> np.ndarray:
    """Convert local times in `zone_name` to UTC, both as microseconds since 1970.

    A repeated local time gives its first occurrence, and a skipped one gives the time of the transition.
    """
    if not len(micros):
        return micros
    days = np.clip(micros // (_SECONDS_PER_DAY * _MICROS_PER_SECOND), *_DAY_RANGE)
    starts, offsets = _find_offsets(pa.array(days).unique().to_numpy(), load_zone(zone_name))
    index = np.searchsorted(starts[1:] + offsets[:-1], micros, "right")
    return np.asarray(np.maximum(micros - offsets[index], starts[index]))


def _find_offsets(days: np.ndarray, zone: tzinfo) -> tuple[np.ndarray, np.ndarray]:
    """Return the start times and the UTC offsets, in microseconds, of the intervals that cover the local `days`."""

    def get_offset(second: int) -> int:
        offset = (_EPOCH + timedelta(seconds=second)).astimezone(zone).utcoffset()
        assert offset is not None
        return int(offset.total_seconds())

    def find_transition(start: int, end: int, offset: int) -> int:
        return start + bisect_left(range(start, end), True, key=lambda second: get_offset(second) != offset)

    midnights = np.unique(days[:, None] + np.arange(-1, 3)) * _SECONDS_PER_DAY
    samples = [(second, get_offset(second)) for second in midnights.tolist()]
    starts = [np.iinfo(np.int64).min]
    offsets = [samples[0][1]]
    for (start, offset), (end, next_offset) in pairwise(samples):
        if next_offset != offset:
            starts.append(find_transition(start, end, offset) * _MICROS_PER_SECOND)
            offsets.append(next_offset)
    return np.array(starts), np.array(offsets) * _MICROS_PER_SECOND
