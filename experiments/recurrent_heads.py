"""The search of `regraft retrofit --recurrent SHARE`, made once, and its hybrids of any share."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from experiments.lab import Lab
from regraft.data.sources import DataSource
from regraft.mixers.per_head.spec import PerHeadSpec
from regraft.perf.goal import Goal
from regraft.plan.weight import Weight
from regraft.recipes.schedule import retrofit_schedule
from regraft.selection.context import SearchContext
from regraft.selection.methods.estimates import fisher_tables
from regraft.selection.problem import SearchProblem
from regraft.surgery.blocks import prefixed, within
from regraft.surgery.blueprint import Blueprint, open_model
from regraft.surgery.parts import mixer_name

LARGEST = 0.5
CACHE = 1 / 8  # of the teacher's, for every share


class RecurrentHeads:
    """One damage table serves every share. A smaller share takes its recurrent heads from among the largest's."""

    def __init__(self, lab: Lab, sources: Sequence[DataSource], data: Sequence[DataSource]) -> None:
        """`sources` are the user's `data` and the teacher's own writing."""
        self._lab = lab
        asked = retrofit_schedule(lab.source, Goal(recurrent=LARGEST), None, None, None).problem
        self._config = asked.config.scaled(lab.scale)
        self._problem, journal = self._problem_at(LARGEST), lab.journal.within("heads")
        self._context = SearchContext(lab.loader, self._problem, lab.tokenizer, sources, data, 0, journal)

    @property
    def trained_tokens(self) -> int:
        return self._context.effort.trained_tokens

    def searched(self) -> Path:
        """The largest share, with the weights that the search has fitted."""
        return self._written("searched-heads", lambda: self._student(LARGEST))

    def cut(self, share: float, trained: Path) -> Path:
        """A smaller share, whose recurrent heads have the weights that they have in `trained`."""

        def make() -> Blueprint:
            student, donor = self._student(share), open_model(trained)
            plan = dict(student.plan)
            for layer in range(self._lab.depth):
                plan |= self._recurrent_weights(student, donor, layer)
            return replace(student, plan=plan)

        return self._written(f"cut-{share:g}", make)

    def cache_alone(self) -> Path:
        """No recurrent heads, from the same table."""

        def make() -> Blueprint:
            config = self._config.model_copy(update={"mixers": self._config.mixers[:1]})
            problem = SearchProblem(self._lab.source, self._lab.source, Goal(cache=CACHE), config)
            (layout,) = problem.solutions(replace(self._table, damage=self._table.damage[:, :-1]))
            return self._context.student(layout)

        return self._written("cache-alone", make)

    @cached_property
    def _table(self):
        table = fisher_tables(self._context, self._problem)[0]
        self._context.release()
        recurrent = np.array(self._problem.solutions(table)[0]) == self._problem.menu.names[-1]
        table.damage[~recurrent, -1] = np.inf
        return table

    def _problem_at(self, share: float) -> SearchProblem:
        return SearchProblem(self._lab.source, self._lab.source, Goal(recurrent=share, cache=CACHE), self._config)

    def _student(self, share: float) -> Blueprint:
        return self._context.student(self._problem_at(share).solutions(self._table)[0])

    def _written(self, name: str, make) -> Path:
        if not (out := self._lab.work / name).exists():
            make().write(out)
        return out

    def _recurrent_weights(self, student: Blueprint, donor: Blueprint, layer: int) -> dict[str, Weight]:
        wanted, held = (self._recurrent_group(model, layer) for model in (student, donor))
        if wanted is None:
            return {}
        (home, heads, _), (origin, donated, spec) = wanted, held
        places, hidden_size = [donated.index(head) for head in heads], donor.architecture.hidden_size
        return prefixed(home, spec.shares(within(origin, donor.plan), hidden_size, places, len(donated)))

    def _recurrent_group(self, model: Blueprint, layer: int):
        """The prefix of its tensors, its KV heads and its spec, or None if the layer has no recurrent head."""
        mixer, home = model.architecture.mixers[layer], f"{mixer_name(layer)}."
        if not isinstance(mixer, PerHeadSpec):
            return None if mixer.reach else (home, range(len(self._problem.menu.units_of(layer))), mixer)
        ((index, group),) = ((index, group) for index, group in enumerate(mixer.groups) if not group.mixer.reach)
        return home + mixer.group_prefix(index), group.kv_heads, group.mixer
