"""ALS from the `implicit` library, whose inner loops are calls to SciPy's BLAS."""

import time

from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse
from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks.factor_metrics import FactorMatrices, TimedFit
from benchmarks.peers import CORE_COUNT, FACTOR_COUNT

AVX_KERNELS = {"sandybridge", "haswell", "zen", "skylakex", "cooperlake", "sapphirerapids"}


def require_avx() -> str:
    """Return the names of the OpenBLAS kernels in use. Raise unless they are AVX ones."""
    kernels = {pool["architecture"] for pool in threadpool_info() if pool["internal_api"] == "openblas"}
    if not kernels or not {kernel.lower() for kernel in kernels} <= AVX_KERNELS:
        raise RuntimeError(f"OpenBLAS is not using AVX (kernels: {kernels}); is OPENBLAS_CORETYPE set?")
    return ", ".join(sorted(kernels))


def fit_model(
    train: sparse.csr_matrix,
    regularization: float,
    alpha: float,
    iterations: int = 15,
    threads: int = CORE_COUNT,
    seed: int = 0,
) -> TimedFit:
    """Fit with confidence `alpha` on every stored pair, regardless of its rating. Only training is timed."""
    binary_train = train.copy()
    binary_train.data[:] = 1
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(
            factors=FACTOR_COUNT,
            regularization=regularization,
            alpha=alpha,
            iterations=iterations,
            num_threads=threads,
            random_state=seed,
        )
        start_time = time.perf_counter()
        model.fit(binary_train, show_progress=False)
        return TimedFit(time.perf_counter() - start_time, FactorMatrices(model.user_factors, model.item_factors))
