"""Whether a hybrid keeps its teacher's GSM8K score with half of its attention made recurrent."""

from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path

from matplotlib.axes import Axes

from experiments.display import print_table, save_plot
from experiments.gsm8k import Gsm8k
from experiments.lab import Figures, Lab, report_of, training_of
from experiments.long_context import LongContext
from experiments.recurrent import RecurrentRecipe
from regraft.data.sources import DataSource, mixed_in
from regraft.report import canvas
from regraft.surgery.blueprint import open_model

TEACHER = "ibm-granite/granite-4.0-350m"
PARTS = ("losses", "default", "recurrent", "further", "apriel-h1")
TOKENS, SOLUTION_TOKENS = 128_000, 36_000  # to train on, and for the teacher to write
RECIPE_SHARE = 0.68  # of the tokens of the recipe `recurrent`, which is what --tokens 128000 gives


class Reasoning:
    def __init__(self, lab: Lab) -> None:
        self.lab, self.gsm8k, self.long_context = lab, Gsm8k(lab), LongContext(lab)

    def data(self, times: int = 1) -> tuple[list[DataSource], int]:
        """The teacher's solutions beside WikiText-2, and how many tokens it wrote. `times` multiplies the solutions."""
        path, tokens = self.gsm8k.solutions(self.lab.budget(times * SOLUTION_TOKENS))
        return [DataSource(path=str(path), weight=2 * times), self.lab.prose], tokens

    @cached_property
    def recipe(self) -> RecurrentRecipe:
        return RecurrentRecipe(self.lab, self.data()[0], RECIPE_SHARE)

    def distilled(self, loss: str = "forward_kl") -> Path:
        recipe = self.recipe
        return self.lab.train(loss, recipe.aligned(), recipe.distill | {"losses": {loss: 1}}, recipe.sources, seed=2)

    def distilled_on_plain_text(self) -> Path:
        """Both the alignment and the distillation read WikiText-2 alone."""
        lab, recipe = self.lab, self.recipe
        aligned = lab.train("plain-aligned", recipe.searched(), recipe.align, [lab.prose], seed=1)
        return lab.train("plain", aligned, recipe.distill, [lab.prose], seed=2)

    def distilled_further(self) -> Path:
        """On as many tokens again, with twice the solutions and less of the writing that it has read already."""
        lab, recipe = self.lab, self.recipe
        stage = recipe.distill | {"tokens": lab.budget(TOKENS)}
        data = mixed_in(self.data(2)[0], recipe.generations, 1 / 6)
        return lab.train("further", self.distilled(), stage, data, seed=3)

    def losses_and_data(self) -> None:
        """On held-out training problems, each paired with the first."""
        variants = {
            "Forward KL, with solutions": self.distilled,
            "Reverse KL, with solutions": partial(self.distilled, "reverse_kl"),
            "Forward KL, on plain text": self.distilled_on_plain_text,
        }
        gsm8k, rows = self.gsm8k, {}
        for name, make in variants.items():
            figures = gsm8k.score(name, make, gsm8k.held_out, against=next(iter(variants)))
            rows[name] = figures | self.lab.once(f"KL after {name}", lambda make=make: self.lab.judge.kl(make()))
        print_table("Held-out problems", rows, "accuracy", "difference", "ended", "maths", "chat", "prose")

    def stages(self, further: bool) -> dict[str, Figures]:
        """The recurrent hybrid as it grows."""
        recipe, solved = self.recipe, self.data()[1]
        searched, generated = recipe.searched(), solved + recipe.generated_tokens
        trained = [training_of(out)["trained_tokens"] for out in (recipe.aligned(), self.distilled())]
        tokens = list(accumulate([report_of(searched)["trained_tokens"], *trained]))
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
        solved = 0
        if like_recurrent:
            data, solved = self.data()
            flags |= {"tokens": self.lab.budget(TOKENS), "data": data}
        out = self.lab.retrofit(name, **flags)
        report = report_of(out)
        return self.measured(name, out) | {"tokens": solved + report["generated_tokens"] + report["trained_tokens"]}

    def measured(self, name: str, out: Path) -> Figures:
        hybrid = open_model(out)
        return (
            self.gsm8k.score(name, lambda: hybrid, self.gsm8k.test)
            | self.lab.once(f"{name} at long context", partial(self.long_context.answers, hybrid))
            | self.lab.once(f"speed of {name}", partial(self.long_context.speed, hybrid))
        )


def draw(rows: dict[str, Figures], axes: Axes) -> None:
    teacher = next(iter(rows.values()))["teacher_accuracy"]
    axes.axhspan(teacher["low"], teacher["high"], color=canvas.TEACHER, alpha=0.15, linewidth=0)
    axes.axhline(teacher["value"], color=canvas.TEACHER, label="The teacher")
    colours = {"recurrent": canvas.HYBRID, "default": canvas.INK, "apriel-h1": canvas.BASELINE}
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
            "apriel-h1", like_recurrent=True, recipe="apriel-h1", layers=lab.depth // 2
        )
    if rows:
        last = [*rows.values()][-1]
        teacher = {key: last[f"teacher_{key}"] for key in ("accuracy", "ended", "long")}
        table = {"teacher": teacher, **rows}
        print_table(
            "Test problems", table, "accuracy", "kept", "ended", "long", "long_kept", "cache", "speedup", "tokens"
        )
        save_plot(lab.plots / "gsm8k.svg", "GSM8K score against tokens", partial(draw, rows), canvas.WIDE)


if __name__ == "__main__":
    main(Lab(__doc__, teacher=TEACHER, parts=PARTS))
