"""Translation of Spark's errors into the `LFMError` that names their cause."""

import contextlib
import re
from collections.abc import Iterator

from lfm_spark import errors
from lfm_spark.errors import LFMError


def diagnose_spark_error(error: Exception) -> LFMError | None:
    """Return the `LFMError` that a task raised, or one for a known input or cluster failure. None if unknown."""
    from lfm_spark.engines.spark import cluster
    from lfm_spark.engines.spark.reading import diagnose_input_error

    text = str(error)
    if match := re.search(r"lfm_spark\.errors\.(InputError|GateError|DivergedError|LFMError): (.*)", text):
        return getattr(errors, match[1])(match[2])
    if "No module named 'lfm_spark'" in text or "No module named 'numba'" in text:
        return LFMError("The executors' Python lacks lfm-spark. Ship a packed environment: see docs/deployment.md.")
    return errors.diagnose_storage_error(text) or cluster.diagnose_memory_error(text) or diagnose_input_error(error)


@contextlib.contextmanager
def translate_spark_errors() -> Iterator[None]:
    """Raise a known failure as an `LFMError`, as the embedded engine would."""
    try:
        yield
    except LFMError:
        raise
    except Exception as error:
        if diagnosis := diagnose_spark_error(error):
            raise diagnosis from error
        raise
