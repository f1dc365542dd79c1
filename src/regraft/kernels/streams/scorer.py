"""The score by which a KV head ranks a token among those of its block."""

from typing import NamedTuple

import torch
from torch import Tensor

from regraft.kernels.reference import SMALLEST_NORM
from regraft.plan.cache_layout import TIE_BREAK


class Scorer(NamedTuple):
    """score = weight · (hidden, log |k|, log |v|) + `TIE_BREAK` · the token's offset in its block."""

    hidden: Tensor
    """[B, T, D]: the input of the attention layer."""
    weight: Tensor
    """[G, D + 2]"""

    def scores(self, k: Tensor, v: Tensor, offsets: Tensor) -> Tensor:
        """Return the scores [B, G, T] of the tokens at `offsets` [B, T], given their rotated keys [B, G, T, d]."""
        weight = self.weight.detach().float()
        with torch.autocast(k.device.type, enabled=False):
            of_inputs = (self.hidden.detach().float() @ weight[:, :-2].T).mT
        of_norms = (log_norms(k, v) * weight[:, None, -2:]).sum(-1)
        return of_inputs + of_norms + TIE_BREAK * offsets[:, None]


def log_norms(k: Tensor, v: Tensor) -> Tensor:
    """[B, G, T, 2]: what a scorer reads besides the layer's input."""
    norms = [x.detach().float().norm(dim=-1) for x in (k, v)]
    return torch.stack(norms, dim=-1).clamp(min=SMALLEST_NORM).log()
