"""LIBMF, parallel SGD for explicit ratings.

A plain install from PyPI compiles scalar code without OpenMP. Build the same source with AVX and OpenMP enabled:

    export CFLAGS="-O3 -march=native -DUSEAVX -DUSEOMP -fopenmp"
    CXXFLAGS="$CFLAGS" LDFLAGS=-fopenmp uv pip install --no-cache --reinstall-package libmf libmf==0.9.2
"""

import contextlib
import ctypes
import io
import time
import warnings
from pathlib import Path

import numpy as np
from scipy import sparse

from benchmarks.factor_metrics import FactorMatrices, TimedFit
from benchmarks.peers import CORE_COUNT, FACTOR_COUNT

with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():  # it prints on import
    warnings.simplefilter("ignore", SyntaxWarning)
    from libmf import mf

NODE_DTYPE = np.dtype([("user", np.int32), ("item", np.int32), ("rating", np.float32)])


class Problem(ctypes.Structure):
    """LIBMF's `mf_problem`. Filling it here keeps the Python wrapper's two copies out of the timing."""

    _fields_ = (("m", ctypes.c_int), ("n", ctypes.c_int), ("nnz", ctypes.c_longlong), ("R", ctypes.c_void_p))


def require_avx() -> None:
    """Raise unless the library was built with its AVX solver and OpenMP."""
    binary = Path(mf.compiled_src).read_bytes()
    if b"Dv8_f" not in binary or b"GOMP_parallel" not in binary:  # Dv8_f is __m256 in a mangled name
        raise RuntimeError(f"libmf was built without AVX or OpenMP: rebuild it as {__name__} describes")


def fit_model(
    train: sparse.csr_matrix,
    regularization: float,
    learning_rate: float,
    bins: int = 20,
    epochs: int = 20,
    threads: int = CORE_COUNT,
) -> TimedFit:
    """Fit with L2 `regularization` on a `bins` x `bins` grid. Only `mf_train` is timed; it takes no seed."""
    require_avx()
    pairs = train.tocoo()
    nodes = np.empty(pairs.nnz, NODE_DTYPE)
    nodes["user"] = pairs.row
    nodes["item"] = pairs.col
    nodes["rating"] = pairs.data
    problem = Problem(*train.shape, len(nodes), nodes.ctypes.data)
    parameters = mf.MFParam(
        fun=mf.P_L2_MFR,
        k=FACTOR_COUNT,
        nr_threads=threads,
        nr_bins=bins,
        nr_iters=epochs,
        lambda_p2=regularization,
        lambda_q2=regularization,
        eta=learning_rate,
        quiet=True,
        copy_data=True,
    )
    mf.mf.mf_train.argtypes = (ctypes.POINTER(Problem), mf.MFParam)
    mf.mf.mf_train.restype = ctypes.POINTER(mf.MFModel)
    start_time = time.perf_counter()
    model = mf.mf.mf_train(problem, parameters)
    seconds = time.perf_counter() - start_time
    users = np.ctypeslib.as_array(model.contents.P, (train.shape[0], FACTOR_COUNT)).copy()
    items = np.ctypeslib.as_array(model.contents.Q, (train.shape[1], FACTOR_COUNT)).copy()
    mf.mf.mf_destroy_model(ctypes.byref(model))
    return TimedFit(seconds, FactorMatrices(users, items))
