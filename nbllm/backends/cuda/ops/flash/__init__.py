"""Causal attention on tensor cores: bf16 in and out, with float32 sums.

The three kernels have one shape. A warp owns 16 rows, and tiles of the other side's rows stream through two
stages of shared memory. Scores never leave the registers, because mma's results lie just as its first operand
must. There are no atomics, so the gradients repeat.

    forward             owns q        streams k, v     y  += P · v
    backward_queries    owns q, dy    streams k, v     dq += dS · k
    backward_keys       owns k, v     streams q, dy    dv += Pᵀ · dy and dk += dSᵀ · q, over the group's heads

A query sees two ranges of keys: its own sample and a shared prefix. Each has a pass of its own over the same
loop, so that the loop tests one range.
"""
