"""ATen's operators in terms of the graph IR. Importing a module registers its operators."""

from tilewright.graph.operators import (
    assertions,
    attention,
    distributed,
    elementwise,
    movement,
    packed,
    products,
    reductions,
    windows,
)
from tilewright.graph.operators.registry import LOWERINGS, PRECONDITIONS

__all__ = [
    "LOWERINGS",
    "PRECONDITIONS",
    "assertions",
    "attention",
    "distributed",
    "elementwise",
    "movement",
    "packed",
    "products",
    "reductions",
    "windows",
]
