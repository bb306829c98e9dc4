"""Registration of a published table in Spark's catalog.

The catalog table is external and points at the published directory. It therefore changes with each commit, and is
never temporarily empty, as it would be during an `INSERT OVERWRITE`.
"""

import re
from urllib.parse import unquote

from pyspark.sql import SparkSession
from pyspark.sql.types import ArrayType, DataType, StructType

from lfm_spark.engines.spark.engine import quote_identifier
from lfm_spark.engines.spark.hadoop import resolve_hadoop_path
from lfm_spark.errors import InputError
from lfm_spark.storage.paths import StoragePath


def _quote_name(name: str) -> str:
    return ".".join(map(quote_identifier, name.split(".")))


def _format_type(data_type: DataType) -> str:
    """Return the type in SQL. Unlike `simpleString`, this quotes the names of nested fields."""
    if isinstance(data_type, StructType):
        fields = ", ".join(f"{quote_identifier(field.name)}: {_format_type(field.dataType)}" for field in data_type)
        return f"struct<{fields}>"
    if isinstance(data_type, ArrayType):
        return f"array<{_format_type(data_type.elementType)}>"
    return data_type.simpleString()


def _format_location(directory: StoragePath) -> str:
    """Return the LOCATION clause. `$` is escaped, because Spark expands `${...}` even inside quotes."""
    escaped = re.sub(r"[\\'$]", lambda match: f"\\u{ord(match[0]):04x}", directory.uri)
    return f"LOCATION '{escaped}'"


def _describe_table(spark: SparkSession, name: str) -> dict[str, str]:
    return {row[0]: row[1] for row in spark.sql(f"DESCRIBE TABLE EXTENDED {_quote_name(name)}").collect()}


def check_table_name(spark: SparkSession, name: str, directory: StoragePath, table_format: str) -> None:
    """Raise `InputError` if `name` cannot be registered for `directory`, or belongs to another table."""
    path = re.sub(r"^[^:]*:(//[^/]*)?", "", directory.uri)
    if ":" in path and directory.escaped_glob != directory.uri:  # Hadoop's globber parses a name with a colon as a URI
        raise InputError(
            f"output.table cannot name {directory}: Spark cannot read a path that has both a colon and one of "
            "\\ * ? [ ] { }. Choose another output directory, or remove output.table."
        )
    database = name.rpartition(".")[0]
    if not spark.catalog.databaseExists(database):
        raise InputError(f"The database {database} of output.table does not exist. Create it first.")
    if spark.catalog.tableExists(name):
        properties = _describe_table(spark, name)
        location = properties.get("Location") or "none"
        candidates = (resolve_hadoop_path(spark, uri).resolve_links() for uri in (location, unquote(location)))
        has_same_location = directory.resolve_links() in candidates
        has_same_format = (properties.get("Provider") == "delta") == (table_format == "delta")
        if not (properties.get("Type") == "EXTERNAL" and has_same_location and has_same_format):
            raise InputError(
                f"The table {name} exists, and is not an external {table_format.title()} table at {directory}. "
                "Choose another output.table."
            )


def register_parquet_table(spark: SparkSession, name: str, directory: StoragePath, published_path: StoragePath) -> None:
    """Register a Parquet table. `published_path` is `directory`, or the partition just published."""
    schema = spark.read.parquet(published_path.escaped_glob).schema
    is_dated = published_path != directory
    if is_dated:
        schema = schema.add("run_date", "date")
    if spark.catalog.tableExists(name) and _format_type(spark.table(name).schema) != _format_type(schema):
        spark.sql(f"DROP TABLE {_quote_name(name)}")  # external: the files stay
    columns = ", ".join(f"{quote_identifier(field.name)} {_format_type(field.dataType)}" for field in schema)
    partitioning = "PARTITIONED BY (run_date)" if is_dated else ""
    location = _format_location(directory)
    spark.sql(f"CREATE TABLE IF NOT EXISTS {_quote_name(name)} ({columns}) USING parquet {partitioning} {location}")
    if is_dated:
        spark.sql(f"MSCK REPAIR TABLE {_quote_name(name)} SYNC PARTITIONS")
    spark.catalog.refreshTable(name)


def register_delta_table(spark: SparkSession, name: str, directory: StoragePath) -> None:
    """Register a Delta table. Its log has the columns and the partitions."""
    spark.sql(f"CREATE TABLE IF NOT EXISTS {_quote_name(name)} USING delta {_format_location(directory)}")
    spark.catalog.refreshTable(name)
