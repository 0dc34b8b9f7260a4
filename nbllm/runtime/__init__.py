"""From graphs to something that runs: placement, then a memory plan, then a program with bound kernels."""
