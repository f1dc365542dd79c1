"""Fitting a model's compressed caches: the texts, and the passes of the teacher over them."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, cast

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from regraft.data.sources import Sources
from regraft.data.task_texts import task_texts
from regraft.execution.journal import Journal
from regraft.execution.weights import Loader
from regraft.mixers.attention import cache_spec
from regraft.mixers.attention.inputs import AttentionInputs
from regraft.mixers.attention.layer import Attention
from regraft.mixers.span import Span
from regraft.stock.decoder import StockDecoder
from regraft.stock.probing import attention_inputs, output_matrices
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.parts import mixer_name
from regraft.terminal import progress
from regraft.training.cache_fit import CacheFit
from regraft.training.calibration import calibrated, modules_with, with_journalled

_KINDS_OF_TEXT = 4
_SHORTEST_TEXT = 128
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples, modulo 1, are spread evenly however many there are
_KEY, _FITTED = "caches", "scorers and quantisers"


def cache_texts(
    tokenizer: PreTrainedTokenizerBase, context: int, tokens: int, data: Sources, seed: int
) -> list[list[int]]:
    """Texts with questions, of about `tokens` in all. They are short enough for there to be one of each kind."""
    length = min(max(min(context // 2, tokens // _KINDS_OF_TEXT), _SHORTEST_TEXT), context)
    texts = task_texts(tokenizer, length, "train", f"caches {seed}", data)
    return [text.tokens for text in islice(texts, max(tokens // length, 1))]


def with_fitted_caches(
    loader: Loader, student: Blueprint, teacher: Blueprint, texts: Sequence[list[int]], journal: Journal
) -> Blueprint:
    """Fit every cache that is as surgery left it. The fit holds for any counts and bits."""
    if student.architecture.stock_class:
        return with_journalled(student, partial(_fit_stock, loader, student, teacher, texts), journal, _KEY)
    unfitted = modules_with(student, cache_spec.VALUE_MEAN, 0)
    fits = dict.fromkeys(unfitted, partial(_fit, student.architecture.context_limit))
    return calibrated(loader, student, teacher, fits, [[text] for text in texts], journal, _KEY, _FITTED)


def _fit(limit: int, attention: Attention, inputs: Sequence[Tensor], spans: Sequence[Span]) -> dict[str, Tensor]:
    """Fit one of our own layers. `limit` is the model's longest context."""
    assert attention.spec.cache is not None
    fit = CacheFit(attention.spec.cache)
    for number, (hidden, span) in enumerate(zip(inputs, spans, strict=True)):
        heads = attention.project(hidden)
        fit.add_text(AttentionInputs(hidden, *attention.position(*heads, span)))
        moved = Span(_scattered(span.positions, fit.block, limit, number), ends=span.last_positions)
        fit.add_scattered(AttentionInputs(hidden, *attention.position(*heads, moved)))
    return fit.solve(attention.output.weight.T.unflatten(0, (attention.spec.heads, -1)))


def _fit_stock(
    loader: Loader, student: Blueprint, teacher: Blueprint, texts: Sequence[list[int]]
) -> Iterator[tuple[str, Tensor]]:
    """Fit all the layers of a stock model at once, since its class runs a text through all of them."""
    model, mixers = cast(StockDecoder, loader.decoder(teacher)), student.architecture.mixers
    fits = {layer: CacheFit(cast(Any, mixers[layer]).cache) for layer in student.unfitted_caches}
    block = max(fit.block for fit in fits.values())
    with progress(f"Fitting {_FITTED} on {sum(map(len, texts)):,} tokens", len(texts), "texts") as bar:
        for number, text in enumerate(texts):
            ids, positions = torch.tensor([text], device=loader.device), torch.arange(len(text), device=loader.device)
            moved = _scattered(positions[None], block, student.architecture.context_limit, number)
            for layer, plain, scattered in attention_inputs(model, ids, fits, moved):
                fits[layer].add_text(plain)
                fits[layer].add_scattered(scattered)
            bar.advance()
    for layer, fit in fits.items():
        for name, tensor in fit.solve(output_matrices(model, layer)).items():
            yield f"{mixer_name(layer)}.{name}", tensor.cpu()


def _scattered(positions: Tensor, block: int, limit: int, text: int) -> Tensor:
    """Move every other block to somewhere in the model's whole range of positions.

    Slow rotary frequencies hardly turn within a short text, and a transform fitted there would fail further on.
    """
    blocks, offsets = positions // block, positions % block
    places = ((blocks + text * positions.shape[1]).double() * _GOLDEN_RATIO).frac()
    moved = (places * max(limit - block, 0)).long() + offsets
    return torch.where(blocks % 2 == 1, moved, positions)
