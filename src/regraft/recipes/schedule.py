"""A recipe fitted to one model, goal and budget. What configs alone can refuse is refused here. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from regraft.errors import UserError
from regraft.exporters.runtimes import check_teacher, require, runtime
from regraft.mixers.registry import BUILT_IN
from regraft.perf.goal import Goal
from regraft.recipes.budget import scaled_recipe
from regraft.recipes.recipe import SHIPPED, Recipe, Step, load_recipe
from regraft.schema import parse_config
from regraft.selection.config import SearchConfig, is_recurrent, mixer_kind
from regraft.selection.offers import beside_a_cache, swept_by_layer
from regraft.selection.problem import SearchProblem
from regraft.surgery.blueprint import Blueprint
from regraft.terminal import say_once
from regraft.training.config import Generated, HeldOut, LogitStage, TrainingConfig
from regraft.training.parts import trained_parts
from regraft.training.placements import check_placements

_GENERATED_FOR_A_SEARCH = Generated(tokens=8192, share=0)


@dataclass(frozen=True)
class Scheduled:
    step: Step
    problem: SearchProblem | None
    """What the step's search must solve."""
    student: Blueprint
    """A model like the one that the step will train. Evenly spaced layers stand in for those that a search finds."""

    def resized(self, step: Step) -> "Scheduled":
        """Return the same step on another budget."""
        if self.problem is None or step.search is None:
            return replace(self, step=step)
        return replace(self, step=step, problem=self.problem.rebound(self.problem.menu.model, step.search))


@dataclass(frozen=True)
class Schedule:
    name: str
    recipe: Recipe
    """The recipe on its budget, with only the steps that the goal needs."""
    steps: list[Scheduled]
    goal: Goal
    problem: SearchProblem | None
    """The whole goal, as the first search meets it."""

    @property
    def search_tokens(self) -> int:
        """The number of tokens that the searches train on."""
        return sum(each.problem.trained_tokens for each in self.steps if each.problem)

    @property
    def generated_tokens(self) -> int:
        """How many tokens the teacher is to write. It writes none that no step would read."""
        is_read = any(each.step.train or (each.problem and each.problem.reads_data) for each in self.steps)
        return (self.recipe.generated.tokens or 0) if is_read else 0

    @property
    def planned_share(self) -> float:
        """The share of the teacher's KV cache that the hybrid is to keep. Under an open goal it is a guess."""
        problem = self.problem
        assert problem is not None
        if problem.goal.speedup is not None:
            return problem.cost.share_for(problem.goal.speedup)
        ours, theirs = self.steps[-1].student.architecture, problem.teacher.architecture
        return problem.share or ours.cache_bytes(problem.context, 2) / theirs.cache_bytes(problem.context, 2)

    @property
    def reusable(self) -> bool:
        """Whether the only search sees the teacher itself, so that its scores hold for any other aim."""
        first, *others = self.recipe.steps
        return first.search is not None and first.convert is None and not any(step.search for step in others)


def retrofit_schedule(
    teacher: Blueprint, goal: Goal, mixer: str | None, recipe: str | Path | None, tokens: int | None
) -> Schedule:
    """Schedule a retrofit. The last three arguments are its flags."""
    mixer = mixer_kind(mixer)
    if tokens is not None and tokens < 1:
        raise UserError(f"--tokens must be at least 1, not {tokens}.")
    if teacher.architecture.stock_class and goal.has_stock_target:
        raise teacher.needs_record()
    if goal.target is not None:
        check_teacher(teacher.architecture, teacher.folder, goal.target)
    name = _default_recipe(teacher, goal, mixer) if recipe is None else str(recipe)
    loaded = load_recipe(name)
    _check_flags(loaded, goal, mixer)
    steps = [_following_flags(step, teacher, goal, mixer, is_shipped=name.lower() in SHIPPED) for step in loaded.steps]
    if not goal.aims and loaded.layer_share is not None:
        goal = goal.model_copy(update={"layers": layer_count(loaded.layer_share, teacher)})
    schedule = _schedule(name, loaded, steps, teacher, teacher, goal)
    if mixer != "auto" and schedule.problem and schedule.problem.menu.model.architecture.is_supernet:
        raise UserError("A supernet's mixers are listed in its recipe. Leave out --mixer, or edit a copy of it.")

    if name.lower() in SHIPPED and (tokens or 0) <= schedule.search_tokens + schedule.recipe.stage_tokens:
        schedule = _without_needless_training(schedule)
    if teacher.architecture.stock_class and any(each.step.train for each in schedule.steps):
        raise teacher.needs_record()
    scaled = scaled_recipe(schedule.recipe, tokens, schedule.search_tokens, teacher.architecture, goal)
    resized = [each.resized(step) for each, step in zip(schedule.steps, scaled.steps, strict=True)]
    return replace(schedule, recipe=scaled, steps=resized)


def search_schedule(model: Blueprint, teacher: Blueprint, goal: Goal, config: SearchConfig) -> Schedule:
    """Schedule `regraft search`, as a recipe of one step."""
    recipe = Recipe(steps=(Step(search=config),)).model_copy(update={"generated": _GENERATED_FOR_A_SEARCH})
    return _schedule("search", recipe, recipe.steps, model, teacher, goal)


def training_schedule(config: TrainingConfig, student: Blueprint) -> Schedule:
    """Schedule `regraft distill`, as a recipe of one step."""
    step = Step(train=config.stages, long_texts=config.long_texts or 0)
    generated = config.generated.model_copy(update={"tokens": config.tokens_to_generate or None})
    recipe = Recipe(steps=(step,), held_out=config.held_out, dtype=config.dtype, hardware=config.hardware)
    recipe = recipe.model_copy(update={"generated": generated})
    return Schedule("distill", recipe, [Scheduled(step, None, student)], Goal(), None)


def stored_schedule(
    today: Schedule, stored: dict[str, Any], aim: dict[str, Any], origin: str, model: Blueprint, teacher: Blueprint
) -> Schedule:
    """Schedule the recipe that a stopped run stored in the file `origin`, in place of today's.

    `aim` has the fields of the goal that an earlier release filled in.
    """
    if stored == today.recipe.stored() and not aim:
        return today
    steps = [parse_config(Step, step, origin) for step in stored["steps"]]
    keys = {
        "generated": parse_config(Generated, stored["generated"], origin),
        "held_out": parse_config(HeldOut, stored["held_out"], origin),
    }
    goal = today.goal.model_copy(update=aim)
    mixers = [mixer for step in steps if step.search for mixer in step.search.menu]
    if goal.target == "vllm" and any(mixer.get("kept_tokens") for mixer in mixers):
        say_once("This stopped run ends with kept tokens, which vLLM no longer serves. For vLLM, start afresh.")
        goal = goal.model_copy(update={"target": None})
    return _schedule(today.name, today.recipe.model_copy(update=keys), steps, model, teacher, goal)


def _default_recipe(teacher: Blueprint, goal: Goal, mixer: str) -> str:
    if mixer == "auto" and goal.target == "gguf" and not runtime("gguf").uses_sink_logits(teacher.architecture):
        return "recurrent"  # llama.cpp could give this teacher only windows with no sink, which lose the text
    return "auto" if mixer in ("auto", "window") and goal.recurrent is None else "recurrent"


def _check_flags(recipe: Recipe, goal: Goal, mixer: str) -> None:
    searches = [step.search for step in recipe.steps if step.search]
    if not searches and (goal.aims or mixer != "auto"):
        raise UserError(f"This recipe has no search, so it cannot follow {' or '.join(goal.aims) or '--mixer'}.")


def _following_flags(step: Step, teacher: Blueprint, goal: Goal, mixer: str, is_shipped: bool) -> Step:
    """Narrow the step's search to `--mixer`, and add a cache or take whole layers if the flags call for that."""
    if step.search is None:
        return step
    search = step.search.with_mixer(mixer)
    if goal.recurrent is not None:
        search = beside_a_cache(search)
    elif is_shipped and search.record.by_head and _wants_whole_layers(search, goal, mixer):
        search = swept_by_layer(search, goal, teacher)
    return step.model_copy(update={"search": search})


def _wants_whole_layers(search: SearchConfig, goal: Goal, mixer: str) -> bool:
    """A recurrent mixer goes into single KV heads unless the aim is a speed, or it is one that cannot be divided."""
    if goal.layers is not None or goal.has_stock_target or mixer not in ("auto", *BUILT_IN):
        return True
    return goal.speedup is not None and all(map(is_recurrent, search.menu))


def _without_needless_training(schedule: Schedule) -> Schedule:
    """A compressed cache changes none of the teacher's weights, and the usual budget does not improve on those."""
    if schedule.problem is None or schedule.problem.menu.needs_training:
        return schedule
    steps = [replace(each, step=Step(search=each.step.search)) for each in schedule.steps]
    recipe = schedule.recipe.model_copy(update={"steps": tuple(each.step for each in steps)})
    return replace(schedule, recipe=recipe, steps=steps)


def _schedule(
    name: str, recipe: Recipe, steps: Sequence[Step], model: Blueprint, teacher: Blueprint, goal: Goal
) -> Schedule:
    """Go through the steps on shapes alone. A search that has no layer left to convert is dropped with its training."""
    scheduled: list[Scheduled] = []
    whole, wanted, converted = None, 0, 0
    for step in steps:
        if step.convert is not None:
            model = model.apply(step.convert)
        problem = None
        if step.search is not None:
            if whole is None:
                whole = SearchProblem(model, teacher, goal, step.search)
                most = whole.smallest if goal.is_open else whole.evenly(whole.menu.names[0])
                wanted = whole.menu.converted(most)
            count = wanted if step.up_to is None else min(layer_count(step.up_to, teacher), wanted)
            if count <= converted and converted:
                if step.convert is not None:
                    scheduled.append(Scheduled(Step(convert=step.convert), None, model))
                continue
            problem = whole
            if goal.is_open and (step.up_to is not None or converted):
                # Trials decide how far each step gets, so the first search's model stands in for every one's.
                problem = SearchProblem(whole.menu.model, teacher, goal, step.search, most_layers=count)
            elif step.up_to is not None or converted:
                part = goal.model_copy(update={"layers": count - converted, "speedup": None, "cache": None})
                problem = SearchProblem(model, teacher, part, step.search)
            model, converted = _stand_in(problem), count
        _check_training(step, model, teacher)
        scheduled.append(Scheduled(step, problem, model))
    if goal.target is not None:
        require(model.architecture, goal.target)
    recipe = recipe.model_copy(update={"steps": tuple(each.step for each in scheduled)})
    return Schedule(name, recipe, scheduled, goal, whole)


def _stand_in(problem: SearchProblem) -> Blueprint:
    """Return a hybrid that meets the goal with evenly spaced layers, and that the target can serve."""
    menu = problem.menu
    layout = next(layout for layout in map(problem.evenly, menu.stand_ins) if problem.servable(layout))
    return menu.model.apply(menu.surgery(layout))


def layer_count(share: float, teacher: Blueprint) -> int:
    return max(round(share * teacher.architecture.decoder.num_blocks), 1)


def _check_training(step: Step, model: Blueprint, teacher: Blueprint) -> None:
    if step.train and not model.architecture.stock_class:
        trained_parts(step.train, model.architecture, teacher.architecture, same={})
    for stage in step.train:
        if isinstance(stage, LogitStage):
            check_placements(stage.placements, model.architecture)
