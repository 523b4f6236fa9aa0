"""Pointwise kernels and device-side assertions."""
