"""Turns a traced kernel into plain tile IR."""
