"""Running models: loading their weights, walking their blocks, sharing work among ranks, and generating replies."""
