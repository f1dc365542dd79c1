"""The long jobs. `retrofit`, `search` and `distill` each resolve a `Run`, and one `Runner` carries it out."""
