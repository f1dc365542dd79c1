"""How much of its teacher's GSM8K score a recurrent hybrid keeps, by its tokens and by its share of recurrent heads."""

from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from experiments.display import print_table, save_plot
from experiments.gsm8k import Gsm8k
from experiments.lab import GRANITE, Figures, Lab, report_of, training_of
from experiments.long_context import LongContext
from experiments.recurrent_heads import LARGEST, RecurrentHeads
from regraft.data.generation_files import write_rows
from regraft.data.long_texts import KINDS, built_in_documents
from regraft.data.sources import DataSource, mixed_in
from regraft.recipes.recipe import load_recipe
from regraft.report import canvas
from regraft.surgery.blueprint import open_model

PARTS = ("curve", "shares", "apriel-h1")
SHARES, SHARE_TOKENS = (1 / 8, 1 / 4, LARGEST), 560_000
ALIGNED = (140_000, SHARE_TOKENS, 1_120_000)  # the budget so far, at each point of the curve; a tenth of it is padding
SOLUTION_TOKENS, WRITING_TOKENS = 240_000, 65_536  # for the teacher to write
DISTILLED = 1 << 16
APRIEL_TOKENS = 640_000  # with what the teacher writes, under a million
_WRITING_SHARE = 0.15
_DISTILLED_ROW = "Then distilled"
_COLUMNS = ("accuracy", "kept", "ended", "chat", "prose")


class Reasoning:
    def __init__(self, lab: Lab) -> None:
        self.lab, self.gsm8k, self.long_context = lab, Gsm8k(lab), LongContext(lab)
        _, align, distill = load_recipe("recurrent").steps[0].train
        self._align, self._distill = (stage.model_dump(mode="json", exclude_unset=True) for stage in (align, distill))
        solutions, self.solved_tokens = self.gsm8k.solutions(lab.budget(SOLUTION_TOKENS))
        documents = [{"text": text} for kind in KINDS for text in built_in_documents(kind, "train")]
        write_rows(built_in := lab.work / "built-in.jsonl", documents)
        self.data = [DataSource(path=str(solutions), weight=4), lab.prose, DataSource(path=str(built_in))]

    @cached_property
    def sources(self) -> list[DataSource]:
        writing, _ = self.lab.generate("writing", self.lab.budget(WRITING_TOKENS))
        return mixed_in(self.data, writing, _WRITING_SHARE)

    @cached_property
    def heads(self) -> RecurrentHeads:
        return RecurrentHeads(self.lab, self.sources, self.data)

    def aligned(self, tokens: int) -> Path:
        """The largest share at a point of the curve. Each stretch goes on from the last, with its own schedule."""
        hybrid = self.heads.searched(LARGEST)
        for seed, (before, total) in enumerate(pairwise((0, *ALIGNED)), 1):
            if total <= tokens:
                hybrid = self._aligned(f"aligned-{total}", hybrid, total - before, seed)
        return hybrid

    def distilled(self) -> Path:
        stage = self._distill | {"tokens": self.lab.budget(DISTILLED)}
        return self.lab.train("distilled", self.aligned(ALIGNED[-1]), stage, self.sources, seed=10)

    def curve(self) -> dict[str, Figures]:
        hybrids = {f"Aligned on {self.lab.budget(total):,}": self.aligned(total) for total in ALIGNED}
        hybrids[_DISTILLED_ROW] = self.distilled()
        tokens = self.heads.trained_tokens
        rows = {"After the search": self.scored(self.heads.searched(LARGEST)) | {"tokens": tokens}}
        for name, hybrid in hybrids.items():
            tokens += training_of(hybrid)["trained_tokens"]
            rows[name] = self.scored(hybrid) | {"tokens": tokens, "minutes": training_of(hybrid)["seconds"] / 60}
        return rows

    def shares(self) -> dict[float, Figures]:
        return {share: self.measured(self.with_share(share)) for share in (0, *SHARES)}

    def with_share(self, share: float) -> Path:
        """Heads that are aligned together make up for each other, so each share is aligned by itself."""
        if not share:
            return self.heads.cache_alone()
        if share == LARGEST:
            return self.aligned(SHARE_TOKENS)
        return self._aligned(f"share-{share:g}", self.heads.searched(share), SHARE_TOKENS, seed=9)

    def apriel_h1(self) -> Figures:
        flags = {"layers": self.lab.depth // 2, "tokens": self.lab.budget(APRIEL_TOKENS), "data": self.data}
        report = report_of(out := self.lab.retrofit("apriel-h1", recipe="apriel-h1", **flags))
        tokens = self.solved_tokens + report["generated_tokens"] + report["trained_tokens"]
        return self.measured(out) | {"tokens": tokens}

    def scored(self, hybrid: Path) -> Figures:
        score = self.gsm8k.score(hybrid.name, lambda: hybrid, self.gsm8k.test)
        return score | self.lab.once(f"KL of {hybrid.name}", partial(self.lab.judge.kl, hybrid))

    def measured(self, hybrid: Path) -> Figures:
        model = open_model(hybrid)
        return (
            self.scored(hybrid)
            | self.lab.once(f"{hybrid.name} at long context", partial(self.long_context.answers, model))
            | self.lab.once(f"speed of {hybrid.name}", partial(self.long_context.speed, model))
        )

    def _aligned(self, name: str, hybrid: Path, tokens: int, seed: int) -> Path:
        return self.lab.train(
            name, hybrid, self._align | {"tokens": self.lab.budget(tokens), "epochs": 1}, self.sources, seed
        )


def draw(points: dict[float, Figures], label: str, axes: Axes) -> None:
    kept = [row["kept"] or dict.fromkeys(("value", "low", "high"), 0) for row in points.values()]
    axes.axhline(1, color=canvas.TEACHER, label="The teacher")
    axes.vlines(list(points), *([each[end] for each in kept] for end in ("low", "high")), color=canvas.HYBRID, lw=1)
    axes.plot(list(points), [each["value"] for each in kept], "o-", color=canvas.HYBRID, markersize=5, label=label)
    axes.set(ylabel="GSM8K score kept", ylim=(0, None))
    axes.yaxis.set_major_formatter("{x:.0%}")


def draw_curve(rows: dict[str, Figures], axes: Axes) -> None:
    draw({row["tokens"]: row for row in rows.values()}, "GDN in half of the KV heads", axes)
    axes.set(xscale="log", xlabel="Tokens trained on")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(canvas.abbreviated())
    axes.xaxis.set_minor_formatter(NullFormatter())
    if kept := (last := rows[_DISTILLED_ROW])["kept"]:
        axes.annotate("Distilled", (last["tokens"], kept["value"]), (-8, 4), textcoords="offset points", ha="right")


def draw_shares(rows: dict[float, Figures], axes: Axes) -> None:
    draw(rows, "GDN, beside a compressed cache", axes)
    axes.set_xticks(list(rows), [f"{100 * share:g}%" for share in rows])
    axes.set_xlabel("KV heads that are recurrent")


def with_teacher(rows: dict[str, Figures]) -> dict[str, Figures]:
    first = next(iter(rows.values()))
    return {"The teacher": {key: first.get(f"teacher_{key}") for key in ("accuracy", "ended", "long")}, **rows}


def main(lab: Lab) -> None:
    reasoning, whole = Reasoning(lab), (*_COLUMNS[:3], "long", "long_kept", "cache", "speedup")
    if lab.wants("curve"):
        rows = reasoning.curve()
        print_table("Half of the KV heads", with_teacher(rows), *_COLUMNS, "tokens", "minutes")
        save_plot(lab.plots / "gsm8k.svg", "GSM8K score against tokens", partial(draw_curve, rows), canvas.WIDE)
    if lab.wants("shares"):
        shares = reasoning.shares()
        print_table("Recurrent heads", with_teacher({f"{share:.1%}": row for share, row in shares.items()}), *whole)
        plot = partial(draw_shares, shares)
        save_plot(lab.plots / "shares.svg", "GSM8K score against recurrent heads", plot, canvas.WIDE)
    if lab.wants("apriel-h1"):
        print_table("Half of the layers", with_teacher({"apriel-h1": reasoning.apriel_h1()}), *whole, "tokens")


if __name__ == "__main__":
    main(Lab(__doc__, teacher=GRANITE, parts=PARTS))
