"""Numba kernels over numpy arrays."""

from lfm_spark.kernels import sources  # noqa: F401  (hashes the sources before any kernel is imported)
