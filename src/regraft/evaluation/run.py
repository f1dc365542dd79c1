"""Runs an evaluation whose inputs have been checked: loads each model in turn, and gathers its figures."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from transformers import PreTrainedTokenizerBase

from regraft.data.corpus import Split
from regraft.data.sources import DataSource
from regraft.errors import out_of_memory
from regraft.evaluation.asking import task_exam
from regraft.evaluation.cost import announce
from regraft.evaluation.likelihood import measure_likelihood
from regraft.evaluation.long.plan import plan
from regraft.evaluation.long.suite import LongExam
from regraft.evaluation.metrics import Figures
from regraft.evaluation.panel import Panel
from regraft.evaluation.recall import measure_recall
from regraft.evaluation.replies import measure_replies
from regraft.evaluation.respondent import Respondent
from regraft.evaluation.scoring import NO_MEMO, Memo, common_limit
from regraft.evaluation.sizes import Sizes
from regraft.evaluation.task_figures import task_figures
from regraft.evaluation.task_list import TaskList
from regraft.evaluation.windows import mark_inside_windows
from regraft.execution.weights import Loader
from regraft.plan.cache_flags import FLAGS
from regraft.surgery.architecture import Architecture
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.parts import deduplicated
from regraft.terminal import say


@dataclass(frozen=True)
class Evaluation:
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
        memo, flags = Memo({}) if several else NO_MEMO, FLAGS if self.sizes.flags else ()

        def in_turn(loader: Loader, *measurements: Callable[[Panel, Memo], Figures]) -> None:
            teacher = Respondent.of(theirs, loader.decoder(theirs), "teacher") if theirs else None
            for at, ours in enumerate(hybrids):
                if several:
                    loader.release()
                    say(f"Measuring {ours.location} ({at + 1} of {len(hybrids)})")
                started = time.monotonic()
                model = Respondent.of(ours, loader.decoder(ours, placement), "model", placement)
                panel = Panel(model, teacher, placed[at], ours.itemsize, flags)
                for measure in measurements:
                    results[at] |= measure(panel, memo)
                seconds[at] += time.monotonic() - started
                del model, panel

        if self.loader.streamed and self.tasks.decodes:
            in_turn(self.loader.for_decoding(), self._ask)
            self.loader.release()
            in_turn(self.loader, self._read)
        else:
            in_turn(self.loader, self._ask, self._read)
        for found, architecture, taken in zip(results, placed, seconds, strict=True):
            mark_inside_windows(found, architecture, None if theirs is None else theirs.architecture)
            found["seconds"] = round(taken, 1)
        return results

    @cached_property
    def _long_exam(self) -> LongExam | None:
        jobs = plan(self.sizes.long_suite) if "long" in self.tasks.built_in else []
        return LongExam(jobs, self.tokenizer, self.seed) if jobs else None

    def _ask(self, panel: Panel, memo: Memo) -> Figures:
        """Say what the whole evaluation will cost, and measure the figures that may need decoding."""
        tokenizer, long, results = self.tokenizer, self._long_exam, Figures()
        limit = common_limit(*(each.model for each in panel.respondents))
        exams = [task_exam(task, tokenizer, limit) for task in self.tasks.scored]
        announce(panel, [*exams, long.exam] if long else exams, tokenizer, self.sizes.texts(self.tasks.built_in))
        for task, exam in zip(self.tasks.scored, exams, strict=True):
            results.setdefault("tasks", {})[task.name] = task_figures(task, panel, panel.ask(exam, tokenizer))
        if long:
            results |= long.measure(panel)
        if "generation" in self.tasks.built_in:
            results["generation"] = measure_replies(panel, tokenizer, self.sizes)
        for harness_task in self.tasks.harness_tasks:
            results.setdefault("lm_eval", {}).update(harness_task.compare(panel, tokenizer, memo.within("lm-eval")))
        return results

    def _read(self, panel: Panel, memo: Memo) -> Figures:
        """Measure the figures on given text. These need few passes, so the weights may be streamed."""
        models = panel.model.model, panel.teacher.model if panel.teacher else None
        inputs = *models, self.tokenizer, self.sources, self.split, self.sizes, self.seed
        results: Figures = {}
        if "likelihood" in self.tasks.built_in:
            results |= measure_likelihood(self.loader, *inputs, self.replies_only, memo.within("likelihood"))
        if "recall" in self.tasks.built_in:
            results["recall"] = measure_recall(*inputs, memo.within("recall"))
        return results


def _placed(architecture: Architecture, placement: str | None) -> Architecture:
    return architecture if placement is None else architecture.placed(architecture.placement(placement))
