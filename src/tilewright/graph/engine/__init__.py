"""The object that stands in for a module, and keeps its plans."""
