"""Cuts a layer's mixer, and its tensors, between KV heads."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import TypeGuard

from regraft.mixers.attention.donor import Donor
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.per_head.spec import HeadGroup, PerHeadSpec
from regraft.mixers.spec import MixerSpec
from regraft.plan.ranges import format_ranges, parse_disjoint_ranges
from regraft.plan.weight import Weight
from regraft.schema import Invalid, under
from regraft.surgery.blocks import within

OUTPUT_BIAS = "o_proj.bias"
"""Attention's output bias belongs to no head, so every slice has all of it."""


def groups_of(spec: MixerSpec) -> list[HeadGroup]:
    """Return the mixer's groups of KV heads. Plain attention is one group."""
    if isinstance(spec, PerHeadSpec):
        return spec.groups
    if isinstance(spec, AttentionSpec):
        return [HeadGroup(tuple(range(spec.head_groups)), spec)]
    raise Invalid(f"this layer is {spec.type}, which has no KV heads to divide. Only attention has them.")


def is_compressed(spec: MixerSpec) -> TypeGuard[AttentionSpec]:
    return isinstance(spec, AttentionSpec) and spec.cache is not None


def by_kv_head(spec: MixerSpec) -> list[MixerSpec]:
    """List the mixer that runs in each KV head of a layer. A layer that is not split by heads has one entry.

    The heads of a compressed cache differ, so each is listed as a mixer of its own.
    """
    if not isinstance(spec.main, PerHeadSpec) and not is_compressed(spec.main):
        return [spec.main]
    mixers = {}
    for kv_heads, mixer in groups_of(spec.main):
        for index, head in enumerate(kv_heads):
            mixers[head] = mixer.of_heads([index]) if is_compressed(mixer) else mixer
    return [mixers[head] for head in sorted(mixers)]


def cached_tokens(spec: MixerSpec, context: int, itemsize: int) -> int | None:
    """Return the most tokens that a plain mixer caches: None if there is no limit, and 0 if it is recurrent.

    A compressed cache counts as the exact tokens that would take as many bytes as it does at `context`.
    """
    if is_compressed(spec):
        return math.ceil(context * spec.cache_share(context, itemsize))
    if not spec.bounded:
        return None
    return int(spec.slots) if isinstance(spec, AttentionSpec) else 0


def regrouped(source: MixerSpec, keys: Collection[str]) -> Iterator[tuple[str | None, HeadGroup]]:
    """Cut the source's groups along `keys`, such as "0, 2". Yield each piece with its key, or None if it has none."""
    groups = groups_of(source)
    with under("kv_heads"):
        named = parse_disjoint_ranges(keys, sum(len(group.kv_heads) for group in groups), "KV head")
    for group in groups:
        left = group.kv_heads
        for key, numbers in named.items():
            if heads := tuple(head for head in left if head in numbers):
                with under("kv_heads", key):
                    piece = HeadGroup(heads, _cut(group, heads))
                yield key, piece
                left = tuple(head for head in left if head not in heads)
        if left:
            yield None, HeadGroup(left, _cut(group, left))


def slice_of(
    source: MixerSpec, weights: Mapping[str, Weight], kv_heads: tuple[int, ...]
) -> tuple[MixerSpec, dict[str, Weight]]:
    """Return the mixer and the tensors of some KV heads, which must all be in one group of the source."""
    for index, group in enumerate(groups_of(source)):
        if set(kv_heads) <= set(group.kv_heads):
            spec = _cut(group, kv_heads)
            own = within(source.group_prefix(index) if isinstance(source, PerHeadSpec) else "", weights)
            if kv_heads == group.kv_heads:
                return spec, own
            assert isinstance(group.mixer, AttentionSpec)
            return spec, Donor(group.mixer, own).sliced([group.kv_heads.index(head) for head in kv_heads])
    raise Invalid(f"the source's {source.label} has no group with KV heads [{format_ranges(kv_heads)}] in it.")


def _cut(group: HeadGroup, kv_heads: tuple[int, ...]) -> MixerSpec:
    whole = group.mixer
    if kv_heads == group.kv_heads:
        return whole
    if not (isinstance(whole, AttentionSpec) and whole.head_groups == len(group.kv_heads)):
        raise Invalid(
            f"KV heads [{format_ranges(group.kv_heads)}] have become one {whole.type}, which cannot be divided. "
            "Name them together."
        )
    if whole.norms_across_heads:
        raise Invalid("this attention's q/k norms span all its heads, as OLMo 2's do, so they cannot be separated.")
    return whole.of_heads([group.kv_heads.index(head) for head in kv_heads])
