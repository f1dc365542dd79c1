"""A step on pages in the CPU's compiled kernels."""
