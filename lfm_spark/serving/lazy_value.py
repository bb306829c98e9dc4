"""A value that is computed on first use, so that loading a model does not pay for requests that never come."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class LazyValue(Generic[T]):
    """Calls `compute` once, however many threads ask. If it raises, the next call tries again."""

    def __init__(self, compute: Callable[[], T]) -> None:
        self._compute = compute
        self._lock = threading.Lock()
        self._value: T | None = None

    @property
    def is_computed(self) -> bool:
        return self._value is not None

    def get_value(self) -> T:
        with self._lock:
            if self._value is None:
                self._value = self._compute()
            return self._value
