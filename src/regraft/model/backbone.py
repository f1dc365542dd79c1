"""From tokens to the last hidden state."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from regraft.errors import UserError
from regraft.kernels import step as fused
from regraft.mixers.attention.rotary import LongRotary
from regraft.mixers.span import Padding, Span
from regraft.mixers.step import DecodeStep
from regraft.mixers.stochastic.layer import Stochastic
from regraft.model.blocks import Block, BlockSequence, build_norm, multiplied
from regraft.model.cache import HybridCache
from regraft.model.device import fastest_products, keep_freed_pages
from regraft.model.rollback import Columns
from regraft.model.vision import VisionEncoder
from regraft.surgery.architecture import Architecture

CPU_TOKENS_AT_ONCE, GPU_TOKENS_AT_ONCE = 1024, 32768
FEWEST_COLUMNS = 32


class Backbone(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        size, vision = architecture.hidden_size, architecture.vision_encoder
        self.embed_tokens = nn.Embedding(architecture.vocab_size, size)
        self.vision_encoder = None if vision is None else VisionEncoder(vision, size)
        self.decoder = BlockSequence(architecture.decoder.layers, size)
        self.norm = build_norm(architecture.head.normalization, size)
        self.image_token = architecture.image_token_index
        self._embedding_multiplier = architecture.embeddings.multiplier or 1.0
        self._logits_multiplier = 1 / (architecture.head.logits_divisor or 1.0)
        rotaries = (spec.rotary for spec in architecture.attentions)
        self.rope_switches = {each.original_context_length for each in rotaries if isinstance(each, LongRotary)}
        """The positions at which LongRoPE changes its frequencies."""

    @property
    def blocks(self) -> list[Block]:
        return cast(list[Block], list(self.decoder.blocks))

    @property
    def placement(self) -> tuple[str | None, ...]:
        """The mixer that is active in each layer; None where a layer has only one."""
        return tuple(block.mixer.active if isinstance(block.mixer, Stochastic) else None for block in self.blocks)

    def embed(self, input_ids: Tensor) -> Tensor:
        """Return the first block's input."""
        return multiplied(self.embed_tokens(input_ids), self._embedding_multiplier)

    def head_input(self, hidden: Tensor) -> Tensor:
        """Turn the last block's output into what `lm_head.weight` multiplies to give the logits."""
        return multiplied(self.norm(hidden), self._logits_multiplier)

    def record_head_input(self, step: DecodeStep, hidden: Tensor) -> Tensor:
        return fused.scale(step, step.apply(self.norm, hidden), self._logits_multiplier)

    @torch.no_grad()
    def switch_rope(self, hidden: Tensor, span: Span, cache: HybridCache) -> None:
        """Before a pass of `hidden`, recompute the cache of each row that it takes past a switch of LongRoPE.

        The new frequencies apply to the earlier tokens too, and so change what every later layer has stored.
        """
        cache.check(self.placement, span)
        cache.inputs = cache.inputs or [()] * len(hidden)
        lengths = [hidden.shape[1]] * len(hidden) if span.lengths is None else span.lengths.tolist()
        for row, (length, last) in enumerate(zip(lengths, span.last_positions[:, 0].tolist(), strict=True)):
            fed = cache.inputs[row]
            if fed and any(fed[-1][1][-1] < switch <= last for switch in self.rope_switches):
                embeddings, positions = (torch.cat(pieces)[None] for pieces in zip(*fed, strict=True))
                fresh = HybridCache()
                self._prefill(embeddings, Span(positions, ends=span.last_positions[row, None]), fresh, False)
                cache.unshare()
                for state, recomputed in zip(cache.states, fresh.states, strict=True):
                    state.overwrite(row, recomputed)
            if last >= max(self.rope_switches):
                cache.inputs[row] = None
            elif length and fed is not None:
                cache.inputs[row] = (*fed, (hidden[row, :length].clone(), span.positions[row, :length].clone()))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: HybridCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool = False,
        pixel_values: Tensor | None = None,
        image_sizes: Tensor | None = None,
        output_hidden_states: bool = False,
    ) -> BaseModelOutputWithPast:
        hidden = self._embed(input_ids, inputs_embeds, pixel_values, image_sizes)
        batch, width, _ = hidden.shape
        padding = Padding.of(attention_mask, batch, width)
        if position_ids is None:
            past = 0 if cache is None or cache.lengths is None else cache.lengths[:, None]
            span = Span(torch.arange(width, device=hidden.device).expand(batch, width) + past, padding.lengths)
        else:
            span = Span.packed(padding.to_right(position_ids.expand(batch, width)), padding.lengths)

        if cache is None and use_cache and span.starts is None:
            cache = HybridCache()
        if cache is None or cache.history is None:
            stages = self._pass(hidden, padding, span, cache, output_hidden_states)
        else:
            with cache.keeping_step():
                stages = self._recorded_pass(hidden, padding, span, cache, output_hidden_states)
        return BaseModelOutputWithPast(stages[-1], cache, tuple(stages) if output_hidden_states else None)

    def replay(self, columns: Columns, cache: HybridCache) -> None:
        """Bring a fork up to date with `columns`, which followed it in the cache that it was made from."""
        padding, span = columns.layout()
        inputs = [padding.to_right(hidden) for hidden in columns.inputs]
        if self.rope_switches:
            self.switch_rope(inputs[0], span, cache)
        span = cache.open([block.mixer for block in self.blocks], self.placement, span)
        for block, hidden, state in zip(self.blocks, inputs, cache.states, strict=True):
            block.replay(hidden, span, state)
        cache.close(span)

    def _pass(
        self, hidden: Tensor, padding: Padding, span: Span, cache: HybridCache | None, keep_inputs: bool
    ) -> list[Tensor]:
        """Move the pads to the right, call `_run`, and put the pads back."""
        hidden = padding.to_right(hidden)
        if cache is not None and self.rope_switches:
            self.switch_rope(hidden, span, cache)
        if cache is None or span.starts is not None or torch.is_grad_enabled():
            stages = self._run(hidden, span, cache, keep_inputs)
        else:
            stages = self._prefill(hidden, span, cache, keep_inputs)
        return [padding.restore(stage) for stage in stages]

    def _recorded_pass(
        self, hidden: Tensor, padding: Padding, span: Span, cache: HybridCache, keep_inputs: bool
    ) -> list[Tensor]:
        """Call `_pass`, and record its last columns in the cache's history.

        Among those, a token at which LongRoPE switches runs alone. The ones before it then keep the old frequencies,
        as they would if they were decoded one by one.
        """
        assert cache.history is not None
        cache.check(self.placement, span)
        history, width = cache.history, hidden.shape[1]
        real = torch.ones_like(span.positions, dtype=torch.bool) if span.real is None else span.real
        fed = Columns(hidden[None], padding.restore(span.positions), padding.restore(real))
        first = width - history.depth if width > history.depth + 1 else 0
        cuts, pieces = {0, first, width}, []
        for switch in self.rope_switches:
            columns = ((fed.positions == switch) & fed.real).nonzero()[:, 1].tolist()
            cuts |= {cut for column in columns if column >= first for cut in (column, column + 1)}
        for start, stop in pairwise(sorted(cuts)):
            piece = fed[start:stop]
            recorded = start >= first
            if recorded:
                history.begin(cache, self.replay)
            else:
                cache.forget()
            stages = self._pass(piece.inputs[0], *piece.layout(), cache, keep_inputs or recorded)
            if recorded:
                history.add(replace(piece, inputs=torch.stack(stages[:-1]).detach()))
            pieces.append(stages if keep_inputs else stages[-1:])
        return [torch.cat(stage, dim=1) for stage in zip(*pieces, strict=True)]

    def _run(self, hidden: Tensor, span: Span, cache: HybridCache | None, keep_inputs: bool) -> list[Tensor]:
        """Run the blocks. Return each one's input if `keep_inputs`, and then the final norm's output."""
        blocks, placement, inputs = self.blocks, self.placement, []
        keep_freed_pages()
        if cache is not None:
            span = cache.open([block.mixer for block in blocks], placement, span)
        with fastest_products(hidden):
            for layer, block in enumerate(blocks):
                if keep_inputs:
                    inputs.append(hidden)
                pinned = {"choice": placement[layer]} if block.gradient_checkpointing else {}
                hidden = block(hidden, span, None if cache is None else cache.states[layer], **pinned)
        if cache is not None:
            cache.close(span)
        return [*inputs, self.head_input(hidden)]

    def _prefill(self, hidden: Tensor, span: Span, cache: HybridCache, keep_inputs: bool) -> list[Tensor]:
        """Call `_run` on a few columns at a time, so that working memory does not grow with the prompt."""
        batch, width, _ = hidden.shape
        passes = math.ceil(batch * width / (CPU_TOKENS_AT_ONCE if hidden.is_cpu else GPU_TOKENS_AT_ONCE))
        columns = max(math.ceil(width / passes), FEWEST_COLUMNS)
        if columns >= width:
            return self._run(hidden, span, cache, keep_inputs)
        total, pieces = cache.longest + width, []
        for start in range(0, width, columns):
            stop = min(start + columns, width)
            pieces.append(self._run(hidden[:, start:stop], span.columns(start, stop), cache, keep_inputs))
            cache.reserve(total)
        return [torch.cat(stage, dim=1) for stage in zip(*pieces, strict=True)]

    def _embed(
        self, input_ids: Tensor | None, embeds: Tensor | None, pixel_values: Tensor | None, image_sizes: Tensor | None
    ) -> Tensor:
        if (input_ids is None) == (embeds is None):
            raise UserError("Pass either input_ids or inputs_embeds.")
        given = cast(Tensor, input_ids if embeds is None else embeds)
        if given.numel() == 0:
            raise UserError("The input is empty: the model needs at least one token.")
        # As in transformers, `inputs_embeds` stand for what `get_input_embeddings()` returns.
        hidden = self.embed(given) if embeds is None else multiplied(given, self._embedding_multiplier)
        if pixel_values is None:
            return hidden
        if self.vision_encoder is None or input_ids is None:
            raise UserError("pixel_values need a model with a vision encoder, and input_ids that mark their place.")
        patches = self.vision_encoder(pixel_values, image_sizes)
        places = torch.eq(input_ids, cast(int, self.image_token))
        if (marked := int(places.sum())) != len(patches):
            raise UserError(f"The images make {len(patches)} patches, but the input has {marked} image tokens.")
        return hidden.masked_scatter(places[..., None], patches.to(hidden.dtype))
