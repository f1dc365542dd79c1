"""What choosing by KV head and keeping tokens each add, at equal KV cache and with no training.

Each row is a search that may use only some of the mixers. Its figures are from the search's held-out texts.
"""

from itertools import product

from experiments.display import print_table
from experiments.lab import Figures, Lab, report_of

SHARES = (0.3, 0.15)
SLOTS = [size << doubling for doubling in range(7) for size in (128, 192)]


def window(size: int) -> Figures:
    return {"type": "attention", "window_size": size, "sink_tokens": 4}


def with_kept_tokens(slots: int, half_life: int) -> Figures:
    recent = min(slots // 2, 512)
    return window(recent) | {"kept_tokens": slots - recent, "half_life": half_life}


def measure(lab: Lab, share: float, keeping: bool, by_head: bool) -> Figures:
    mixers = [window(size) for size in (64, *SLOTS)]
    if keeping:
        mixers += [with_kept_tokens(slots, slots * times) for slots in SLOTS for times in (1, 4, 32)]
    rows = {"texts": 0, "probes": 0, "long_probes": 3}
    search = {"method": "heads", "mixers": mixers, "whole_layers": not by_head, "sample": rows, "check": rows}
    search["scorer_tokens"] = lab.budget(12_288)
    name = f"{'kept' if keeping else 'windows'}-by-{'head' if by_head else 'layer'}-{share:g}"
    (step,) = report_of(lab.search(name, search, data=(), cache=share))["steps"]
    (chosen,) = (candidate for candidate in step["search"]["candidates"] if candidate["chosen"])
    return {"cache": chosen["cache_ratio"], "text_kl": chosen["kl"], "answers_kl": chosen["recall_kl"]}


def main(lab: Lab) -> None:
    for share in SHARES:
        rows = {}
        for keeping, by_head in product((False, True), repeat=2):
            name = f"{'Windows and kept tokens' if keeping else 'Windows'}, by {'KV head' if by_head else 'layer'}"
            rows[name] = measure(lab, share, keeping, by_head)
        print_table(f"At {share:.0%} of the KV cache", rows, "cache", "text_kl", "answers_kl")


if __name__ == "__main__":
    main(Lab(__doc__))
