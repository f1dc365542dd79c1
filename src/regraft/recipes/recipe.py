"""A recipe: the steps from a teacher to a hybrid, as a YAML file. Imports no torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from regraft.errors import UserError, suggest
from regraft.evaluation.sizes import Sizes
from regraft.schema import Invalid, Strict, load_config
from regraft.selection.config import SearchConfig
from regraft.training.config import AlignStage, FitStage, Generated, Hardware, HeldOut, Stage

SHIPPED = {path.stem: path for path in sorted(Path(__file__).with_name("library").glob("*.yaml"))}

Share = Annotated[float, Field(gt=0, le=1)]


class Step(Strict):
    """A step converts, searches and trains, in that order, the model that the step before it left. Each is optional."""

    convert: dict[str, Any] | None = None
    """A surgery."""
    search: SearchConfig | None = None
    up_to: Share | None = None
    """The search stops when this share of the layers is converted, short of the goal that later steps go on to."""
    train: tuple[Annotated[Stage, Field(discriminator="type")], ...] = ()
    long_texts: Annotated[float, Field(ge=0, lt=1)] = 0
    """The share of the training rows that are calibration texts. A window learns only from those."""
    only_if_better: bool = False
    """Drop the training if the search's held-out rows measure better without it."""
    keep: bool = False
    """Keep the trained checkpoint, under steps/ in OUT."""

    def aligning_only(self, layers: Sequence[int]) -> Self:
        """Confine each fit and alignment that names no layers to these. It would undo the others' distillation."""
        stages = (
            stage.model_copy(update={"layers": tuple(layers)})
            if isinstance(stage, FitStage | AlignStage) and stage.layers is None
            else stage
            for stage in self.train
        )
        return self.model_copy(update={"train": tuple(stages)})

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if self.convert is None and self.search is None and not self.train:
            raise Invalid("a step needs convert, search or train.")
        for name, needed in (("up_to", "search"), ("only_if_better", "search"), ("keep", "train")):
            if getattr(self, name) and not getattr(self, needed):
                raise Invalid(f"needs a {needed} in the same step.", name)
        return self


class Recipe(Strict):
    steps: Annotated[tuple[Step, ...], Field(min_length=1)]
    layer_share: Share | None = None
    """The share of the layers to convert, if no aim is given. Without it, the quality floor decides."""
    generated: Generated = Generated()
    """By default 32,768 tokens, and a share of 0.4."""
    held_out: HeldOut = HeldOut()
    dtype: Literal["float32", "bfloat16"] | None = None
    hardware: Hardware = Hardware()
    report: Sizes = Sizes()

    @property
    def stage_tokens(self) -> int:
        return sum(stage.tokens for step in self.steps for stage in step.train)

    def stored(self) -> dict[str, Any]:
        """Return the keys that the hybrid depends on. The others may change when a stopped run resumes."""
        return self.model_dump(mode="json", exclude={"hardware", "report"})

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.generated.path is not None:
            raise Invalid("a recipe generates afresh. To reuse a file, give it as --data.", "generated", "path")
        for key in sorted({"questions", "shots", "answer_tokens"} & self.report.model_fields_set):
            raise Invalid("a report runs no benchmark. Use `regraft eval --task` for those.", "report", key)
        return self

    @model_validator(mode="after")
    def _reaches_the_goal(self) -> Self:
        searches = [number for number, step in enumerate(self.steps) if step.search]
        if searches and self.steps[searches[-1]].up_to is not None:
            raise Invalid("the last search goes all the way to the goal. Remove this.", "steps", searches[-1], "up_to")
        for number in searches[:-1]:
            if self.steps[number].up_to is None:
                raise Invalid("a search that another follows needs up_to, such as 0.5.", "steps", number)
        return self


def recipe_path(recipe: str) -> Path:
    """Return the file of a recipe that ships with the package, or else `recipe` as a path."""
    if recipe.lower() in SHIPPED:
        return SHIPPED[recipe.lower()]
    path = Path(recipe).expanduser()
    if not path.exists() and not path.suffix:
        raise UserError(
            f"There is no recipe '{recipe}'. {suggest(recipe, SHIPPED)} Or give a YAML file. "
            "To convert whole layers, give --layers, --mixer or --target."
        )
    return path


def load_recipe(recipe: str) -> Recipe:
    return load_config(Recipe, recipe_path(recipe))
