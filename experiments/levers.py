"""What lowers the KL of a hybrid with GDN in half of its KV heads. Each table changes one thing, at equal tokens."""

from functools import partial
from pathlib import Path
from typing import Any

import regraft
from experiments.display import print_table
from experiments.lab import Figures, Lab, Settings, report_of, training_of
from experiments.recurrent import HALF, RecurrentRecipe
from regraft.selection.config import window

KL = ("maths", "chat", "prose", "kl")
_STATE_TOKENS = 200  # a KV head's GDN states take the bytes of about this many tokens' keys and values
_RELATIVE_RATES = (5e-4, 2e-3, 8e-3)


def judged(lab: Lab, hybrid: Path) -> Figures:
    return lab.once(f"KL of {hybrid.name}", partial(lab.judge.kl, hybrid))


def with_windows_for_gdn(surgery: Any) -> Any:
    if not isinstance(surgery, dict):
        return surgery
    if surgery.get("type") == "gdn":
        return window(_STATE_TOKENS)
    return {key: with_windows_for_gdn(value) for key, value in surgery.items()}


def layouts(lab: Lab, recipe: RecurrentRecipe) -> None:
    """Every GDN has had the search's fit and brief alignment."""
    by_head, windows = recipe.searched(), lab.work / "windows-for-gdn"
    surgery = report_of(by_head)["steps"][0]["search"]["surgery"]
    regraft.convert(lab.teacher_name, windows, [with_windows_for_gdn(surgery)], overwrite=True)
    uniform, whole_layers = recipe.search | {"method": "uniform"}, recipe.search | {"whole_layers": True}
    hybrids = {
        "GDN in evenly spaced layers": lab.search("evenly", uniform, recipe.sources, layers=lab.depth // 2),
        "GDN by layer": lab.search("by-layer", whole_layers, recipe.sources, cache=HALF),
        "GDN by KV head": by_head,
        "Windows of the states' size in those heads": windows,
    }
    print_table("Layout", {name: judged(lab, hybrid) for name, hybrid in hybrids.items()}, *KL)


def main(lab: Lab) -> None:
    recipe = RecurrentRecipe(lab, [lab.maths, lab.prose], share=1)

    def compare(title: str, start: Path, stages: dict[str, Settings], tokens: int, seed: int) -> Path:
        """Train `start` by each stage, and print a table. Return what the last stage made."""
        rows = {}
        for name, stage in stages.items():
            trained = lab.train(name, start, {**stage, "tokens": lab.budget(tokens)}, recipe.sources, seed)
            rows[name] = judged(lab, trained) | {"minutes": training_of(trained)["seconds"] / 60}
        print_table(title, rows, "minutes", *KL)
        return trained

    layouts(lab, recipe)
    alignments = {"1 epoch": {"type": "align"}, "4 epochs": {"type": "align", "epochs": 4}}
    aligned = compare("Alignment", recipe.searched(), alignments, 32_768, seed=1)
    distillations = {f"Forward KL at {rate:g}": recipe.distill | {"relative_rate": rate} for rate in _RELATIVE_RATES}
    rate = recipe.distill["relative_rate"]
    distillations[f"On-policy at {rate:g}"] = {"type": "on_policy", "hold": 0.3, "relative_rate": rate}
    compare("Distillation, after 4 epochs", aligned, distillations, 16_384, seed=2)


if __name__ == "__main__":
    main(Lab(__doc__))
