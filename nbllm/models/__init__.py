"""Turns a model's name into its forward graph."""
