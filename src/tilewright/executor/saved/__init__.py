"""Engines as files. docs/saved-engines.md defines the format, which every later release must still read."""
