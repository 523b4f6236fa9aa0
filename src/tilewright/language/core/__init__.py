"""The state of a trace, which every other part of the language adds to."""
