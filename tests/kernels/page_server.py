"""A small server for `PagedLayer`. As vLLM does, it packs requests, scatters their pages and frees expired ones."""

import math

import torch

from regraft.kernels import streams
from regraft.kernels.streams import reference
from regraft.plan.cache_layout import STREAMS
from tests.kernels.stream_cases import Case

HIDDEN = 20


def scored_case(*arguments, **options):
    """A `Case`, with the hidden states and the scorer from which its scores come."""
    case = Case.random(*arguments, **options)
    device = case.rows[0][0].device
    case.scorer, case.hidden = torch.randn(len(case.layout.heads), HIDDEN + 2).to(device), []
    for row in case.rows:
        length = row[0].shape[1]
        case.hidden.append(torch.randn(length, HIDDEN).to(row[0]))
        offsets = torch.arange(length, device=device)[None] % case.layout.block
        row[3] = streams.Scorer(case.hidden[-1][None], case.scorer).scores(row[1][None], row[2][None], offsets)[0]
    return case


def windowed(row, window, sinks, scale, sink_logits):
    """[H, T, d]: plain attention under a window with sinks."""
    q, k, v = (x.double().repeat_interleave(len(row[0]) // len(x), 0) for x in row[:3])
    steps = torch.arange(q.shape[1], device=q.device)
    seen = (steps <= steps[:, None]) & ((steps > steps[:, None] - window) | (steps < sinks))
    logits = (q @ k.mT * scale).masked_fill(~seen, -math.inf)
    return (logits - logits.logsumexp(2).logaddexp(sink_logits[:, None])[..., None]).exp() @ v


def expected_rows(case, dtype, scale):
    gain, settings = scale * case.layout.head_size**0.5, (case.layout, case.transforms, case.sink_logits, case.softcap)
    return [reference.attend(q.to(dtype) * gain, k.to(dtype), v.to(dtype), s, *settings) for q, k, v, s in case.rows]


class Server:
    """Memory starts as bytes that read as NaN, and page 0 stays so. It stands for pages freed or not yet given."""

    def __init__(self, case, page_tokens=4, parts=2, scale=0.3, window=None):
        self.case, layout, k = case, case.layout, case.rows[0][1]
        self.device, groups, size = k.device, len(layout.heads), layout.head_size
        self.pasts, self.outputs = [0] * len(case.rows), [[] for _ in case.rows]
        # For each table: the tokens that a page covers, and for how many tokens they are needed.
        self.window, longest = window or layout.block, max(row[0].shape[1] for row in case.rows)
        self.spans = [(page_tokens, self.window - 1), (longest, math.inf)]
        self.spans += [(parts * layout.block, lifetime or math.inf) for lifetime in layout.lifetimes]
        widths = [math.ceil(longest / tokens) for tokens, _ in self.spans]
        self.tables = [1 + torch.randperm(len(case.rows) * width).view(-1, width).int() for width in widths]
        counts = [table.numel() + 1 for table in self.tables]

        exact = streams.ExactPages(
            *self._memory(k.dtype, counts[0], 2, groups, page_tokens, size).unbind(1),
            self._memory(torch.float32, counts[0], groups, page_tokens),
        )
        sinks = streams.ExactPages(*self._memory(k.dtype, counts[1], 2, groups, layout.sinks, size).unbind(1))
        pools = [self._memory(torch.uint8, counts[2 + s], parts, layout.page_bytes(s)) for s in range(STREAMS)]
        compressed = None if window else streams.Compressed(layout, case.transforms, case.scorer, tuple(pools))
        self.layer = streams.PagedLayer(
            exact, sinks if layout.sinks else None, self.window, scale, case.sink_logits, compressed, case.softcap
        )

    def _memory(self, dtype, pages, *shape):
        size = math.prod(shape) * dtype.itemsize
        memory = torch.full((pages, size // 16 * 16 + 48), 255, dtype=torch.uint8, device=self.device)
        return memory[:, 16 : 16 + size].view(dtype).view(pages, *shape)

    def arguments(self, counts, pad_tokens=2):
        """Those of a step that gives each request of `counts` so many tokens. A padding request follows."""
        pieces = []
        for r, count in counts.items():
            tokens = slice(self.pasts[r], self.pasts[r] + count)
            fused = [x[:, tokens].transpose(0, 1).flatten(1) for x in self.case.rows[r][:3]]
            pieces.append(torch.cat([*fused, self.case.hidden[r][tokens]], dim=1))
        packed = torch.cat([*pieces, pieces[0].new_full((pad_tokens, pieces[0].shape[1]), math.nan)])
        *qkv, hidden = packed.split([*(x.shape[1] for x in fused), HIDDEN], dim=1)
        q, k, v = (x.unflatten(1, (-1, self.case.layout.head_size)) for x in qkv)
        totals = [self.pasts[r] + count for r, count in counts.items()]
        starts = torch.tensor([0, *counts.values(), 0], device=self.device).cumsum(0).int()
        batch = streams.PackedBatch(starts, starts.new_tensor([*totals, 0]), max(counts.values()), max(totals))
        exact, sinks, *others = (
            self._live(table, *span, counts) for table, span in zip(self.tables, self.spans, strict=True)
        )
        return q, k, v, hidden, batch, streams.PageTables(exact, sinks, tuple(others)), q.new_full(q.shape, 7)

    def _live(self, table, tokens, lifetime, counts):
        live = torch.zeros(len(counts) + 1, table.shape[1] + 3, dtype=torch.int32)
        for row, (r, count) in enumerate(counts.items()):
            first = int(max(self.pasts[r] - lifetime, 0)) // tokens
            stop = math.ceil((self.pasts[r] + count) / tokens)
            live[row, first:stop] = table[r, first:stop]
        return live.to(self.device)[:, :-3]

    def step(self, counts):
        arguments = self.arguments(counts)
        self.layer.attend(*arguments)
        assert arguments[-1][-2:].eq(7).all()  # the padding
        self.advance(counts, arguments[-1][:-2])

    def advance(self, counts, outputs):
        for (r, count), output in zip(counts.items(), outputs.split([*counts.values()]), strict=True):
            self.outputs[r].append(output)
            self.pasts[r] += count

    def rows(self):
        """Each request's outputs [H, T, d]."""
        return [torch.cat(outputs).transpose(0, 1) for outputs in self.outputs]
