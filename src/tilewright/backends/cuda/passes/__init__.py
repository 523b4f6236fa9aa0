"""Passes over tile IR that serve only CUDA. `backends/cuda/pipeline.py` lists them in order."""
