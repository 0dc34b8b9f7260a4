"""Reads and tokenizes text, and lays tokens out in batches."""
