"""Quantised weights in any module: rounding them, and the layers that hold them."""
