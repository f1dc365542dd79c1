"""KL at the end of a real long text, with the tokens that depend on far context apart.

Those are the key tokens of LongPPL (Fang et al., 2024). With the teacher's log-probabilities, a key token has
    log p(whole context) − log p(short context) > 2   and   log p(whole context) > −2.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.data.batches import Batch, Piece
from regraft.evaluation.divergence import token_figures
from regraft.evaluation.long.contexts import Context
from regraft.evaluation.scoring import NO_MEMO, Memo, scored_logits
from regraft.execution.head import Logits
from regraft.model import RegraftForCausalLM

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
        self._starts = range(end - min(blocks, end // 2 // self._block) * self._block, end, self._block)
        scored = [at for stretch in context.stretches for at in stretch if at >= self._starts[0]]
        self.positions = torch.tensor(scored, dtype=torch.long)

    def __len__(self) -> int:
        return len(self.positions)

    def predicting(self, hidden: Tensor) -> Tensor:
        """Of the head's input for the whole context [T, D], the rows that predict the scored tokens."""
        return hidden[self.positions - 1]

    def figures(
        self, models: Sequence[RegraftForCausalLM], hidden: Sequence[Tensor], opening: list[int], memo: Memo = NO_MEMO
    ) -> TextFigures:
        """The last of `models` decides which are key tokens. A short context begins with the chat's `opening` too."""
        vocabulary, targets = min(model.config.vocab_size for model in models), torch.tensor(self._tokens)
        logits = [Logits.of(one, rows.to(one.device), vocabulary) for one, rows in zip(models, hidden, strict=True)]
        figures = token_figures(logits, targets[self.positions])

        of_teacher = memo if len(models) > 1 else NO_MEMO
        short_loss = of_teacher.once(vocabulary, self._short_loss, models[-1], opening, vocabulary)
        long_loss = figures[:, len(models)]
        is_key = (short_loss - long_loss > _LEAST_GAIN) & (-long_loss > _LEAST_LOG_PROBABILITY)
        return TextFigures(figures.sum(0), figures[is_key].sum(0))

    def _short_loss(self, model: RegraftForCausalLM, opening: list[int], vocabulary: int) -> Tensor:
        rows = [opening + self._tokens[start - self._block : start + self._block] for start in self._starts]
        batch = Batch.from_rows([[Piece.scoring_last(row, self._block)] for row in rows])
        targets = torch.tensor(self._tokens[self._starts[0] :])
        return token_figures([scored_logits(model, batch, vocabulary)], targets)[self.positions - self._starts[0], 1]
