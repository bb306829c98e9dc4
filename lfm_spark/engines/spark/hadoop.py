"""Paths on Hadoop's file systems, accessed through Spark's JVM."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from py4j.protocol import Py4JError, Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from lfm_spark.engines.spark import jvm
from lfm_spark.errors import InputError
from lfm_spark.storage.paths import Permissions, StoragePath, parse_local_path

_HIERARCHICAL_SCHEMES = ("file", "hdfs", "viewfs", "webhdfs", "swebhdfs")  # with modes and atomic renames
_ERROR_NUMBERS = {
    "FileNotFoundException": errno.ENOENT,
    "AccessControlException": errno.EACCES,
    "AccessDeniedException": errno.EACCES,
}


def _get_reason(error: Exception) -> str:
    message = error.java_exception.toString() if isinstance(error, Py4JJavaError) else str(error)
    return (message.strip() or repr(error)).splitlines()[0].rstrip(".")


@dataclass(frozen=True)
class HadoopPath(StoragePath):
    """A path on the Hadoop `FileSystem` `fs`. Only the driver can use it."""

    spark: SparkSession = field(compare=False, repr=False)
    fs: jvm.JavaObject = field(compare=False, repr=False)

    is_local = False

    @property
    def java_path(self) -> jvm.JavaObject:
        return jvm.get_java_class(self.spark, "org.apache.hadoop.fs.Path")(self.uri)

    @property
    def renames_atomically(self) -> bool:
        return self.uri.partition(":")[0] in _HIERARCHICAL_SCHEMES

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raise Java's exceptions as the errors that the local disk would raise."""
        try:
            yield
        except (Py4JError, PySparkException) as error:
            reason = _get_reason(error)
            class_name = reason.partition(":")[0].rpartition(".")[2]
            raise OSError(_ERROR_NUMBERS.get(class_name, errno.EIO), reason, str(self)) from error

    def exists(self) -> bool:
        with self._translate_errors():
            return bool(self.fs.exists(self.java_path))

    def is_directory(self) -> bool:
        with self._translate_errors():
            return bool(self.fs.isDirectory(self.java_path))

    def list_names(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError), self._translate_errors():
            paths = [status.getPath() for status in self.fs.listStatus(self.java_path)]
            if len(paths) != 1 or paths[0].depth() > self.java_path.depth():  # a file lists itself
                return sorted(path.getName() for path in paths)
        return []

    def get_modified_time(self) -> float:
        with self._translate_errors():
            return float(self.fs.getFileStatus(self.java_path).getModificationTime()) / 1000

    def get_permissions(self) -> Permissions | None:
        if not self.renames_atomically:
            return None
        with self._translate_errors():
            status = self.fs.getFileStatus(self.java_path)
            return Permissions(status.getPermission().toShort(), status.getGroup())

    def set_mode(self, mode: int) -> None:
        with self._translate_errors():
            permission = jvm.get_java_class(self.spark, "org.apache.hadoop.fs.permission.FsPermission")(f"{mode:03o}")
            self.fs.setPermission(self.java_path, permission)

    def set_group(self, group: int | str) -> None:
        with self._translate_errors():
            self.fs.setOwner(self.java_path, None, str(group))

    def read_bytes(self) -> bytes:
        with self._translate_errors(), contextlib.closing(self.fs.open(self.java_path)) as stream:
            content = jvm.get_java_class(self.spark, "org.apache.commons.io.IOUtils").toByteArray(stream)
        return bytes(content)

    def write_bytes(self, content: bytes) -> None:
        with self._translate_errors(), contextlib.closing(self.fs.create(self.java_path, True)) as stream:
            stream.write(bytearray(content))

    def make_directory(self) -> None:
        with self._translate_errors():
            created = self.fs.mkdirs(self.java_path)
        if not created:
            raise OSError(errno.EIO, "Could not create the directory", str(self))

    def rename(self, target: StoragePath) -> None:
        # Asked to rename onto a file, HDFS and GCS return false, and S3A throws.
        if target.exists() and not target.is_directory() and self.exists():
            target.delete()
        with self._translate_errors():
            renamed = self.fs.rename(self.java_path, replace(self, uri=target.uri).java_path)
        if not renamed:
            raise OSError(errno.EIO, f"Could not rename it to {target}", str(self))

    def delete(self) -> None:
        with self._translate_errors():
            deleted = self.fs.delete(self.java_path, True)
        if not deleted and self.exists():  # Hadoop also returns false for a path that does not exist
            raise OSError(errno.EIO, "Could not delete it", str(self))

    def delete_if_empty(self) -> None:
        with contextlib.suppress(OSError), self._translate_errors():
            if self.is_directory():
                self.fs.delete(self.java_path, False)


def resolve_hadoop_path(spark: SparkSession, text: str | os.PathLike[str]) -> StoragePath:
    """Resolve a path as Spark would. One on the local disk becomes a `LocalPath`, because Hadoop ignores the umask."""
    text = os.fspath(text)
    conf = jvm.get_hadoop_conf(spark)
    local_path = parse_local_path(text)
    if local_path and (text.startswith("file:") or conf.get("fs.defaultFS", "file:").startswith("file:")):
        return local_path
    try:
        path = jvm.get_java_class(spark, "org.apache.hadoop.fs.Path")(text)
        fs = path.getFileSystem(conf)
        return HadoopPath(fs.makeQualified(path).toString(), spark, fs)
    except (Py4JError, PySparkException) as error:
        raise InputError(
            f"Cannot open {text!r}: {_get_reason(error)}. Check the path, and its connector's jars."
        ) from None
