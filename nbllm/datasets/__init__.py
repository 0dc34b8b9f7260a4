"""From the files that people have to packed windows of tokens."""
