"""Prints executables as C, and builds a library that needs no Python. docs/c-library.md describes it."""
