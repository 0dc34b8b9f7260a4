"""From tokens to batches: the cached corpus, its division, and its windows."""
