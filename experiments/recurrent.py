"""The recipe `recurrent` a stage at a time, so that each stage can be measured or varied."""

from collections.abc import Sequence
from functools import cached_property

from experiments.lab import Lab
from regraft.data.generation import generate_data
from regraft.data.sources import DataSource, mixed_in
from regraft.perf.goal import Goal
from regraft.recipes.schedule import make_schedule
from regraft.selection.context import SearchContext
from regraft.selection.optimiser import Layout
from regraft.selection.search import run_search
from regraft.surgery.blueprint import Blueprint

HALF = 0.52  # of the KV cache, the recurrent states included


class RecurrentRecipe:
    """As `regraft retrofit --mixer gdn --cache 0.52 --data DATA --tokens TOKENS` would run it."""

    def __init__(self, lab: Lab, data: Sequence[DataSource], tokens: int) -> None:
        self._lab, self._data, self._goal = lab, data, Goal(cache=HALF)
        schedule = make_schedule(lab.source, self._goal, "gdn", None, lab.budget(tokens))
        (scheduled,) = schedule.steps
        self._config = scheduled.step.search
        _, self.align, self.distill = scheduled.step.train  # the search's own fit stands in for the first
        self.generations, generated = lab.work / "recurrent-generations.jsonl", schedule.recipe.generated
        journal = lab.journal.within("recurrent-generations")
        self.generated_tokens = generate_data(
            lab.loader, lab.tokenizer, journal, self.generations, tokens=generated.tokens
        )
        self.sources = mixed_in(data, self.generations, generated.share)

    @cached_property
    def search(self) -> SearchContext:
        return self._lab.search("recurrent", self._config, self._goal, sources=self.sources, data=self._data)

    @cached_property
    def layout(self) -> Layout:
        result = self._lab.stored("recurrent search", lambda: run_search(self.search).to_json())
        self.search.release()
        return self.search.menu.layout_of(result["surgery"])

    def searched(self) -> Blueprint:
        return self.search.student(self.layout)

    def aligned(self) -> Blueprint:
        """Each stage has a seed of its own, or it would read the rows of the one before."""
        return self._lab.train(self.searched(), self.align, data=self.sources, seed=1, name="aligned")[0]
