"""How the next token is chosen from the logits, under a model's generation config."""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    NoBadWordsLogitsProcessor,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    SuppressTokensLogitsProcessor,
)

NOT_FINITE = -1
"""Chosen in place of a token where a row's logits are not finite."""

# A lower temperature picks the likeliest token anyway, and dividing by it could overflow.
_COLDEST = 1e-20


@dataclass(frozen=True)
class Sampler:
    """Applies the penalties, the temperature and then the filters, in transformers' order. Zero turns a filter off."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    penalties: LogitsProcessorList = field(default_factory=LogitsProcessorList)

    @classmethod
    def of(cls, config: GenerationConfig, temperature: float | None, device: torch.device) -> Self:
        """Return the sampler that `config` describes. A `temperature` that is given replaces the config's."""
        if temperature is None:
            stated = 1.0 if config.temperature is None else config.temperature
            temperature = stated if config.do_sample else 0.0
        penalties = LogitsProcessorList()
        if config.repetition_penalty not in (None, 1):
            penalties.append(RepetitionPenaltyLogitsProcessor(float(config.repetition_penalty)))
        if config.no_repeat_ngram_size:
            penalties.append(NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size))
        if config.bad_words_ids:
            penalties.append(NoBadWordsLogitsProcessor(config.bad_words_ids, config.eos_token_id))
        if config.suppress_tokens:
            penalties.append(SuppressTokensLogitsProcessor(config.suppress_tokens, str(device)))
        top_k = max(config.top_k or 0, 0)  # configs for vLLM turn it off with -1
        return cls(temperature, top_k, 1.0 if config.top_p is None else config.top_p, config.min_p or 0.0, penalties)

    def choose(self, logits: Tensor, history: Tensor, generator: torch.Generator) -> Tensor:
        """Return a token [B] for each row of `logits` [B, V]. `history` [B, T] has the tokens so far."""
        if self.penalties:
            logits = self.penalties(history, logits.float())
        if self.temperature < _COLDEST:
            highest, tokens = logits.max(dim=-1)
            return tokens.where(highest.isfinite(), NOT_FINITE)

        logits = logits.float() / self.temperature
        if not (self.top_k or self.top_p < 1 or self.min_p):
            return _draw(logits.softmax(dim=-1), generator)
        logits, candidates = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        probabilities = logits.softmax(dim=-1)
        likelier = probabilities.cumsum(dim=-1) - probabilities
        kept = (likelier < self.top_p) & (probabilities >= self.min_p * probabilities[:, :1])
        kept[:, 0] = True
        ranks = _draw(probabilities * kept, generator)
        tokens = candidates.gather(1, ranks.clamp(min=0)[:, None])[:, 0]
        return tokens.where(ranks != NOT_FINITE, NOT_FINITE)


def _draw(weights: Tensor, generator: torch.Generator) -> Tensor:
    """Draw an index for each row. This takes one random number a row, where `multinomial` takes one for each index."""
    cumulative = weights.cumsum(dim=-1)
    draws = torch.rand(len(weights), 1, generator=generator, device=weights.device) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, draws).where(draws.isfinite(), NOT_FINITE)[:, 0]
