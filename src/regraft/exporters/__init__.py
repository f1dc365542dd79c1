"""Checkpoints that run without regraft, and the limits of each runtime."""
