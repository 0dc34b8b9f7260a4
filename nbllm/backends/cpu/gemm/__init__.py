"""Matrix products. `matmul` is the way in, and `micro_kernels` has the table of inner loops."""
