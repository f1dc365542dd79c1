from pathlib import Path

from regraft.recipes.report import Report


def write_presentation(report: Report, folder: Path) -> None:
    pass
