"""Whether a hybrid keeps its teacher's GSM8K score with half of its attention made recurrent."""

from functools import cached_property, partial
from itertools import accumulate

from matplotlib.axes import Axes

import regraft
from experiments.display import print_table, save_plot
from experiments.gsm8k import Gsm8k
from experiments.lab import Figures, Lab
from experiments.long_context import LongContext
from experiments.recurrent import RecurrentRecipe
from regraft.data.sources import DataSource, mixed_in
from regraft.report import canvas, palette
from regraft.report.record import Report
from regraft.surgery.blueprint import Blueprint, open_model
from regraft.training.config import Losses

TEACHER = "ibm-granite/granite-4.0-350m"
PARTS = ("losses", "default", "recurrent", "further", "apriel-h1")
TOKENS, SOLUTION_TOKENS = 128_000, 36_000  # to train on, and for the teacher to write


class Reasoning:
    def __init__(self, lab: Lab) -> None:
        self.lab, self.gsm8k, self.long_context = lab, Gsm8k(lab), LongContext(lab)

    def data(self, times: int = 1) -> tuple[list[DataSource], int]:
        """The teacher's solutions beside WikiText-2, and how many tokens it wrote. `times` multiplies the solutions."""
        path, tokens = self.gsm8k.solutions(self.lab.budget(times * SOLUTION_TOKENS))
        return [DataSource(path=str(path), weight=2 * times), self.lab.prose], tokens

    @cached_property
    def recipe(self) -> RecurrentRecipe:
        return RecurrentRecipe(self.lab, self.data()[0], TOKENS)

    def distilled(self, loss: str = "forward_kl", plain: bool = False) -> Blueprint:
        """With `plain`, both the alignment and the distillation read WikiText-2 alone."""
        lab, recipe = self.lab, self.recipe
        stage, data = recipe.distill.model_copy(update={"losses": Losses(**{loss: 1})}), recipe.sources
        start = recipe.aligned()
        if plain:
            start, _ = lab.train(recipe.searched(), recipe.align, data=(data := [lab.prose]), seed=1, name="plain")
        return lab.train(start, stage, data=data, seed=2, name=f"{loss}{'-plain' * plain}")[0]

    def distilled_further(self) -> Blueprint:
        """On as many tokens again, with twice the solutions and less of the writing that it has read already."""
        lab, recipe = self.lab, self.recipe
        stage = recipe.distill.with_tokens(lab.budget(TOKENS))
        data = mixed_in(self.data(2)[0], recipe.generations, 1 / 6)
        return lab.train(self.distilled(), stage, data=data, seed=3, name="further")[0]

    def losses_and_data(self) -> None:
        """On held-out training problems, each paired with the first."""
        variants = {
            "Forward KL, with solutions": self.distilled,
            "Reverse KL, with solutions": partial(self.distilled, "reverse_kl"),
            "Forward KL, on plain text": partial(self.distilled, plain=True),
        }
        gsm8k, rows = self.gsm8k, {}
        for name, make in variants.items():
            figures = gsm8k.score(name, make, gsm8k.held_out, against=next(iter(variants)))
            rows[name] = [figures | self.lab.once(f"KL after {name}", lambda make=make: self.lab.judge.kl(make()))]
        print_table("Held-out problems", rows, "accuracy", "difference", "ended", "maths", "chat", "prose")

    def stages(self, further: bool) -> dict[str, Figures]:
        """The recurrent hybrid as it grows."""
        recipe, solved = self.recipe, self.data()[1]
        searched, generated = recipe.searched(), solved + recipe.generated_tokens
        tokens = list(accumulate([recipe.search.effort.trained_tokens, recipe.align.tokens, recipe.distill.tokens]))
        rows = {
            "recurrent, searched": self.gsm8k.score("searched", lambda: searched, self.gsm8k.test),
            "recurrent, aligned": self.gsm8k.score("aligned", recipe.aligned, self.gsm8k.test),
            "recurrent, distilled": self.measured("distilled", self.distilled()),
        }
        if further:
            rows["recurrent, distilled further"] = self.measured("further", self.distilled_further())
            tokens.append(tokens[-1] + self.data(2)[1] - solved + self.lab.budget(TOKENS))
        return {
            name: row | {"tokens": generated + spent} for (name, row), spent in zip(rows.items(), tokens, strict=True)
        }

    def retrofit(self, name: str, like_recurrent: bool = False, **flags: object) -> Figures:
        """On the recurrent hybrid's data and tokens, or else on no data."""
        lab, out, solved = self.lab, self.lab.work / name, 0
        if like_recurrent:
            data, solved = self.data()
            flags |= {"tokens": lab.budget(TOKENS), "data": data}
        if not (out / "report.json").is_file():
            regraft.retrofit(str(lab.source.location), out, **flags)
        report = Report.model_validate_json((out / "report.json").read_text())
        tokens = solved + report.generated_tokens + report.trained_tokens
        return self.measured(name, open_model(out)) | {"tokens": tokens}

    def measured(self, name: str, hybrid: Blueprint) -> Figures:
        return (
            self.gsm8k.score(name, lambda: hybrid, self.gsm8k.test)
            | self.lab.once(f"{name} at long context", partial(self.long_context.answers, hybrid))
            | self.lab.once(f"speed of {name}", partial(self.long_context.speed, hybrid))
        )


def draw(rows: dict[str, Figures], axes: Axes) -> None:
    teacher = next(iter(rows.values()))["teacher_accuracy"]
    axes.axhspan(teacher["low"], teacher["high"], color=palette.ATTENTION, alpha=0.15, linewidth=0)
    axes.axhline(teacher["value"], color=palette.ATTENTION, label="The teacher")
    colours = {"recurrent": palette.HYBRID, "default": palette.OTHER_MIXERS[0], "apriel-h1": palette.BASELINE}
    for recipe, colour in colours.items():
        if points := [row for name, row in rows.items() if name.startswith(recipe)]:
            tokens = [row["tokens"] for row in points]
            scores, low, high = ([row["accuracy"][key] for row in points] for key in ("value", "low", "high"))
            axes.vlines(tokens, low, high, color=colour, linewidth=1)
            axes.plot(tokens, scores, "o-", color=colour, markersize=5, label=recipe)
    axes.set(xlabel="Tokens, trained on and generated", ylabel="GSM8K", xlim=(0, None), ylim=(0, None))
    axes.xaxis.set_major_formatter(canvas.abbreviated())
    axes.yaxis.set_major_formatter("{x:.0%}")


def main(lab: Lab) -> None:
    reasoning, rows = Reasoning(lab), {}
    if lab.wants("losses"):
        reasoning.losses_and_data()
    if lab.wants("default"):
        rows["default"] = reasoning.retrofit("default", cache=0.25)
    if lab.wants("recurrent") or lab.wants("further"):
        rows |= reasoning.stages(lab.wants("further"))
    if lab.wants("apriel-h1"):
        rows["apriel-h1"] = reasoning.retrofit(
            "apriel-h1", like_recurrent=True, recipe="apriel-h1", layers=len(lab.layers) // 2
        )
    if rows:
        last = [*rows.values()][-1]
        teacher = {key: last[f"teacher_{key}"] for key in ("accuracy", "ended", "long")}
        table = {name: [row] for name, row in {"teacher": teacher, **rows}.items()}
        print_table(
            "Test problems", table, "accuracy", "kept", "ended", "long", "long_kept", "cache", "speedup", "tokens"
        )
        save_plot(lab.plots / "gsm8k.svg", "GSM8K score against tokens", partial(draw, rows), canvas.WIDE)


if __name__ == "__main__":
    main(Lab(__doc__, teacher=TEACHER, parts=PARTS))
