"""How fast a model runs, and in how much memory."""

from regraft.evaluation.speed.comparison import bench, compare_decoding
from regraft.evaluation.speed.display import format_bench, plot_bench

__all__ = ["bench", "compare_decoding", "format_bench", "plot_bench"]
