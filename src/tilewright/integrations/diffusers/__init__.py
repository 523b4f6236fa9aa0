"""`accelerate` for diffusers."""
