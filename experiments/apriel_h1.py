"""Apriel-H1's findings, with Mamba, at this scale. The rows of a table have equal budgets.

Distillation alone leaves Mamba far from its teacher here, so all but the last table start from aligned mixers.
"""

from collections.abc import Callable, Sequence
from functools import partial

from experiments.display import print_table
from experiments.lab import Figures, Lab
from regraft.mixers.attention.spec import AttentionSpec
from regraft.selection.config import Sample, SearchConfig
from regraft.selection.context import SearchContext
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.parts import with_mixers_of
from regraft.training.config import DistillStage, Losses

MAMBA = {"type": "mamba"}
TOKENS, SEEDS = 6144, (0, 1)
MMR_STEPS = 6
MIL_RATE = 3e-3  # on the 135M, 1e-3 and 1e-2 both leave a higher KL
COLUMNS = ("maths", "chat", "prose", "kl", "keys", "quiz", "loops")


class Findings:
    def __init__(self, lab: Lab) -> None:
        self.lab, self.aligned = lab, lab.aligned("mamba")
        self.half, self.most = len(lab.layers) // 2, round(0.68 * len(lab.layers))  # as Apriel-H1's 25 and 34 of 50
        self.order = lab.by_swap()

    def distilled(self, count: int, seed: int, tokens: int = TOKENS, start: Blueprint | None = None) -> Blueprint:
        student = self.lab.student(MAMBA, self.order[:count], start or self.aligned)
        stage = DistillStage(tokens=self.lab.budget(tokens), length=512, batch_tokens=512, mixer_rate=2.5e-4)
        return self.lab.train(student, stage, seed=1 + seed)[0]  # seed 0 would repeat the alignment's rows

    def judged(self, name: str, make: Callable[[int], Blueprint], seeds: Sequence[int] = SEEDS) -> list[Figures]:
        return [
            self.lab.once(f"h1: {name}, seed {seed}", lambda seed=seed: self.lab.judge.fully(make(seed)))
            for seed in seeds
        ]

    def table(self, title: str, makers: dict[str, Callable[[int], Blueprint]], seeds: Sequence[int] = SEEDS) -> None:
        print_table(title, {name: self.judged(name, make, seeds) for name, make in makers.items()}, *COLUMNS)

    def references(self) -> None:
        lab = self.lab
        makers = {
            "The teacher": lambda _: lab.source,
            "Aligned only": lambda _: lab.student(MAMBA, self.order[: self.half], self.aligned),
        }
        self.table("Reference", makers, SEEDS[:1])

    def selection(self) -> None:
        lab, by_loo = self.lab, self.lab.by_loo()
        layouts = {
            "Evenly spaced": lab.evenly(self.most),
            "Leave-one-out": by_loo[: self.most],
            "Leave-one-out to half, then MMR": by_loo[: self.half]
            + lab.ranking("mmr", self._mmr)[: self.most - self.half],
            "`swap`": self.order[: self.most],
        }
        makers = {
            name: lambda _, layers=layers: lab.student(MAMBA, layers, self.aligned) for name, layers in layouts.items()
        }
        self.table(f"Choice of {self.most} layers", makers, SEEDS[:1])

    def staging(self) -> None:
        def staged(seed: int) -> Blueprint:
            first = with_mixers_of(self.distilled(self.half, seed), self.aligned, self.order[: self.half])
            return self.distilled(self.most, seed + len(SEEDS), start=first)

        makers = {"At once": partial(self.distilled, self.most, tokens=2 * TOKENS), "Half first": staged}
        self.table(f"Converting {self.most} layers", makers, SEEDS[:1])

    def initialisation(self) -> None:
        """Apriel-H1's Mamba is as wide as the attention that it replaces. Apriel 2's own default cannot take MIL."""
        lab, attention = self.lab, self.lab.source.architecture.mixers[0]
        assert isinstance(attention, AttentionSpec)
        sizes = {"d_inner": attention.heads * attention.head_size, "d_xb": attention.head_groups * attention.head_size}
        stage = DistillStage(
            tokens=lab.budget(TOKENS), length=256, batch_tokens=256, mixer_rate=MIL_RATE, losses=Losses(reverse_kl=1)
        )

        def started(init: str, seed: int) -> Blueprint:
            student = lab.student(MAMBA | sizes | {"init": init}, self.order[: self.half], seed=seed)
            return lab.train(student, stage, seed=seed)[0]

        self.table("Start, then reverse KL", {"MIL": partial(started, "apriel2"), "Random": partial(started, "random")})

    def _mmr(self) -> SearchContext:
        """MMR goes on from the hybrid that leave-one-out made."""
        lab, layers = self.lab, self.lab.by_loo()[: self.half]
        search = SearchConfig(method="mmr", steps=max(lab.budget(MMR_STEPS), 1), sample=Sample(texts=1, probes=1))
        return lab.search("mmr", search, model=lab.student(MAMBA, layers, self.aligned))


def main(lab: Lab) -> None:
    findings = Findings(lab)
    findings.references()
    findings.selection()
    findings.staging()
    findings.initialisation()


if __name__ == "__main__":
    main(Lab(__doc__))
