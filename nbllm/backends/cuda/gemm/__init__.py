"""Matrix products. choice.py decides which kernels compute one."""
