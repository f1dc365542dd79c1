"""Carries out requests on one model. A prefix that several share is read once, and replies are decoded together.

The requests form a tree of segments. A batch of segments goes on from copies of its parents' rows of the cache, and
its children are batched in turn. So a document is read once for all its questions, after a system prompt that is read
once for all documents.

Few replies reach their limit, so a batch has more rows than would fit if all did. When its cache outgrows the room,
some replies are set aside, and go on afterwards from their prompts and what they have written.
"""

import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import count, groupby, pairwise
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from regraft.evaluation.prefixes import Segment, prefix_tree
from regraft.evaluation.requests import Passage, Prompt, Reply, Request, Response
from regraft.evaluation.scoring import finite
from regraft.execution.head import Logits, compare_logits
from regraft.model.decoder import Decoder, DecoderCache
from regraft.model.decoding import DecodingBatch, NextToken, batch_limits
from regraft.model.sampling import Sampler
from regraft.terminal import Progress

LIKELIEST = 5  # tokens whose log-probabilities are kept at each step

# In tokens. A model that takes no pads after a shared prefix reads in lockstep, which a short prefix does not repay.
_SHORTEST_SHARED, _SHORTEST_BEFORE_LOCKSTEP, _MOST_LOCKSTEP = 16, 128, 64
_FREE_PADDING = {"prefix": 16, "passage": 16, "prompt": 256}
_COLUMNS_AT_ONCE = 1024  # between two reports of progress
_MANY_ROWS, _ROWS_IN_CACHE = 8, 4
_RESERVED_REPLY = 512  # tokens of a reply that surely have room
_STEPS_A_CHECK = 64  # how often a longer reply asks for more


class _Row(NamedTuple):
    kind: Literal["prefix", "passage", "prompt"]
    """What follows the segment: other segments, nothing, or a reply."""
    segment: Segment
    parent: int
    """The row of the cache that it goes on from."""


def request_tree(model: Decoder, requests: Sequence[Request]) -> Segment:
    """Arrange all but the last token of each request. A passage never reads that one, and a reply starts from it."""
    shortest = _SHORTEST_SHARED if model.pads_anywhere else _SHORTEST_BEFORE_LOCKSTEP
    return prefix_tree(
        [request.tokens[:-1] for request in requests], shortest if model.reads_in_pieces else sys.maxsize
    )


class Answering:
    def __init__(self, model: Decoder, requests: Sequence[Request], stop: Collection[int], shown: Progress) -> None:
        """`shown` advances by the tokens of the `request_tree` as they are read."""
        self._model, self._requests, self._stop, self._shown = model, requests, stop, shown
        self._hidden: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._set_aside: dict[int, Reply] = {}

    @torch.no_grad()
    def responses(self, tree: Segment) -> Iterator[tuple[int, Response]]:
        """Yield each request's index and its response, as soon as that is whole."""
        empty = self._model.new_cache()
        waiting = [(empty, batch) for batch in self._batches(empty, [tree])]
        while waiting:
            cache, batch = waiting.pop()
            kind, segments = batch[0].kind, [row.segment for row in batch]
            if kind == "prompt" or segments[0].length:
                cache = cache.branch([row.parent for row in batch])
                cached = self._read(cache, segments, kind)
            if kind == "prompt":
                yield from self._write(cache, [segment.sequences[0] for segment in segments], cached)
            elif kind == "passage":
                yield from self._predictions([index for segment in segments for index in segment.sequences])
            else:
                waiting += [(cache, each) for each in self._batches(cache, segments)]
            del cache
        if self._set_aside:
            yield from self._resumed()

    def _resumed(self) -> Iterator[tuple[int, Reply]]:
        """Finish the replies that were set aside."""
        indices, begun = zip(*self._set_aside.items(), strict=True)
        rest = [cast(Prompt, self._requests[index]).after(self._set_aside[index].tokens) for index in indices]
        tree = request_tree(self._model, rest)
        self._shown.extend(sum(segment.length for segment in tree.walk()))
        for at, response in Answering(self._model, rest, self._stop, self._shown).responses(tree):
            more = cast(Reply, response)
            yield indices[at], Reply(begun[at].tokens + more.tokens, begun[at].likeliest + more.likeliest)

    def _batches(self, cache: DecoderCache, parents: Sequence[Segment]) -> list[list[_Row]]:
        """Group the children of `parents` by kind and length, within the device's limits.

        The largest subtrees come first, so they are taken last, and their parents' cache is then freed.
        """
        rows = [_Row(self._kind(child), child, at) for at, parent in enumerate(parents) for child in parent.children]
        rows.sort(key=lambda row: (row.kind, -row.segment.length))
        (most_rows, most_bytes), shared = batch_limits(self._model), cache.shared_bytes
        batches: list[list[_Row]] = []
        for _, alike in groupby(rows, lambda row: (row.kind, row.kind == "passage" and not row.segment.length)):
            batch, number, size = list[_Row](), 0, 0
            for row in alike:
                needs = [self._bytes(index, shared) for index in row.segment.sequences]
                needs = needs[:1] if row.kind == "passage" else needs
                number, size = number + len(needs), size + sum(needs)
                if not batch or number > most_rows or size > most_bytes or not self._go_together(batch, row, cache):
                    batches.append(batch := [])
                    number, size = len(needs), sum(needs)
                batch.append(row)
        return sorted(batches, key=lambda batch: -sum(len(row.segment.sequences) for row in batch))

    def _kind(self, segment: Segment) -> Literal["prefix", "passage", "prompt"]:
        requests = (self._requests[index] for index in segment.sequences)
        if all(isinstance(each, Passage) and len(each.tokens) - 1 == segment.stop for each in requests):
            return "passage"
        return "prefix" if segment.children else "prompt"

    def _bytes(self, index: int, shared: int, written: int = _RESERVED_REPLY) -> int:
        """The cache of a request, less what it shares, once its reply has `written` tokens or has ended."""
        request = self._requests[index]
        tokens = len(request.tokens) + (min(request.max_new_tokens, written) if isinstance(request, Prompt) else 0)
        return max(self._model.architecture.cache_bytes(tokens, self._model.dtype.itemsize) - shared, 0)

    def _go_together(self, batch: list[_Row], row: _Row, cache: DecoderCache) -> bool:
        """Whether `row` may join `batch`, whose first is the longest. A pad costs as much to read as a token."""
        longest = batch[0].segment.length
        most_padding = max(longest // 4, _FREE_PADDING[row.kind])
        if cache.columns and not self._model.pads_anywhere and row.kind != "passage":
            most_padding = _MOST_LOCKSTEP if row.kind == "prompt" else 0
        if not self._model.reads_in_pieces:
            most_padding = 0
        # Rows can share a prefix's keys and values only if its cache has no other row.
        has_many_rows = any(len(each.segment.sequences) >= _MANY_ROWS for each in (batch[0], row))
        wants_own_cache = row.kind == "prefix" and has_many_rows and longest >= _SHORTEST_BEFORE_LOCKSTEP
        return longest - row.segment.length <= most_padding and not wants_own_cache

    def _read(self, cache: DecoderCache, segments: Sequence[Segment], kind: str) -> list[int]:
        """Feed a segment to each row, or as much as lockstep allows. Return the tokens that each row then holds."""
        model, lengths = self._model, [segment.length for segment in segments]
        is_restricted = bool(cache.columns) and not model.pads_anywhere
        if is_restricted and kind == "prompt":
            lengths = [min(lengths)] * len(lengths)
        elif kind == "prompt" and not model.reads_in_pieces:
            lengths = [0] * len(lengths)  # the first step of decoding reads it whole
        ends = [segment.start + length for segment, length in zip(segments, lengths, strict=True)]
        rows = [
            torch.tensor(self._requests[segment.sequences[0]].tokens[segment.start : end], dtype=torch.long)
            for segment, end in zip(segments, ends, strict=True)
        ]
        # Where pads are restricted, those that end a passage pass for tokens. Nothing that is kept comes after them.
        side, width = "right" if model.pads_anywhere or is_restricted else "left", max(lengths)
        ids = pad_sequence(rows, batch_first=True, padding_side=side).to(model.device)
        real = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side=side)
        pads = [width - length if side == "left" else 0 for length in lengths]

        cuts = range(max(pads) + _COLUMNS_AT_ONCE, width, _COLUMNS_AT_ONCE) if model.reads_in_pieces else ()
        for first, last in pairwise(sorted({0, *cuts, width})):
            mask = None if is_restricted else real[:, first:last].to(model.device)
            hidden = model.head_inputs(ids[:, first:last], mask, cache=cache)
            if last < width:
                cache.reserve(max(ends))
            for segment, row, pad in zip(segments, hidden, pads, strict=True):
                self._keep(segment, row, segment.start + first - pad)
            self._shown.advance(int(real[:, first:last].sum()))
        self._shown.advance(sum(segment.length for segment in segments) - sum(lengths))
        return ends

    def _keep(self, segment: Segment, hidden: Tensor, start: int) -> None:
        """Keep what the segment's passages need of the head's inputs [T, D], whose first stands at `start`."""
        for index in segment.sequences:
            if isinstance(passage := self._requests[index], Passage):
                first = max(passage.scored.start - 1, segment.start, start) - start
                last = min(passage.scored.stop - 1, segment.stop) - start
                if first < last:
                    self._hidden[index].append(hidden[first:last].clone())

    def _predictions(self, indices: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        """Finish passages that have been read. All that want log-probabilities share one product with the head."""
        scored, inputs, targets = [], [], []
        for index in indices:
            passage, none = self._requests[index], self._model.lm_head.weight[:0]
            assert isinstance(passage, Passage)
            hidden = finite(torch.cat(self._hidden.pop(index, [none])))
            if passage.hidden:
                yield index, hidden.cpu()
            else:
                scored.append(index)
                inputs.append(hidden)
                targets += passage.tokens[passage.scored.start : passage.scored.stop]
        if scored:
            logits = Logits.of(self._model, torch.cat(inputs), self._model.architecture.vocab_size)
            found = -compare_logits(logits, None, torch.tensor(targets, dtype=torch.long))["loss"].cpu()
            yield from zip(scored, found.split([len(each) for each in inputs]), strict=True)

    def _write(self, cache: DecoderCache, indices: list[int], cached: list[int]) -> Iterator[tuple[int, Reply]]:
        model, prompts = self._model, [cast(Prompt, self._requests[index]) for index in indices]
        sampler, replies = Sampler.of(model.generation_config, 0.0, model.device), [Reply([], []) for _ in prompts]
        batch = DecodingBatch(model, [prompt.tokens for prompt in prompts], cache, cached, sampler)
        running, shared = list(range(len(prompts))), cache.shared_bytes
        _, room = batch_limits(model)
        for step in count(1):
            made = batch.step()
            for (row, token, _), likeliest in zip(made, _likeliest(made), strict=True):
                replies[row].tokens.append(token)
                replies[row].likeliest.append(likeliest)
                if prompts[row].is_answered_by(replies[row].tokens, self._stop):
                    batch.finish(row)
                    running.remove(row)
                    yield indices[row], replies[row]
            self._shown.show_part(f"{len(running):,} replies at token {step:,}" if running else "")
            if not running:
                return
            if step >= _RESERVED_REPLY and step % _STEPS_A_CHECK == 0:
                fitting = self._fitting([indices[row] for row in running], step + _STEPS_A_CHECK, shared, room)
                while len(running) > fitting:
                    batch.finish(row := running.pop())
                    self._set_aside[indices[row]] = replies[row]

    def _fitting(self, indices: Sequence[int], written: int, shared: int, room: int) -> int:
        """How many of these replies have `room` once each has `written` tokens. One always goes on."""
        longest = max(indices, key=lambda index: len(self._requests[index].tokens))
        return max(room // max(self._bytes(longest, shared, written), 1), 1)


def _likeliest(made: Sequence[NextToken]) -> Iterator[dict[int, float]]:
    """Yield each row's likeliest tokens. A CPU takes a few rows at a time, whose logits stay in its cache."""
    size = _ROWS_IN_CACHE if made and made[0].logits.is_cpu else max(len(made), 1)
    for first in range(0, len(made), size):
        logits = torch.stack([each.logits for each in made[first : first + size]])
        odds, candidates = logits.float().log_softmax(-1).topk(LIKELIEST)
        yield from (dict(zip(*row, strict=True)) for row in zip(candidates.tolist(), odds.tolist(), strict=True))
