"""One search: a method fills the damage table, the solver proposes layouts, and held-out text chooses among them."""

import math
import pkgutil
from collections.abc import Sequence
from itertools import count
from typing import cast

from regraft.errors import UserError, out_of_memory
from regraft.execution.ranks import on_first_rank
from regraft.selection.config import SearchConfig
from regraft.selection.context import SearchContext
from regraft.selection.menu import Layout
from regraft.selection.methods.sweeps import ranking_task
from regraft.selection.problem import FRONTIER_LAYOUTS, SearchProblem
from regraft.selection.result import Candidate, FrontierPoint, Score, SearchResult
from regraft.selection.solver import DamageTable
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.heads import by_kv_head, cached_tokens
from regraft.terminal import say

_FRONTIER_SHARES = (0.05, 0.07, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)
# A bound on the KL finds the share to this factor. So small a step changes the KL by about its noise.
_SHARE_RESOLUTION = 1.08
_KL_SLOPE = 2.5  # the KL falls about as this power of the share
_GUIDED_TRIALS = 4

Named = dict[Layout, str]
"""Layouts, with the name that each has as a candidate."""


def check_task(config: SearchConfig, seed: int) -> None:
    """Refuse a task that cannot rank layers, before any work is done."""
    if config.task is not None:
        ranking_task(config.task, seed)


class Search:
    """Every rank makes the same calls."""

    def __init__(self, problem: SearchProblem, context: SearchContext) -> None:
        self.problem, self.context = problem, context
        self.menu, self._method = problem.menu, problem.config.record

    @out_of_memory("Lower --context, or the length of the search's `sample` and `check`.")
    def run(self) -> SearchResult:
        """Find the best layout. Whatever the journal holds already is not computed again."""
        problem = self.problem
        others: Named = {}
        if problem.bound is None:
            tables = self._fill(problem)
            finalists = self._finalists(problem, tables)
            if tables and tables[0].text_kl is None:
                others = self._along_frontier(tables[0])
        else:
            problem, tables, finalists = self._smallest_within(problem.bound)

        baseline, names = problem.baseline(finalists), dict(finalists)
        if baseline is not None:
            names[baseline] = f"{names[baseline]} = uniform" if baseline in names else "uniform"
        contenders = list(finalists if self._method.only_ranks and finalists else names)
        names |= {layout: name for layout, name in others.items() if layout not in names}
        measured = self.context.scores("Measuring candidates on held-out text", list(names), held_out=True)
        scores = dict(zip(names, measured, strict=True))
        chosen = self._choose({layout: scores[layout] for layout in contenders})

        candidates = [self._candidate(layout, names[layout], scores[layout], baseline, chosen) for layout in names]
        return self._result(tables[0] if tables else None, candidates, chosen)

    def student(self, result: SearchResult, fitted: bool) -> Blueprint:
        """Return the chosen hybrid with its token scorers, and with the search's fitted mixers if `fitted`."""
        return self.context.student(self.menu.layout_of(result.surgery), fitted, result.surgery)

    def fitted_layers(self, result: SearchResult) -> list[int]:
        """Return the layers of the chosen hybrid whose mixers the search fits."""
        return self.context.fitted_layers(self.menu.layout_of(result.surgery))

    def chosen_score(self, result: SearchResult) -> Score:
        """Return the chosen hybrid's score on the rows that `validate` uses."""
        layout = self.menu.layout_of(result.surgery)
        if self.menu.surgery(layout) != result.surgery:  # an earlier release chose from another menu
            return self.validate(self.student(result, fitted=True))
        return self.context.scores("Measuring the hybrid on held-out text", [layout], held_out=True)[0]

    def validate(self, student: Blueprint) -> Score:
        """Score any model on the held-out rows."""
        return self.context.validate(student)

    def release(self) -> None:
        """Free the models that the search has loaded."""
        self.context.release()

    def _fill(self, problem: SearchProblem) -> list[DamageTable]:
        return pkgutil.resolve_name(f"regraft.selection.methods.{self._method.fill}")(self.context, problem)

    def _finalists(self, problem: SearchProblem, tables: Sequence[DamageTable]) -> Named:
        """Return each table's best layout, and the runners-up of the most trusted one."""
        finalists: Named = {}
        for table in tables:
            layouts = problem.solutions(table) if table is tables[0] else problem.solutions(table)[:1]
            for place, layout in enumerate(filter(problem.servable, layouts)):
                finalists.setdefault(layout, f"{table.name}, runner-up {place}" if place else table.name)
        return finalists

    def _along_frontier(self, table: DamageTable) -> Named:
        """Return layouts at even steps of cost, down to the cheapest, to show what the goal costs."""
        prices = self.problem.prices()
        cheapest, dearest = prices.min(1).sum(), prices[:, 0].sum()
        budgets = [cheapest + (dearest - cheapest) * step // FRONTIER_LAYOUTS for step in range(FRONTIER_LAYOUTS)]
        layouts = dict.fromkeys(self.problem.solutions(table, budget)[0] for budget in reversed(budgets))
        return {layout: f"frontier {number}" for number, layout in enumerate(layouts, 1)}

    def _smallest_within(self, bound: Score) -> tuple[SearchProblem, list[DamageTable], Named]:
        """Close in on the smallest share of the KV cache that stays within `bound`, measuring the finalists at each.

        Returns the problem at the share that was found, the last tables, and every layout that was measured.
        """
        trials: Named = {}
        too_small, enough, share = self.problem.smallest_share, 1.0, self.problem.share
        assert share is not None
        for trial in count(1):
            problem = self.problem.keeping(share)
            tables = self._fill(problem)
            layouts = list(self._finalists(problem, tables)) or [cast(Layout, problem.baseline())]
            scores = self.context.scores("Measuring on held-out text", layouts, held_out=True)
            best = min(scores, key=lambda score: score.over(bound))
            say(f"Within {share:.1%} of the KV cache, the KL is {best.kl:.4f}, and {best.recall_kl:.4f} on answers")
            for layout in layouts:
                trials.setdefault(layout, f"trial {len(trials) + 1}")

            excess = best.over(bound)
            too_small, enough = (too_small, share) if excess <= 1 else (share, enough)
            if enough / too_small <= _SHARE_RESOLUTION or _SHARE_RESOLUTION**-_KL_SLOPE <= excess <= 1:
                break
            # Aim a little inside the bound. Where the slope proves a poor guide, bisect.
            share *= excess ** (1 / _KL_SLOPE) * _SHARE_RESOLUTION**0.5
            if trial >= _GUIDED_TRIALS or not too_small < share < enough:
                share = math.sqrt(too_small * enough)
        return self.problem.keeping(enough if enough < 1 else too_small), tables, trials

    def _meets(self, layout: Layout, score: Score) -> bool:
        bound = self.problem.bound
        return self.problem.meets(layout) if bound is None else score.over(bound) <= 1

    def _choose(self, scores: dict[Layout, Score]) -> Layout:
        """Return the least damaging layout that meets the goal or, under a bound on the KL, the fastest."""
        max_kl = self.problem.goal.max_kl
        meeting = [layout for layout, score in scores.items() if self._meets(layout, score)]
        if meeting and self.problem.bound is not None:
            return max(meeting, key=self.problem.speedup)
        if max_kl is not None:
            lowest = min(score.kl for score in scores.values())
            raise UserError(
                f"No hybrid has a KL within {max_kl:g}: the lowest is {lowest:.2g}. "
                "Run again with a larger --max-kl, and the search goes on from here."
            )
        return min(meeting or scores, key=lambda layout: scores[layout].damage)

    def _candidate(self, layout: Layout, name: str, score: Score, baseline: Layout | None, chosen: Layout) -> Candidate:
        architecture, cost = self.menu.architecture(layout), self.problem.cost
        return Candidate(
            name=name,
            layers=[spec.label for spec in architecture.mixers],
            cached_tokens=[
                [cached_tokens(head, cost.context, cost.itemsize) for head in by_kv_head(spec)]
                for spec in architecture.mixers
            ],
            predicted_speedup=cost.speedup(architecture),
            cache_ratio=cost.cache_ratio(architecture),
            **score.model_dump(),
            meets_goal=self._meets(layout, score),
            baseline=layout == baseline,
            chosen=layout == chosen,
        )

    def _result(self, table: DamageTable | None, candidates: list[Candidate], chosen: Layout) -> SearchResult:
        problem, depth = self.problem, self.menu.model.architecture.decoder.num_blocks
        result = SearchResult(
            method=problem.config.method,
            goal=problem.goal.model_copy(update={"weight_cost": problem.cost.weight_cost}),
            score_meaning="none: layers are not scored",
            layer_scores=[None] * depth,
            candidates=candidates,
            surgery=self.menu.surgery(chosen),
            floor=None if problem.goal.aims else problem.bound,
            notes=list(problem.notes),
            effort=on_first_rank(lambda: self.context.effort),
        )
        if table is not None:
            result.score_meaning = table.meaning
            result.layer_scores = [self._layer_score(table, layer) for layer in range(depth)]
            result.frontier = self._estimated_frontier(table, chosen, result.chosen.kl)
            if table.note:
                result.notes.append(table.note)
        if not result.chosen.meets_goal:
            result.notes.append("No layout that was found meets the request. This one comes nearest.")
        return result

    def _layer_score(self, table: DamageTable, layer: int) -> float | None:
        """Return the damage that the menu's first mixer adds in this layer alone, if the table has it."""
        menu = self.menu
        layout = menu.with_mixer(menu.names[0], [layer])
        added = table.total(menu.columns(layout)) - table.total(menu.columns(menu.present))
        return added if layout != menu.present and math.isfinite(added) else None

    def _estimated_frontier(self, table: DamageTable, chosen: Layout, kl: float) -> list[FrontierPoint]:
        """Estimates that add up over heads run low, since their errors agree. The measured `kl` sets the scale."""
        if table.text_kl is None:
            return []
        menu, cost, text_kl = self.menu, self.problem.cost, table.text_kl

        def estimate(layout: Layout) -> float:
            return float(text_kl[range(len(layout)), menu.columns(layout)].sum())

        if not 0 < estimate(chosen) < math.inf:
            return []
        points = []
        for layout in dict.fromkeys(self.problem.keeping(share).solutions(table)[0] for share in _FRONTIER_SHARES):
            architecture = menu.architecture(layout)
            point = FrontierPoint(
                cache_ratio=cost.cache_ratio(architecture),
                predicted_speedup=cost.speedup(architecture),
                estimated_kl=estimate(layout) * kl / estimate(chosen),
            )
            points.append(point)
        return points
