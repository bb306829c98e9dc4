"""The kernels that a default run calls after training, with their argument types."""

from typing import Any

from numba import types
from numba.types import Tuple, boolean, float32, float64, int32, int64, uint8

from lfm_spark.kernels import features, fold_in, neighbors, network, sparse, top_k, transitions, validation

# C-contiguous arrays, named by their numpy type code and by their dimension count, if that is not 1.
_B1 = boolean[::1]
_U1 = uint8[::1]
_I4 = int32[::1]
_I8 = int64[::1]
_F4 = float32[::1]
_F8 = float64[::1]
_U1_2D = uint8[:, ::1]
_I4_2D = int32[:, ::1]
_I8_2D = int64[:, ::1]
_F4_2D = float32[:, ::1]
_F4_3D = float32[:, :, ::1]
_READ_ONLY_F4_2D = _F4_2D.copy(readonly=True)
_CSR = Tuple((_I8, _I4, _F4))

# In reverse order of first use, so that a compiler process and the run itself work from opposite ends, and at most one
# kernel is compiled twice. The last two are exceptions: the run needs them only after fitting the second stage.
RANKING_SIGNATURES: dict[Any, tuple[types.Type, ...]] = {
    neighbors.compute_profile_cosines: (Tuple((_I8, _I4, _F4_2D)), _CSR, int64, _I8, _I4),
    neighbors.compute_neighbor_scores: (_CSR, _F4_2D, _I8, _I4),
    fold_in.fold_in_on_sphere: (_I8, _I8, _F4, _READ_ONLY_F4_2D, _I8_2D, _F4_2D, float32, float32, _F4, _F4_2D),
    validation.compute_smooth_ndcg: (_F4_3D, _I8, _F4_2D, _F8, _F4, float64),
    sparse.match_entries: (_I8, _I4, _I8, _I4, int64),
    features.compute_row_products: (_F4_2D, _I4, _F4_2D, _I4),
    sparse.search_entries: (_I8, _I4, _I4, _I4),
    top_k._push_scores: (_F4_2D, _I4_2D, Tuple((_I8_2D, _I8, _I4, _U1_2D, _I4, int64))),
    sparse.add_columns: (_F4_2D, _I4, _I4, _I4, _F4),
    sparse.transpose_sparse: (_I8, _I4, _F4, _I4, _I4, _F4),
    features.sum_transitions: (_I8, _I4, _F4_2D, _I8, _I4, _F4),
    features.sum_weighted_vectors: (_I8, _I4, _F4, _F4_2D),
    features.compute_recency_weights: (_I8, _I8, _F4, _F8),
    features.merge_rows: (_I8, _I4, _I8, _F4, int64, _F8, _I8, _I8),
    transitions.count_transitions: (_I4, _U1, _F4, _B1, _I4, _I4, _I8, _I8, _F8, float64, _F8, int64),
    network.evaluate_network: (_F4_2D, _F4_2D, _F4, _F4),
    validation.compute_pairwise_margins: (_I8, _I4, _I8, _I4, _F4_2D, _I4, int64),
}
