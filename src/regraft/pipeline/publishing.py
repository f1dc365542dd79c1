"""A report as it is written into OUT, which may be published: without the user's paths, tasks and prompts."""

from typing import Any

from regraft.evaluation.gate import judge
from regraft.pipeline.commands import Command
from regraft.recipes.recipe import SHIPPED
from regraft.report.record import Report


def published_report(report: Report, teacher: str) -> Report:
    """Return the report with a placeholder for every path. Its commands run inside the model's folder."""
    commands = [command.published(teacher) for command in Command.parse_all(report.command)]
    has_known_recipe = report.recipe.lower() in (*SHIPPED, "distill")
    public = {
        "command": "\n".join(map(str, commands)),
        "teacher": teacher,
        "out": ".",
        "recipe": report.recipe if has_known_recipe else "RECIPE.yaml",
        "quality": _without_own_words(report.quality),
    }
    if report.reuse_command is not None:
        (reuse,) = Command.parse_all(report.reuse_command)
        cache = float(dict(reuse.options)["--cache"])
        public["reuse_command"] = str(reuse.published(teacher).reusing(".", f"../hybrid-{cache:g}", cache))
    return report.model_copy(update=public)


def _without_own_words(quality: dict[str, Any]) -> dict[str, Any]:
    """Leave the figures of the user's own tasks, and nothing of their names, prompts and replies."""
    if "tasks" not in quality:
        return quality
    tasks = {
        f"task {number}": {key: value for key, value in figures.items() if key != "replies"}
        for number, figures in enumerate(quality["tasks"].values(), 1)
    }
    public = quality | {"tasks": tasks}
    if "fail_under" in quality:
        public["fail_under"] = judge(public, quality["fail_under"]["threshold"])
    return public
