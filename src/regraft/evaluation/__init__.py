"""How good a model is, beside its teacher, and how fast."""
