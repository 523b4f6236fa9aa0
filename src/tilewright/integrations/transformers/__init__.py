"""`accelerate` for transformers."""
