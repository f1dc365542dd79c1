"""What every method works with: rows of text, the hybrid of any layout, and scores, which the ranks share."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from regraft.data.batches import Batch
from regraft.data.calibration import CalibrationText, calibration_texts
from regraft.data.chat import ChatFormat
from regraft.data.corpus import Split
from regraft.data.sources import DataSource
from regraft.data.stream import TokenStream
from regraft.data.task_texts import besides_own, task_texts
from regraft.data.traces import TRACES, Exchange, trace_text, write_traces
from regraft.execution.journal import Journal
from regraft.execution.ranks import Job, on_first_rank
from regraft.execution.weights import Loader
from regraft.mixers.attention.cache_spec import CACHE_TENSORS
from regraft.mixers.attention.spec import SCORER
from regraft.mixers.per_head.spec import PerHeadSpec
from regraft.model import RegraftForCausalLM
from regraft.model.blocks import Block
from regraft.plan.weight import Weight, take
from regraft.selection.cache_menu import CacheMenu
from regraft.selection.config import Sample
from regraft.selection.menu import Layout
from regraft.selection.own_tasks import OwnTasks
from regraft.selection.problem import SearchProblem
from regraft.selection.result import Effort, Score
from regraft.selection.saved import SavedScore, check_journal, check_result
from regraft.selection.scorer import ScoredRow, Scorer, calibration_row, document_rows, packed_row
from regraft.selection.task_parts import MOST_CALIBRATION_TEXTS
from regraft.surgery.blocks import within
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.parts import mixer_name
from regraft.terminal import progress, say
from regraft.training.caches import cache_texts, with_fitted_caches
from regraft.training.calibration import with_outputs_by_head
from regraft.training.config import AlignStage, FitStage, Stage
from regraft.training.scorers import scorer_texts, with_fitted_scorers
from regraft.training.sinks import sink_texts, with_fitted_sinks
from regraft.training.trainer import train_quietly

_SHORT_ROW = 512


class SearchContext:
    """`loader.base` is the teacher. `sources` are the user's `data` and the teacher's generations.

    The prompts of the user's `own` tasks take the place of calibration texts. Every rank makes the same calls.
    """

    def __init__(
        self,
        loader: Loader,
        problem: SearchProblem,
        tokenizer: PreTrainedTokenizerBase,
        sources: Sequence[DataSource],
        data: Sequence[DataSource],
        seed: int,
        journal: Journal,
        own: OwnTasks | None = None,
    ) -> None:
        self.own = own
        self.loader, self.tokenizer, self.seed, self.journal = loader, tokenizer, seed, journal
        self.menu, self.config, self.length = problem.menu, problem.config, problem.context
        self._sources, self._data = tuple(sources), tuple(data)
        on_first_rank(lambda: check_journal(journal.folder, problem))
        self.effort = Effort(**journal.read("effort") or {})
        self._started = time.monotonic() - self.effort.seconds
        self._fits: dict[str, Blueprint] = {}
        self._held_out_reference: Tensor | None = None

    # Rows and scores

    @cached_property
    def model(self) -> RegraftForCausalLM:
        return self.loader.model(self.menu.model)

    @cached_property
    def scoring_rows(self) -> list[ScoredRow]:
        return self.rows(self.config.scoring_rows, "train", packed=not self.config.record.by_head)

    @cached_property
    def checking_rows(self) -> list[ScoredRow]:
        return self.rows(self.config.checking_rows, "held_out", packed=not self.config.record.by_head)

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.loader.decoder(self.loader.base), self.scoring_rows, self.effort)

    @cached_property
    def _held_out_scorer(self) -> Scorer:
        return Scorer(self.loader.decoder(self.loader.base), self.checking_rows, self.effort)

    def scores(self, label: str, layouts: Sequence[Layout], held_out: bool = False) -> list[Score]:
        """Measure each layout, on the scoring rows or on the held-out ones."""
        verb = f"measure on {self.config.checking_rows}" if held_out else "score"  # a bound has rows of its own
        names = [f"{verb} {layout}" for layout in layouts]
        keys = self.keys(names, held_out)
        for key, layout in zip(keys, layouts, strict=True):
            if self.fitted_layers(layout) and self.journal.read(key) is None:
                self.student(layout)  # the ranks fit together, before each goes off alone

        def score(layout: Layout) -> dict[str, float]:
            scorer = self._held_out_scorer if held_out else self.scorer
            if self.menu.changed_layers(layout) == self.menu.open:  # so no work can be shared with another layout
                return scorer.score(self.loader.decoder(self.student(layout))).model_dump()
            return scorer.score_swapped(self.model, self.swapped(self.student(layout), layout)).model_dump()

        found = self.each(label, dict(zip(keys, layouts, strict=True)), score, SavedScore)
        return [Score(**found[key]) for key in keys]

    def validate(self, student: Blueprint) -> Score:
        """Score any model on the held-out rows."""
        scorer = Scorer(self.loader.decoder(self.loader.base), self.checking_rows, Effort(), self._held_out_reference)
        return on_first_rank(lambda: scorer.score(self.loader.decoder(student)))

    def release(self) -> None:
        """Free every model. The teacher's outputs on the held-out rows are kept for `validate`."""
        if "_held_out_scorer" in vars(self):
            self._held_out_reference = self._held_out_scorer.reference
        for name in ("model", "scorer", "_held_out_scorer"):
            vars(self).pop(name, None)

    def rows(self, sample: Sample, split: Split, packed: bool = True) -> list[ScoredRow]:
        """Draw the sample. A row of the data holds several documents if `packed`, and otherwise one."""
        length, rows = min(sample.length, self.length), list[ScoredRow]()
        supply = task_texts if isinstance(self.menu, CacheMenu) else calibration_texts
        probes = [(self.length, sample.long_probes), (length, sample.probes)]
        if self.own is not None:
            rows += map(calibration_row, self.own.texts(split, max(sample.long_probes + sample.probes, 1)))
        for size, count in [] if self.own and self.own.reach(self.length) else probes:
            texts = supply(self.tokenizer, size, split, f"{self.seed} {len(rows)}", self._data)
            rows += map(calibration_row, besides_own(texts, count))
        if sample.texts:
            stream = TokenStream(self._sources, self.tokenizer, length=length, split=split, seed=self.seed)
            batch = stream.take(sample.texts)
            rows += map(packed_row, batch.split(1)) if packed else document_rows(batch)
        return rows + [calibration_row(text) for text in self._traces(split)]

    def gate_rows(self, fewest: int) -> list[ScoredRow]:
        return [packed_row(row) for row in self._short_rows(self.config.gate_budget, fewest, self.seed + 2)]

    def gate_probes(self) -> list[ScoredRow]:
        """Return rows that are scored at their answers alone. The user's prompts may be too long to run backward."""
        length = min(self.config.scoring_rows.length, self.length)
        texts = calibration_texts(self.tokenizer, length, "train", f"{self.seed} 0", self._data)
        rows = map(calibration_row, islice(texts, self.config.gate_probes))
        return [replace(row, text=row.answers) for row in rows if len(row.answers)]

    def _short_rows(self, tokens: int, fewest: int, seed: int) -> Sequence[Batch]:
        """Cut a budget into at least `fewest` rows of the training data. Another `seed` draws another sample."""
        length = max(min(_SHORT_ROW, self.length, tokens // fewest), 2)
        stream = TokenStream(self._sources, self.tokenizer, length=length, split="train", seed=seed)
        return stream.take(max(tokens // length, fewest)).split(1)

    def _traces(self, split: Split) -> list[CalibrationText]:
        return [trace_text(*each) for each in self._written_traces[split == "held_out" :: 2]]

    @cached_property
    def _written_traces(self) -> list[Exchange]:
        """The teacher's traces, if it reasons. Its replies to the user's own tasks are traces already.

        The ranks first ask for them together, when they fit the caches.
        """
        if not self.config.trace_length or self.own is not None or not ChatFormat(self.tokenizer).thinks:
            return []

        def write() -> list[Exchange]:
            teacher = self.loader.for_decoding().decoder(self.loader.base)
            sizes = self.config.trace_length, self.length
            traces = on_first_rank(lambda: write_traces(teacher, self.tokenizer, *sizes, self.seed))
            self.effort.generated_tokens += sum(len(each.reply) for each in traces)
            self.spend()
            return traces[:TRACES]

        return self.journal.once("traces", write)

    # The journal

    def keys(self, names: list[str], held_out: bool = False) -> list[str]:
        """Return the journal's keys for scores that will be compared with each other.

        Under the bare names, earlier releases stored scores of layers on made-up prose. A complete sweep of those
        still ranks the layers, but none may be compared with a score on calibration texts.
        """
        sample = self.config.checking_rows if held_out else self.config.scoring_rows
        if self.config.record.by_head or not (sample.probes or sample.long_probes):
            return names
        if not held_out and all(self.journal.read(name) is not None for name in names):
            return names
        return [f"{name} on calibration texts" for name in names]

    def each(
        self, label: str, jobs: Mapping[str, Job], work: Callable[[Job], Any], kind: Any, unit: str = "layouts"
    ) -> dict[str, Any]:
        """Share out the jobs that the journal lacks, and return every result by its key. Each is of the type `kind`."""
        effort, results = self.effort, {}

        def counted(job: Job) -> list[Any]:
            # The tokens travel with the result, so that every rank counts them, and counts them once.
            scored, trained = effort.scored_tokens, effort.trained_tokens
            result = [work(job), effort.scored_tokens - scored, effort.trained_tokens - trained]
            effort.scored_tokens, effort.trained_tokens = scored, trained
            return result

        with progress(label, len(jobs), unit) as bar:
            for key, ((result, *tokens), is_new) in zip(jobs, self.journal.each(jobs, counted), strict=True):
                results[key] = result
                if is_new:
                    self.spend(*tokens)
                else:
                    check_result(result, kind, self.journal.folder)
                bar.advance()
        return results

    def spend(self, scored_tokens: int = 0, trained_tokens: int = 0) -> None:
        self.effort.scored_tokens += scored_tokens
        self.effort.trained_tokens += trained_tokens
        self.effort.seconds = time.monotonic() - self._started
        self.journal.write("effort", self.effort.model_dump())

    def _spend_once(self, key: str, trained_tokens: int) -> None:
        """Count a fit's tokens, unless the run that this one resumes has done so."""
        if self.journal.read(key) is None:
            self.spend(trained_tokens=self.journal.write(key, trained_tokens))

    # Hybrids

    def student(self, layout: Layout, fitted: bool = True, surgery: Mapping[str, Any] | None = None) -> Blueprint:
        """Return the layout's hybrid with its fitted caches and token scorers, and with fitted mixers if `fitted`.

        `surgery` is that of a stored result, which may have mixers that are no longer on the menu.
        """
        student = self.menu.model.apply(surgery or self.menu.surgery(layout), self.seed)
        plan = dict(student.plan)
        for layer in self.menu.changed_layers(layout):
            spec, units = student.architecture.mixers[layer], self.menu.units_of(layer)
            groups = {"": list(range(len(units)))}
            if isinstance(spec, PerHeadSpec):
                groups = {spec.group_prefix(index): list(group.kv_heads) for index, group in enumerate(spec.groups)}
            for prefix, heads in groups.items():
                name, home = layout[units[heads[0]]], f"{mixer_name(layer)}.{prefix}"
                if isinstance(self.menu, CacheMenu) and name in self.menu.heads:
                    for tensor in CACHE_TENSORS:
                        whole = self.with_caches.plan[f"{mixer_name(layer)}.{tensor}"]
                        plan[home + tensor] = take(whole, np.array(heads), 1)
                elif name in self.menu.keeping_names:
                    scorers = self.with_scorers.plan[f"{mixer_name(layer)}.{SCORER}"]
                    plan[home + SCORER] = take(scorers, np.array(heads), 1) if prefix else scorers
                elif fitted and name in self.menu.fitted_names:
                    weights = self._fitted_weights(name, layer, heads if prefix else None)
                    plan |= {home + key: weight for key, weight in weights.items()}
        return replace(student, plan=plan)

    def fitted_layers(self, layout: Layout) -> list[int]:
        menu, fitted = self.menu, self.menu.fitted_names
        changed = menu.changed_layers(layout)
        return [layer for layer in changed if any(layout[unit] in fitted for unit in menu.units_of(layer))]

    def swapped(self, student: Blueprint, layout: Layout) -> dict[int, Block]:
        """Return the student's blocks that differ from the model's."""
        blocks = self.loader.model(student).blocks
        return {layer: blocks[layer] for layer in self.menu.changed_layers(layout)}

    def train(self, student: Blueprint, stages: Iterable[Stage], journal: Journal) -> tuple[Blueprint, int]:
        return train_quietly(self.loader, student, self.tokenizer, stages, self._sources, self.seed, journal)

    @cached_property
    def with_caches(self) -> Blueprint:
        """The model with a fitted compressed cache in every open layer."""
        texts = self._fitting_texts(cache_texts)
        student = self._everywhere(self.menu.names[0])
        student = with_fitted_caches(self.loader, student, self.loader.base, texts, self.journal)
        self._spend_once("scorer-tokens", sum(map(len, texts)))
        return student

    @cached_property
    def with_scorers(self) -> Blueprint:
        """The model with kept tokens in every open layer. A head's scorer serves it at any size and in any group."""
        if not self.menu.keeping_names:
            return self.menu.model
        texts = self._fitting_texts(scorer_texts)
        student = self._everywhere(self.menu.keeping_names[0])
        student = with_fitted_scorers(self.loader, student, self.loader.base, texts, self.journal)
        self._spend_once("scorer-tokens", sum(map(len, texts)))
        return student

    def _fitting_texts(self, built_in: Callable[..., list[list[int]]]) -> list[list[int]]:
        """Return the user's own prompts, or traces for half of the budget, and `built_in` texts for the rest."""
        texts, left = [], self.config.scorer_budget
        for text in self._traces("train"):
            if 2 * (left - len(text.tokens) // 2) > self.config.scorer_budget:
                texts.append(text.tokens)
                left -= len(text.tokens)
        for text in self.own.texts("train", MOST_CALIBRATION_TEXTS) if self.own else ():
            if left > 0:
                texts.append(text.tokens)
                left -= len(text.tokens)
        return texts + (built_in(self.tokenizer, self.length, left, self._data, self.seed) if left > 0 else [])

    def fitted_by_layer(self, name: str) -> Blueprint:
        """Return the model with `name` in every open layer.

        Each is fitted to its own layer of the teacher, so one fit serves every layout.
        """
        key = f"fit-{self.menu.names.index(name)}"
        if key not in self._fits:
            fit = self._fit_sink_logits if self.menu.mixers[name].get("sink_logit") else self._fit_recurrent
            self._fits[key], tokens = fit(name, key)
            self._spend_once(key, tokens)
        return self._fits[key]

    def fitted_by_unit(self, name: str) -> Blueprint:
        """Return `fitted_by_layer`, with outputs solved again so that each KV head can stand in on its own."""
        menu, key = self.menu, f"outputs-{self.menu.names.index(name)}"
        counts = {layer: len(menu.units_of(layer)) for layer in menu.open if len(menu.units_of(layer)) > 1}
        student = self.fitted_by_layer(name)
        if counts and key not in self._fits:
            rows = self._short_rows(self.config.fit_tokens, 2, self.seed + 1)
            batches = [[row.input_ids[row.real].tolist()] for row in rows]
            self._fits[key] = with_outputs_by_head(self.loader, student, counts, batches, self.journal.within(key))
            self._spend_once(key, sum(len(batch[0]) for batch in batches))
        return self._fits.get(key, student)

    def _fitted_weights(self, name: str, layer: int, kv_heads: Sequence[int] | None) -> Mapping[str, Weight]:
        """Return the fitted mixer's weights for these KV heads, or for the whole layer."""
        if kv_heads is None:
            return within(f"{mixer_name(layer)}.", self.fitted_by_layer(name).plan)
        whole = self.fitted_by_unit(name)
        weights, hidden = within(f"{mixer_name(layer)}.", whole.plan), whole.architecture.hidden_size
        return whole.architecture.mixers[layer].shares(weights, hidden, kv_heads, len(self.menu.units_of(layer)))

    def _fit_recurrent(self, name: str, key: str) -> tuple[Blueprint, int]:
        layers = tuple(self.menu.open)
        stages: list[Stage] = [FitStage(layers=layers).with_tokens(self.config.fit_tokens)]
        if self.config.alignment:
            stages.append(AlignStage(layers=layers).with_tokens(self.config.alignment))
        if self.journal.read(key) is None:
            say(f"Fitting {name} to {len(layers)} layers, on {sum(stage.tokens for stage in stages):,} tokens")
        stages = [stage.within(self.length) for stage in stages]
        return self.train(self._everywhere(name), stages, self.journal.within(key))

    def _fit_sink_logits(self, name: str, key: str) -> tuple[Blueprint, int]:
        batches = sink_texts(self.tokenizer, self.length, self.config.fit_tokens, self._data, self.seed)
        student, journal = self._everywhere(name), self.journal.within(key)
        student = with_fitted_sinks(self.loader, student, self.loader.base, batches, journal)
        return student, sum(len(text) for batch in batches for text in batch)

    def _everywhere(self, name: str) -> Blueprint:
        return self.menu.model.apply(self.menu.surgery(self.menu.with_mixer(name, self.menu.open)), self.seed)
