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
# For a large result, and any other. Split-K shortens the chains, and also averages their errors.
MOST_COARSE_K, MOST_FINE_K = 8192, 2048


def is_as_accurate_as_cublas(problem: GemmProblem, schedule: Any) -> Any:
    """By schedule and by size, as in the cost model. A size that varies stands for a class of up to half of it."""
    batches, m, n, k = problem.sizes
    elements = batches * m * n / (2 if np.ndim(batches * m * n) else 1)
    is_large = elements * problem.gemms >= LARGE_RESULT
    least_fine = np.select([is_large, elements >= SMALL_RESULT], LEAST_FINE_K[:2], LEAST_FINE_K[2])
    least = np.where(schedule.fine, least_fine, np.where(is_large, LEAST_COARSE_K, np.inf))
    # A presplit tile compensates a longer chain.
    most = np.where(schedule.presplit, np.inf, np.where(is_large, MOST_COARSE_K, MOST_FINE_K) * schedule.split**2)
    return (np.minimum(m, n) > MOST_GEMV_ROWS) & (least <= k) & (k <= most)
