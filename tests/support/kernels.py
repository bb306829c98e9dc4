"""Inputs and numerical references for the tests of the kernels."""

import itertools

import numpy as np
from hypothesis import strategies as st

HISTORIES = st.lists(st.sets(st.integers(0, 29)).map(sorted), min_size=1, max_size=8)  # each user's ascending items


def to_csr(histories):
    """Return the (indptr, uint32 items) of lists of items."""
    return np.cumsum([0, *map(len, histories)]), np.array([*itertools.chain(*histories)], np.uint32)


def estimate_gradient(function, point):
    """Return the gradient of `function` at `point` by central differences."""
    steps = np.eye(point.size).reshape(-1, *point.shape) * 1e-6
    return np.array([function(point + step) - function(point - step) for step in steps]).reshape(point.shape) / 2e-6
