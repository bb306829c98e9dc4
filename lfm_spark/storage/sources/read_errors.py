"""Errors for files that cannot be read, which the formats and the listing share."""

from lfm_spark.errors import InputError


def create_unreadable_path_error(path: str, error: OSError) -> InputError:
    reason = (error.strerror or str(error)).splitlines()[0]
    return InputError(f"Cannot read {path}: {reason}. Check its permissions, and that nothing is rewriting it.")


def create_invalid_parquet_error(path: str) -> InputError:
    return InputError(
        f"{path} is truncated, or is not a Parquet file. Write it again, or move it out of the input. "
        "If it is text, end its name in .csv or .jsonl, or use --set input.format=csv or input.format=jsonl."
    )
