"""Decompression and decoding of text files."""

from __future__ import annotations

import codecs
import contextlib
import io
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from typing import TextIO

import pyarrow as pa

from lfm_spark.errors import InputError
from lfm_spark.storage.sources.read_errors import create_unreadable_path_error

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
_CHUNK_SIZE = 1 << 22
_WHITESPACE_LINE = re.compile(r"\n[ \t]+(?=\n|\Z)")


def get_compression(path: str) -> str | None:
    """Return the codec that the file name ends with, by the name that Arrow and DuckDB give it."""
    return _COMPRESSIONS.get(os.path.splitext(path)[1].lower())


def get_extension(path: str) -> str:
    """Return the extension in lower case, ignoring that of a codec."""
    return os.path.splitext(os.path.splitext(path)[0] if get_compression(path) else path)[1].lower()


def is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")


def create_encoding_error(path: str, encoding: str) -> InputError:
    return InputError(
        f"{path} is not text in the encoding {encoding}. Save it as UTF-8 text, or name its encoding, "
        "for example with --set input.encoding=cp1252 or --set input.encoding=utf-16."
    )


@contextlib.contextmanager
def _open_decompressed(path: str) -> Iterator[pa.NativeFile]:
    try:
        with pa.input_stream(pa.OSFile(path), compression=get_compression(path)) as stream:
            yield stream
    except OSError as error:
        raise create_unreadable_path_error(path, error) from None


def check_compressed_stream(path: str) -> None:
    """Reject a truncated compressed file, which DuckDB may read up to the truncation without an error."""
    if get_compression(path):
        with _open_decompressed(path) as stream:
            while stream.read_buffer(_CHUNK_SIZE).size:
                pass


@contextlib.contextmanager
def open_decoded(path: str, encoding: str) -> Iterator[TextIO]:
    """Open a file as text without a byte order mark, in which every line ends with a line feed."""
    try:
        with _open_decompressed(path) as stream:
            yield io.TextIOWrapper(stream, "utf-8-sig" if is_utf8(encoding) else encoding)
    except UnicodeError:
        raise create_encoding_error(path, encoding) from None


def _is_small_and_normalized(path: str, encoding: str) -> bool:
    if get_compression(path) or not is_utf8(encoding):
        return False
    with _open_decompressed(path) as stream:
        content = stream.read(_CHUNK_SIZE)
    with contextlib.suppress(UnicodeError):
        text = content.decode()
        is_normalized = not (text.startswith("\ufeff") or "\r" in text or _WHITESPACE_LINE.search("\n" + text))
        return is_normalized and len(content) < _CHUNK_SIZE
    return False


@contextlib.contextmanager
def open_normalized(paths: Sequence[str], encoding: str, title_line_count: int = 0) -> Iterator[list[str]]:
    """Yield the paths of uncompressed files in UTF-8 with line feeds: temporary copies, where they are needed.

    The title lines and lines of whitespace are empty in a copy, so that line numbers stay the same.
    """
    with tempfile.TemporaryDirectory(prefix="lfm-") as directory:
        normalized_paths = list(paths)
        for index, path in enumerate(paths):
            if title_line_count or not _is_small_and_normalized(path, encoding):
                normalized_paths[index] = os.path.join(directory, str(index))
                _write_normalized_copy(path, normalized_paths[index], encoding, title_line_count)
        yield normalized_paths


def _write_normalized_copy(path: str, copy_path: str, encoding: str, title_line_count: int) -> None:
    with open(copy_path, "w", encoding="utf-8", newline="") as copy, open_decoded(path, encoding) as text:
        for _ in range(title_line_count):
            text.readline()
            copy.write("\n")
        while chunk := text.read(_CHUNK_SIZE) + text.readline():
            copy.write(_WHITESPACE_LINE.sub("\n", "\n" + chunk)[1:])
