"""How fast a model decodes: the cost model that predicts it, and the timings that check it."""
