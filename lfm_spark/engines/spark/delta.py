"""Committing lists to a Delta table through Spark's connector."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from lfm_spark.engines.spark.engine import SparkEngine, quote_identifier
from lfm_spark.engines.spark.types import to_arrow_schema
from lfm_spark.storage.delta import DeltaCommit, create_schema_change_error
from lfm_spark.storage.paths import StoragePath


def has_delta_connector(spark: SparkSession) -> bool:
    """Return whether the session reads and writes Delta: it has the extension, or is Databricks' own."""
    extensions = spark.conf.get("spark.sql.extensions", None) or ""
    databricks_version = spark.conf.get("spark.databricks.clusterUsageTags.sparkVersion", None)
    return "DeltaSparkSessionExtension" in extensions or bool(databricks_version)


@dataclass(frozen=True)
class DeltaConnectorWriter:
    """A `DeltaWriter` that uses the session's connector."""

    spark: SparkSession

    def list_dates(self, table: StoragePath) -> list[date] | None:
        rows = self.spark.read.format("delta").load(table.uri)
        if "run_date" not in rows.columns:
            return None
        return sorted(row[0] for row in rows.select("run_date").distinct().collect())

    def list_files(self, table: StoragePath) -> dict[date | None, list[str]]:
        rows = self.spark.read.format("delta").load(table.uri)
        run_date = F.col("run_date") if "run_date" in rows.columns else F.lit(None)
        files: dict[date | None, list[str]] = {}
        for partition_date, name in rows.select(run_date, "_metadata.file_name").distinct().collect():
            files.setdefault(partition_date, []).append(name)
        return files

    def read_schema(self, table: StoragePath) -> pa.Schema:
        return to_arrow_schema(self.spark.read.format("delta").load(table.uri).schema)

    def commit_files(self, table: StoragePath, commit: DeltaCommit) -> None:
        rows = self.spark.read.parquet(*(file.escaped_glob for file in commit.files))
        options = {"userMetadata": commit.user_metadata, "partitionOverwriteMode": "static"}
        if commit.predicate:
            writer = rows.withColumn("run_date", F.lit(commit.run_date)).write.partitionBy("run_date")
            options["replaceWhere"] = commit.predicate
        else:
            writer = rows.write
            options["overwriteSchema"] = "true"
        try:
            writer.save(table.uri, format="delta", mode="overwrite", partitionBy=None, **options)
        except AnalysisException as error:
            if "schema mismatch" in str(error) or "Failed to merge" in str(error):
                raise create_schema_change_error(table) from None
            raise

    def delete_rows(self, table: StoragePath, predicate: str | None) -> None:
        self.spark.sql(f"DELETE FROM delta.{quote_identifier(table.uri)} WHERE {predicate or 'true'}")

    def delete_ids(self, table: StoragePath, field_path: Sequence[str], ids: pa.Array) -> None:
        engine = SparkEngine(self.spark)
        rows = pa.table({"id": ids})
        view = f"lfm_{uuid.uuid4().hex}"
        target = f"delta.{quote_identifier(table.uri)}"
        column = ".".join(map(quote_identifier, field_path))
        engine.to_dataframe(engine.parallelize([rows]), rows.schema).createTempView(view)
        try:
            self.spark.sql(f"MERGE INTO {target} t USING {view} s ON t.{column} = s.id WHEN MATCHED THEN DELETE")
        finally:
            self.spark.catalog.dropTempView(view)
        self.spark.sql(f"REORG TABLE {target} APPLY (PURGE)")  # a deletion vector leaves the rows in their file
