"""What every method works with: students made from the model, and their scores, which the ranks share."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from regraft.data.batches import Batch
from regraft.data.calibration import calibration_texts
from regraft.data.corpus import Split
from regraft.data.sources import DataSource
from regraft.data.stream import TokenStream
from regraft.execution.journal import Journal
from regraft.execution.ranks import Job, on_first_rank
from regraft.execution.weights import Loader
from regraft.mixers.spec import MixerSpec
from regraft.model import RegraftForCausalLM
from regraft.model.blocks import Block
from regraft.selection.config import Sample, SearchConfig
from regraft.selection.optimiser import Layout
from regraft.selection.problem import SearchProblem
from regraft.selection.result import Effort, Score
from regraft.selection.scorer import Row, Scorer, calibration_row, packed_row
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.parts import with_mixers_of
from regraft.terminal import progress, say
from regraft.training.config import AlignStage, FitStage, Stage
from regraft.training.sinks import sink_texts, with_fitted_sinks
from regraft.training.trainer import train_quietly


class SearchContext:
    """`loader.base` is the teacher. `sources` are the user's `data` and the teacher's generations.

    Every rank makes the same calls.
    """

    def __init__(
        self,
        loader: Loader,
        problem: SearchProblem,
        config: SearchConfig,
        tokenizer: PreTrainedTokenizerBase,
        sources: Sequence[DataSource],
        seed: int,
        journal: Journal,
        data: Sequence[DataSource] = (),
    ) -> None:
        self.data = tuple(data)
        self.loader, self.problem, self.menu, self.config = loader, problem, problem.menu, config
        self.tokenizer, self.sources, self.seed, self.journal = tokenizer, tuple(sources), seed, journal
        self._held_out_reference: Tensor | None = None
        self.effort = Effort(**journal.read("effort") or {})
        self._started, self._fitted = time.monotonic() - self.effort.seconds, dict[str, Blueprint]()

    @cached_property
    def model(self) -> RegraftForCausalLM:
        return self.loader.model(self.menu.model)

    @cached_property
    def scorer(self) -> Scorer:
        return self._scorer(self.config.scoring_rows, "train")

    @cached_property
    def validation_scorer(self) -> Scorer:
        return self._scorer(self.config.checking_rows, "held_out")

    def rows(self, sample: Sample, split: Split) -> list[Row]:
        length, rows = min(sample.length, self.problem.context), list[Row]()
        for size, count in (self.problem.context, sample.long_probes), (length, sample.probes):
            texts = calibration_texts(self.tokenizer, size, split, f"{self.seed} {len(rows)}", self.data)
            rows += map(calibration_row, islice(texts, count))
        if sample.texts:
            stream = TokenStream(self.sources, self.tokenizer, length=length, split=split, seed=self.seed)
            rows += self._data_rows(stream.take(sample.texts))
        return rows

    def _data_rows(self, batch: Batch) -> list[Row]:
        return [packed_row(row) for row in batch.split(1)]

    def scores(self, label: str, layouts: Sequence[Layout], held_out: bool = False) -> list[Score]:
        """On the training split, unless `held_out`."""
        for layout in filter(self.fitted_layers, layouts):
            self.student(layout)  # the ranks fit together, before each goes off alone

        def score(layout: Layout) -> dict[str, float]:
            scorer = self.validation_scorer if held_out else self.scorer
            return scorer.score(self.swapped(self.student(layout), layout)).model_dump()

        keys = [f"{'measure' if held_out else 'score'} {layout}" for layout in layouts]
        found = self.each(label, dict(zip(keys, layouts, strict=True)), score)
        return [Score(**found[key]) for key in keys]

    def validate(self, student: Blueprint) -> Score:
        """Any model's score on the held-out rows."""
        models = self.loader.model(student), self.loader.model(self.loader.base)
        rows = self.rows(self.config.checking_rows, "held_out")
        return on_first_rank(lambda: Scorer(*models, rows, Effort(), self._held_out_reference).score({}))

    def release(self) -> None:
        """Let go of every model, once the search is over."""
        if "validation_scorer" in vars(self):
            self._held_out_reference = self.validation_scorer.reference
        for name in ("model", "scorer", "validation_scorer"):
            vars(self).pop(name, None)

    def each(
        self, label: str, jobs: Mapping[str, Job], work: Callable[[Job], Any], unit: str = "layouts"
    ) -> dict[str, Any]:
        """`Journal.each`, with its progress shown and every rank's effort counted."""
        effort, results = self.effort, {}

        def counted(job: Job) -> list[Any]:
            before = effort.scored_tokens, effort.trained_tokens
            result = [work(job), effort.scored_tokens - before[0], effort.trained_tokens - before[1]]
            effort.scored_tokens, effort.trained_tokens = before
            return result

        with progress(label, len(jobs), unit) as bar:
            for key, ((result, *tokens), is_new) in zip(jobs, self.journal.each(jobs, counted), strict=True):
                results[key] = result
                if is_new:
                    self.spend(*tokens)
                bar.advance()
        return results

    def spend(self, scored_tokens: int = 0, trained_tokens: int = 0) -> None:
        self.effort.scored_tokens += scored_tokens
        self.effort.trained_tokens += trained_tokens
        self.effort.seconds = time.monotonic() - self._started
        self.journal.write("effort", self.effort.model_dump())

    def spend_once(self, key: str, trained_tokens: int) -> None:
        """A resumed search does not count a fit again."""
        if self.journal.read(key) is None:
            self.spend(trained_tokens=self.journal.write(key, trained_tokens))

    def student(self, layout: Layout, fitted: bool = True) -> Blueprint:
        student = self.menu.model.apply(self.menu.surgery(layout), self.seed)
        for layer in self.fitted_layers(layout) if fitted else ():
            student = with_mixers_of(self.fitted_everywhere(layout[layer]), student, [layer])
        return student

    def fitted_layers(self, layout: Layout) -> list[int]:
        """A supernet's mixers have been trained."""
        menu, specs = self.menu, self.menu.specs(layout)
        new = menu.changed_layers(layout) if menu.mixers else []
        return [layer for layer in new if any(needs_fit(specs[unit]) for unit in menu.units_of(layer))]

    def swapped(self, student: Blueprint, layout: Layout) -> dict[int, Block]:
        """The student's blocks that differ from the model's."""
        blocks = self.loader.model(student).blocks
        return {layer: blocks[layer] for layer in self.menu.changed_layers(layout)}

    def train(self, student: Blueprint, stages: Iterable[Stage], journal: Journal) -> tuple[Blueprint, int]:
        return train_quietly(self.loader, student, self.tokenizer, stages, self.sources, self.seed, journal)

    def fit(self, student: Blueprint, layers: Sequence[int], key: str, what: str) -> Blueprint:
        """The closed-form fit and any alignment, done once for each `key`."""
        if key not in self._fitted:
            stages: list[Stage] = [FitStage(layers=tuple(layers)).with_tokens(self.config.fit_tokens)]
            if self.config.alignment:
                stages.append(AlignStage(layers=tuple(layers)).with_tokens(self.config.alignment))
            if self.journal.read(key) is None:
                say(f"Fitting {what} to {len(layers)} layers, on {sum(stage.tokens for stage in stages):,} tokens")
            stages = [stage.within(self.problem.context) for stage in stages]
            self._fitted[key], tokens = self.train(student, stages, self.journal.within(key))
            self.spend_once(key, tokens)
        return self._fitted[key]

    def _scorer(self, sample: Sample, split: Split) -> Scorer:
        return Scorer(self.model, self.loader.model(self.loader.base), self.rows(sample, split), self.effort)

    def fitted_everywhere(self, name: str) -> Blueprint:
        """Each mixer is fitted to its own layer of the teacher, so one fit serves every layout."""
        menu, key = self.menu, f"fit-{self.menu.names.index(name)}"
        if key in self._fitted:
            return self._fitted[key]
        student = self.student(menu.with_mixer(name, menu.open), fitted=False)
        if not menu.mixers[name].get("sink_logit"):
            return self.fit(student, menu.open, key, name)
        batches = sink_texts(self.tokenizer, self.problem.context, self.config.fit_tokens, self.data, self.seed)
        self._fitted[key] = with_fitted_sinks(self.loader, student, self.loader.base, batches, self.journal.within(key))
        self.spend_once(key, sum(len(text) for batch in batches for text in batch))
        return self._fitted[key]


def needs_fit(spec: MixerSpec) -> bool:
    """A window works as transferred, unless it has sink logits."""
    return not spec.reach or bool(getattr(spec, "sink_logit", None))
