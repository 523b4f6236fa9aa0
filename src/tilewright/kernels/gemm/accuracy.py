"""Where a float32 GEMM may use BF16x6: only where its error against float64 is no larger than cuBLAS's.

The error of a chain of FMAs grows with its length. cuBLAS has one chain over all of K if the result is large, and
otherwise splits K until the GPU is full. BF16x6 instead has a floor, since the tensor cores truncate, and then a chain
with one link for each chunk. The limits are where the two meet for normal, positive or widely scaled operands, as
`benchmarks/float32.py` measures them.
"""

from typing import Any

import numpy as np

from tilewright.kernels.gemm.schedule import GemmProblem

LARGE_RESULT, SMALL_RESULT = 2**20, 2**15  # Elements.
MOST_GEMV_ROWS = 16  # cuBLAS sums so few rows or columns almost as a tree.
LEAST_COARSE_K = 256
LEAST_FINE_K = 64, 256, 512  # For a large result, a middling one and a small one.
MOST_FINE_K = 2048  # Unless the result is large. Split-K shortens the chains, and also averages their errors.


def is_as_accurate_as_cublas(problem: GemmProblem, schedule: Any) -> Any:
    """By schedule and by size, as in the cost model. A size that varies stands for a class of up to half of it."""
    batches, m, n, k = problem.sizes
    elements = batches * m * n / (2 if np.ndim(batches * m * n) else 1)
    is_large = elements * problem.gemms >= LARGE_RESULT
    least_k = np.select([is_large, elements >= SMALL_RESULT], LEAST_FINE_K[:2], LEAST_FINE_K[2])
    if_fine = (k >= least_k) & (is_large | (k <= MOST_FINE_K * schedule.split**2))
    return (np.minimum(m, n) > MOST_GEMV_ROWS) & np.where(schedule.fine, if_fine, is_large & (k >= LEAST_COARSE_K))
