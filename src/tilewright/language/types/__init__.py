"""Scalars, buffers and their types, as the user sees them."""
