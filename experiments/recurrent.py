"""The recipe `recurrent` by KV head, a stage at a time, so that each stage can be measured or varied."""

from collections.abc import Sequence
from pathlib import Path

from experiments.lab import Lab
from regraft.data.sources import DataSource, mixed_in

HALF = 0.52  # of the KV cache, the recurrent states included
_GENERATED_SHARE = 0.45


class RecurrentRecipe:
    """The work of `regraft retrofit --mixer gdn --cache 0.52 --data DATA`, on `share` of the recipe's tokens."""

    def __init__(self, lab: Lab, data: Sequence[DataSource], share: float) -> None:
        self._lab = lab
        self.search = {
            "method": "heads",
            "mixers": [{"type": "gdn"}],
            "sample": {"length": 1024, "texts": 4, "probes": 2, "long_probes": 1},
            "check": {"length": 2048, "texts": 1, "probes": 1},
            "fit_tokens": lab.budget(share * 4096),
            "align_tokens": lab.budget(share * 24_576),
        }
        self.align = {"type": "align", "tokens": lab.budget(share * 98_304), "epochs": 4}
        self.distill = {
            "type": "distill",
            "tokens": lab.budget(share * 49_152),
            "hold": 0.3,
            "relative_rate": 5e-4,
            "mixer_rate": 5e-5,
            "losses": {"forward_kl": 1},
        }
        self.generations, self.generated_tokens = lab.generate(f"writing-{share:g}", lab.budget(share * 32_768))
        self.sources = mixed_in(data, self.generations, _GENERATED_SHARE)

    def searched(self) -> Path:
        return self._lab.search("searched", self.search, self.sources, cache=HALF)

    def aligned(self) -> Path:
        return self._lab.train("aligned", self.searched(), self.align, self.sources, seed=1)
