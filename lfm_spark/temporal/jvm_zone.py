"""The default time zone of a JVM on this machine, in which Spark SQL reads a time that has no offset."""

import contextlib
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

from lfm_spark.temporal.zones import get_zone_names, load_zone

_OPTION_VARIABLES = (
    "PYSPARK_SUBMIT_ARGS",
    "SPARK_SUBMIT_OPTS",
    "JAVA_TOOL_OPTIONS",
    "JDK_JAVA_OPTIONS",
    "_JAVA_OPTIONS",
)
_DEBIAN_ZONE_PATH = Path("/etc/timezone")  # older JVMs prefer it to /etc/localtime, and the C library ignores it


def _read_optional_file(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def _is_zone_overridden() -> bool:
    """Return whether the options of Java or Spark may set `user.timezone` or `spark.sql.session.timeZone`."""
    options = [os.environ.get(name, "") for name in _OPTION_VARIABLES]
    conf_directory = Path(os.environ.get("SPARK_CONF_DIR") or Path(os.environ.get("SPARK_HOME", "/"), "conf"))
    options += [_read_optional_file(conf_directory / name) for name in ("spark-defaults.conf", "spark-env.sh")]
    return any("timezone" in text.lower() or "TZ=" in text for text in options)


def find_jvm_offset(local_time: datetime) -> timedelta | None:
    """Return the offset from UTC of the naive `local_time`, or None if only a JVM can determine it.

    At a clock change it is the earlier offset, as in Java.
    """
    if _is_zone_overridden():
        return None
    whole_seconds = local_time.replace(microsecond=0)
    offset = timedelta(seconds=whole_seconds.replace(tzinfo=UTC).timestamp() - whole_seconds.timestamp())
    name = os.environ.get("TZ", "").removeprefix(":") or _read_optional_file(_DEBIAN_ZONE_PATH)
    if name and (name not in get_zone_names() or load_zone(name).utcoffset(local_time) != offset):
        return None
    return offset
