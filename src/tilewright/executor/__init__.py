"""Compiled graphs as plain data, and how they are run, saved and loaded."""
