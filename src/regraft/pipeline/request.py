"""What `retrofit` was asked, checked before anything is loaded or written. Imports no torch."""

import json
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from regraft.checkpoint.digest import Fingerprint
from regraft.checkpoint.location import read_json
from regraft.checkpoint.output import check_output, work_folder
from regraft.checkpoint.written import is_written_by
from regraft.data.sources import DataSource, Sources, as_sources, check_sources, fingerprint
from regraft.errors import UserError, check_seed
from regraft.perf.goal import AIMS, Goal
from regraft.recipes.recipe import recipe_path
from regraft.recipes.schedule import Schedule, make_schedule
from regraft.selection.config import is_version_1
from regraft.surgery.blueprint import Blueprint, open_model

WORK_SUFFIX = "retrofitting"
SAVED_SEARCH = "search"


@dataclass(frozen=True)
class Request:
    source: str
    teacher: Blueprint
    given_out: str
    overwrite: bool
    data: list[DataSource]
    schedule: Schedule
    seed: int
    flags: dict[str, Any]
    """Those that were given."""
    reuse: Path | None

    @property
    def out(self) -> Path:
        return Path(self.given_out).expanduser().resolve()

    @property
    def command(self) -> str:
        return command_line("retrofit", [self.source, self.given_out], self.flags, self.data)

    def command_for(self, cache: float) -> str:
        """Builds the hybrid that keeps this share of the KV cache, from this run's search."""
        flags = {name: value for name, value in self.flags.items() if name not in AIMS}
        out = f"{Path(self.given_out)}-{cache:g}"
        return command_line(
            "retrofit", [self.source, out], flags | {"reuse": self.given_out, "cache": cache}, self.data
        )

    @property
    def sources(self) -> list[DataSource]:
        """The user's data, from the flags and from the recipe."""
        recipe = self.schedule.recipe
        staged = (source for step in recipe.steps for stage in step.train for source in stage.data)
        return [*self.data, *recipe.held_out.data, *staged]

    @property
    def _task_files(self) -> list[Path]:
        return [path for step in self.schedule.recipe.steps if step.search for path in step.search.files]

    @property
    def inputs(self) -> list[Path]:
        """What OUT must not replace."""
        return [
            *self.teacher.inputs,
            recipe_path(self.schedule.name),
            *self._task_files,
            *filter(None, [self.reuse]),
            *(Path(each.path) for each in self.sources),
        ]

    def settings(self, weight_cost: float, tokenizer: Fingerprint) -> dict[str, Any]:
        """Everything that the result depends on."""
        return {
            **self.schedule.goal.settings(weight_cost),
            "seed": self.seed,
            "data": [source.model_dump() for source in self.data],
            "contents": {
                "the teacher": self.teacher.fingerprint(),
                "the tokenizer or its chat template": tokenizer,
                **fingerprint([*self.sources, *self._task_files]),
            },
            "recipe": self.schedule.recipe.model_dump(mode="json", exclude={"hardware", "report"}),
        }


def make_request(
    source: str | Path,
    out: str | Path,
    data: Sources,
    overwrite: bool,
    **flags: Any,
) -> Request:
    """`flags` are the command's, by name, with None for one that was not given."""
    flags = {name: value for name, value in flags.items() if value is not None}
    check_seed(seed := flags.get("seed", 0))
    goal, reuse = Goal.of(**flags), _finished_run(flags["reuse"]) if "reuse" in flags else None
    check_sources(sources := as_sources(data))
    teacher, out_path = open_model(source), Path(out).expanduser().resolve()
    work = work_folder(out_path, WORK_SUFFIX)
    is_written = is_written_by(work, out_path)  # OUT is written before it is measured
    if not is_written:
        check_output(out_path, overwrite, teacher.inputs)  # before the schedule, which may measure the machine
    saved = read_json(work / "settings.json") if (work / "settings.json").is_file() else {}
    choices = flags.get("mixer"), flags.get("recipe"), flags.get("tokens"), is_version_1(saved)
    schedule = make_schedule(teacher, goal.resuming(saved), *choices)
    request = Request(str(source), teacher, str(out), overwrite, sources, schedule, seed, flags, reuse)
    check_sources(request.sources)
    if not is_written:
        check_output(out_path, overwrite, request.inputs)
    return request


def command_line(command: str, arguments: Iterable[object], flags: Mapping[str, Any], data: Sources) -> str:
    """As a shell takes it. Flags that are None are left out."""
    template = flags.get("template_options") or ()
    if isinstance(template, Mapping):
        template = [f"{name}={json.dumps(value)}" for name, value in template.items()]
    given = [(name, value) for name, value in flags.items() if name != "template_options"]
    given += [*(("template_option", each) for each in template), *(("data", each) for each in as_sources(data))]
    options = (word for name, value in given if value is not None for word in (f"--{name.replace('_', '-')}", value))
    return shlex.join(map(str, ["regraft", command, *arguments, *options]))


def _finished_run(given: str | Path) -> Path:
    if not ((folder := Path(given).expanduser()) / SAVED_SEARCH / "settings.json").is_file():
        raise UserError(
            f"--reuse takes the OUT of a finished retrofit, and {given} has no folder {SAVED_SEARCH} of one."
        )
    return folder
