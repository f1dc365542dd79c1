"""Decoding on pages, beside one pass of the mixer's own attention over the same tokens."""

import torch

from regraft.kernels.paged import PagedCache
from regraft.mixers.attention.attend import attend
from regraft.mixers.attention.spec import NO_SINK, AttentionSpec
from regraft.mixers.span import Span

WINDOWS = [
    {"window_size": 12, "sink_tokens": 2},
    {"window_size": 4, "sink_logit": True},
    {"window_size": 5, "sink_tokens": 1},
]
SHARED, SIZE, PAGE, LENGTH = 3, 24, 7, 22


def assert_decodes_on_pages(decode, device="cpu", dtype=torch.float32, tolerance=1e-5):
    """The second request starts three steps late, and is padding until then. Free memory holds NaN."""
    torch.manual_seed(0)
    specs = [AttentionSpec(heads=SHARED, head_groups=1, head_size=SIZE, **window) for window in WINDOWS]
    q, k, v = (torch.randn(2, LENGTH, len(specs), *shape).to(dtype) for shape in ((SHARED, SIZE), (SIZE,), (SIZE,)))
    logits = torch.full((len(specs), SHARED), NO_SINK)
    logits[1] = torch.randn(SHARED)
    expected = []
    for g, spec in enumerate(specs):
        heads = q[:, :, g].transpose(1, 2).float(), k[:, None, :, g].float(), v[:, None, :, g].float()
        expected.append(attend(spec, *heads, Span.plain(2, LENGTH), None, sink_logits=logits[g]))
    expected = torch.stack(expected, dim=1).permute(0, 3, 1, 2, 4)

    firsts = [sum(each.slots for each in specs[:g]) for g in range(len(specs))]
    heads = torch.tensor([(at, s.sink_tokens, s.slots) for at, s in zip(firsts, specs, strict=True)])
    memory = torch.full((9, 2, PAGE, SIZE), torch.nan, dtype=dtype, device=device)
    rest = torch.randperm(9)[:8].view(2, 4), heads
    cache = PagedCache(*memory.unbind(1), *(each.to(device) for each in rest))
    for step in range(LENGTH):
        steps = torch.tensor([step, max(step - 3, -1)])
        new = (x[[0, 1], steps].to(device) for x in (q, k, v))
        found = decode(*new, cache, (steps + 1).to(device), logits.to(device))
        wanted = expected[[0, 1], steps] * (steps >= 0)[:, None, None, None]
        torch.testing.assert_close(found.float().cpu(), wanted, atol=tolerance, rtol=tolerance)
