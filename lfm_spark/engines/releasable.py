"""The context manager protocol of objects that own cached collections."""

from abc import ABC, abstractmethod
from typing import Self


class Releasable(ABC):
    """An object whose `release` is called at the end of a `with` block."""

    @abstractmethod
    def release(self) -> None:
        """Free the object's cached data."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
