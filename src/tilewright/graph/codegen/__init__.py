"""From fusion groups to launches of built kernels."""
