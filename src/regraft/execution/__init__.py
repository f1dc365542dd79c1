"""What every stage runs on: one holder of weights, one iterator over blocks, one head, one journal, and the ranks."""
