"""The closed-form fit of the scorers that choose a window's kept tokens.

A token's importance is the root mean square of the attention that it would get from later, distant queries if nothing
were dropped, times its value's norm. Ridge regression predicts the log of that, for each KV head.
"""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from regraft.data.calibration import calibration_texts
from regraft.data.sources import Sources
from regraft.execution.journal import Journal
from regraft.execution.weights import Loader
from regraft.kernels.attention import PLAIN_SOFTMAX, Softmax, attention_weights
from regraft.kernels.reference import SMALLEST_NORM
from regraft.mixers.attention.kept import TokenScorer
from regraft.mixers.attention.layer import Attention
from regraft.mixers.attention.spec import SCORER
from regraft.mixers.span import Span
from regraft.surgery.blueprint import Blueprint
from regraft.training.calibration import calibrated, modules_with
from regraft.training.ridge import Regression

_SHORTEST_TEXT = 128
_DISTANCE = 128  # nearer queries see a token through the window
_QUERIES, _QUERIES_AT_ONCE = 512, 32
_LARGEST_LOG_WEIGHT = 3


def unfitted_scorers(student: Blueprint) -> list[str]:
    return modules_with(student, SCORER, 0)


def scorer_texts(
    tokenizer: PreTrainedTokenizerBase, context: int, tokens: int, data: Sources, seed: int
) -> list[list[int]]:
    """Calibration texts for the fit, of about `tokens` in all.

    Each is half as long as the context. That is distance enough, and its attention costs a quarter as much.
    """
    length = min(max(min(context // 2, tokens), _SHORTEST_TEXT), context)
    texts = calibration_texts(tokenizer, length, "train", f"scorers {seed}", data)
    return [text.tokens for text in islice(texts, max(tokens // length, 1))]


def with_fitted_scorers(
    loader: Loader, student: Blueprint, teacher: Blueprint, texts: Sequence[list[int]], journal: Journal
) -> Blueprint:
    fits, batches = dict.fromkeys(unfitted_scorers(student), _fit), [[text] for text in texts]
    return calibrated(loader, student, teacher, fits, batches, journal, "scorers", "token scorers")


def _fit(attention: Attention, inputs: Sequence[Tensor], spans: Sequence[Span]) -> dict[str, Tensor]:
    spec, device = attention.spec, inputs[0].device
    regressions = [Regression(spec.scorer_features, 1, device) for _ in range(spec.head_groups)]
    for number, (hidden, span) in enumerate(zip(inputs, spans, strict=True)):
        heads = attention.project(hidden)
        tokens, targets = log_importance(*attention.position(*heads, span), spec.sink_tokens)
        if targets.shape[1] < 2:
            continue
        for regression, x, y in zip(
            regressions, TokenScorer.features(*heads)[0, tokens].unbind(1), targets, strict=True
        ):
            # Only the order among the best tokens matters, so a standard deviation more counts e times as much.
            weights = ((y - y.mean()) / y.std().clamp(min=SMALLEST_NORM)).clamp(max=_LARGEST_LOG_WEIGHT).softmax(0)
            # Tokens compete within one text, so each text is centred on its own.
            x, y = ((each - weights @ each) * weights.sqrt()[:, None] for each in (x, y[:, None]))
            for half, pair in enumerate(zip(x.chunk(2), y.chunk(2), strict=True), number):
                regression.add(half % 2, *pair)
    prior = torch.zeros(1, spec.scorer_features, device=device)
    return {SCORER: torch.cat([regression.solve(prior)[0] for regression in regressions])}


def log_importance(
    q: Tensor, k: Tensor, v: Tensor, sinks: int, softmax: Softmax = PLAIN_SOFTMAX
) -> tuple[slice, Tensor]:
    """Return the slice of a text's tokens that enough queries follow, and their log importance [G, tokens]."""
    length, distance = k.shape[2], min(_DISTANCE, k.shape[2] // 4)
    # A quarter of the queries are at the very end, where a calibration text has its questions.
    spread = torch.linspace(distance, length - 1, 3 * _QUERIES // 4)
    queries = torch.cat([spread, torch.linspace(length * 15 // 16, length - 1, _QUERIES // 4)]).long().unique()
    squares, counts = k.new_zeros(k.shape[1], length, dtype=torch.float32), k.new_zeros(length, dtype=torch.float32)
    for block in queries.to(k.device).split(_QUERIES_AT_ONCE):
        weights = attention_weights(q[0, :, block], k[0], block, softmax)
        distant = torch.arange(seen := weights.shape[3], device=k.device) <= block[:, None] - distance
        squares[:, :seen] += (weights.square_().sum(1) * distant).sum(1)
        counts[:seen] += distant.sum(0)
    tokens = slice(sinks, length * 7 // 8 - distance)
    importance = (squares / counts)[:, tokens].sqrt() * v[0, :, tokens].float().norm(dim=-1)
    return tokens, importance.clamp(min=SMALLEST_NORM**2).log()
