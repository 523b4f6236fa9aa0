"""Reductions: along rows, and GroupNorm's moments."""
