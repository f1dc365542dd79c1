"""What choosing by KV head and keeping tokens each add, at equal KV cache and with no training.

One pass over the calibration texts scores every mixer, and each row may use only some of them. The layouts are measured
on held-out texts of the same kinds, which nothing is chosen on.
"""

import math
from itertools import product

import numpy as np

from experiments.display import print_table
from experiments.lab import Lab
from regraft.perf.goal import Goal
from regraft.selection.config import KEEPING, Sample, SearchConfig, window
from regraft.selection.heads.damage import DamageTable
from regraft.selection.methods.heads import MARGIN_WEIGHT
from regraft.selection.optimiser import Layout, allocate

SHARES = (0.3, 0.15)
SIZES = sorted({mixer["window_size"] + mixer["kept_tokens"] for mixer in KEEPING})


def main(lab: Lab) -> None:
    rows = Sample(texts=0, probes=0, long_probes=3)
    config = SearchConfig(method="heads", mixers=[*map(window, [64, *SIZES]), *KEEPING], sample=rows, check=rows)
    search = lab.search("heads", config, Goal(cache=SHARES[0]))
    menu, table = search.menu, DamageTable(search)
    table.score_windows()
    keeps = np.array([False, *("kept_tokens" in menu.mixers[name] for name in menu.names)])

    def layout(by_head: bool, keeping: bool, share: float) -> Layout:
        damage = np.where(keeping | ~keeps, table.damage(MARGIN_WEIGHT), math.inf)
        budget = search.problem.budget * share / SHARES[0]
        if by_head:
            return table.layout(damage, budget)
        by_layer = (each.reshape(len(lab.layers), -1, len(keeps)).sum(1) for each in (table.prices, damage))
        columns = np.repeat(allocate(*by_layer, budget)[0], len(damage) // len(lab.layers))
        return tuple([now, *menu.names][column] for now, column in zip(menu.present, columns, strict=True))

    for share in SHARES:
        figures = {}
        for keeping, by_head in product((False, True), repeat=2):
            name = f"{'Windows and kept tokens' if keeping else 'Windows'}, by {'KV head' if by_head else 'layer'}"
            (score,) = search.scores(name, [layout(by_head, keeping, share)], held_out=True)
            figures[name] = [{"text_kl": score.kl, "answers_kl": score.recall_kl}]
        print_table(f"At {share:.0%} of the KV cache", figures, "text_kl", "answers_kl")


if __name__ == "__main__":
    main(Lab(__doc__))
