"""A step on pages in Triton."""
