"""From files to batches: reading, tokenizing and cutting into windows."""
