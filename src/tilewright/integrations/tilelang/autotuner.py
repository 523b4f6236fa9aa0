"""The search for a kernel's fastest settings."""

from tilewright.compiler.tuning.autotuner import AutoTuner, autotune, set_autotune_inputs

__all__ = ["AutoTuner", "autotune", "set_autotune_inputs"]
