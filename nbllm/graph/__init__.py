"""Tensors, ops, their gradients and rewrites. They describe a computation, and hold no numbers."""
