"""What each layer or KV head of a hybrid has become, in words and as a grid.

A search by head gives dozens of different windows. They are grouped by the tokens that they hold, in classes that
double in size. So are the heads of a compressed cache, by their bytes.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pydantic import BaseModel

from regraft.mixers.attention.cache_spec import CacheHead, bit_ranges
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.spec import MixerSpec
from regraft.plan.ranges import format_ranges
from regraft.surgery.heads import by_kv_head, cached_tokens
from regraft.terminal import format_table

_LAYERS_A_BLOCK = 16


class Compression(BaseModel):
    """What one KV head's compressed cache stores."""

    share: float
    """Its bytes over those of full attention, at the goal's context."""
    head: CacheHead


class HeadMixer(BaseModel):
    """The mixer of one KV head, or of a whole layer that is not split by heads."""

    label: str
    cached_tokens: int | None
    """The most that it holds: None for full attention, and 0 for a recurrent mixer.

    A compressed cache counts as the exact tokens that would take as many bytes, at the goal's context.
    """
    keeps_tokens: bool = False
    """Whether a scorer picks some of those tokens."""
    compression: Compression | None = None
    is_untouched: bool = False
    """Whether it is a layer of a stock class, other than full attention, which no retrofit changes."""

    @property
    def is_full(self) -> bool:
        return self.cached_tokens is None

    @property
    def is_window(self) -> bool:
        return bool(self.cached_tokens) and self.compression is None

    @property
    def short_label(self) -> str:
        """A label of at most four characters."""
        if self.compression:
            return f"{self.compression.share:.0%}"
        tokens = self.cached_tokens
        if tokens is None:
            return "ALL"
        if tokens == 0:
            return self.label[:3]
        if tokens < 1000:
            return str(tokens)
        return f"{tokens / 1000:.1f}k" if tokens < 9950 else f"{tokens / 1000:.0f}k"


def head_mixers(mixers: Sequence[MixerSpec], context: int, itemsize: int) -> list[list[HeadMixer]]:
    """Describe a model's mixers by layer and KV head. A layer that is not split has one entry."""

    def describe(spec: MixerSpec) -> HeadMixer:
        described = HeadMixer(label=spec.label, cached_tokens=cached_tokens(spec, context, itemsize))
        described.is_untouched = spec.type == "unchanged"
        if isinstance(spec, AttentionSpec):
            described.keeps_tokens = bool(spec.kept_tokens)
            if spec.cache:
                described.compression = Compression(share=spec.cache_share(context, itemsize), head=spec.cache.heads[0])
        return described

    return [[describe(spec) for spec in by_kv_head(mixer)] for mixer in mixers]


class MixerGroup(NamedTuple):
    """The layers, or the KV heads, that share a line of the legend."""

    mixers: list[HeadMixer]
    layers: str

    @property
    def name(self) -> str:
        first = self.mixers[0]
        if first.is_full:
            return "full attention"
        if first.compression:
            return f"compressed to {_share_range(self.mixers)}"
        return f"{_token_range(self.mixers)} tokens" if first.cached_tokens else first.label


class MixerGrid:
    """The mixers by layer and KV head. If any layer is split, the others repeat their mixer for each head."""

    def __init__(self, layers: Sequence[Sequence[HeadMixer]]) -> None:
        heads = max(map(len, layers))
        self.layers = [[*mixers] * heads if len(mixers) == 1 else [*mixers] for mixers in layers]
        self.mixers = [mixer for mixers in self.layers for mixer in mixers]
        self.is_split = heads > 1
        self.has_windows = any(mixer.is_window for mixer in self.mixers)
        self.compressed = [mixer for mixer in self.mixers if mixer.compression]
        self.keeps_tokens = any(mixer.keeps_tokens for mixer in self.mixers)

    @property
    def groups(self) -> list[MixerGroup]:
        """Full attention, the compressed caches and the windows, each from the largest, then the recurrent mixers."""
        found = defaultdict(list)
        for layer, mixers in enumerate(self.layers):
            for mixer in mixers:
                size = math.inf if mixer.cached_tokens is None else mixer.cached_tokens.bit_length()
                found[not (mixer.is_full or mixer.compression), -size, "" if size else mixer.label].append(
                    (layer, mixer)
                )
        return [
            MixerGroup([mixer for _, mixer in cells], format_ranges({layer for layer, _ in cells}))
            for _, cells in sorted(found.items())
        ]

    @property
    def sentence(self) -> str:
        mixers = [mixer for mixer in self.mixers if not mixer.is_untouched]
        windows = [mixer for mixer in mixers if mixer.is_window]
        others = [f"{len(self.compressed):,} with {self._compression}"] if self.compressed else []
        if windows:
            others.append(f"{len(windows):,} with windows of {_token_range(windows)} tokens")
        recurrent = Counter(mixer.label for mixer in mixers if mixer.cached_tokens == 0)
        others += [f"{count:,} with {label}" for label, count in sorted(recurrent.items())]
        full, unit = sum(mixer.is_full for mixer in mixers), "KV heads" if self.is_split else "layers"
        untouched = format_ranges({number for number, layer in enumerate(self.layers) if layer[0].is_untouched})
        rest = f" The layers that had no full attention ({untouched}) are unchanged." if untouched else ""
        if len(self.compressed) == len(mixers):
            return f"Each of the hybrid's {len(mixers):,} {unit} has {self._compression}.{rest}"
        opening = f"The hybrid keeps full attention in {full:,} of its {len(mixers):,} {unit}"
        return f"{opening}, and has {' and '.join(others)}.{rest}" if others else f"{opening}.{rest}"

    @property
    def _compression(self) -> str:
        keys, values = bit_ranges([mixer.compression.head for mixer in self.mixers if mixer.compression])
        bits = f"keys of {keys} bits and values of {values}"
        return f"a KV cache compressed to {_share_range(self.compressed)} ({bits})"

    def columns(self, most: int) -> int:
        """Return the width, of at most `most` layers, that wraps the grid into the fewest rows of even length."""
        return math.ceil(len(self.layers) / math.ceil(len(self.layers) / most))

    def as_text(self) -> str:
        """Draw a column for each layer, and a row for each KV head."""
        rows: list[list[str]] = []
        width = self.columns(_LAYERS_A_BLOCK)
        for first in range(0, len(self.layers), width):
            block = self.layers[first : first + width]
            rows += [[], ["layer", *map(str, range(first, first + len(block)))]]
            for head in range(max(map(len, block))):
                rows.append([f"head {head}", *(each[head].short_label if head < len(each) else "" for each in block)])
        return format_table(rows[1:], right=range(1, width + 1))


def _share_range(mixers: Iterable[HeadMixer]) -> str:
    shares = sorted({round(100 * mixer.compression.share) for mixer in mixers if mixer.compression})
    return f"{shares[0]}%" if len(shares) == 1 else f"{shares[0]}–{shares[-1]}%"


def _token_range(windows: Iterable[HeadMixer]) -> str:
    sizes = sorted({window.cached_tokens or 0 for window in windows})
    return f"{sizes[0]:,}" if len(sizes) == 1 else f"{sizes[0]:,}–{sizes[-1]:,}"
