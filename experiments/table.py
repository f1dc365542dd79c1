"""A dense table inside long prose, where keeping the best of each block should do worst."""

import random
from contextlib import AbstractContextManager
from itertools import islice
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedTokenizerBase

from regraft.data.calibration import CalibrationText
from regraft.data.long_texts import TextSplit
from regraft.data.task_entries import Entry, sentences, table_rows
from regraft.data.task_texts import TaskWriter
from regraft.mixers.attention.compressed import CompressedCache
from regraft.plan.cache_layout import CacheLayout


def table_text(
    tokenizer: PreTrainedTokenizerBase,
    length: int,
    split: TextSplit,
    seed: str,
    rows: int,
    question_tokens: int,
    depth: float = 0.3,
) -> CalibrationText:
    """Put the table after `depth` of the prose's sentences, and ask only about its rows."""
    generator = random.Random(f"table {seed} {split}")
    writer = TaskWriter(tokenizer, length, split, generator, question_tokens)
    prose = tokenizer.decode(writer.prose(length), skip_special_tokens=True)
    entries = [Entry(entry.text) for entry in sentences(prose, generator)]
    table, at = list(islice(table_rows(generator), rows)), round(depth * len(entries))
    entries[at:at] = [Entry("\n\nTable of values\n"), *table, Entry("\n")]
    text = writer.write("table", entries)
    if text is None or table[-1].text not in tokenizer.decode(text.tokens):
        raise ValueError(f"A table of {rows} rows at depth {depth} does not fit in {length} tokens.")
    return text


def ranking(by_block: bool, text: CalibrationText) -> AbstractContextManager:
    """Make every compressed cache exact, but for the context's tokens that it would lack when the questions begin.

    It keeps the best of each block, or else as many of the best among all the blocks that are in the same streams.
    """

    def attend(cache: CompressedCache, hidden: Tensor, q: Tensor, k: Tensor, v: Tensor, span, state) -> Tensor:
        start, steps = text.questions_start, torch.arange(k.shape[2], device=k.device)
        kept = _kept(cache.scores(hidden, k, v, span.indices)[0], cache.layout, start, by_block)
        shown = kept.repeat_interleave(q.shape[1] // k.shape[1], dim=0)[:, None] & (steps <= steps[start:, None])
        context = scaled_dot_product_attention(*(x[:, :, :start] for x in (q, k, v)), is_causal=True, enable_gqa=True)
        return torch.cat(
            [context, scaled_dot_product_attention(q[:, :, start:], k, v, shown[None], enable_gqa=True)], 2
        )

    return patch.object(CompressedCache, "attend", attend)


def _kept(scores: Tensor, layout: CacheLayout, start: int, by_block: bool) -> Tensor:
    """Return which tokens [G, T] each KV head keeps, of those that are ranked by the position `start`."""
    kept, block, ranked = torch.ones_like(scores, dtype=torch.bool), layout.block, start // layout.block - 1
    streams = [
        sum((ranked + 1 - each) * block > lifetime for lifetime in layout.lifetimes[:2]) for each in range(ranked)
    ]
    for stream in set(streams):
        first, blocks = streams.index(stream) * block, streams.count(stream)
        contest = 1 if by_block else blocks  # the blocks whose tokens compete
        tokens = slice(first, first + blocks * block)
        ranks = scores[:, tokens].unflatten(1, (-1, contest * block)).argsort(descending=True).argsort().flatten(1)
        counts = ranks.new_tensor([head.kept[stream] for head in layout.heads])
        kept[:, tokens] = ranks < contest * counts[:, None]
    kept[:, : layout.sinks] = True
    return kept
