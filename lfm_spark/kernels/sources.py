"""The digest of this package's source files. It imports no Numba, so that the package can compute it on import."""

import hashlib
from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable


def _read_modules(directory: Traversable) -> Iterator[tuple[str, bytes]]:
    for child in sorted(directory.iterdir(), key=lambda child: child.name):
        if child.name.endswith((".py", ".pyc")) and child.is_file():
            yield child.name, child.read_bytes()
        elif child.name != "__pycache__" and child.is_dir():
            yield from _read_modules(child)


def hash_sources() -> str:
    """Hash the name and content of every module of this package, in a directory or in a zip archive."""
    digest = hashlib.sha256()
    for name, content in _read_modules(resources.files(__package__)):
        digest.update(f"{name}:{len(content)}:".encode() + content)
    return digest.hexdigest()


DIGEST_AT_IMPORT = hash_sources()
