"""A typical `implicit` script, from Parquet interactions to top-10 Parquet.

python -m benchmarks.peers.implicit_script INPUT OUTPUT REGULARIZATION ALPHA
"""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse

from benchmarks.peers import CORE_COUNT, FACTOR_COUNT

input_path, output_path, regularization, alpha = sys.argv[1:]
rows = pq.read_table(input_path, columns=["user_id", "item_id"])
users, items = (column.combine_chunks().dictionary_encode() for column in rows.columns)
matrix = sparse.csr_matrix((np.ones(len(rows), np.float32), (users.indices.to_numpy(), items.indices.to_numpy())))
model = AlternatingLeastSquares(
    FACTOR_COUNT, float(regularization), float(alpha), iterations=15, num_threads=CORE_COUNT, random_state=0
)
model.fit(matrix, show_progress=False)
top_items, scores = model.recommend(np.arange(matrix.shape[0]), matrix, N=10)
lists = {
    "user_id": users.dictionary.take(np.arange(top_items.size) // 10),
    "item_id": items.dictionary.take(top_items.ravel()),
    "rank": np.arange(top_items.size) % 10 + 1,
    "score": scores.ravel(),
}
pq.write_table(pa.table(lists), output_path)
