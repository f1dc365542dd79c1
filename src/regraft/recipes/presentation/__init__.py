"""A report for people: the page report.html, and the model card."""

from regraft.recipes.presentation.documents import write_presentation
from regraft.recipes.presentation.frontier import frontier_svg

__all__ = ["frontier_svg", "write_presentation"]
