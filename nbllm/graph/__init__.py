"""What to compute: tensors, ops, their gradients and rewrites. Nothing here holds or touches numbers."""
