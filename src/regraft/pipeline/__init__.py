"""The long jobs: `retrofit`, `search` and `distill`."""
