"""Quality against speed, from the teacher to no full attention, for each mixer and for `auto`.

Quality and speed are measured at one context. Recurrent mixers are fitted and aligned once, in all layers together.
Windows are not trained.
"""

from collections.abc import Iterator
from functools import partial

from matplotlib.axes import Axes

from experiments.display import print_table, save_plot
from experiments.lab import FIT_TOKENS, Figures, Lab
from regraft.data.calibration import calibration_texts
from regraft.execution.weights import Loader
from regraft.perf.bench import compare_decoding
from regraft.perf.goal import Goal
from regraft.report import canvas, palette
from regraft.selection.config import Sample, SearchConfig
from regraft.selection.methods.auto import estimate_damage
from regraft.selection.methods.rankings import swap_each
from regraft.selection.result import Effort
from regraft.selection.scorer import Scorer, calibration_row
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
        probe = next(calibration_texts(lab.tokenizer, self.context, "held_out", "frontier"))
        self._scorer = Scorer(lab.teacher, lab.teacher, [calibration_row(probe)], Effort())
        self._timed = Loader(lab.source, decoding=True)

    def point(self, student: Blueprint) -> Figures:
        speed = compare_decoding(*map(self._timed.model, (student, self.lab.source)), batch=BATCH, context=self.context)
        score = self._scorer.score(dict(enumerate(self.lab.loader.model(student).blocks)))
        full = sum(not spec.bounded for spec in student.architecture.mixers)
        return {"full": full, "speedup": speed["decode_speedup"], **score.model_dump()}

    def recurrent(self, kind: str) -> Iterator[Figures]:
        lab, mixer = self.lab, {"type": kind}

        def measure(layers: list[int]) -> Figures:
            return self.point(lab.student(mixer, layers, lab.aligned(kind)))

        for count in self.counts:
            yield lab.once(f"frontier: {count} {kind}", partial(measure, lab.by_swap()[:count]))

    def searched(self) -> dict[str, list[Figures]]:
        """One sweep ranks the layers for windows and gives `auto` its estimate. `auto` gets each window's cost."""
        lab, sample = self.lab, Sample(length=2048, texts=0, probes=2)
        search = SearchConfig(method="auto", sample=sample, fit_tokens=lab.budget(FIT_TOKENS))
        context = lab.search("auto", search, Goal(speedup=1.01, context=self.context, batch=BATCH))
        menu, problem, scores = context.menu, context.problem, swap_each(context)
        order, points = (
            sorted(scores, key=lambda layer: scores[layer].damage),
            problem.frontier(estimate_damage(context, scores)),
        )

        def measured(layout: tuple[str, ...]) -> Figures:
            return lab.once(f"frontier: {layout}", lambda: self.point(context.student(layout)))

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
