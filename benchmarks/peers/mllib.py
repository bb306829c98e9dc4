"""Spark MLlib's ALS on native OpenBLAS (`apt-get install libopenblas0-pthread`).

Set OPENBLAS_NUM_THREADS=1 before the JVM starts: Spark already runs one task per core.
"""

import time
from pathlib import Path
from typing import Any, NamedTuple

from pyspark.ml.recommendation import ALS, ALSModel
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from benchmarks.factor_metrics import FactorMatrices, IndexedSplit, align_rows, to_matrix
from benchmarks.peers import FACTOR_COUNT


class TimedModel(NamedTuple):
    """The time from Parquet to computed factors, and the model."""

    seconds: float
    model: ALSModel


def require_native_blas(spark: SparkSession) -> None:
    """Raise unless the driver's JVM has native BLAS and LAPACK, limited to one thread."""
    jvm: Any = spark._jvm
    blas = getattr(getattr(jvm.org.apache.spark.ml.linalg, "BLAS$"), "MODULE$").nativeBLAS()
    lapack = jvm.dev.ludovic.netlib.lapack.LAPACK.getInstance()
    class_names = [library.getClass().getSimpleName() for library in (blas, lapack)]
    if class_names != ["JNIBLAS", "JNILAPACK"]:
        raise RuntimeError(f"Spark loaded {' and '.join(class_names)}: install libopenblas0-pthread")
    if jvm.System.getenv("OPENBLAS_NUM_THREADS") != "1":
        raise RuntimeError("set OPENBLAS_NUM_THREADS=1 before Spark starts")


def fit_model(
    spark: SparkSession,
    train_path: Path,
    regularization: float,
    blocks: int,
    alpha: float | None = None,
    iterations: int = 10,
    seed: int = 0,
) -> TimedModel:
    """Fit Parquet with integer ids: its ratings or, given `alpha`, every row as one implicit positive."""
    require_native_blas(spark)
    als = ALS(
        rank=FACTOR_COUNT,
        maxIter=iterations,
        regParam=regularization,
        numUserBlocks=blocks,
        numItemBlocks=blocks,
        implicitPrefs=alpha is not None,
        alpha=1.0 if alpha is None else alpha,
        userCol="user_id",
        itemCol="item_id",
        seed=seed,
    )
    rating = F.col("rating") if alpha is None else F.lit(1.0)
    start_time = time.perf_counter()
    model = als.fit(spark.read.parquet(str(train_path)).select("user_id", "item_id", rating.alias("rating")))
    return TimedModel(time.perf_counter() - start_time, model)  # ALS.fit has computed and cached both factor tables


def collect_factors(model: ALSModel, data: IndexedSplit) -> FactorMatrices:
    """Collect the user and item factors in the index order of `data`."""
    users = model.userFactors.toArrow()
    items = model.itemFactors.toArrow()
    return FactorMatrices(
        align_rows(to_matrix(users["features"]), users["id"], data.user_ids),
        align_rows(to_matrix(items["features"]), items["id"], data.item_ids),
    )


def time_recommendations(model: ALSModel, output_path: Path, n: int = 10) -> float:
    """Return the seconds to write `recommendForAllUsers` as Parquet. MLlib does not exclude seen items."""
    start_time = time.perf_counter()
    model.recommendForAllUsers(n).write.parquet(str(output_path), mode="overwrite")
    return time.perf_counter() - start_time
