"""Timing."""

from tilewright.compiler.tuning.profiler import Profiler
from tilewright.compiler.tuning.supply import TensorSupplyType
from tilewright.compiler.tuning.timing import do_bench

__all__ = ["Profiler", "TensorSupplyType", "do_bench"]
