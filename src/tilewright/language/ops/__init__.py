"""The functions of `T`."""
