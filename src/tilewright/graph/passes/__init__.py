"""Passes over the graph IR. `graph/pipeline.py` lists them in order."""
