"""One search: a method fills the damage table, the solver proposes layouts, and held-out text chooses among them."""

import math
import pkgutil
from collections.abc import Sequence
from typing import cast

from regraft.errors import UserError, out_of_memory
from regraft.execution.ranks import on_first_rank
from regraft.selection.config import SearchConfig
from regraft.selection.context import SearchContext
from regraft.selection.keeping import KeptShare
from regraft.selection.menu import Layout
from regraft.selection.methods.sweeps import ranking_task
from regraft.selection.problem import FRONTIER_LAYOUTS, QUALITY_FLOOR, SearchProblem
from regraft.selection.result import Candidate, FrontierPoint, Score, SearchResult
from regraft.selection.solver import DamageTable
from regraft.selection.trials import Judge, KlBound, run_trials
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.heads import by_kv_head, cached_tokens

_FRONTIER_SHARES = (0.05, 0.07, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)
# At this many times the quality floor, replies were clearly fewer than an 8-bit cache's. See docs/results.md.
_CLEARLY_OVER = 2.5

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
        self._judge: Judge | None = None
        if problem.bound is not None:
            self._judge = KlBound(context, problem.bound)
        elif problem.goal.keep is not None:
            assert context.own is not None
            self._judge = KeptShare(context, context.own, problem.goal.keep)

    @out_of_memory("Lower --context, or the length of the search's `sample` and `check`.")
    def run(self) -> SearchResult:
        """Find the best layout. Whatever the journal holds already is not computed again."""
        tables = pkgutil.resolve_name(f"regraft.selection.methods.{self._method.fill}")(self.context, self.problem)
        found = self._within_budget(tables) if self._judge is None else self._by_trials(tables, self._judge)
        return self._result(tables[0] if tables else None, found)

    def student(self, result: SearchResult, fitted: bool) -> Blueprint:
        """Return the chosen hybrid with its token scorers, and with the search's fitted mixers if `fitted`."""
        return self.context.student(self.menu.layout_of(result.surgery), fitted, result.surgery)

    def changed_layers(self, result: SearchResult) -> list[int]:
        return self.menu.changed_layers(self.menu.layout_of(result.surgery))

    def fitted_layers(self, result: SearchResult) -> list[int]:
        """Return the layers of the chosen hybrid whose mixers the search fits."""
        return self.context.fitted_layers(self.menu.layout_of(result.surgery))

    def stops_short(self, result: SearchResult) -> bool:
        """Whether trials have converted fewer layers than this step of several may. No later step can go further."""
        if self.problem.most_layers is None:
            return False
        chosen, most = map(self.menu.converted, (self.menu.layout_of(result.surgery), self.problem.smallest))
        return chosen < most or not result.chosen.meets_goal

    def validate(self, student: Blueprint) -> Score:
        """Score any model as the candidates were scored."""
        return (self._judge or self.context).validate(student)

    def accepts(self, score: Score, result: SearchResult, only_if_better: bool) -> bool:
        """Whether a trained model with this score may take the place of the chosen hybrid.

        It may not if it is further outside what trials had to meet or, given `only_if_better`, if it is no better.
        """
        before = result.chosen if self._judge else self._chosen_score(result)
        bound = self.problem.bound
        if bound is not None and score.over(bound) > max(before.over(bound), 1):
            return False
        # Under --keep, only the replies' KL says that the trials' evidence still holds.
        return score.damage < before.damage or (bound is not None and not only_if_better)

    def release(self) -> None:
        """Free the models that the search has loaded."""
        self.context.release()

    def _chosen_score(self, result: SearchResult) -> Score:
        layout = self.menu.layout_of(result.surgery)
        if self.menu.surgery(layout) != result.surgery:  # an earlier release chose from another menu
            return self.context.validate(self.student(result, fitted=True))
        return self.context.scores("Measuring the hybrid on held-out text", [layout], held_out=True)[0]

    def _within_budget(self, tables: Sequence[DamageTable]) -> dict[Layout, Candidate]:
        """Measure the finalists beside the baseline, and choose the least damaging that meets the goal."""
        problem, finalists = self.problem, self._finalists(self.problem, tables)
        baseline = problem.baseline(finalists)
        names = _with_baseline(finalists, baseline)
        contenders = list(finalists if self._method.only_ranks and finalists else names)
        if tables and tables[0].text_kl is None:
            names |= {layout: name for layout, name in self._along_frontier(tables[0]).items() if layout not in names}

        scores = self.context.scores("Measuring candidates on held-out text", list(names), held_out=True)
        found = {
            layout: self._candidate(layout, names[layout], score, problem.meets(layout), layout == baseline)
            for layout, score in zip(names, scores, strict=True)
        }
        found[min(contenders, key=lambda each: (not found[each].meets_goal, found[each].damage))].chosen = True
        return found

    def _by_trials(self, tables: Sequence[DamageTable], judge: Judge) -> dict[Layout, Candidate]:
        """Choose the smallest layout that the judge accepts, or else the one that comes nearest."""
        problem, has_bound = self.problem, self.problem.bound is not None

        def propose(at_share: SearchProblem) -> list[Layout]:
            # The other tables were made for the first share. The user's questions are too costly to ask of runners-up.
            layouts = list(self._finalists(at_share, tables if at_share.share == problem.share else tables[:1]))
            return (layouts if has_bound else layouts[:1]) or [cast(Layout, at_share.baseline())]

        tried = run_trials(problem, propose, judge)
        layouts = list(dict.fromkeys(layout for layouts in tried.values() for layout in layouts))
        rulings = judge.rule(layouts)
        passing = [layout for layout in layouts if rulings[layout].excess <= 1]
        nearest = min(layouts, key=lambda layout: rulings[layout].excess if has_bound else rulings[layout].score.kl)
        chosen = min(passing, key=problem.total_price, default=nearest)
        if not passing and problem.goal.max_kl is not None and not problem.earlier_layers:
            raise UserError(
                f"No hybrid has a KL within {problem.goal.max_kl:g}: the lowest is {rulings[nearest].score.kl:.2g}. "
                "Run again with a larger --max-kl, and the search goes on from here."
            )

        share = next(share for share, each in tried.items() if chosen in each)
        baseline = problem.keeping(share).baseline([chosen]) if has_bound else None
        names = _with_baseline({layout: f"trial {number}" for number, layout in enumerate(layouts, 1)}, baseline)
        found = {}
        for layout, ruling in judge.rule(list(names)).items():
            found[layout] = self._candidate(layout, names[layout], ruling.score, ruling.excess <= 1, layout == baseline)
            found[layout].tasks = list(ruling.tasks)
        found[chosen].chosen = True
        return found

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

    def _candidate(self, layout: Layout, name: str, score: Score, meets_goal: bool, is_baseline: bool) -> Candidate:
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
            meets_goal=meets_goal,
            baseline=is_baseline,
        )

    def _result(self, table: DamageTable | None, candidates: dict[Layout, Candidate]) -> SearchResult:
        chosen = next(layout for layout, candidate in candidates.items() if candidate.chosen)
        problem, depth = self.problem, self.menu.model.architecture.decoder.num_blocks
        result = SearchResult(
            method=problem.config.method,
            goal=problem.goal.model_copy(update={"weight_cost": problem.cost.weight_cost}),
            score_meaning="none: layers are not scored",
            layer_scores=[None] * depth,
            candidates=list(candidates.values()),
            surgery=self.menu.surgery(chosen),
            floor=None if problem.goal.aims else problem.bound,
            effort=on_first_rank(lambda: self.context.effort),
        )
        if table is not None:
            result.score_meaning = table.meaning
            result.layer_scores = [self._layer_score(table, layer) for layer in range(depth)]
            result.frontier = self._estimated_frontier(table, chosen, result.chosen.kl)
            if table.note:
                result.notes.append(table.note)
        if shortfall := _shortfall(result):
            result.notes.append(shortfall)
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


def _with_baseline(names: Named, baseline: Layout | None) -> Named:
    if baseline is None:
        return dict(names)
    return names | {baseline: f"{names[baseline]} = uniform" if baseline in names else "uniform"}


def _shortfall(result: SearchResult) -> str | None:
    """Say how the chosen layout misses the goal, or that it meets a stated one at a cost in answers."""
    chosen, goal = result.chosen, result.goal
    size = f"{chosen.cache_ratio:.0%} of the KV cache"
    measured = f"a KL of {chosen.kl:.2g}, and {chosen.recall_kl:.2g} on answers"
    if chosen.meets_goal:
        if goal.is_open or chosen.over(QUALITY_FLOOR) < _CLEARLY_OVER:
            return None
        times = f"{chosen.over(QUALITY_FLOOR):,.0f} times the quality floor"
        return f"This aim is likely to lose answers. The search measured {measured}, which is {times}."
    if goal.keep is not None:
        least = min(chosen.tasks, key=lambda task: task.estimated_kept)
        return (
            f"No hybrid that was tried can be expected to keep {100 * goal.keep:g}% of the score. This one comes "
            f"nearest, with {size} and a cautious estimate of {least.kept_in_words}."
        )
    if goal.is_open:
        bound = "the quality floor" if goal.max_kl is None else f"--max-kl {goal.max_kl:g}"
        return f"No hybrid that was tried is within {bound}. This one comes nearest, with {size} and {measured}."
    return "No layout that was found meets the request. This one comes nearest."
