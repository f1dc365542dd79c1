"""Attention of the KV heads that have windows, on the pool's pages."""

from collections.abc import Sequence

import torch
from torch import Tensor

from regraft.kernels import paged
from regraft.mixers.attention.attend import attend, empty_cache
from regraft.vllm.layout import Head
from regraft.vllm.pages import Prompt, ScheduledBatch, Stateful
from regraft.vllm.pool import Pool


class BoundedAttention(Stateful):
    """Decoding works in place. For a chunk of a prompt, each head's cache is gathered, attended to and put back."""

    def __init__(self, heads: Sequence[Head], pool: Pool, prefix: str) -> None:
        super().__init__(prefix, sum(head.spec.heads * head.spec.head_size for head in heads))
        self.heads, self.pool, self.pages_prefix = heads, pool, pool.pages[0].prefix
        self.stretches = torch.tensor([(head.place, head.spec.sink_tokens, int(head.spec.slots)) for head in heads])

    def advance(self, step: ScheduledBatch, output: Tensor, *inputs: Tensor) -> None:
        q, k, v, sink_logits = inputs
        q, output = (x.view(len(x), len(self.heads), -1, k.shape[2]) for x in (q, output))
        rows, prompts = slice(step.decoding), step.prompts
        if not paged.can_decode(k):
            lengths = enumerate(step.totals[rows].tolist())
            prompts = [*(Prompt.of(n, n, n + 1, total, k.device) for n, total in lengths if total), *prompts]
        elif step.decoding:
            cache, totals = self.pool.cache(rows, self.stretches), step.totals[rows]
            output[rows] = paged.decode(q[rows], k[rows], v[rows], cache, totals, sink_logits)
        for prompt in prompts:
            for number, head in enumerate(self.heads):
                own = prompt.tokens, number
                output[own] = self._read_prompt(head, prompt, q[own], k[own], v[own], sink_logits[number])

    def _read_prompt(self, head: Head, prompt: Prompt, q: Tensor, k: Tensor, v: Tensor, sink_logits: Tensor) -> Tensor:
        """Attend with one KV head over a chunk of a prompt, and update its pages. Return [T, H / G, d]."""
        spec, span, cache = head.spec, prompt.span, empty_cache(head.spec)
        pages = self.pool.cache(slice(prompt.request, prompt.request + 1), self.stretches)
        stored = {"keys": pages.keys, "values": pages.values}
        slots = head.place + torch.arange(cache.slots_for(span.longest_past + len(q)), device=q.device)
        places = pages.table[0, slots // pages.keys.shape[1]], slots % pages.keys.shape[1]
        held = tuple(each[: cache.slots_for(span.longest_past)] for each in places)
        vars(cache).update({name: tensor[held][None, None] for name, tensor in stored.items()})
        new = q.transpose(0, 1)[None], k[None, None], v[None, None]
        mixed = attend(spec, *new, span, cache, sink_logits=sink_logits if spec.sink_logit else None)
        for name, tensor in stored.items():
            tensor[places] = getattr(cache, name)[0, 0, : len(slots)]
        return mixed[0].transpose(0, 1)
