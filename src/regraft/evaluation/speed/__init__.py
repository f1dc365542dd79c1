"""How fast a model runs, and in how much memory."""

from regraft.evaluation.speed.comparison import bench, compare_decoding

__all__ = ["bench", "compare_decoding"]
