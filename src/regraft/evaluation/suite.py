"""`regraft eval`: the quality of one model or several, with their teacher's beside it."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from regraft.checkpoint.location import read_json
from regraft.data.chat import TRACE_TOKENS, ChatFormat
from regraft.data.corpus import Split
from regraft.data.sources import DataSource, Sources, accounting_for, as_sources, check_sources, check_unseen
from regraft.errors import UserError, check_seed
from regraft.evaluation.gate import check_threshold, judge, questions_to_ask
from regraft.evaluation.likelihood import check_replies
from regraft.evaluation.metrics import Figures
from regraft.evaluation.run import Evaluation
from regraft.evaluation.seen import seen_sources
from regraft.evaluation.sizes import Sizes, lengths_up_to
from regraft.evaluation.task_list import DEFAULT_TASKS, TaskList, split_long_lengths
from regraft.evaluation.tasks import ChoiceTask, Task
from regraft.evaluation.used import read_used
from regraft.execution.opening import open_any, open_teacher
from regraft.execution.weights import Loader
from regraft.model.template_options import TemplateOptions, with_options
from regraft.model.tokenizer import common_tokenizer
from regraft.schema import parse_config
from regraft.surgery.blueprint import Blueprint, ModelSource
from regraft.surgery.overlay import Overlay
from regraft.terminal import say, say_once

_RECORDS = ("report.json", "scores.json")


def evaluate(
    model: ModelSource | Sequence[ModelSource],
    teacher: ModelSource | None = None,
    *,
    overlay: str | Path | None = None,
    data: Sources = (),
    tasks: Sequence[str] = DEFAULT_TASKS,
    context: int | None = None,
    tokens: int | None = None,
    limit: int | None = None,
    shots: int | None = None,
    answer_tokens: int | None = None,
    match: str | None = None,
    replies_only: bool = False,
    chat_template: bool = False,
    fail_under: float | None = None,
    flags: bool = True,
    placement: str | None = None,
    template_options: TemplateOptions = (),
    seed: int = 0,
) -> Figures:
    """Measure `model`, and `teacher` on the same inputs. All of `data` is taken to be unseen by the model.

    The arguments are the flags of `regraft eval`, and the result is what it prints with `--json`. For a list of models,
    each one's result is under `models`. Falling short of `fail_under` raises nothing: the result says so.
    """
    started = time.monotonic()
    tasks, long_lengths = split_long_lengths([tasks] if isinstance(tasks, str) else tasks)
    if fail_under is not None:
        check_threshold(fail_under, teacher is not None or overlay is not None)
    sizes = _sizes(context, tokens, limit, shots, answer_tokens, long_lengths, fail_under, flags)
    check_seed(seed)
    sources = as_sources(data)
    check_sources(sources)
    check_unseen(sources)

    listed = [model] if isinstance(model, str | os.PathLike | Blueprint) else list(model)
    if not listed:
        raise UserError("There is no model to measure.")
    if overlay is not None and teacher is None:
        if len(listed) > 1:
            raise UserError("--overlay compares a model with itself. Give one model, or add --teacher.")
        teacher = listed[0]
    hybrids = [open_any(each, overlay) for each in listed]
    theirs = None if teacher is None else open_teacher(teacher, hybrids[0])
    context_limit = _common_limit(*hybrids, theirs)
    longest = max([context or 0, *long_lengths])
    if longest > context_limit:
        raise UserError(f"A context of {longest:,} tokens is past the model's limit of {context_limit:,}.")
    if context is None and (planned := _planned_context(hybrids, overlay)):
        sizes = sizes.model_copy(update={"lengths": lengths_up_to(min(planned, context_limit))})
    tokenizer, sizes = with_options(_common_tokenizer(hybrids, theirs), template_options), sizes.within(context_limit)
    if answer_tokens is None and ChatFormat(tokenizer).thinks:
        sizes = sizes.model_copy(update={"answer_tokens": sizes.answer_tokens + TRACE_TOKENS})
    if sources or replies_only:
        tasks.append("likelihood")
    task_list = TaskList.read(tasks, tokenizer, sizes, context_limit, seed, match, chat_template, read_used(hybrids))
    if replies_only:
        check_replies(sources, theirs is not None, tokenizer, sizes)
    if fail_under is not None and not task_list.has_scores:
        raise UserError("--fail-under needs a task with a score. Add --task long, a benchmark, or --task NAME=FILE.")

    task_files = [str(path) for task in task_list.scored if isinstance(task, Task) for path in task.files]
    trained_on = [_trained_on(ours, [*(source.path for source in sources), *task_files]) for ours in hybrids]
    evaluation = Evaluation(
        Loader(theirs or hybrids[0]), task_list, tokenizer, sources, "all", sizes, seed, replies_only
    )
    with accounting_for(sources):
        each = evaluation.run(hybrids, theirs, placement)
    for found, seen in zip(each, trained_on, strict=True):
        for key in ("likelihood", "long_context"):
            if key in found and any(source in found[key]["text"] for source in seen):
                found[key]["trained_on"] = True
        if fail_under is not None:
            found["fail_under"] = judge(found, fail_under, "long" in task_list.built_in)
    if isinstance(model, str | os.PathLike | Blueprint):
        return each[0]
    results: Figures = {"models": [{"model": _name(one), **found} for one, found in zip(listed, each, strict=True)]}
    if fail_under is not None:
        results["fail_under"] = {"threshold": fail_under, "passed": all(one["fail_under"]["passed"] for one in each)}
    return results | {"seconds": round(time.monotonic() - started, 1)}


def evaluate_with(
    loader: Loader,
    ours: Blueprint,
    theirs: Blueprint | None,
    tokenizer: PreTrainedTokenizerBase,
    sources: Sequence[DataSource],
    split: Split,
    sizes: Sizes,
    seed: int = 0,
    tasks: Sequence[str] = DEFAULT_TASKS,
    loaded: Sequence[Task | ChoiceTask] = (),
) -> Figures:
    """Evaluate on one `split` of the sources, at any `sizes`, and on tasks that are already `loaded` too.

    The teacher, if there is one, is `loader.base`.
    """
    context_limit = _common_limit(ours, theirs)
    sizes = sizes.within(context_limit)
    task_list = TaskList.read(tasks, tokenizer, sizes, context_limit, seed)
    task_list.scored.extend(loaded)
    return Evaluation(loader, task_list, tokenizer, sources, split, sizes, seed).run([ours], theirs, None)[0]


def _sizes(
    context: int | None,
    tokens: int | None,
    limit: int | None,
    shots: int | None,
    answer_tokens: int | None,
    long_lengths: list[int],
    fail_under: float | None,
    flags: bool,
) -> Sizes:
    """Without a `limit`, a gate gets as many questions as it could pass on."""
    usual, wanted = Sizes(), 0 if fail_under is None else questions_to_ask(fail_under)
    given = {
        "lengths": None if context is None else lengths_up_to(context),
        "tokens": tokens,
        "questions": max(usual.questions, wanted) if limit is None else limit,
        "shots": shots,
        "answer_tokens": answer_tokens,
        "long_suite": {
            "lengths": long_lengths,
            "questions": max(usual.long_suite.questions, wanted) if limit is None else limit,
        },
        "flags": flags,
    }
    return parse_config(Sizes, {name: value for name, value in given.items() if value is not None}, "eval")


def _planned_context(models: Sequence[Blueprint], overlay: str | Path | None) -> int:
    """Return the longest context that any of the models was made for, or 0 if there is no record of one."""
    if overlay is not None:
        return Overlay.read(overlay).context or 0
    contexts = [0]
    for path in filter(None, (model.location.file(name) for model in models for name in _RECORDS)):
        with suppress(UserError, KeyError, TypeError, ValueError):  # another tool's file may have the same name
            contexts.append(int(read_json(path)["goal"]["context"]))
    return max(contexts)


def _trained_on(model: Blueprint, sources: Sequence[str]) -> list[str]:
    seen = seen_sources(model.location, sources)
    for source in seen:
        say(f"{model.location} was trained or calibrated on {source}, so figures on it flatter the model.")
    return seen


def _common_limit(*models: Blueprint | None) -> int:
    return min(one.architecture.context_limit for one in models if one is not None)


def _common_tokenizer(hybrids: Sequence[Blueprint], theirs: Blueprint | None) -> PreTrainedTokenizerBase:
    """Return the first model's tokenizer, so that all models get the same tokens."""
    first, tokenizer = hybrids[0].location, common_tokenizer(hybrids[0], theirs)
    for ours in hybrids[1:]:
        other = common_tokenizer(ours, None)
        if other.get_vocab() != tokenizer.get_vocab():
            raise UserError(f"{first} and {ours.location} have different tokenizers. Measure them one at a time.")
        if other.chat_template != tokenizer.chat_template:
            say_once(f"{ours.location} has another chat template. To ask all alike, that of {first} is used.")
    return tokenizer


def _name(model: ModelSource) -> str:
    return str(model.location if isinstance(model, Blueprint) else model)
