"""A step on pages in plain torch, one request at a time. It also serves the dtypes and devices that have no kernels."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.kernels.blockwise import capped
from regraft.kernels.streams.page_tables import Compressed, LayerPages, PackedBatch, PageTables, place_of
from regraft.kernels.streams.pages import encode, from_pages, head_tables, restore, to_pages
from regraft.kernels.streams.scorer import Scorer
from regraft.plan.cache_layout import DEAD_OFFSET, STREAMS

_QUERIES_AT_ONCE = 256
_NEVER = 2**40


class _Keys(NamedTuple):
    """Keys and values [G, S, d], with the first index [G, S] that sees each, and the first that no longer does."""

    keys: Tensor
    values: Tensor
    arrival: Tensor
    expiry: Tensor


def prepare(pages: LayerPages) -> LayerPages:
    """Return `pages` with transforms in the dtype that the arithmetic has."""
    if pages.compressed is None:
        return pages
    transforms = pages.compressed.transforms.widened(pages.exact.keys.dtype)
    return pages._replace(compressed=pages.compressed._replace(transforms=transforms))


class Step:
    def __init__(self, pages: LayerPages, batch: PackedBatch, tables: PageTables, tokens: int) -> None:
        self._pages, self._tables, starts = pages, tables.in_order(), batch.query_start_loc.tolist()
        self._dtype = torch.promote_types(pages.exact.keys.dtype, torch.float32)
        self._requests = [
            (r, slice(starts[r], starts[r + 1]), total - count, total)
            for r, total in enumerate(batch.seq_lens.tolist())
            if 0 < (count := starts[r + 1] - starts[r]) <= total
        ]

    def store(self, k: Tensor, v: Tensor, hidden: Tensor | None) -> None:
        exact, sinks, compressed = self._pages.exact, self._pages.sinks, self._pages.compressed
        for r, tokens, past, total in self._requests:
            indices = self._range(past, total)
            page, slot = place_of(self._tables[0][r], indices, exact.keys.shape[2])
            for window, first, new in (exact.keys, sinks.keys, k[tokens]), (exact.values, sinks.values, v[tokens]):
                window[page, :, slot] = new.to(window.dtype)
                if past < first.shape[2]:
                    first[self._tables[1][r, 0], :, past:total] = new[: first.shape[2] - past].transpose(0, 1)
            if compressed is not None:
                assert hidden is not None and exact.scores is not None
                scores = hidden[tokens].float()
                if compressed.scorer is not None:
                    keys, values = (x[None, tokens].transpose(1, 2) for x in (k, v))
                    offsets = indices[None] % compressed.layout.block
                    scores = Scorer(scores[None], compressed.scorer).scores(keys, values, offsets)[0].T
                exact.scores[page, :, slot] = scores

    def seal(self) -> None:
        if self._pages.compressed is None:
            return
        layout, transforms, _, pools = self._pages.compressed
        for r, _, past, total in self._requests:
            blocks = self._range(past // layout.block, total // layout.block)
            if not len(blocks) or not any(head.kept[0] for head in layout.heads):
                continue
            indices = blocks[:, None] * layout.block + self._range(0, layout.block)
            page, slot = place_of(self._tables[0][r], indices, self._pages.exact.keys.shape[2])
            k, v, scores = (x[page, :, slot].transpose(1, 2)[None].to(self._dtype) for x in self._pages.exact)  # type: ignore[index]
            entries = encode(k, v, scores, (indices < layout.sinks)[None, :, None], layout, transforms)
            for stream, pool in enumerate(pools):
                if pool.shape[2]:
                    places = place_of(self._tables[2 + stream][r], blocks, pool.shape[1])
                    pool[places] = to_pages(entries, layout, stream)[0]

    def attend(self, q: Tensor, output: Tensor) -> None:
        pages = self._pages
        for r, tokens, past, total in self._requests:
            parts = [*self._exact_keys(r, past, total)]
            if pages.compressed is not None:
                parts += self._quantised_keys(pages.compressed, r, past, total)
            keys, values, arrival, expiry = (torch.cat(each, dim=1) for each in zip(*parts, strict=True))
            pieces = (x.split(_QUERIES_AT_ONCE) for x in (q[tokens], self._range(past, total), output[tokens]))
            for queries, indices, out in zip(*pieces, strict=True):
                queries = queries.to(self._dtype).unflatten(1, (len(keys), -1))
                logits = capped(torch.einsum("tghd,gsd->tghs", queries, keys) * pages.scale, pages.softcap)
                now = indices[:, None, None]
                logits = logits.masked_fill(((now < arrival) | (now >= expiry))[:, :, None], -torch.inf)
                log_sums = logits.logsumexp(3)
                if pages.sink_logits is not None:
                    log_sums = log_sums.logaddexp(pages.sink_logits.view(len(keys), -1))
                out.copy_(torch.einsum("tghs,gsd->tghd", (logits - log_sums[..., None]).exp(), values).flatten(1, 2))

    def _exact_keys(self, r: int, past: int, total: int) -> Iterator[_Keys]:
        exact, sinks, window = self._pages[:3]
        count = min(sinks.keys.shape[2], total)
        firsts, latest = self._range(0, count), self._range(max(past - window + 1, count), total)
        for pages, table, indices, lifetime in (sinks, 1, firsts, _NEVER), (exact, 0, latest, window):
            if len(indices):
                page, slot = place_of(self._tables[table][r], indices, pages.keys.shape[2])
                keys, values = (x[page, :, slot].transpose(0, 1).to(self._dtype) for x in (pages.keys, pages.values))
                yield _Keys(keys, values, *(x.expand(len(keys), -1) for x in (indices, indices + lifetime)))

    def _quantised_keys(self, compressed: Compressed, r: int, past: int, total: int) -> Iterator[_Keys]:
        """The longest-lived stream comes first, since it holds the mean keys of the others."""
        layout, transforms, _, pools = compressed
        mean_streams, means = head_tables(layout, pools[0].device).mean_streams, None
        for stream in reversed(range(STREAMS)):
            blocks = self._range(past // layout.block - layout.pages(stream, past), (total - 1) // layout.block)
            if not len(blocks) or not layout.page_bytes(stream):
                continue
            pages = pools[stream][place_of(self._tables[2 + stream][r], blocks, pools[stream].shape[1])]
            entries = from_pages(pages[None], layout, stream)
            own = entries.means
            means = own if means is None else torch.where(mean_streams == stream, own, means[:, -len(blocks) :])
            ends = (blocks[:, None, None] + 1) * layout.block
            expiry = torch.where(entries.offsets == DEAD_OFFSET, 0, ends + (layout.lifetimes[stream] or _NEVER))
            fields = *restore(entries._replace(means=means), layout, transforms), ends + entries.offsets, expiry
            yield _Keys(*(x[0].transpose(0, 1).flatten(1, 2) for x in fields))

    def _range(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=self._tables[0].device)
