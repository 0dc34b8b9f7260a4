"""Turns the files that people have into packed windows of tokens."""
