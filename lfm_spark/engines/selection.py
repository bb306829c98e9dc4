"""Selection and start-up of an engine."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, cast

from lfm_spark.engines.base import Engine
from lfm_spark.errors import SparkRequiredError

if TYPE_CHECKING:
    from lfm_spark.engines.spark.engine import SparkEngine


def require_spark(engine: Engine, operation: str) -> SparkEngine:
    """Return `engine` if it is Spark, or raise `SparkRequiredError`, whose message starts with `operation`."""
    if engine.name != "spark":
        raise SparkRequiredError(operation)
    return cast("SparkEngine", engine)


def start_spark(name: str, verbose: bool = False, catalog: bool = False) -> SparkEngine:
    """Return the Spark engine, on the active session if there is one. `catalog` enables the Hive catalog."""
    from lfm_spark.engines.spark import session
    from lfm_spark.engines.spark.engine import SparkEngine

    return SparkEngine(session.start_session(name, verbose, catalog))


def has_java() -> bool:
    """Return whether `java` is in JAVA_HOME or, if that is unset, on PATH."""
    java_home = os.environ.get("JAVA_HOME")
    return bool(shutil.which("java", path=str(Path(java_home, "bin")) if java_home else None))


def is_catalog_table(path: str) -> bool:
    """Return whether `path` has the form of a catalog name, such as `db.events`, and no such file exists."""
    from lfm_spark.storage.sources.listing import is_catalog_name

    return is_catalog_name(path) and not Path(path).exists()


def describe_remote_path(paths: Iterable[str]) -> str | None:
    """Describe the first of `paths` that only Spark can read, for an error message. None if there is none."""
    from lfm_spark.storage.paths import parse_local_path

    for path in paths:
        if is_catalog_table(path):
            return f"The catalog table {path}"
        if not parse_local_path(path):
            return f"The path {path}"
    return None
