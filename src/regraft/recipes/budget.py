"""`--tokens`: scales a recipe's searches, training, generation and report to one budget. Imports no torch."""

import math

from regraft.evaluation.sizes import Sizes
from regraft.perf.goal import Goal
from regraft.recipes.recipe import Recipe, Step
from regraft.surgery.architecture import Architecture
from regraft.training.config import Generated, Stage

_USUAL_GENERATED, _USUAL_GENERATED_SHARE = 32_768, 0.4
_FEWEST_GENERATED = 4096  # fewer leave too few documents to hold any out
_MOST_GENERATED = 1 << 22  # a budget that wants more should bring data
_FEWEST_MEASURED = 1024


def scaled_recipe(recipe: Recipe, tokens: int | None, searched: int, teacher: Architecture, goal: Goal) -> Recipe:
    """Return the recipe on a budget of `tokens`. As it stands, its searches train on `searched` tokens."""
    scale = 1.0 if tokens is None else _scale(tokens, searched, recipe.stage_tokens)
    limit = teacher.context_limit
    changes = {
        "steps": tuple(_scaled_step(step, scale, limit) for step in recipe.steps),
        "generated": _scaled_generation(recipe.generated, scale, limit),
        "held_out": recipe.held_out.model_copy(update={"tokens": _measured_tokens(recipe.held_out.tokens, scale)}),
        "report": scaled_report(recipe.report, min(scale, 1), goal),
    }
    return recipe.model_copy(update=changes)


def scaled_report(sizes: Sizes, scale: float, goal: Goal) -> Sizes:
    """Shrink a report by `scale`, and have it measure at the goal's context if the user named one."""
    changes: dict[str, object] = {"tokens": _measured_tokens(sizes.tokens, scale)}
    for name in ("depths", "key_rows", "long_texts", "replies"):
        if count := getattr(sizes, name):
            changes[name] = max(round(count * scale), 1)
    suite = sizes.long_suite.scaled(scale)
    if "context" in goal.model_fields_set:
        shorter = tuple(length for length in sizes.lengths if length < goal.context)
        # A suite with lengths of its own measures the whole context, so the recall probes need not.
        changes["lengths"] = shorter if shorter and suite.lengths else (*shorter, goal.context)
        suite = suite.model_copy(update={"lengths": (goal.context,)})
    return sizes.model_copy(update=changes | {"long_suite": suite})


def _scale(tokens: int, searched: int, trained: int) -> float:
    """Searches shrink with a small budget, but a large one goes wholly to training."""
    if tokens < searched + trained:
        return tokens / (searched + trained)
    return (tokens - searched) / trained if trained else 1.0


def _scaled_step(step: Step, scale: float, limit: int) -> Step:
    search = None if step.search is None else step.search.scaled(scale)
    stages = tuple(_scaled_stage(stage, scale, limit) for stage in step.train)
    return step.model_copy(update={"search": search, "train": stages})


def _scaled_stage(stage: Stage, scale: float, limit: int) -> Stage:
    # A larger budget is spent half on more steps and half on larger ones, which is what gives many ranks their rows.
    grown = stage.model_copy(update={"batch_tokens": round(stage.batch_tokens * math.sqrt(max(scale, 1)))})
    return grown.with_tokens(max(round(stage.tokens * scale), 2)).within(limit)


def _scaled_generation(generated: Generated, scale: float, limit: int) -> Generated:
    usual = generated.tokens or _USUAL_GENERATED
    fewest, most = min(usual, _FEWEST_GENERATED, 8 * limit), max(usual, _MOST_GENERATED)
    share = generated.share if "share" in generated.model_fields_set else _USUAL_GENERATED_SHARE
    return Generated(tokens=min(max(round(usual * scale), fewest), most), share=share)


def _measured_tokens(usual: int, scale: float) -> int:
    return min(max(round(usual * scale), _FEWEST_MEASURED), usual)
