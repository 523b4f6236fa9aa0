"""Kernels that follow indices in data: searches, segment reductions and scatters that accumulate."""
