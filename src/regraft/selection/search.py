"""Run a method, and measure what it finds against evenly spaced layers."""

import math
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from regraft.data.sources import DataSource
from regraft.errors import UserError, out_of_memory
from regraft.execution.journal import Journal
from regraft.execution.ranks import on_first_rank
from regraft.execution.weights import Loader
from regraft.selection.config import SearchConfig
from regraft.selection.context import SearchContext
from regraft.selection.heads.context import HeadSearchContext
from regraft.selection.kl_bound import within_kl
from regraft.selection.methods import METHODS, Findings
from regraft.selection.optimiser import Layout
from regraft.selection.problem import SearchProblem
from regraft.selection.result import Candidate, FrontierPoint, Score, SearchResult
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.heads import by_kv_head, cached_tokens


class Search:
    """One search. `loader.base` is the teacher, and `sources` are the user's `data` with the teacher's generations.

    Every rank makes the same calls.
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
    ) -> None:
        config = problem.config
        self.context = context_for(config)(loader, problem, config, tokenizer, sources, seed, journal, data)

    def run(self) -> SearchResult:
        """Find the best layout. Whatever the journal holds already is not computed again."""
        return run_search(self.context)

    def student(self, result: SearchResult, fitted: bool) -> Blueprint:
        """Return the chosen hybrid with its token scorers, and with the search's fitted mixers if `fitted`."""
        return self.context.student(self.context.menu.layout_of(result.surgery), fitted)

    def fitted_layers(self, result: SearchResult) -> list[int]:
        """Return the layers of the chosen hybrid whose mixers the search fits."""
        return self.context.fitted_layers(self.context.menu.layout_of(result.surgery))

    def chosen_score(self, result: SearchResult) -> Score:
        """Return the chosen hybrid's score on the rows that `validate` uses."""
        layout = self.context.menu.layout_of(result.surgery)
        return self.context.scores("Measuring the hybrid on held-out text", [layout], held_out=True)[0]

    def validate(self, student: Blueprint) -> Score:
        """Score any model on the held-out rows."""
        return self.context.validate(student)

    def release(self) -> None:
        """Free the models that the search has loaded."""
        self.context.release()


def context_for(config: SearchConfig) -> type[SearchContext]:
    return HeadSearchContext if config.method == "heads" else SearchContext


@out_of_memory("Lower --context, or the length of the search's `sample` and `check`.")
def run_search(context: SearchContext) -> SearchResult:
    problem, menu, method, max_kl = context.problem, context.menu, context.config.method, context.problem.goal.max_kl
    findings = METHODS[method](context) if max_kl is None else within_kl(context, METHODS[method], max_kl)

    finalists = {name: layout for name, layout in findings.finalists.items() if problem.servable(layout)}
    baseline = context.problem.baseline(finalists.values())
    names: dict[Layout, str] = {}
    for name, layout in [*finalists.items(), ("uniform", baseline), *findings.others.items()]:
        names.setdefault(layout, name)
    if "uniform" not in names.values():
        names[baseline] += " = uniform"

    measured = context.scores("Measuring candidates on held-out text", list(names), held_out=True)
    scores = dict(zip(names, measured, strict=True))
    contenders = [*finalists.values(), *([baseline] if findings.baseline_competes or not finalists else [])]

    def meets(layout: Layout) -> bool:
        return problem.meets(layout) if max_kl is None else scores[layout].kl <= max_kl

    def rank(layout: Layout) -> tuple[bool, float]:
        return not meets(layout), scores[layout].damage if max_kl is None else -problem.speedup(layout)

    if not meets(chosen := min(contenders, key=rank)):
        if max_kl is not None:
            raise UserError(
                f"No hybrid has a KL within {max_kl:g}: the lowest is {min(score.kl for score in measured):.2g}. "
                "Run again with a larger --max-kl, and the search goes on from here."
            )
        problem.notes.append("No layout that was found meets the request. This one comes nearest.")

    candidates = [
        Candidate(
            name=name,
            layers=[spec.label for spec in menu.architecture(layout).mixers],
            cached_tokens=[[*map(cached_tokens, by_kv_head(spec))] for spec in menu.architecture(layout).mixers],
            predicted_speedup=problem.speedup(layout),
            cache_ratio=problem.cost.cache_ratio(menu.architecture(layout)),
            **scores[layout].model_dump(),
            meets_goal=meets(layout),
            baseline=layout == baseline,
            chosen=layout == chosen,
        )
        for layout, name in names.items()
    ]
    return SearchResult(
        method=method,
        goal=problem.goal.model_copy(update={"weight_cost": problem.cost.weight_cost}),
        score_meaning=findings.meaning,
        layer_scores=[findings.scores.get(layer) for layer in range(menu.model.architecture.decoder.num_blocks)],
        candidates=candidates,
        frontier=_frontier(problem, findings, chosen, scores[chosen].kl),
        surgery=menu.surgery(chosen),
        notes=problem.notes,
        effort=on_first_rank(lambda: context.effort),
    )


def _frontier(problem: SearchProblem, findings: Findings, chosen: Layout, kl: float) -> list[FrontierPoint]:
    """Estimates that add up over heads run low, since the errors of heads agree. The measured `kl` sets their scale."""
    if findings.estimate is None or not 0 < (estimated := findings.estimate(chosen)) < math.inf:
        return []
    return [
        FrontierPoint(
            cache_ratio=problem.cost.cache_ratio(architecture := problem.menu.architecture(layout)),
            predicted_speedup=problem.cost.speedup(architecture),
            estimated_kl=findings.estimate(layout) * kl / estimated,
        )
        for layout in dict.fromkeys(findings.frontier)
    ]
