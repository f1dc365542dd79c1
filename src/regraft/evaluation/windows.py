"""Which figures cannot show what a hybrid's windows lose, because no token of their texts ever leaves one."""

from collections.abc import Iterator
from itertools import product

from regraft.evaluation.metrics import Figures
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.per_head.spec import PerHeadSpec
from regraft.mixers.spec import MixerSpec
from regraft.surgery.architecture import Architecture

_LENGTH_KEYS = ("longest_text", "end", "length")  # the first that a group has counts


def exact_tokens(ours: Architecture, theirs: Architecture | None) -> int:
    """Return the length up to which the hybrid's mixers compute what the teacher's do, if they ever differ, or else 0.

    Only windows that the teacher lacks count, and a compressed cache's exact tokens are one. A recurrent mixer, or a
    window with sink logits, differs from attention at any length. A supernet must have been `placed`.
    """
    new = [mixer for mixer in _new_mixers(ours, theirs) if not mixer.has_full_attention]
    windows = [int(mixer.slots) for mixer in new if isinstance(mixer, AttentionSpec) and not mixer.sink_logit]
    return min(windows, default=0) if len(windows) == len(new) else 0


def mark_inside_windows(results: Figures, ours: Architecture, theirs: Architecture | None) -> None:
    """Add any `exact_tokens` as `smallest_window`, and `inside_windows` to each group of figures whose texts fit."""
    if exact := exact_tokens(ours, theirs):
        results["smallest_window"] = exact
        _mark(results, exact)


def _new_mixers(ours: Architecture, theirs: Architecture | None) -> Iterator[MixerSpec]:
    """Yield the mixers whose memory differs from the teacher's in the same layer and KV heads."""
    originals = [] if theirs is None else theirs.mixers
    for layer, mixer in enumerate(ours.mixers):
        if layer >= len(originals):
            yield from mixer.members
            continue
        for (heads, member), (their_heads, original) in product(_groups(mixer), _groups(originals[layer])):
            overlap = not heads or not their_heads or heads & their_heads
            if overlap and _memory(member) != _memory(original):
                yield member


def _groups(mixer: MixerSpec) -> list[tuple[set[int], MixerSpec]]:
    """List a layer's plain mixers with their KV heads. The empty set stands for all."""
    main = mixer.main
    if isinstance(main, PerHeadSpec):
        return [(set(group.kv_heads), group.mixer) for group in main.groups]
    return [(set(), main)]


def _memory(mixer: MixerSpec) -> object:
    if isinstance(mixer, AttentionSpec):
        return mixer.window_size, mixer.sink_tokens, mixer.kept_tokens, mixer.cache
    return mixer.model_dump()


def _mark(figures: Figures, window: int) -> None:
    """Mark `figures` and the groups within it. A group states its longest text under one of `_LENGTH_KEYS`."""
    for key, value in figures.items():
        if isinstance(value, dict):
            _mark(value, window)
        elif key in ("by_length", "by_position"):
            for group in value:
                _mark(group, window)
    lengths = [figures[key] for key in _LENGTH_KEYS if isinstance(figures.get(key), int)]
    if lengths:
        fits = lengths[0] <= window
    else:
        parts = figures.get("by_length")
        fits = isinstance(parts, list) and all(part.get("inside_windows") for part in parts)
    if fits:
        figures["inside_windows"] = True
