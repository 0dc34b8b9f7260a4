"""One file for each kind of op, named like the CPU's."""
