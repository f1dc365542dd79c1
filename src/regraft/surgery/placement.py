"""Which mixer stands in which layer, written as a surgery or drawn as text."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.per_head.spec import PerHeadSpec
from regraft.mixers.spec import MixerSpec
from regraft.plan.ranges import format_ranges
from regraft.surgery.heads import by_kv_head

_LETTERS = ascii_uppercase + ascii_lowercase


def per_layer(mixers: Sequence[Mapping[str, Any] | None]) -> dict[str, Any]:
    """Return the surgery that changes each layer's mixer as given. None keeps a layer as it is."""
    layers = {
        format_ranges(index for index, other in enumerate(mixers) if other == mixer): {"mixer": dict(mixer)}
        for mixer in mixers
        if mixer is not None
    }
    return {"decoder": {"layers": layers}}


def layer_map(mixers: Sequence[MixerSpec]) -> str:
    """Draw a line for each kind of layer. If a layer's KV heads differ, draw a grid with a letter for each head."""
    counts = [sum(len(group.kv_heads) for group in each.groups) for each in mixers if isinstance(each, PerHeadSpec)]
    if counts:
        columns = [_column(mixer, max(counts)) for mixer in mixers]
        if len({spec.label for column in columns for spec in column}) <= len(_LETTERS):
            return _grid(columns)
    layers = defaultdict(list)
    for index, mixer in enumerate(mixers):
        layers[mixer.label].append(index)
    width = max(map(len, layers))
    return "\n".join(f"{label:<{width}}  {len(found):>3} × [{format_ranges(found)}]" for label, found in layers.items())


def _column(mixer: MixerSpec, usual_count: int) -> list[MixerSpec]:
    """Return each KV head's mixer. A recurrent layer is drawn with as many heads as the other layers have."""
    if isinstance(mixer, PerHeadSpec):
        return by_kv_head(mixer)
    return [mixer] * (mixer.head_groups if isinstance(mixer, AttentionSpec) else usual_count)


def _grid(columns: Sequence[Sequence[MixerSpec]]) -> str:
    """Draw a column for each layer and a row for each KV head. A is the mixer that sees the most tokens."""
    specs = sorted((spec for column in columns for spec in column), key=lambda spec: (-spec.reach, spec.label))
    counts = Counter(spec.label for spec in specs)
    letters, width = dict(zip(counts, _LETTERS, strict=False)), max(map(len, counts))
    legend = [f"{letters[label]}  {label:<{width}}  {n:>4} of {len(specs)} KV heads" for label, n in counts.items()]
    tens = range(0, len(columns), 10)
    rows = {"layer": [f"{first:<10}" for first in tens]}
    for head in range(max(map(len, columns))):
        cells = "".join(letters[column[head].label] if head < len(column) else " " for column in columns)
        rows[f"KV head {head}"] = [cells[first : first + 10] for first in tens]
    return "\n".join([*legend, "", *(f"{name:<12}{' '.join(row)}".rstrip() for name, row in rows.items())])
