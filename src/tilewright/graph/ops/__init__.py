"""ATen's operators in terms of the graph IR. Importing a module registers its operators."""

from tilewright.graph.ops import (
    assertions,
    attention,
    distributed,
    elementwise,
    matmul,
    movement,
    norms,
    pooling,
    quantized,
    reductions,
    sorting,
    views,
)
from tilewright.graph.ops.registry import LOWERINGS, PRECONDITIONS

__all__ = [
    "LOWERINGS",
    "PRECONDITIONS",
    "assertions",
    "attention",
    "distributed",
    "elementwise",
    "matmul",
    "movement",
    "norms",
    "pooling",
    "quantized",
    "reductions",
    "sorting",
    "views",
]
