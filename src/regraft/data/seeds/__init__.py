"""Prompts and sentences that ship with the package, so that nothing needs a data file."""
