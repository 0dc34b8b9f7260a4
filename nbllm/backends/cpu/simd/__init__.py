"""The vector types and operations that the CPU kernels are written in."""
