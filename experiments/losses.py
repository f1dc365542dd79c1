"""Which loss and which data a recurrent hybrid should learn from, by held-out GSM8K training problems."""

from functools import partial
from pathlib import Path

from experiments.display import print_table
from experiments.gsm8k import Gsm8k
from experiments.lab import GRANITE, Lab
from experiments.recurrent import RecurrentRecipe
from regraft.data.sources import DataSource

SOLUTION_TOKENS = 36_000
RECIPE_SHARE = 0.68  # of the tokens of `RecurrentRecipe`


def distilled(lab: Lab, recipe: RecurrentRecipe, loss: str) -> Path:
    return lab.train(loss, recipe.aligned(), recipe.distill | {"losses": {loss: 1}}, recipe.sources, seed=2)


def distilled_on_plain_text(lab: Lab, recipe: RecurrentRecipe) -> Path:
    """Both the alignment and the distillation read WikiText-2 alone."""
    aligned = lab.train("plain-aligned", recipe.searched(), recipe.align, [lab.prose], seed=1)
    return lab.train("plain", aligned, recipe.distill, [lab.prose], seed=2)


def main(lab: Lab) -> None:
    gsm8k = Gsm8k(lab)
    solutions, _ = gsm8k.solutions(lab.budget(SOLUTION_TOKENS))
    recipe = RecurrentRecipe(lab, [DataSource(path=str(solutions), weight=2), lab.prose], RECIPE_SHARE)
    variants = {
        "Forward KL, with solutions": partial(distilled, lab, recipe, "forward_kl"),
        "Reverse KL, with solutions": partial(distilled, lab, recipe, "reverse_kl"),
        "Forward KL, on plain text": partial(distilled_on_plain_text, lab, recipe),
    }
    rows = {}
    for name, make in variants.items():
        figures = gsm8k.score(name, make, gsm8k.held_out, against=next(iter(variants)))
        rows[name] = figures | lab.once(f"KL after {name}", lambda make=make: lab.judge.kl(make()))
    print_table("Held-out problems", rows, "accuracy", "difference", "ended", "maths", "chat", "prose")


if __name__ == "__main__":
    main(Lab(__doc__, teacher=GRANITE))
