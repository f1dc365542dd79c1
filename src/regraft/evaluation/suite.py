"""`regraft eval`: the quality of one model or several, with their teacher's beside it."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedTokenizerBase

from regraft.data.chat import TRACE_TOKENS, ChatFormat
from regraft.data.corpus import Split
from regraft.data.sources import DataSource, Sources, accounting_for, as_sources, check_sources, check_unseen
from regraft.errors import UserError, check_seed, out_of_memory
from regraft.evaluation.asking import ask
from regraft.evaluation.likelihood import check_replies, measure_likelihood
from regraft.evaluation.long.suite import measure_long_suite
from regraft.evaluation.metrics import Figures
from regraft.evaluation.recall import measure_recall
from regraft.evaluation.replies import measure_replies
from regraft.evaluation.scoring import NO_MEMO, Memo
from regraft.evaluation.sizes import Sizes, lengths_up_to
from regraft.evaluation.task_figures import task_figures
from regraft.evaluation.task_list import DEFAULT_TASKS, TaskList, split_long_lengths
from regraft.evaluation.verdict import check_threshold, verdict
from regraft.evaluation.windows import mark_inside_windows
from regraft.execution.weights import Loader
from regraft.model import RegraftForCausalLM
from regraft.model.template_options import TemplateOptions, with_options
from regraft.model.tokenizer import common_tokenizer
from regraft.schema import parse_config
from regraft.surgery.architecture import Architecture
from regraft.surgery.blueprint import Blueprint, ModelSource, as_blueprint
from regraft.surgery.parts import deduplicated
from regraft.terminal import say, say_once

_Measurement = Callable[[RegraftForCausalLM, RegraftForCausalLM | None, Memo], Figures]


def evaluate(
    model: ModelSource | Sequence[ModelSource],
    teacher: ModelSource | None = None,
    *,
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
    given = {
        "lengths": None if context is None else lengths_up_to(context),
        "tokens": tokens,
        "questions": limit,
        "shots": shots,
        "answer_tokens": answer_tokens,
        "long_suite": {"lengths": long_lengths} if limit is None else {"lengths": long_lengths, "questions": limit},
    }
    sizes = parse_config(Sizes, {name: value for name, value in given.items() if value is not None}, "eval")
    check_seed(seed)
    sources = as_sources(data)
    check_sources(sources)
    check_unseen(sources)

    listed = [model] if isinstance(model, str | os.PathLike | Blueprint) else list(model)
    if not listed:
        raise UserError("There is no model to measure.")
    hybrids, theirs = [*map(as_blueprint, listed)], None if teacher is None else as_blueprint(teacher)
    context_limit = _common_limit(*hybrids, theirs)
    longest = max([context or 0, *long_lengths])
    if longest > context_limit:
        raise UserError(f"A context of {longest:,} tokens is past the model's limit of {context_limit:,}.")
    tokenizer, sizes = with_options(_common_tokenizer(hybrids, theirs), template_options), sizes.within(context_limit)
    if answer_tokens is None and ChatFormat(tokenizer).thinks:
        sizes = sizes.model_copy(update={"answer_tokens": sizes.answer_tokens + TRACE_TOKENS})
    if sources or replies_only:
        tasks.append("likelihood")
    task_list = TaskList.read(tasks, tokenizer, sizes, context_limit, seed, match, chat_template)
    if replies_only:
        check_replies(sources, theirs is not None, tokenizer, sizes)
    if fail_under is not None:
        check_threshold(fail_under, task_list, theirs is not None)

    evaluation = _Evaluation(
        Loader(theirs or hybrids[0]), task_list, tokenizer, sources, "all", sizes, seed, replies_only
    )
    with accounting_for(sources):
        each = evaluation.run(hybrids, theirs, placement)
    if fail_under is not None:
        each = [found | {"fail_under": verdict(found, fail_under, task_list)} for found in each]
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
    placement: str | None = None,
) -> Figures:
    """Evaluate on one `split` of the sources, and at any `sizes`. The teacher, if there is one, is `loader.base`."""
    context_limit = _common_limit(ours, theirs)
    sizes = sizes.within(context_limit)
    task_list = TaskList.read(tasks, tokenizer, sizes, context_limit, seed)
    return _Evaluation(loader, task_list, tokenizer, sources, split, sizes, seed).run([ours], theirs, placement)[0]


@dataclass(frozen=True)
class _Evaluation:
    """The settings that decide which inputs a model gets."""

    loader: Loader
    tasks: TaskList
    tokenizer: PreTrainedTokenizerBase
    sources: Sequence[DataSource]
    split: Split
    sizes: Sizes
    seed: int
    replies_only: bool = False

    @out_of_memory("Lower --context.")
    @torch.no_grad()
    def run(self, hybrids: Sequence[Blueprint], theirs: Blueprint | None, placement: str | None) -> list[Figures]:
        """Measure each hybrid in turn, so that only one is in memory beside the teacher."""
        placed, several = [_placed(ours.architecture, placement) for ours in hybrids], len(hybrids) > 1
        hybrids = [deduplicated(ours, self.loader.base) for ours in hybrids]
        results, seconds = [Figures() for _ in hybrids], [0.0] * len(hybrids)
        memo = Memo({}) if several else NO_MEMO

        def in_turn(loader: Loader, *measurements: _Measurement) -> None:
            teacher = None if theirs is None else loader.model(theirs)
            for at, ours in enumerate(hybrids):
                if several:
                    loader.release()
                    say(f"Measuring {ours.location} ({at + 1} of {len(hybrids)})")
                started, model = time.monotonic(), loader.model(ours, placement)
                for measure in measurements:
                    results[at] |= measure(model, teacher, memo)
                seconds[at] += time.monotonic() - started
                del model

        if self.loader.streamed and self.tasks.decodes:
            in_turn(self.loader, self._read)
            in_turn(self.loader.for_decoding(), self._write)
        else:
            in_turn(self.loader, self._read, self._write)
        for found, architecture, taken in zip(results, placed, seconds, strict=True):
            mark_inside_windows(found, architecture, None if theirs is None else theirs.architecture)
            found["seconds"] = round(taken, 1)
        return results

    def _read(self, model: RegraftForCausalLM, teacher: RegraftForCausalLM | None, memo: Memo) -> Figures:
        """Measure the figures on given text. These need few passes, so the weights may be streamed."""
        inputs = model, teacher, self.tokenizer, self.sources, self.split, self.sizes, self.seed
        results: Figures = {}
        if "likelihood" in self.tasks.built_in:
            results |= measure_likelihood(self.loader, *inputs, self.replies_only, memo.within("likelihood"))
        if "recall" in self.tasks.built_in:
            results["recall"] = measure_recall(*inputs, memo.within("recall"))
        return results

    def _write(self, model: RegraftForCausalLM, teacher: RegraftForCausalLM | None, memo: Memo) -> Figures:
        """Measure the figures that may need decoding."""
        tokenizer, sizes, results = self.tokenizer, self.sizes, Figures()
        if "generation" in self.tasks.built_in:
            results["generation"] = measure_replies(model, teacher, tokenizer, sizes, memo.within("generation"))
        if "long" in self.tasks.built_in and sizes.long_suite.questions:
            results |= measure_long_suite(model, teacher, tokenizer, sizes.long_suite, self.seed, memo.within("long"))
        for task in self.tasks.scored:
            ours = ask(task, model, tokenizer)
            theirs = None if teacher is None else memo.once(("task", task.name), ask, task, teacher, tokenizer)
            results.setdefault("tasks", {})[task.name] = task_figures(task, ours, theirs)
        for harness_task in self.tasks.harness_tasks:
            found = harness_task.compare(model, teacher, tokenizer, memo.within("lm-eval"))
            results.setdefault("lm_eval", {}).update(found)
        return results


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


def _placed(architecture: Architecture, placement: str | None) -> Architecture:
    return architecture if placement is None else architecture.placed(architecture.placement(placement))


def _name(model: ModelSource) -> str:
    return str(model.location if isinstance(model, Blueprint) else model)
