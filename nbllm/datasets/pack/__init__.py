"""Turns tokens into batches: the cached corpus, its held-out split, and its windows."""
