"""Turns a Python function into a program: rewrites its syntax tree, runs it, and checks it."""
