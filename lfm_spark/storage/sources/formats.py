"""The registry of input formats, and the choice of one for a file.

To add a format:

1. Write a module with a function `open_<name>(path, options) -> DataFile`, as `jsonl.py` has. It returns the file's
   schema and its fragments, and raises `InputError` for a corrupt file. Each `Fragment.read` must be picklable, since
   it may run in another process.
2. Add an `InputFormat` to `INPUT_FORMATS`.

Both engines then read files with its extensions, with globs, partition directories and schema unification. The
setting `input.format`, which overrides the extension, accepts only the names that `config/schema.py` lists.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from lfm_spark.errors import InputError
from lfm_spark.storage.sources.csv_files import open_csv, open_csv_batch
from lfm_spark.storage.sources.decoding import get_extension
from lfm_spark.storage.sources.fragment import DataFile
from lfm_spark.storage.sources.jsonl import open_jsonl, open_jsonl_batch
from lfm_spark.storage.sources.options import ReadOptions
from lfm_spark.storage.sources.parquet import open_parquet

_WORKBOOK_EXTENSIONS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")


@dataclass(frozen=True)
class InputFormat:
    """A file format. `name` is its value of `input.format`, and `open_file` takes a local path.

    `open_batch` opens many small files faster than `open_file`, with the same results. It raises no `InputError`, and
    may omit any file, which `open_file` then opens or rejects.
    """

    name: str
    extensions: tuple[str, ...]
    open_file: Callable[[str, ReadOptions], DataFile]
    ambiguous_extensions: tuple[str, ...] = ()  # those of `extensions` that may also be a table name, as in db.data
    open_batch: Callable[[Sequence[str], ReadOptions], Iterable[DataFile]] | None = None


PARQUET = InputFormat("parquet", (".parquet", ".pq"), lambda path, _: open_parquet(path))
INPUT_FORMATS = {
    input_format.name: input_format
    for input_format in (
        PARQUET,
        InputFormat(
            "csv",
            (".csv", ".tsv", ".tab", ".psv", ".txt", ".dat", ".data"),
            open_csv,
            (".dat", ".data"),
            open_csv_batch,
        ),
        InputFormat("jsonl", (".jsonl", ".ndjson"), open_jsonl, open_batch=open_jsonl_batch),
    )
}


def has_file_extension(path: str) -> bool:
    """Return whether `path` has an unambiguous extension of a registered format, optionally with that of a codec."""
    extension = get_extension(path)
    return any(
        extension in input_format.extensions and extension not in input_format.ambiguous_extensions
        for input_format in INPUT_FORMATS.values()
    )


def get_input_format(path: str, options: ReadOptions) -> InputFormat:
    """Return the format that `options` names, else that of the file's extension, else Parquet.

    A Parquet extension overrides `options`, which may be inherited from a model that was trained on text files.
    """
    extension = get_extension(path)
    if extension in _WORKBOOK_EXTENSIONS:
        raise InputError(f"{path} is a spreadsheet workbook, which cannot be read. Save it as CSV in UTF-8.")
    if options.format and extension not in PARQUET.extensions:
        return INPUT_FORMATS[options.format]
    return next((candidate for candidate in INPUT_FORMATS.values() if extension in candidate.extensions), PARQUET)
