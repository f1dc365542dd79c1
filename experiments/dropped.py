"""A recurrent state that receives only the tokens that a compressed cache drops, against the same bytes of tokens.

Attention to everything is (1 − m) · o + m · r, where o is the attention to the kept tokens, r that to the dropped ones,
and m their share of the softmax. Linear attention with learnt features stands in for r, and a gate for m. The gate
starts at zero. Each layer learns to mend its own cache's error, on the teacher's inputs.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from statistics import fmean
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot, pad

from experiments.caches import Chats, Hybrids, measure_hybrid
from experiments.display import print_table
from experiments.lab import GRANITE, Figures, Lab
from regraft.data.task_texts import task_texts
from regraft.execution.activations import MixerCall, each_layer
from regraft.mixers.attention.compressed import CompressedCache
from regraft.mixers.attention.layer import Attention
from regraft.mixers.span import Span
from regraft.mixers.spec import STATE_ITEMSIZE
from regraft.model import RegraftForCausalLM
from regraft.selection.methods.cache_damage import in_blocks, ranks_in_blocks
from regraft.terminal import progress

SHARE = 1 / 8
TEXTS, STEPS = 4, 120
_QUERY_STRIDE = 4  # a step learns from every fourth query
_RATE, _GATE_RATE = 3e-3, 1e-2


class DroppedState(nn.Module):
    """Linear attention in its chunked form, whose chunks are the cache's blocks."""

    def __init__(self, attention: Attention) -> None:
        super().__init__()
        spec, self._layout = attention.spec, attention.cache.layout
        identity = torch.eye(spec.head_size) * spec.head_size**-0.25
        self.query_features = nn.Parameter(identity.repeat(spec.heads, 1, 1))
        self.key_features = nn.Parameter(identity.repeat(spec.head_groups, 1, 1))
        self.strength = nn.Parameter(torch.zeros(spec.head_groups, spec.head_size, 1))
        self.log_decay = nn.Parameter(torch.full((spec.head_groups, 1, 1), -2.0))
        self.gate = nn.Parameter(torch.zeros(spec.heads, attention.o_proj.out_features))
        self.gate_by_mass = nn.Parameter(torch.zeros(2, spec.heads, 1))

    def forward(self, hidden: Tensor, q: Tensor, k: Tensor, v: Tensor, scores: Tensor, kept: Tensor, rows: slice):
        """Return the mended outputs [H, n, d] at `rows`, given those of the cache, `kept`. Nothing has a batch axis."""
        block, hidden = self._layout.block, hidden[rows].float()
        streams, keys, values = self._written(k.float(), v.float(), scores)
        features = (q[:, rows].float() @ self.query_features).softmax(-1)
        by_block = in_blocks(features, block // rows.step).unflatten(0, (len(k), -1))
        read = by_block @ self._states(streams, keys, values)[:, None]
        # Of the block before, the tokens that no stream keeps have left the exact window up to the query's own offset.
        leaving, moving = (pad(x, (0, 0, 0, 0, 1, -1))[:, None] for x in (keys * (streams == 0)[..., None], values))
        has_left = torch.arange(block) <= torch.arange(block)[rows, None]
        read = (read + (by_block @ leaving.mT * has_left) @ moving).flatten(0, 1).flatten(1, 2)[:, : len(hidden)]
        mass = read[..., -1:]
        opening = self.gate @ normalize(hidden, dim=-1).T
        opening = opening + self.gate_by_mass[0] + self.gate_by_mass[1] * mass[..., 0].log1p()
        kept = kept[:, rows].float()
        return kept + opening.tanh()[..., None] * (mass > 0) * (read[..., :-1] / mass.clamp(min=1e-6) - kept)

    def _written(self, k: Tensor, v: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """By KV head, block and token: how many lifetimes it lasts, its features, and its value followed by a 1."""
        layout = self._layout
        ranks = in_blocks(ranks_in_blocks(scores, layout), layout.block)
        streams = (ranks[..., None] < torch.tensor([head.kept for head in layout.heads])[:, None, None]).sum(-1)
        streams.view(len(k), -1)[:, : layout.sinks] = len(layout.lifetimes)  # which live for ever
        features = (k @ self.key_features).softmax(-1) * (k @ self.strength).sigmoid()
        return streams, in_blocks(features, layout.block), in_blocks(pad(v, (0, 1), value=1), layout.block)

    def _states(self, streams: Tensor, features: Tensor, values: Tensor) -> Tensor:
        """[G, blocks, d, d + 1]: what each block's queries read. The last column is the normaliser."""
        layout, blocks, total = self._layout, torch.arange(features.shape[1]), 0
        for stream, lifetime in enumerate((layout.block, *layout.lifetimes[:-1])):
            written = (features * one_hot(streams, 4)[..., stream, None]).mT @ values
            ages = blocks[:, None] - blocks - lifetime // layout.block - 1
            total = total + ((ages >= 0) * (-self.log_decay.exp() * ages.clamp(min=0)).exp()) @ written.flatten(2)
        return total.unflatten(2, (features.shape[-1], -1))


def trained(attention: Attention, calls: list[MixerCall], steps: int) -> tuple[DroppedState, float]:
    """Return the layer's state, and its error on the last text, which it has not learnt from, over the cache's."""
    state, examples = DroppedState(attention), []
    for hidden, target in calls:
        span = Span.plain(*hidden.shape[:2])
        q, k, v = attention.position(*attention.project(hidden), span)
        scores, kept = (
            attention.cache.scores(hidden, k, v, span.indices),
            attention.cache.attend(hidden, q, k, v, span, None),
        )
        examples.append(([each[0] for each in (hidden, q, k, v, scores, kept)], target[0].float()))

    def error(example: tuple[list[Tensor], Tensor], first: int) -> Tensor:
        (inputs, target), rows = example, slice(first, None, _QUERY_STRIDE)
        mixed = state(*inputs, rows).transpose(0, 1).flatten(1)
        return (attention.o_proj(mixed.to(attention.o_proj.weight.dtype)) - target[rows]).square().mean()

    with torch.no_grad():
        before = [error(example, 0) for example in examples]
    gates = [state.gate, state.gate_by_mass, state.log_decay]
    others = [state.query_features, state.key_features, state.strength]
    optimizer = torch.optim.Adam([{"params": gates, "lr": _GATE_RATE}, {"params": others}], _RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for step, number in enumerate(islice(cycle(range(len(examples) - 1)), steps)):
        with torch.enable_grad():
            (
                error(examples[number], step // len(examples) % _QUERY_STRIDE) / before[number].clamp(min=1e-20)
            ).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        return state, float(error(examples[-1], 0) / before[-1])


@contextmanager
def mended(states: Mapping[CompressedCache, DroppedState], text) -> Iterator[None]:
    plain = CompressedCache.attend

    def attend(cache: CompressedCache, hidden: Tensor, q: Tensor, k: Tensor, v: Tensor, span: Span, state) -> Tensor:
        kept = plain(cache, hidden, q, k, v, span, state)
        if cache not in states:
            return kept
        inputs = hidden, q, k, v, cache.scores(hidden, k, v, span.indices), kept
        return states[cache](*(each[0] for each in inputs), slice(0, None, 1))[None].to(kept.dtype)

    with patch.object(CompressedCache, "attend", attend):
        yield


def with_states(lab: Lab, model: RegraftForCausalLM, chats: Chats, length: int) -> Figures:
    """A layer keeps its state only if that lowers its error on a text that it has not learnt from."""
    texts = islice(task_texts(lab.tokenizer, length, "train", "dropped"), TEXTS + 1)
    ids = [torch.tensor([text.tokens]) for text in texts]
    spans, steps = [Span.plain(*each.shape) for each in ids], max(lab.budget(STEPS), 4)

    def train(layer: int, calls: list[MixerCall]) -> tuple[DroppedState, float]:
        return trained(model.blocks[layer].mixer, calls, steps)

    states, errors = {}, []
    with progress("Training the states", lab.depth, "layers") as bar:
        for block, (state, error) in zip(
            model.blocks, each_layer(lab.teacher, ids, spans, range(lab.depth), train), strict=True
        ):
            if error < 1:
                states[block.mixer.cache] = state
            errors.append(min(error, 1))
            bar.advance(note=f"error {error:.0%} of the cache's")
    numbers = sum(len(cache.layout.heads) * cache.layout.head_size * (cache.layout.head_size + 1) for cache in states)
    added = numbers * STATE_ITEMSIZE / lab.source.architecture.cache_bytes(length, lab.source.itemsize)
    return chats.measure(model, partial(mended, states)) | {"added": added, "error": fmean(errors)}


def main(lab: Lab, share: float = SHARE) -> None:
    hybrids = Hybrids(lab)
    chats = Chats.held_out(lab, hybrids.length)
    alone = lab.once(f"share {share}", partial(measure_hybrid, lab, hybrids, chats, share))
    model = lab.loader.model(hybrids.keeping(share))
    stateful = lab.once("dropped states", partial(with_states, lab, model, chats, hybrids.length))
    larger = lab.once(
        "dropped bytes as tokens", partial(measure_hybrid, lab, hybrids, chats, share + stateful["added"])
    )
    rows = {
        "The cache alone": alone,
        "With states of its dropped tokens": stateful | {"bytes": alone["bytes"] + stateful["added"]},
        "With those bytes spent on tokens": larger,
    }
    print_table("Dropped tokens", rows, "bytes", "error", "questions", "same", "answers_kl", "text_kl")


if __name__ == "__main__":
    main(Lab(__doc__, teacher=GRANITE))
