"""The SparkSession of a command."""

import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterator

from pyspark.sql import SparkSession

from lfm_spark.engines.resources import GIB, get_machine_cores, get_machine_memory
from lfm_spark.engines.spark import jvm
from lfm_spark.errors import LFMError

# Used unless the caller has set them.
_DEFAULT_SETTINGS = {
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.legacy.parquet.nanosAsLong": "true",
    "spark.python.sql.dataFrameDebugging.enabled": "false",
    # Place a training task where its interactions are cached, not where its items come from.
    "spark.shuffle.reduceLocality.enabled": "false",
}


def get_local_settings() -> dict[str, str]:
    """Return the settings of a local session. Half of the memory is left for the Python workers."""
    return {
        "spark.master": f"local[{get_machine_cores()}]",
        "spark.driver.memory": f"{max(get_machine_memory() * 2 // 5, GIB) >> 20}m",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraJavaOptions": "-XX:+UseParallelGC",
        "spark.ui.enabled": "false",
        "spark.python.daemon.module": "lfm_spark.engines.spark.daemon",
        "spark.shuffle.compress": "false",
        "spark.sql.shuffle.partitions": str(2 * get_machine_cores()),
        "spark.python.unix.domain.socket.enabled": str(os.name == "posix").lower(),
        "spark.python.unix.domain.socket.dir": "/tmp",  # a socket's path must be short
    }


@contextlib.contextmanager
def _capture_startup_output() -> Iterator[None]:
    """Redirect standard error to a temporary file that the JVM inherits. Show it only if start-up fails."""
    with tempfile.TemporaryFile() as captured:
        original_stderr = os.dup(2)
        os.dup2(captured.fileno(), 2)
        try:
            yield
        except Exception as error:
            captured.seek(0)
            output = captured.read().decode(errors="replace").strip()[-1500:] or str(error)
            raise LFMError(
                f"Spark did not start. It needs Java 17 or later, on PATH or in JAVA_HOME.\n{output}"
            ) from None
        finally:
            os.dup2(original_stderr, 2)
            os.close(original_stderr)


def start_session(name: str, verbose: bool = False, catalog: bool = False) -> SparkSession:
    """Return the active session, or else start the one that `spark-submit` describes, or else a local one."""
    if active_session := SparkSession.getActiveSession():
        return active_session
    settings = _DEFAULT_SETTINGS | {"spark.app.name": name}
    if catalog:
        settings["spark.sql.catalogImplementation"] = "hive"
    if not verbose:
        settings["spark.log.level"] = "FATAL"
        for logger in ("DataFrameQueryContextLogger", "SQLQueryContextLogger"):
            logging.getLogger(logger).disabled = True
    is_submitted = "PYSPARK_GATEWAY_PORT" in os.environ
    if not is_submitted:
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    with contextlib.nullcontext() if is_submitted or verbose else _capture_startup_output():
        if is_submitted or "PYSPARK_SUBMIT_ARGS" in os.environ:
            submitted_conf = jvm.get_submitted_conf()
            settings = {key: value for key, value in settings.items() if not submitted_conf.contains(key)}
        else:
            settings |= get_local_settings()
        return SparkSession.builder.config(map=dict(settings)).getOrCreate()
