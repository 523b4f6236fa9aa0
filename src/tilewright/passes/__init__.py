"""Passes from tile IR to tile IR. `backends/cuda/pipeline.py` lists them in order."""
