"""What lowers the KL of a hybrid with GDN in half of its KV heads. Each table changes one thing, at equal tokens."""

from functools import partial

from experiments.display import print_table
from experiments.lab import Figures, Lab
from experiments.recurrent import RecurrentRecipe
from regraft.selection.config import window
from regraft.selection.methods import METHODS
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.placement import per_layer
from regraft.training.config import AlignStage, OnPolicyStage, Stage

KL = ("maths", "chat", "prose", "kl")
_STATE_TOKENS = 200  # a KV head's GDN states take the bytes of about this many tokens' keys and values
_RELATIVE_RATES = (5e-4, 2e-3, 8e-3)


def layouts(lab: Lab, recipe: RecurrentRecipe) -> None:
    """Every GDN is from the search's one alignment of all layers."""
    search, chosen = recipe.search, recipe.layout
    menu, scores = search.menu, METHODS["heads"](search).scores
    layers = sorted(scores, key=scores.__getitem__)[: len(scores) // 2]

    def windows(layer: int) -> Figures | None:
        heads = {
            str(head): window(_STATE_TOKENS) for head, unit in enumerate(menu.units_of(layer)) if chosen[unit] == "gdn"
        }
        return {"type": "per_head", "kv_heads": heads} if heads else None

    students = {
        "GDN in evenly spaced layers": search.student(search.problem.evenly("gdn")),
        "GDN by layer": search.student(menu.with_mixer("gdn", layers)),
        "GDN by KV head": recipe.searched(),
        "Windows of the states' size in those heads": lab.source.apply(per_layer([*map(windows, lab.layers)])),
    }
    rows = {name: [lab.once(name, partial(lab.judge.kl, student))] for name, student in students.items()}
    print_table("Layout", rows, *KL)


def main(lab: Lab) -> None:
    recipe = RecurrentRecipe(lab, [lab.maths, lab.prose], 200_000)

    def compare(title: str, start: Blueprint, stages: dict[str, Stage], tokens: int, seed: int) -> Blueprint:
        """Returns what the last stage made."""
        rows = {}
        for name, stage in stages.items():
            stage = stage.with_tokens(lab.budget(tokens))
            trained, cost = lab.train(start, stage, data=recipe.sources, seed=seed, name=name)
            rows[name] = [lab.once(f"after {name}", lambda cost=cost, trained=trained: cost | lab.judge.kl(trained))]
        print_table(title, rows, "minutes", *KL)
        return trained

    layouts(lab, recipe)
    alignments = {"1 epoch": AlignStage(), "4 epochs": AlignStage(epochs=4)}
    aligned = compare("Alignment", recipe.searched(), alignments, 32_768, seed=1)
    distillations = {
        f"Forward KL at {rate:g}": recipe.distill.model_copy(update={"relative_rate": rate}) for rate in _RELATIVE_RATES
    }
    rate = recipe.distill.relative_rate
    distillations[f"On-policy at {rate:g}"] = OnPolicyStage(tokens=recipe.distill.tokens, hold=0.3, relative_rate=rate)
    compare("Distillation, after 4 epochs", aligned, distillations, 16_384, seed=2)


if __name__ == "__main__":
    main(Lab(__doc__))
