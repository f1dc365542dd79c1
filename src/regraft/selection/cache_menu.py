"""The menu of a search for a compressed KV cache: each KV head chooses its counts of tokens and its bits."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations_with_replacement, product
from typing import Any, cast

from regraft.exporters.runtimes import Target
from regraft.mixers.attention.cache_spec import CacheHead, CacheSpec
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.spec import MixerSpec
from regraft.plan.cache_layout import LARGEST_BLOCK, STREAMS
from regraft.schema import parse_config
from regraft.selection.config import MixerSurgery
from regraft.selection.menu import Layout, Menu, by_head
from regraft.surgery.architecture import Architecture
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.heads import by_kv_head, is_compressed
from regraft.surgery.placement import per_layer

Counts = tuple[int, int, int]

# Of a block's tokens. Steps are finest where few are kept, since a token that is kept for ever costs most.
_SHARES = (0, 1 / 32, 1 / 16, 1 / 8, 3 / 16, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1)
_KEY_BITS, _VALUE_BITS = (3, 4, 5, 6, 8), (2, 3, 4, 5, 8)
# A block is this share of the context, but no shorter than is worth a page and a mean key, where there is room.
_BLOCK_SHARE, _SHORT_BLOCK, _LARGEST_BLOCK_SHARE = 1 / 32, 16, 1 / 8
_MIDDLE_SHARE = 1 / 4  # of the context, for which the middle stream's tokens live
_USUAL_SHARE = 0.125


class CacheMenu(Menu):
    """Every KV head of the `layers` gets a cache, or else one of the other `mixers`.

    The first of `mixers` is the cache, which may state its `block`, `sinks` and `lifetimes`.
    """

    may_keep_attention = False  # a cache that keeps every token in 8 bits is as good, at half of the price
    needs_training = False

    def __init__(
        self, model: Blueprint, mixers: Sequence[MixerSurgery], layers: Mapping[int, int], full: float, context: int
    ) -> None:
        mixer, *others = mixers
        super().__init__(model, others, layers, full)
        specs = {layer: cast(AttentionSpec, model.architecture.mixers[layer]) for layer in layers}
        self._frames = {layer: _frame(mixer["cache"], spec, context, full) for layer, spec in specs.items()}
        levels = sorted({round(share * self._frames[min(layers)].block) for share in _SHARES})
        self.counts = [cast(Counts, counts[::-1]) for counts in combinations_with_replacement(levels, STREAMS)]
        """Every choice of `kept`, from nothing up."""
        self.heads = {
            "/".join(map(str, kept)) + f" K{keys} V{values}": CacheHead(kept=kept, key_bits=keys, value_bits=values)
            for kept, keys, values in product(self.counts, _KEY_BITS, _VALUE_BITS)
        }
        """By name, the smallest first."""
        self.open, self.names = sorted(layers), [*self.heads, *self.mixers]

        # There are thousands of options, so layers that are alike share theirs.
        offered = {spec: self._options(layer, spec) for spec, layer in {specs[each]: each for each in layers}.items()}
        for layer, spec in specs.items():
            for unit in self.units_of(layer):
                self.options[unit] = offered[spec]

    @property
    def stand_ins(self) -> list[str]:
        return self.names[:1]

    @property
    def description(self) -> list[str]:
        frame = self._frames[self.open[0]]
        return [f"a compressed cache with blocks of {frame.block}", *self.mixers]

    @property
    def usual_share(self) -> float:
        return _USUAL_SHARE

    @property
    def table_widths(self) -> set[int]:
        return {len(self.counts) + 2, *range(1, len(self.mixers) + 1)}

    def cheapest(self, price: Callable[[MixerSpec], int]) -> Layout:
        return self.with_mixer(self.names[0], self.open)

    @property
    def dearest(self) -> Layout:
        return self.with_mixer(self.names[-1], self.open)

    def mixes(self, target: Target) -> list[list[str]]:
        return [self.names]

    def architecture(self, layout: Layout) -> Architecture:
        return self.model.apply(self.surgery(layout)).architecture

    def surgery(self, layout: Layout) -> dict[str, Any]:
        layers: list[MixerSurgery | None] = [None] * self.model.architecture.decoder.num_blocks
        for layer in self.changed_layers(layout):
            names = [layout[unit] for unit in self.units_of(layer)]
            heads = tuple(self.heads[name] for name in names if name in self.heads)
            cache = self._frames[layer].model_copy(update={"heads": heads})
            # A teacher's own window has become the last lifetime.
            window = {"window_size": None} if self.model.architecture.mixers[layer].bounded else {}
            compressed = {**window, "cache": cache.model_dump(mode="json")}
            mixers = {head: self.mixers.get(name, compressed) for head, name in enumerate(names)}
            layers[layer] = by_head(mixers, len(names))
        return per_layer(layers)

    def layout_of(self, surgery: Mapping[str, Any]) -> Layout:
        layout, names = list(super().layout_of(surgery)), {head: name for name, head in self.heads.items()}
        mixers = self.model.apply(surgery).architecture.mixers
        for layer in self.open:
            for unit, spec in zip(self.units_of(layer), by_kv_head(mixers[layer]), strict=False):
                if is_compressed(spec):
                    layout[unit] = names[cast(CacheSpec, spec.cache).heads[0]]
        return tuple(layout)

    def _options(self, layer: int, spec: AttentionSpec) -> dict[str, MixerSpec]:
        options = dict(self.options[self.units_of(layer)[0]])
        plain = {"window_size": None, "sink_tokens": 0, "sink_logit": None, "kept_tokens": None, "half_life": None}
        one_head, frame = spec.of_heads([0]).model_copy(update=plain), self._frames[layer]
        for name, head in self.heads.items():
            options[name] = one_head.model_copy(update={"cache": frame.model_copy(update={"heads": (head,)})})
        return options


def _frame(stated: Mapping[str, Any], spec: AttentionSpec, context: int, full: float) -> CacheSpec:
    """Return a layer's cache with one empty head. Its sizes follow the context, so that the streams all have work."""
    stated = {key: value for key, value in stated.items() if value is not None}
    seen = min(context, full)
    usual = min(max(seen * _BLOCK_SHARE, _SHORT_BLOCK), seen * _LARGEST_BLOCK_SHARE, LARGEST_BLOCK)
    block = stated.get("block", _power_of_two(usual, math.floor))
    middle = _power_of_two(min(context, spec.reach) * _MIDDLE_SHARE / block, round)  # in blocks
    lifetimes = [block * _power_of_two(middle**0.5, round), block * middle, None]
    settings: dict[str, Any] = {"block": block, "lifetimes": lifetimes}
    if spec.window_size is not None:
        # A query sees up to a block further than a lifetime, and must not see past the teacher's window.
        longest = max(spec.window_size // block - 1, 1) * block
        settings |= {"sinks": spec.sink_tokens, "lifetimes": [min(each or longest, longest) for each in lifetimes]}
    empty = {"kept": [0] * STREAMS, "key_bits": _KEY_BITS[0], "value_bits": _VALUE_BITS[0]}
    return parse_config(CacheSpec, settings | stated | {"heads": [empty]}, "the search's cache")


def _power_of_two(size: float, rounding: Callable[[float], int]) -> int:
    return 1 << max(rounding(math.log2(size)), 0)
