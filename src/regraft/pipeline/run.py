"""One resolved run: what a command was asked, as a schedule of steps on models that are open. Imports no torch."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from regraft.checkpoint.output import check_output
from regraft.data.sources import DataSource
from regraft.perf.goal import Goal
from regraft.pipeline.work_folder import WorkFolder
from regraft.recipes.cautions import known_loss
from regraft.recipes.schedule import Schedule, stored_schedule, training_schedule
from regraft.schema import parse_config
from regraft.surgery.blueprint import Blueprint
from regraft.training.config import TrainingConfig

if TYPE_CHECKING:
    from regraft.pipeline.tasks import UserTasks


@dataclass(frozen=True)
class Output:
    command: str
    path: Path
    overwrite: bool

    @classmethod
    def of(cls, command: str, given: str | Path, overwrite: bool) -> Self:
        return cls(command, Path(given).expanduser().resolve(), overwrite)

    @cached_property
    def work(self) -> WorkFolder:
        return WorkFolder(self.path, self.command)

    @cached_property
    def stopped_settings(self) -> dict[str, Any]:
        return self.work.stopped_settings()

    def check(self, inputs: list[Path]) -> None:
        """Refuse an OUT that may not be written. A run that was stopped while it measured has written its own."""
        if not self.work.has_written_output():
            check_output(self.path, self.overwrite, inputs)


@dataclass(frozen=True)
class Run:
    model: Blueprint
    """What the first step starts from."""
    teacher: Blueprint | None
    schedule: Schedule
    data: list[DataSource]
    """The user's."""
    seed: int
    output: Output | None
    """Only a dry run may have none."""
    asked: dict[str, Any]
    """The settings that a stopped run must share to be resumed, besides its data, seed and models."""
    config_files: list[Path] = field(default_factory=list)
    reuse: Path | None = None
    """A finished run whose search is taken."""
    training: TrainingConfig | None = None
    """The config of `distill`. A recipe's step is given one that is made from its recipe."""
    tasks: "UserTasks | None" = None

    @property
    def sources(self) -> list[DataSource]:
        """The user's data, from the flags and from the recipe."""
        recipe = self.schedule.recipe
        of_stages = [source for step in recipe.steps for stage in step.train for source in stage.data]
        return [*self.data, *recipe.held_out.data, *of_stages]

    @property
    def task_files(self) -> list[Path]:
        return [path for step in self.schedule.recipe.steps if step.search for path in step.search.files]

    @property
    def inputs(self) -> list[Path]:
        """Everything that OUT must not replace."""
        paths = [*self.config_files, *self.task_files, *(Path(source.path) for source in self.sources)]
        paths += self.tasks.files if self.tasks else []
        for model in (self.model, self.teacher):
            if model is not None:
                paths += model.inputs
        return paths if self.reuse is None else [*paths, self.reuse]

    @property
    def outlook(self) -> list[str]:
        """What to know before the work starts."""
        lines = self.tasks.outlook(self.schedule.goal) if self.tasks else []
        return [*lines, *filter(None, [known_loss(self.schedule)])]

    @property
    def resolved(self) -> dict[str, Any]:
        """The steps with every default filled in, from which `resumed` goes on."""
        if self.training is not None:
            return {"training": self.training.stored()}
        return {"recipe": self.schedule.recipe.stored()}

    def resumed(self, resolved: dict[str, Any]) -> Self:
        """Take the steps that a stopped run stored, so that it ends as it began whatever today's defaults are."""
        assert self.output is not None
        origin = f"{self.output.work.path}/settings.json"
        if self.training is not None:
            training = self.training.resumed(parse_config(TrainingConfig, resolved["training"], origin))
            return replace(self, training=training, schedule=training_schedule(training, self.model))
        assert self.teacher is not None
        aim = resolved.get("aim", {})
        schedule = stored_schedule(self.schedule, resolved["recipe"], aim, origin, self.model, self.teacher)
        return replace(self, schedule=schedule)


def goal_settings(goal: Goal, tasks: "UserTasks | None") -> dict[str, Any]:
    """The bound of --max-kl is left out: a search that no layout met may go on with a larger one."""
    known_by = {"max_kl": True if goal.max_kl else None, "tasks": len(tasks.each) if tasks else None}
    return goal.model_dump(exclude={"weight_cost"}) | known_by
