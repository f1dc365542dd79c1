"""A recipe fitted to one request and one model. Whatever can be refused is refused here, from configs alone."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from regraft.errors import UserError
from regraft.evaluation.sizes import Sizes
from regraft.exporters.runtimes import check_teacher, require, runtime
from regraft.mixers.registry import BUILT_IN
from regraft.perf.goal import Goal
from regraft.recipes.recipe import LIBRARY, Recipe, Step, load_recipe, recipe_path
from regraft.selection.config import SearchConfig, mixer_kind
from regraft.selection.problem import SearchProblem
from regraft.surgery.blueprint import Blueprint
from regraft.training.config import Generated, LogitStage, Stage
from regraft.training.parts import trained_parts
from regraft.training.placements import check_placements

_USUAL_GENERATED = 32_768
_FEWEST_GENERATED = 4096  # fewer leave too few documents to hold any out
_MOST_GENERATED = 1 << 22  # a budget that wants more should bring data
_FEWEST_MEASURED = 1024


@dataclass(frozen=True)
class Scheduled:
    step: Step
    goal: Goal | None
    """Of its search."""
    student: Blueprint
    """Like the one that it will train."""
    search_tokens: int = 0
    """What its search trains on."""


@dataclass(frozen=True)
class Schedule:
    name: str
    recipe: Recipe
    """Scaled to the budget."""
    steps: list[Scheduled]
    goal: Goal
    problem: SearchProblem | None
    """The whole goal, as the first search meets it."""

    @property
    def reusable(self) -> bool:
        """Whether its search sees only the teacher, so that its scores hold for any other aim."""
        first, *others = (each.step for each in self.steps)
        return first.search is not None and first.convert is None and not any(step.search for step in others)


def make_schedule(
    teacher: Blueprint,
    goal: Goal,
    mixer: str | None,
    recipe: str | Path | None,
    tokens: int | None,
    version_1: bool = False,
) -> Schedule:
    mixer = mixer_kind(mixer)
    if tokens is not None and tokens < 1:
        raise UserError(f"--tokens must be at least 1, not {tokens}.")
    if goal.target is not None:
        check_teacher(teacher.architecture, teacher.folder, goal.target)
    name, file = _recipe_for(teacher, goal, mixer, recipe, version_1)
    loaded = load_recipe(file)
    if version_1 and recipe_path(file).parent == LIBRARY:
        loaded = loaded.model_copy(update={"steps": tuple(map(_with_absolute_rates, loaded.steps))})
    if not goal.aims and loaded.layer_share is not None:
        goal = goal.model_copy(update={"layers": _count(loaded.layer_share, teacher)})
    steps, problem = _walk(loaded, teacher, goal, mixer)

    share = 1.0 if tokens is None else _share_of_budget(steps, tokens)
    limit = teacher.architecture.context_limit
    steps = [replace(each, step=_scaled(each.step, share, limit)) for each in steps]
    usual = loaded.generated.tokens or _USUAL_GENERATED
    generated = min(max(round(usual * share), min(usual, _FEWEST_GENERATED, 8 * limit)), max(usual, _MOST_GENERATED))
    changes = {
        "steps": tuple(each.step for each in steps),
        "generated": Generated(
            **{"share": 0.4, **loaded.generated.model_dump(exclude_unset=True), "tokens": generated}
        ),
        "held_out": loaded.held_out.model_copy(update={"tokens": _fewer(loaded.held_out.tokens, share)}),
        "report": scaled_report(loaded.report, min(share, 1), goal),
    }
    return Schedule(name, loaded.model_copy(update=changes), steps, goal, problem)


def _recipe_for(
    teacher: Blueprint, goal: Goal, mixer: str, given: str | Path | None, version_1: bool
) -> tuple[str, str]:
    """Its name, and the recipe that runs. In the first release, both defaults always went by whole layers."""
    windows = mixer in ("auto", "window")
    stock = windows and not version_1 and goal.target and runtime(goal.target).uses_sink_logits(teacher.architecture)
    if given is None and (not windows or (mixer == "auto" and goal.target == "gguf" and not stock)):
        given = "recurrent"
    if (name := str(given or "auto")).lower() == "recurrent":
        by_head = goal.cache is not None and not goal.has_stock_target and (mixer == "auto" or mixer in BUILT_IN)
        return name, name if by_head else "recurrent-layers"
    if name.lower() != "auto":
        return name, name
    whole_layers = version_1 or goal.layers is not None or goal.has_stock_target or mixer != "auto"
    return name, "stock" if stock else "layers" if whole_layers else name


def _with_absolute_rates(step: Step) -> Step:
    """As the first release shipped it: `mixer_rate` was the matrices' learning rate too."""
    stages = (
        stage.model_copy(update={"relative_rate": None}) if isinstance(stage, LogitStage) else stage
        for stage in step.train
    )
    return step.model_copy(update={"train": tuple(stages)})


def _walk(recipe: Recipe, teacher: Blueprint, goal: Goal, mixer: str) -> tuple[list[Scheduled], SearchProblem | None]:
    """Go through the steps with evenly spaced layers standing in for what each search will find."""
    model, steps, converted, whole = teacher, [], 0, None
    if not any(step.search for step in recipe.steps) and (goal.aims or mixer != "auto"):
        raise UserError(f"This recipe has no search, so it cannot follow {' or '.join(goal.aims) or '--mixer'}.")
    if goal.max_kl is not None and any(step.up_to for step in recipe.steps):
        raise UserError("This recipe converts in steps, so it cannot follow --max-kl. Give --layers or --speedup.")
    for step in recipe.steps:
        model = model if step.convert is None else model.apply(step.convert)
        if step.search is None:
            _check_training(step, model, teacher)
            steps.append(Scheduled(step, None, model))
            continue
        search = _with_mixer(step.search, mixer, model).for_goal(goal)
        if whole is None:
            whole = SearchProblem(model, teacher, goal, search)
            total = whole.menu.converted(whole.evenly(whole.menu.names[0]))
        count = total if step.up_to is None else min(_count(step.up_to, teacher), total)
        if count > converted:
            in_steps = step.up_to is not None or converted > 0
            aim = (
                goal.model_copy(update={"layers": count - converted, "speedup": None, "cache": None})
                if in_steps
                else goal
            )
            problem = SearchProblem(model, teacher, aim, search) if in_steps or steps else whole
            servable = next(filter(problem.servable, map(problem.evenly, problem.menu.names)))
            model, converted = model.apply(problem.menu.surgery(servable)), count
            _check_training(step, model, teacher)
            steps.append(Scheduled(step.model_copy(update={"search": search}), aim, model, problem.trained_tokens))
        elif step.convert is not None:
            steps.append(Scheduled(Step(convert=step.convert), None, model))
    if goal.target is not None:
        require(model.architecture, goal.target)
    return steps, whole


def _with_mixer(search: SearchConfig, mixer: str, model: Blueprint) -> SearchConfig:
    if mixer != "auto" and model.architecture.is_supernet:
        raise UserError(
            "A supernet's mixers are listed in its recipe. Leave out --mixer, or edit a copy of the recipe."
        )
    return search.with_mixer(mixer)


def _count(share: float, teacher: Blueprint) -> int:
    return max(round(share * teacher.architecture.decoder.num_blocks), 1)


def _check_training(step: Step, model: Blueprint, teacher: Blueprint) -> None:
    if step.train:
        trained_parts(step.train, model.architecture, teacher.architecture, same={})
    for stage in step.train:
        if isinstance(stage, LogitStage):
            check_placements(stage.placements, model.architecture)


def _share_of_budget(steps: list[Scheduled], tokens: int) -> float:
    """What to multiply the recipe's tokens by. Searches shrink with a small budget, but never grow."""
    searching = sum(each.search_tokens for each in steps)
    training = sum(stage.tokens for each in steps for stage in each.step.train)
    if tokens < searching + training:
        return tokens / (searching + training)
    return (tokens - searching) / training if training else 1.0


def _scaled(step: Step, share: float, limit: int) -> Step:
    search = step.search and step.search.scaled(share)
    return step.model_copy(
        update={"search": search, "train": tuple(_scaled_stage(each, share, limit) for each in step.train)}
    )


def _scaled_stage(stage: Stage, share: float, limit: int) -> Stage:
    # A larger budget is spent half on more steps and half on larger ones, which is what gives many ranks their rows.
    grown = stage.model_copy(update={"batch_tokens": round(stage.batch_tokens * math.sqrt(max(share, 1)))})
    return grown.with_tokens(max(round(stage.tokens * share), 2)).within(limit)


def scaled_report(sizes: Sizes, effort: float, goal: Goal) -> Sizes:
    counts = {name: getattr(sizes, name) for name in ("depths", "key_rows", "long_texts", "replies")}
    changes: dict[str, object] = {name: count and max(round(count * effort), 1) for name, count in counts.items()}
    suite = sizes.long_suite.scaled(effort)
    if "context" in goal.model_fields_set:
        shorter = tuple(length for length in sizes.lengths if length < goal.context)
        changes["lengths"] = (shorter or (goal.context,)) if suite.lengths else (*shorter, goal.context)
        suite = suite.model_copy(update={"lengths": (goal.context,)})
    changes["long_suite"] = suite
    return sizes.model_copy(update=changes | {"tokens": _fewer(sizes.tokens, effort)})


def _fewer(tokens: int, share: float) -> int:
    """How many tokens to measure on, for a budget that is this share of the usual one."""
    return min(max(round(tokens * share), _FEWEST_MEASURED), tokens)
