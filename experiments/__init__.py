"""The experiments behind docs/results.md. Each is `python -m experiments.NAME`, and prints its own tables."""
