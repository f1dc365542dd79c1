"""Which mixer stands in which layer, written as a surgery or drawn as text."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from regraft.mixers.attention.cache_spec import bit_ranges
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.per_head.spec import PerHeadSpec
from regraft.mixers.spec import MixerSpec
from regraft.plan.ranges import format_ranges
from regraft.surgery.heads import by_kv_head, is_compressed

_LETTERS = ascii_uppercase + ascii_lowercase
_DRAWN_CONTEXT = 8192


def per_layer(mixers: Sequence[Mapping[str, Any] | None]) -> dict[str, Any]:
    """Return the surgery that changes each layer's mixer as given. None keeps a layer as it is."""
    layers = {
        format_ranges(index for index, other in enumerate(mixers) if other == mixer): {"mixer": dict(mixer)}
        for mixer in mixers
        if mixer is not None
    }
    return {"decoder": {"layers": layers}}


def layer_map(mixers: Sequence[MixerSpec]) -> str:
    """Draw a line for each kind of layer. If KV heads differ, draw a grid with a letter or a digit for each head."""
    split = [mixer for mixer in mixers if isinstance(mixer, PerHeadSpec) or is_compressed(mixer)]
    caches = {head.label for mixer in split if is_compressed(mixer) for head in by_kv_head(mixer)}
    if len(caches) > 1 or any(isinstance(mixer, PerHeadSpec) for mixer in split):
        usual_count = max(len(by_kv_head(mixer)) for mixer in split)
        columns = [_column(mixer, usual_count) for mixer in mixers]
        if len({spec.label for column in columns for spec in column if not is_compressed(spec)}) <= len(_LETTERS):
            return _grid(columns)
    layers = defaultdict(list)
    for index, mixer in enumerate(mixers):
        layers[mixer.label].append(index)
    width = max(map(len, layers))
    return "\n".join(f"{label:<{width}}  {len(found):>3} × [{format_ranges(found)}]" for label, found in layers.items())


def _column(mixer: MixerSpec, usual_count: int) -> list[MixerSpec]:
    """Return each KV head's mixer. A recurrent layer is drawn with as many heads as the other layers have."""
    if isinstance(mixer, PerHeadSpec) or is_compressed(mixer):
        return by_kv_head(mixer)
    return [mixer] * (mixer.head_groups if isinstance(mixer, AttentionSpec) else usual_count)


def _grid(columns: Sequence[Sequence[MixerSpec]]) -> str:
    """Draw a column for each layer and a row for each KV head.

    A is the mixer that sees the most tokens. Heads with a compressed cache may all differ, so a digit gives their size.
    """
    specs = [spec for column in columns for spec in column]
    compressed = [spec for spec in specs if is_compressed(spec)]
    others = sorted((spec for spec in specs if not is_compressed(spec)), key=lambda spec: (-spec.reach, spec.label))
    counts = Counter(spec.label for spec in others)
    letters = dict(zip(counts, _LETTERS, strict=False))
    kinds = [(letters[label], label, count) for label, count in counts.items()]
    step = int(max(map(_percent, compressed), default=0) / 10) + 1  # so that the largest head has one digit
    if compressed:
        keys, values = bit_ranges([head for spec in compressed if spec.cache for head in spec.cache.heads])
        kinds.append(("0-9", f"cache with keys of {keys} bits and values of {values}", len(compressed)))
    signs, width = max(len(sign) for sign, _, _ in kinds), max(len(label) for _, label, _ in kinds)
    legend = [f"{sign:<{signs}}  {label:<{width}}  {n:>4} of {len(specs)} KV heads" for sign, label, n in kinds]
    if compressed:
        legend.append(
            f"A digit is a head's share of a 16-bit cache at {_DRAWN_CONTEXT:,} tokens: "
            f"0 is under {step}%, 1 is under {2 * step}%, and so on."
        )

    def symbol(spec: MixerSpec) -> str:
        return str(int(_percent(spec) / step)) if is_compressed(spec) else letters[spec.label]

    tens = range(0, len(columns), 10)
    rows = {"layer": [f"{first:<10}" for first in tens]}
    for head in range(max(map(len, columns))):
        cells = "".join(symbol(column[head]) if head < len(column) else " " for column in columns)
        rows[f"KV head {head}"] = [cells[first : first + 10] for first in tens]
    return "\n".join([*legend, "", *(f"{name:<12}{' '.join(row)}".rstrip() for name, row in rows.items())])


def _percent(spec: AttentionSpec) -> float:
    return 100 * spec.cache_share(_DRAWN_CONTEXT, itemsize=2)
