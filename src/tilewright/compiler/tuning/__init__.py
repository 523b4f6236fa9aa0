"""The profiler and the autotuner."""
