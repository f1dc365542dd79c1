"""Carries out a run. Each part leaves its result in the journal, and is skipped if that is there."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from regraft.checkpoint.output import finish_output, naming_failures, staged, write_record
from regraft.data.generation import generate_data
from regraft.data.sources import accounting_for, mixed_in
from regraft.errors import UserError, never_missing_interrupts
from regraft.evaluation.seen import record_data
from regraft.evaluation.used import write_used
from regraft.execution.journal import METRICS, Journal
from regraft.execution.ranks import on_first_rank
from regraft.pipeline.migration import migrate_files
from regraft.pipeline.preflight import Checked
from regraft.pipeline.saved_search import copy_search, save_search
from regraft.pipeline.settings import TEACHER_KEY
from regraft.pipeline.work_folder import GENERATIONS
from regraft.recipes.recipe import Step
from regraft.recipes.schedule import Scheduled
from regraft.report.record import StepReport
from regraft.selection.context import SearchContext
from regraft.selection.own_tasks import OwnTasks
from regraft.selection.problem import SearchProblem
from regraft.selection.result import Effort, Score, SearchResult
from regraft.selection.search import Search
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.parts import deduplicated, mixer_name
from regraft.terminal import say
from regraft.training.config import FitStage, Generated, TrainingConfig
from regraft.training.streams import with_long_texts
from regraft.training.summary import Summary
from regraft.training.trainer import train


@dataclass(frozen=True)
class Trained:
    """The model that a step's training left. Its new weights are files in the journal's folder."""

    model: Blueprint
    summary: Summary
    journal: Journal

    def write_into(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.model.write_into(folder)
        shutil.copyfile(self.journal.folder / METRICS, folder / METRICS)
        write_record(folder / "training.json", self.summary)


@dataclass(frozen=True)
class _Found:
    """The latest search, which also judges any training after it."""

    search: Search
    result: SearchResult
    ends_conversion: bool


class Runner:
    """Every rank makes the same calls. Until OUT is written, a student is its source plus the journal's files."""

    def __init__(self, checked: Checked) -> None:
        run = self.run = checked.run
        assert run.output is not None and checked.tokenizer is not None
        self._checked, self._output = checked, run.output
        self.out, self.tokenizer, self.loader = run.output.path, checked.tokenizer, checked.loader
        self.journal = Journal(run.output.work.path)
        self.sources = run.data
        """The user's data and, once they are written, the teacher's generations."""
        self.generated = Effort()
        self.steps: list[StepReport] = []
        self.trained: dict[int, Trained] = {}
        """By the index of the step."""
        self.own = OwnTasks(run.tasks.each, self.loader, self.tokenizer) if run.tasks else None
        self._found: _Found | None = None

    @contextmanager
    def working(self) -> Iterator[None]:
        """Hold the work folder. The same command can finish whatever the block was doing when it was stopped."""
        work = self._output.work
        with never_missing_interrupts(), naming_failures(work.path), work.removed_when_done():
            on_first_rank(self._claim)
            with accounting_for(self.run.sources):
                yield

    def run_steps(self) -> Blueprint:
        """Have the teacher write its data, run every step, and return the model that the last one leaves."""
        for line in self.run.outlook:
            say(line)
        self._generate()
        model, steps = self.run.model, self.run.schedule.steps
        for number, scheduled in enumerate(steps, 1):
            if scheduled.problem is not None and self._found is not None and self._found.ends_conversion:
                continue
            say(f"Step {number} of {len(steps)}")
            model = self._run_step(f"step-{number}", scheduled, model)
        return model

    def write_output(self, fill: Callable[[Path], None]) -> None:
        """Have `fill` write the folder that becomes OUT, unless it did so before the run was stopped."""

        def write() -> None:
            finish_output(self.out)
            if not self._output.work.has_written_output():
                with staged(self.out, self._output.overwrite, self.run.inputs) as folder:
                    fill(folder)
                    record_data(folder, [source.path for source in self.run.sources], self._earlier_models())
                    if self.run.tasks is not None:
                        write_used(self.run.tasks.used, self.run.model, folder)
                    self._output.work.record_output(folder)

        on_first_rank(write)

    def write_hybrid(self, hybrid: Blueprint, folder: Path) -> None:
        """Write the hybrid into `folder`, with the checkpoints that its steps keep and its search."""
        if hybrid.teacher is not None and hybrid.teacher.fingerprint is None:
            known = {"fingerprint": self._checked.settings["contents"][TEACHER_KEY]}
            hybrid = replace(hybrid, teacher=hybrid.teacher.model_copy(update=known))
        hybrid.write_into(folder)
        for index, report in enumerate(self.steps):
            if report.checkpoint is not None:
                self.trained[index].write_into(folder / report.checkpoint)
        if self.run.schedule.reusable:
            search = self.journal.folder / "step-1.searching"
            save_search(self.run, self._checked.settings["contents"], search, folder)

    def _earlier_models(self) -> list[Path]:
        """Return the folders of the models whose weights or scores this run goes on from."""
        return [self.run.model.folder, *map(Path, filter(None, [self.run.reuse]))]

    def _claim(self) -> None:
        work = self._output.work
        work.lock()
        migrate_files(work.path, self._output.command, self.run.schedule.recipe.generated.path)
        work.save_settings(self._checked.settings)  # only now, since these say that the folder is in today's format

    def _generate(self) -> None:
        run, wanted = self.run, self.run.schedule.recipe.generated
        tokens = run.schedule.generated_tokens
        if not tokens or (run.data and not wanted.share):
            return
        path = self.journal.folder / GENERATIONS

        def generate() -> dict[str, float]:
            started = time.monotonic()
            made = generate_data(
                self.loader,
                self.tokenizer,
                self.journal,
                path,
                tokens=tokens,
                seed=run.seed,
                data=run.data,
                keep=wanted.path,
            )
            return {"generated_tokens": made, "seconds": time.monotonic() - started}

        self.generated = Effort(**self.journal.once("generations", generate))
        self.sources = mixed_in(run.data, path, wanted.share)

    def _run_step(self, name: str, scheduled: Scheduled, model: Blueprint) -> Blueprint:
        step, report = scheduled.step, StepReport()
        self.steps.append(report)
        if step.convert is not None:
            model, self._found = model.apply(step.convert, self.run.seed), None
        if self.run.teacher is not None:
            model = deduplicated(model, self.run.teacher)
        if scheduled.problem is None or step.search is None:
            if not step.train:
                return model
            trained = self._train(name, step, model, fitted=[])
            return trained if self._keeps_training(name, step, trained) else model

        earlier = self._found
        search, result = self._search(name, scheduled.problem.rebound(model, step.search))
        if earlier is not None and result.goal.is_open and not result.chosen.meets_goal:
            say(note := "No further layer could be converted at this quality, so the steps end here.")
            self.steps.pop()
            earlier.result.notes.append(note)
            earlier.result.effort += result.effort
            self._found = replace(earlier, ends_conversion=True)
            return model

        report.search = result
        self._found = _Found(search, result, ends_conversion=search.stops_short(result))
        keeps_fit = not step.train or step.only_if_better or isinstance(step.train[0], FitStage)
        model = search.student(result, fitted=keeps_fit or scheduled.problem.fits_sink_logits)
        say(model.architecture.layer_map())
        if not step.train:
            return model

        for note in result.notes:
            say(note)
        fitted = search.fitted_layers(result) if step.search.stands_in_for(step.train[0]) else []
        if self.trained:
            step = step.aligning_only(search.changed_layers(result))
        trained = self._train(name, step, model, fitted)
        return trained if self._keeps_training(name, step, trained) else search.student(result, fitted=True)

    def _keeps_training(self, name: str, step: Step, trained: Blueprint) -> bool:
        """Measure the trained model, if it must beat the search's weights or hold the quality that trials found."""
        found, report = self._found, self.steps[-1]
        if found is None or not (step.only_if_better or found.result.goal.is_open):
            return True
        say("Measuring whether the training helped")
        score = Score(**self.journal.once(f"{name}-score", lambda: found.search.validate(trained).model_dump()))
        report.trained_score = score
        report.discarded = not found.search.accepts(score, found.result, step.only_if_better)
        found.search.release()
        return not report.discarded

    def _search(self, name: str, problem: SearchProblem) -> tuple[Search, SearchResult]:
        journal, run = self.journal.within(f"{name}.searching"), self.run
        if (reuse := run.reuse) is not None:
            on_first_rank(lambda: copy_search(reuse, journal.folder))
        context = SearchContext(
            self.loader, problem, self.tokenizer, self.sources, run.data, run.seed, journal, self.own
        )
        search = Search(problem, context)
        say(f"Searching by {problem.config.method}")
        result = SearchResult(**self.journal.once(f"{name}-search", lambda: search.run().to_json()))
        search.release()
        if result.goal.max_kl != problem.goal.max_kl:
            raise UserError(
                f"{self.journal.folder} holds a stopped run with --max-kl {result.goal.max_kl:g}. "
                "Put that back to resume it, or delete that folder to start afresh."
            )
        return search, result

    def _train(self, name: str, step: Step, model: Blueprint, fitted: list[int]) -> Blueprint:
        """Train one step and record it. Its first stage leaves out the layers whose mixers are `fitted` already."""
        run, journal = self.run, self.journal.within(f"{name}.training")
        config = run.training or self._training_config(step)
        if step.long_texts:
            path = self.journal.folder / f"{name}-long.jsonl"
            data = with_long_texts(config.data, run.data, self.tokenizer, step.train, step.long_texts, path, run.seed)
            config = config.model_copy(update={"data": tuple(data)})
        model, summary = train(
            self.loader,
            model,
            run.teacher,
            self.tokenizer,
            config,
            journal,
            fitted=[mixer_name(layer) for layer in fitted],
            optional=step.only_if_better,
            generations=self.journal.folder / GENERATIONS,
        )
        report = self.steps[-1]
        report.training, report.discarded = summary, summary.kept_after == 0
        if step.keep:
            report.checkpoint = f"steps/{len(self.steps)}-{_describe(model)}"
        self.trained[len(self.steps) - 1] = Trained(model, summary, journal)
        return model

    def _training_config(self, step: Step) -> TrainingConfig:
        """Make the config of a recipe's step. The teacher's generations are among its data already."""
        recipe = self.run.schedule.recipe
        return TrainingConfig(
            data=tuple(self.sources),
            stages=step.train,
            generated=Generated(share=0),
            # The long texts are made of training documents, so no part of them is fit to measure on.
            held_out=recipe.held_out.model_copy(update={"data": recipe.held_out.data or tuple(self.sources)}),
            seed=self.run.seed,
            hardware=recipe.hardware,
        )


def _describe(model: Blueprint) -> str:
    if model.architecture.is_supernet:
        return "supernet"
    mixers = model.architecture.mixers
    return f"{sum(not spec.has_full_attention for spec in mixers)}-of-{len(mixers)}"
