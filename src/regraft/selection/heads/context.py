"""The search context where a layout names a mixer for each KV head. Its rows are calibration texts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from regraft.data.batches import Batch
from regraft.data.calibration import CalibrationText
from regraft.data.stream import TokenStream
from regraft.mixers.attention.spec import SCORER
from regraft.mixers.per_head.spec import PerHeadSpec
from regraft.plan.weight import Weight, take
from regraft.selection.context import SearchContext, needs_fit
from regraft.selection.optimiser import Layout
from regraft.selection.scorer import Row, calibration_row
from regraft.surgery.blocks import within
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.parts import mixer_name, with_mixers_of
from regraft.training.calibration import with_outputs_by_head
from regraft.training.scorers import scorer_texts, with_fitted_scorers

_FITTED_ROW = 512


class HeadSearchContext(SearchContext):
    @cached_property
    def with_scorers(self) -> Blueprint:
        """The model with kept tokens in every open layer. A head's scorer serves it at any size and in any group."""
        menu, budget = self.menu, self.config.scorer_budget
        if not (keeping := [name for name in menu.names if menu.mixers[name].get("kept_tokens")]):
            return menu.model
        texts = scorer_texts(self.tokenizer, self.problem.context, budget, self.data, self.seed)
        student = super().student(menu.with_mixer(keeping[0], menu.open), fitted=False)
        student = with_fitted_scorers(self.loader, student, self.loader.base, texts, self.journal)
        self.spend_once("scorer-tokens", sum(map(len, texts)))
        return student

    def _data_rows(self, batch: Batch) -> list[Row]:
        starts = (batch.position_ids[batch.real] == 0).nonzero()[1:, 0]
        documents = (tokens.tolist() for tokens in batch.input_ids[batch.real].tensor_split(starts))
        return [calibration_row(CalibrationText(tokens, len(tokens), [])) for tokens in documents if len(tokens) > 1]

    def student(self, layout: Layout, fitted: bool = True) -> Blueprint:
        student, menu = self._with_scorers(super().student(layout, fitted=False)), self.menu
        for layer in self.fitted_layers(layout) if fitted else ():
            spec, units = student.architecture.mixers[layer], menu.units_of(layer)
            if not isinstance(spec, PerHeadSpec):
                student = with_mixers_of(self.fitted_everywhere(layout[units[0]]), student, [layer])
                continue
            for index, (heads, mixer) in enumerate(spec.groups):
                if needs_fit(mixer):
                    home = f"{mixer_name(layer)}.{PerHeadSpec.group_prefix(index)}"
                    weights = self._share(layout[units[heads[0]]], layer, heads).items()
                    student = replace(student, plan={**student.plan, **{home + name: each for name, each in weights}})
        return student

    def fitted_by_head(self, name: str) -> Blueprint:
        """A recurrent mixer in every open layer, each of whose KV heads can stand in for the teacher's on its own."""
        if (key := f"outputs-{self.menu.names.index(name)}") not in self._fitted:
            student = self.fitted_everywhere(name)
            if counts := {layer: n for layer in self.menu.open if (n := len(self.menu.units_of(layer))) > 1}:
                length = max(min(_FITTED_ROW, self.problem.context, self.config.fit_tokens // 2), 2)
                stream = TokenStream(self.sources, self.tokenizer, length=length, split="train", seed=self.seed + 1)
                rows = stream.take(max(self.config.fit_tokens // length, 2)).split(1)
                batches = [[row.input_ids[row.real].tolist()] for row in rows]
                student = with_outputs_by_head(self.loader, student, counts, batches, self.journal.within(key))
                self.spend_once(key, sum(len(batch[0]) for batch in batches))
            self._fitted[key] = student
        return self._fitted[key]

    def _share(self, name: str, layer: int, kv_heads: Sequence[int]) -> dict[str, Weight]:
        whole = self.fitted_by_head(name)
        weights, hidden = within(f"{mixer_name(layer)}.", whole.plan), whole.architecture.hidden_size
        return whole.architecture.mixers[layer].shares(weights, hidden, kv_heads, len(self.menu.units_of(layer)))

    def _with_scorers(self, student: Blueprint) -> Blueprint:
        plan = dict(student.plan)
        for layer in self.menu.open:
            spec, home = student.architecture.mixers[layer], mixer_name(layer)
            if f"{home}.{SCORER}" in plan:
                plan[f"{home}.{SCORER}"] = self.with_scorers.plan[f"{home}.{SCORER}"]
            for index, group in enumerate(spec.groups if isinstance(spec, PerHeadSpec) else ()):
                if (name := f"{home}.{PerHeadSpec.group_prefix(index)}{SCORER}") in plan:
                    plan[name] = take(self.with_scorers.plan[f"{home}.{SCORER}"], np.array(group.kv_heads), 1)
        return replace(student, plan=plan)
