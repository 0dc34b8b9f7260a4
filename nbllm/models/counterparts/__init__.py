"""The terms in which an architecture describes its form in transformers. `hf` converts by them."""
