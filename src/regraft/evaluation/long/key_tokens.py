"""KL at the end of a real long text, with the tokens that depend on far context apart.

Those are the key tokens of LongPPL (Fang et al., 2024). With the teacher's log-probabilities, a key token has
    log p(whole context) − log p(short context) > 2   and   log p(whole context) > −2.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.evaluation.divergence import token_figures
from regraft.evaluation.long.contexts import Context
from regraft.evaluation.requests import Passage
from regraft.execution.head import Logits
from regraft.model.decoder import Decoder

BLOCK_TOKENS = 512  # tokens; a short context is the block before a token's own, and its own up to there
_LEAST_GAIN, _LEAST_LOG_PROBABILITY = 2.0, -2.0


class TextFigures(NamedTuple):
    """The sums of `token_figures` over one text."""

    every_token: Tensor
    key_tokens: Tensor


class ScoredTail:
    """The last `blocks` blocks of a context, or its last half if that is less. Needles are not scored."""

    def __init__(self, context: Context, blocks: int) -> None:
        self._tokens, end = context.tokens, len(context.tokens)
        self._block = min(BLOCK_TOKENS, end // 4)
        self.span = range(end - min(blocks, end // 2 // self._block) * self._block, end)
        scored = [at - self.span.start for stretch in context.stretches for at in stretch if at in self.span]
        self._scored = torch.tensor(scored, dtype=torch.long)

    def short_passages(self, opening: list[int]) -> list[Passage]:
        """Return each block after a short context, which begins with the chat's `opening` too."""
        rows = [opening + self._tokens[at - self._block : at + self._block] for at in self.span[:: self._block]]
        return [Passage(row, range(len(row) - self._block, len(row))) for row in rows]

    def figures(self, models: Sequence[Decoder], hidden: Sequence[Tensor], short: Sequence[Tensor]) -> TextFigures:
        """Compare the first of `models` with the second, if there is one, given their heads' inputs for the `span`.

        The last decides which are key tokens. `short` are its log-probabilities for the `short_passages`.
        """
        vocabulary = min(model.architecture.vocab_size for model in models)
        pairs = zip(models, hidden, strict=True)
        logits = [Logits.of(model, rows[self._scored].to(model.device), vocabulary) for model, rows in pairs]
        figures = token_figures(logits, torch.tensor(self._tokens[self.span.start :])[self._scored])
        far, near = -figures[:, len(models)], torch.cat(list(short))[self._scored]
        is_key = (far - near > _LEAST_GAIN) & (far > _LEAST_LOG_PROBABILITY)
        return TextFigures(figures.sum(0), figures[is_key].sum(0))
