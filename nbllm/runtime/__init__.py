"""Turns graphs into something that runs: a schedule, a memory plan, and a program with bound kernels."""
