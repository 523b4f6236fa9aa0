"""Pointwise kernels, transposes and device-side assertions."""
