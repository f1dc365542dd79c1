"""Layouts and random inputs for the written-once cache, and a driver that feeds them to it in calls."""

from dataclasses import dataclass

import torch
from torch.nn.utils.rnn import pad_sequence

from regraft.kernels import streams
from regraft.kernels.streams import reference
from regraft.plan.cache_layout import CacheLayout, HeadLayout


def layout_of(size, *heads, block=8, sinks=2, lifetimes=(8, 24, None)):
    return CacheLayout(size, tuple(HeadLayout(*head) for head in heads), block, sinks, lifetimes)


# Each has a layout, and the number of query heads to a KV head.
LAYOUTS = {
    "mixed heads": (layout_of(16, ((7, 4, 1), 6, 3), ((5, 5, 0), 2, 8), ((3, 0, 0), 5, 7)), 2),
    "all and nothing": (layout_of(6, ((8, 8, 8), 3, 2), ((0, 0, 0), 4, 4), ((8, 0, 0), 7, 5)), 1),
    "finite lifetimes": (layout_of(80, ((6, 3, 2), 8, 4), ((2, 2, 1), 4, 6), sinks=0, lifetimes=(8, 8, 16)), 5),
    "sinks past a block": (layout_of(96, ((3, 2, 2), 5, 3), block=3, sinks=4, lifetimes=(3, None, None)), 4),
    "only a window": (layout_of(8, ((0, 0, 0), 4, 4)), 3),
}


def granite_layouts(size):
    """Four layers of what the search chose for granite-4.0-350m at an eighth of its cache."""
    layers = [
        [((128, 128, 128), 4, 3), ((64, 4, 0), 5, 4), ((128, 128, 64), 5, 4), ((32, 16, 8), 3, 2)],
        [((0, 0, 0), 8, 8), ((128, 96, 48), 3, 3), ((64, 16, 0), 3, 2), ((96, 0, 0), 3, 2)],
        [((128, 128, 128), 6, 5), ((128, 128, 128), 8, 5), ((128, 128, 96), 5, 4), ((96, 64, 64), 5, 3)],
        [((96, 8, 0), 3, 2), ((32, 16, 0), 6, 5), ((96, 48, 0), 3, 2), ((96, 32, 0), 3, 2)],
    ]
    return [CacheLayout(size, tuple(HeadLayout(*head) for head in heads)) for heads in layers]


def random_transforms(layout, device="cpu"):
    """Rotations with unequal gains, so that an encoder mistaken for a decoder or for its transpose shows."""
    shape = 2, len(layout.heads), layout.head_size
    encoders = torch.linalg.qr(torch.randn(*shape, layout.head_size)).Q * (0.5 + torch.rand(*shape, 1))
    decoders = encoders.inverse()
    matrices = encoders[0], decoders[0], encoders[1], decoders[1], torch.randn(shape[1:])
    return streams.Transforms(*(x.contiguous().to(device) for x in matrices))


@dataclass
class Case:
    layout: CacheLayout
    transforms: streams.Transforms
    rows: list
    """For each row q [H, T, d], k and v [G, T, d], and scores [G, T]."""
    sink_logits: torch.Tensor | None = None
    softcap: float | None = None

    @classmethod
    def random(cls, layout, shared, lengths, dtype=torch.float64, device="cpu", sink_logits=False, softcap=None):
        torch.manual_seed(0)
        groups, rows = len(layout.heads), []
        for length in lengths:
            q, k, v = (torch.randn(n, length, layout.head_size) for n in (groups * shared, groups, groups))
            scores = torch.randint(-3, 3, (groups, length)).float()  # with many ties
            rows.append([*(x.to(device, dtype) for x in (q, k + 1, v)), scores.to(device)])
        logits = torch.randn(groups * shared).to(device) if sink_logits else None
        return cls(layout, random_transforms(layout, device), rows, logits, softcap)

    def expected(self, dtype=torch.float64):
        return [
            reference.attend(*(x.to(dtype) for x in row), self.layout, self.transforms, self.sink_logits, self.softcap)
            for row in self.rows
        ]

    def empty_cache(self):
        """Its pages start as bytes that read as NaN."""
        k, longest = self.rows[0][1], max(row[0].shape[1] for row in self.rows)
        cache = streams.empty_cache(self.layout, len(self.rows), longest, k.dtype, k.device)
        for pool in cache.pools:
            pool.fill_(255)
        return cache

    def calls(self, *sizes):
        """The inputs and options of each call. A size is a number of tokens, or one for each row."""
        past, totals = torch.zeros(len(self.rows), dtype=torch.int64), torch.tensor([r[0].shape[1] for r in self.rows])
        for size in sizes:
            lengths = torch.as_tensor(size).minimum(totals - past)
            pieces = [[x[:, p : p + n] for x in row] for row, p, n in zip(self.rows, past, lengths, strict=True)]
            inputs = [_padded(each) for each in zip(*pieces, strict=True)]
            device = inputs[0].device
            yield inputs, {"past": past.to(device), "lengths": lengths.to(device)}
            past = past + lengths

    def run(self, cache, *sizes):
        """Each row's outputs [H, T, d]."""
        outputs = []
        for inputs, options in self.calls(*sizes):
            options |= {
                "longest_past": int(options["past"].max()),
                "sink_logits": self.sink_logits,
                "softcap": self.softcap,
            }
            out = streams.attend(*inputs, self.layout, self.transforms, cache, **options)
            assert out.isfinite().all()
            outputs.append([row[:, :length] for row, length in zip(out, options["lengths"], strict=True)])
        return [torch.cat(row, dim=1) for row in zip(*outputs, strict=True)]


def _padded(rows):
    return pad_sequence([row.transpose(0, 1) for row in rows], batch_first=True, padding_value=9).transpose(1, 2)


def assert_rows_close(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=tolerance)
