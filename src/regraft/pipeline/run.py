"""Carries out a schedule. Each part leaves its result in the journal, and is skipped if that is there."""

import math
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from regraft.data.chat import ChatFormat
from regraft.data.generation import generate_data
from regraft.data.sources import DataSource, accounting_for, mixed_in
from regraft.data.stream import TokenStream
from regraft.errors import UserError
from regraft.execution.journal import Journal
from regraft.execution.ranks import join_ranks, on_first_rank
from regraft.execution.weights import Loader
from regraft.model.device import DTYPES
from regraft.model.template_options import with_options
from regraft.model.tokenizer import load_tokenizer, tokenizer_fingerprint
from regraft.perf.devices import weight_cost
from regraft.pipeline.measuring import History, write_report
from regraft.pipeline.migration import migrate
from regraft.pipeline.request import WORK_SUFFIX, Request
from regraft.pipeline.saved_search import check_reuse, restore_search, save_search
from regraft.pipeline.train_checkpoint import write_trained
from regraft.recipes.recipe import Step
from regraft.recipes.schedule import Scheduled
from regraft.report.record import Report, StepReport
from regraft.selection.problem import SearchProblem
from regraft.selection.result import Effort, Score, SearchResult
from regraft.selection.search import Search, check_task
from regraft.surgery.blueprint import Blueprint, open_model
from regraft.surgery.parts import deduplicated, mixer_name
from regraft.terminal import say
from regraft.training.config import FitStage, Generated, TrainingConfig
from regraft.training.sharding import check_split
from regraft.training.streams import with_long_texts
from regraft.training.summary import Summary
from regraft.training.trainer import parts_by_stage, train

_CHECKED_LENGTH = 256


class Retrofit:
    """Every rank makes the same calls. Until OUT is written, a student is its teacher plus the journal's files."""

    def __init__(self, request: Request) -> None:
        self.request, self.recipe, self.teacher = request, request.schedule.recipe, request.teacher
        self.tokenizer = with_options(load_tokenizer(self.teacher), request.flags.get("template_options", ()))
        self.sources, self.tokenizer_fingerprint = request.data, tokenizer_fingerprint(self.tokenizer)
        ChatFormat(self.tokenizer)  # a broken template is refused now
        if request.data:
            TokenStream(request.data, self.tokenizer, length=_CHECKED_LENGTH)  # and so is data that it rejects
        ranks = self.recipe.hardware.tensor_parallel
        self.loader = Loader(self.teacher, DTYPES.get(self.recipe.dtype or ""), ranks)
        # Mistakes in these are told now, not after hours.
        join_ranks(ranks)
        for step, like in ((each.step, each.student) for each in request.schedule.steps):
            if step.search is not None:
                check_task(step.search, request.seed)
            if step.train:
                check_split(like.architecture, ranks)
                parts_by_stage(self.loader, like, self.teacher, step.train, step.only_if_better)
        if request.reuse is not None:
            on_first_rank(lambda: check_reuse(request, self.tokenizer_fingerprint))
        self.weight_cost = weight_cost(request.schedule.goal, self.teacher)
        self.journal = Journal.beside(request.out, WORK_SUFFIX)
        self._kept: dict[str, Callable[[Path], object]] = {}

    def complete(self) -> Report:
        out = self.request.out
        settings = on_first_rank(lambda: self.request.settings(self.weight_cost, self.tokenizer_fingerprint))
        with self.journal.claimed(settings), accounting_for(self.request.sources):
            migrate(self.journal)
            generated = self._generate()
            model, steps = self.teacher, []
            for number, scheduled in enumerate(self.request.schedule.steps, 1):
                say(f"Step {number} of {len(self.request.schedule.steps)}")
                model, step = self._step(f"step-{number}", scheduled, model)
                steps.append(step)
            self.journal.write_output(out, self.request.overwrite, self.request.inputs, partial(self._write, model))
            return write_report(self.loader, out, self.tokenizer, self._history(steps, generated), self.recipe.report)

    def _history(self, steps: list[StepReport], generated: Effort) -> History:
        request, searches = self.request, [step.search for step in steps if step.search]
        # The search settles the speed-up when the request names no aim.
        speedup = request.schedule.goal.speedup or (searches[-1].goal.speedup if searches else None)
        seconds = sum(search.effort.seconds for search in searches)
        notes = [note for search in searches for note in search.notes]
        notes += [f"The search's scores are those of {request.reuse}."] * (request.reuse is not None)
        notes += ["Training did not improve on the search's weights, so they were kept."] * any(
            step.discarded for step in steps
        )
        return History(
            command=request.command,
            teacher=request.source,
            recipe=request.schedule.name,
            goal=request.schedule.goal.model_copy(update={"speedup": speedup, "weight_cost": self.weight_cost}),
            steps=steps,
            data=request.data,
            sources=self.sources,
            seed=request.seed,
            generated_tokens=generated.generated_tokens,
            seconds=generated.seconds + seconds + sum(step.training.seconds for step in steps if step.training),
            notes=notes,
            reuse_command=self._reuse_command(searches),
        )

    def _reuse_command(self, searches: list[SearchResult]) -> str | None:
        """For half of this hybrid's KV cache or, where that is near the least possible, for half of its saving."""
        schedule = self.request.schedule
        if not schedule.reusable or schedule.problem is None or schedule.goal.layers is not None:
            return None
        share = searches[0].chosen.cache_ratio
        share = share / 2 if share / 2 > 2 * schedule.problem.smallest_share else (1 + share) / 2
        return self.request.command_for(float(f"{share:.2g}")) if share < 0.99 else None

    def _generate(self) -> Effort:
        wanted, path, seed = self.recipe.generated, self.journal.folder / "generations.jsonl", self.request.seed
        if self.request.data and not wanted.share:
            return Effort()

        def generate() -> dict[str, float]:
            started = time.monotonic()
            tokens = generate_data(
                self.loader,
                self.tokenizer,
                self.journal,
                path,
                tokens=wanted.tokens or 0,
                seed=seed,
                data=self.request.data,
            )
            return {"generated_tokens": tokens, "seconds": time.monotonic() - started}

        self.sources = mixed_in(self.request.data, path, wanted.share)
        return Effort(**self.journal.once("generations", generate))

    def _step(self, name: str, scheduled: Scheduled, model: Blueprint) -> tuple[Blueprint, StepReport]:
        step, report, seed, fitted = scheduled.step, StepReport(), self.request.seed, list[str]()
        if step.convert is not None:
            model = model.apply(step.convert, seed)
        if step.search is not None and scheduled.goal is not None:
            goal = scheduled.goal.model_copy(update={"weight_cost": self.weight_cost})
            problem, journal = SearchProblem(model, self.teacher, goal, step.search), self._searching(name)
            search = Search(self.loader, problem, self.tokenizer, self.sources, self.request.data, seed, journal)
            say(f"Searching by {step.search.method}")
            report.search = SearchResult(**self.journal.once(f"{name}-search", lambda: search.run().to_json()))
            search.release()
            if report.search.goal.max_kl != goal.max_kl:
                raise UserError(
                    f"{self.journal.folder} holds a stopped run with --max-kl {report.search.goal.max_kl:g}. "
                    "Put that back to resume it, or delete that folder to start afresh."
                )
            if not step.train or isinstance(step.train[0], FitStage) or problem.fits_sink_logits:
                fitted = [*map(mixer_name, search.fitted_layers(report.search))]
            model = search.student(report.search, bool(fitted))
            say(model.architecture.layer_map())
        if not step.train:
            return model, report

        enough = step.search is not None and step.search.stands_in_for(step.train[0])
        trained, report.training, write = self._train(name, step, model, fitted if enough else [])
        if step.only_if_better and report.search is not None:
            say("Measuring whether the training helped")
            score = self.journal.once(f"{name}-score", lambda: search.validate(trained).model_dump())
            report.trained_score = Score(**score)
            # The search measured its new recurrent mixers after a fit, so its figure holds only if that was kept.
            as_measured = bool(fitted) or all(each.reach for spec in model.architecture.mixers for each in spec.members)
            past_bound = report.trained_score.kl > (report.search.goal.max_kl or math.inf)
            worse = past_bound or report.search.chosen.damage <= report.trained_score.damage
            report.discarded = as_measured and worse
        if step.keep:
            report.checkpoint = f"steps/{name.removeprefix('step-')}-{_describe(trained)}"
            self._kept[report.checkpoint] = write
        return model if report.discarded else trained, report

    def _searching(self, name: str) -> Journal:
        journal, reuse = self.journal.within(f"{name}.searching"), self.request.reuse
        if reuse is not None:
            on_first_rank(lambda: restore_search(reuse, journal))
        return journal

    def _train(
        self, name: str, step: Step, model: Blueprint, fitted: list[str]
    ) -> tuple[Blueprint, Summary, Callable[[Path], object]]:
        """Third, what writes the step's checkpoint into a folder."""
        if (summary := self.journal.within(name).read("training")) is not None:  # an earlier release finished it
            folder = self.journal.folder / name
            copy = partial(shutil.copytree, folder, dirs_exist_ok=True)
            return deduplicated(open_model(folder), self.teacher), Summary(**summary), copy
        config = TrainingConfig(
            data=tuple(self._training_data(step, self.journal.folder / f"{name}-long.jsonl")),
            stages=step.train,
            generated=Generated(share=0),
            # The long texts are made of training documents, so no part of them is fit to measure on.
            held_out=self.recipe.held_out.model_copy(update={"data": self.recipe.held_out.data or tuple(self.sources)}),
            seed=self.request.seed,
            hardware=self.recipe.hardware,
        )
        journal = self.journal.within(f"{name}.training")
        trained, summary = train(
            self.loader, model, self.teacher, self.tokenizer, config, journal, fitted, step.only_if_better
        )
        return trained, summary, partial(write_trained, trained=trained, summary=summary, journal=journal)

    def _training_data(self, step: Step, path: Path) -> list[DataSource]:
        if not step.long_texts:
            return self.sources
        data, seed = self.request.data, self.request.seed
        return with_long_texts(self.sources, data, self.tokenizer, step.train, step.long_texts, path, seed)

    def _write(self, model: Blueprint, folder: Path) -> None:
        model.write_into(folder)
        for name, write in self._kept.items():
            (folder / name).mkdir(parents=True)
            write(folder / name)
        if self.request.schedule.reusable:
            save_search(self.request, self.tokenizer_fingerprint, self.journal.within("step-1.searching"), folder)


def _describe(model: Blueprint) -> str:
    mixers = model.architecture.mixers
    if model.architecture.is_supernet:
        return "supernet"
    return f"{sum(spec.bounded for spec in mixers)}-of-{len(mixers)}"
