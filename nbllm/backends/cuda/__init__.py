"""The CUDA back end. Its kernel files are named like the CPU's, and import without the CUDA packages."""
