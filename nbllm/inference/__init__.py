"""Letting a model write."""
