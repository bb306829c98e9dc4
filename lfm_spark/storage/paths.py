"""The path interface and its local implementation. `engines/spark/hadoop.py` implements it for Hadoop."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import stat
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self


class Permissions(NamedTuple):
    """The POSIX mode and the owning group of a file or directory."""

    mode: int
    group: int | str


@dataclass(frozen=True)
class StoragePath(ABC):
    """A file or directory, which need not exist. On any file system, an operation that fails raises `OSError`."""

    uri: str  # fully qualified, and not percent-encoded

    is_local: ClassVar[bool]  # whether `str(self)` is a path that `open` takes

    def __truediv__(self, name: str) -> Self:
        return replace(self, uri=f"{self.uri.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return self.uri.removeprefix("file:")

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        """The parent directory, or this path if it is the file system's root."""
        root, path = re.findall(r"(?s)([^:]*:(?://[^/]*)?)(.*)", self.uri)[0]
        return replace(self, uri=root + (path.rpartition("/")[0] or "/"))

    @property
    def escaped_glob(self) -> str:
        """The URI with glob characters escaped, because Spark's readers treat every path as a glob."""
        return re.sub(r"([\\*?\[\]{}])", r"\\\1", self.uri)

    @property
    @abstractmethod
    def renames_atomically(self) -> bool:
        """False on an object store, where a rename is a copy and a delete."""

    def contains_path(self, other: StoragePath) -> bool:
        """Return whether `other` is this path or a descendant of it."""
        return f"{other.uri}/".startswith(f"{self.uri.rstrip('/')}/")

    def list_children(self) -> list[Self]:
        return [self / name for name in self.list_names()]

    def read_text(self) -> str:
        return self.read_bytes().decode(errors="replace")

    def write_text(self, text: str = "") -> None:
        self.write_bytes(text.encode())

    def is_link(self) -> bool:
        return False

    def resolve_links(self) -> Self:
        """Return the equivalent path without symbolic links."""
        return self

    def is_read_only(self) -> bool:
        """Return whether this process is known, without an attempt, to lack write access."""
        return False

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def is_directory(self) -> bool: ...

    @abstractmethod
    def list_names(self) -> list[str]:
        """Return the sorted names of the children, or an empty list if this is not a directory."""

    @abstractmethod
    def get_modified_time(self) -> float:
        """Return seconds since the epoch, on the file system's clock."""

    @abstractmethod
    def get_permissions(self) -> Permissions | None:
        """Return the permissions, or None if the file system has no modes."""

    @abstractmethod
    def set_mode(self, mode: int) -> None: ...

    @abstractmethod
    def set_group(self, group: int | str) -> None: ...

    @abstractmethod
    def read_bytes(self) -> bytes: ...

    @abstractmethod
    def write_bytes(self, content: bytes) -> None:
        """Create or replace a file, and create its parent directories."""

    @abstractmethod
    def make_directory(self) -> None:
        """Create this directory and its parents, unless they exist."""

    @abstractmethod
    def rename(self, target: StoragePath) -> None:
        """Move this path to `target`. A file replaces a file. For a directory, `target` must not exist."""

    @abstractmethod
    def delete(self) -> None:
        """Delete the file or the whole directory, if it exists. A symbolic link is not followed."""

    @abstractmethod
    def delete_if_empty(self) -> None:
        """Delete this directory if it has no children."""


@dataclass(frozen=True)
class LocalPath(StoragePath):
    """A path on this machine. New files and directories respect the umask."""

    is_local = True

    @property
    def renames_atomically(self) -> bool:
        return True

    def is_link(self) -> bool:
        return os.path.islink(str(self))

    def resolve_links(self) -> Self:
        return replace(self, uri=f"file:{os.path.realpath(str(self))}")

    def is_read_only(self) -> bool:
        as_effective_user = os.access in os.supports_effective_ids
        return self.exists() and not os.access(str(self), os.W_OK, effective_ids=as_effective_user)

    def exists(self) -> bool:
        return os.path.exists(str(self))

    def is_directory(self) -> bool:
        return os.path.isdir(str(self))

    def list_names(self) -> list[str]:
        try:
            return sorted(os.listdir(str(self)))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def get_modified_time(self) -> float:
        return os.path.getmtime(str(self))

    def get_permissions(self) -> Permissions:
        status = os.stat(str(self))
        return Permissions(stat.S_IMODE(status.st_mode), status.st_gid)

    def set_mode(self, mode: int) -> None:
        os.chmod(str(self), mode)

    def set_group(self, group: int | str) -> None:
        shutil.chown(str(self), group=group)

    def read_bytes(self) -> bytes:
        with open(str(self), "rb") as file:
            return file.read()

    def write_bytes(self, content: bytes) -> None:
        self.parent.make_directory()
        with open(str(self), "wb") as file:
            file.write(content)

    def make_directory(self) -> None:
        os.makedirs(str(self), exist_ok=True)

    def rename(self, target: StoragePath) -> None:
        os.replace(str(self), str(target))

    def delete(self) -> None:
        if self.is_directory() and not self.is_link():
            shutil.rmtree(str(self))
            return
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.remove(str(self))

    def delete_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(str(self))


def parse_local_path(text: str | os.PathLike[str]) -> StoragePath | None:
    """Parse a plain path or a `file:` URI. Return None if `text` names another file system."""
    path = os.fspath(text)
    if path.startswith("file:"):
        path = re.sub(r"^file:(//(localhost)?(?=/))?", "", path)
    elif re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", path):
        return None
    if ".." in path.split("/"):  # `..` after a symbolic link cannot be resolved lexically
        prefix, _, suffix = f"{path}/".rpartition("../")
        path = os.path.join(os.path.realpath(f"{prefix}.."), suffix) if f"/{prefix}".endswith("/") else path
    return LocalPath("file:" + re.sub("^/+", "/", os.path.abspath(path)))
