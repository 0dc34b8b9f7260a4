"""From a model's name to its forward graph."""
