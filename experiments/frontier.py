"""Quality against speed, from the teacher to no full attention, for each mixer and for `auto`.

Quality and speed are measured at one context. Recurrent mixers are fitted and aligned once, in all layers together.
Windows are not trained.
"""

from collections.abc import Iterator
from functools import partial

from matplotlib.axes import Axes

from experiments.display import print_table, save_plot
from experiments.lab import FIT_TOKENS, Figures, Lab
from regraft.data.probes import long_probe
from regraft.evaluation.speed import compare_decoding
from regraft.model import RegraftForCausalLM
from regraft.model.device import decoding_dtype
from regraft.recipes.presentation import canvas, palette
from regraft.selection.config import Goal, Sample, SearchConfig
from regraft.selection.methods.auto import estimate_damage
from regraft.selection.methods.rankings import swap_each
from regraft.selection.result import Effort
from regraft.selection.rootstock import Rootstock
from regraft.selection.scorer import Scorer, probe_row
from regraft.surgery.blueprint import Blueprint

CONTEXT, BATCH = 4096, 16
SHARES = (0.25, 0.5, 0.75, 1)  # of the layers
RECURRENT = {"gdn": "GDN", "kda": "KDA", "mamba": "Mamba"}
COLOURS = {"auto": palette.HYBRID, "Window": palette.ATTENTION}
COLOURS |= zip(RECURRENT.values(), palette.OTHER_MIXERS, strict=False)


class Frontier:
    def __init__(self, lab: Lab) -> None:
        self.lab, self.context = lab, min(CONTEXT, lab.teacher.config.max_position_embeddings)
        self.counts = [round(share * len(lab.layers)) for share in SHARES]
        probe = long_probe(lab.tokenizer, self.context, [lab.data / "wikitext2/test.txt"], "all", seed=0)
        self._scorer = Scorer(lab.teacher, lab.teacher, [probe_row(probe)], Effort())
        # A step takes as long whatever the weights are, so it is timed on mixers as they are converted.
        self._timed = Rootstock(lab.source, decoding_dtype(lab.source.dtype, lab.teacher.device))

    def point(self, blueprint: Blueprint, student: RegraftForCausalLM) -> Figures:
        speed = compare_decoding(self._timed.graft(blueprint), self._timed.model, batch=BATCH, context=self.context)
        score = self._scorer.score(dict(enumerate(student.blocks)))
        full = sum(not spec.bounded for spec in blueprint.architecture.mixers)
        return {"full": full, "speedup": speed["decode_speedup"], **score.model_dump()}

    def recurrent(self, kind: str) -> Iterator[Figures]:
        lab, mixer = self.lab, {"type": kind}

        def measure(layers: list[int]) -> Figures:
            return self.point(lab.blueprint(mixer, layers), lab.student(mixer, layers, lab.aligned(kind)))

        for count in self.counts:
            yield lab.once(f"frontier: {count} {kind}", partial(measure, lab.by_swap()[:count]))

    def searched(self) -> dict[str, list[Figures]]:
        """One sweep ranks the layers for windows and gives `auto` its estimate. `auto` gets each window's cost."""
        lab, sample = self.lab, Sample(length=2048, texts=0, probes=2)
        search = SearchConfig(method="auto", sample=sample, fit_tokens=lab.budget(FIT_TOKENS))
        shop = lab.workshop("auto", search, Goal(speedup=1.01, context=self.context, batch=BATCH))
        menu, problem, scores = shop.menu, shop.problem, swap_each(shop)
        order, points = sorted(scores, key=scores.__getitem__), problem.frontier(estimate_damage(shop))

        def measured(layout: tuple[str, ...]) -> Figures:
            return lab.once(
                f"frontier: {layout}", lambda: self.point(lab.source.apply(menu.surgery(layout)), shop.student(layout))
            )

        windows = [menu.with_mixer(menu.names[0], order[:count]) for count in self.counts]
        costs = [sum(map(problem.cost.of_mixer, menu.specs(layout))) for layout in windows]
        mixes = [[point for point in points if point.cost <= cost][-1].layout for cost in costs]
        return {"auto": list(map(measured, mixes)), "Window": list(map(measured, windows))}


def draw(curves: dict[str, list[Figures]], figure: str, label: str, axes: Axes) -> None:
    for name, points in curves.items():
        speeds, losses = ([start, *(point[key] for point in points)] for start, key in ((1, "speedup"), (0, figure)))
        axes.plot(speeds, losses, "o-", color=COLOURS[name], markersize=4, label=name, clip_on=False)
    axes.set_yscale("symlog", linthresh=0.01, linscale=0.4)
    axes.set_ylim(bottom=0)
    axes.set(xlabel=f"Decoding speed-up, batch {BATCH} at {CONTEXT:,} tokens", ylabel=label)
    axes.xaxis.set_major_formatter("{x:.4g}×")
    axes.yaxis.set_major_formatter(canvas.plain())


def main(lab: Lab) -> None:
    frontier = Frontier(lab)
    curves = frontier.searched() | {title: list(frontier.recurrent(kind)) for kind, title in RECURRENT.items()}
    rows = {f"{name} ({number})": [point] for name, points in curves.items() for number, point in enumerate(points, 1)}
    print_table("Mixer", rows, "full", "speedup", "kl", "recall_kl")
    for file, figure, label in (
        ("frontier", "kl", "KL on text"),
        ("frontier-recall", "recall_kl", "KL on recalled keys"),
    ):
        save_plot(
            lab.plots / f"{file}.svg", f"{label} against speed", partial(draw, curves, figure, label), canvas.WIDE, 3.6
        )


if __name__ == "__main__":
    main(Lab(__doc__))
