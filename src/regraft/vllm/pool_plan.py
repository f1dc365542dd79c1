"""Which layers our kernels serve, each rank's share of them, and so a model's plan of vLLM's pool.

It imports neither vLLM nor torch.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeGuard

from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.spec import MixerSpec
from regraft.plan.block_pool import NATIVE_TOKENS, PREFIX_STEP, LayerShare, NativeLayer, PoolPlan, Retention, plan_pool
from regraft.plan.cache_flags import CacheFlag


def is_paged_by_us(spec: MixerSpec, in_group: bool) -> TypeGuard[AttentionSpec]:
    """vLLM's own attention has neither caches nor sink tokens, and would pad a group of heads to a whole layer."""
    return isinstance(spec, AttentionSpec) and bool(spec.cache or spec.sink_tokens or in_group)


def paged_by_us(mixers: Sequence[MixerSpec]) -> list[AttentionSpec]:
    return [spec for mixer in mixers for spec in mixer.members if is_paged_by_us(spec, len(mixer.members) > 1)]


def splits_evenly(spec: AttentionSpec, ranks: int) -> bool:
    """Whether vLLM's projections can share these heads. Where ranks outnumber KV heads, they repeat them."""
    return spec.heads % ranks == 0 and (spec.head_groups % ranks == 0 or ranks % spec.head_groups == 0)


def kv_heads_of(spec: AttentionSpec, rank: int, ranks: int) -> slice:
    if not splits_evenly(spec, ranks):
        return slice(0, spec.head_groups)
    first = rank * spec.head_groups // ranks
    return slice(first, first + max(spec.head_groups // ranks, 1))


def shares(spec: AttentionSpec, ranks: int, element_bytes: int) -> list[LayerShare]:
    layout, found = spec.cache_layout, []
    window, sinks = (layout.block, layout.sinks) if layout else (spec.window_size, spec.sink_tokens)
    for rank in range(ranks):
        own = kv_heads_of(spec, rank, ranks)
        own_layout = layout and replace(layout, heads=layout.heads[own])
        found.append(LayerShare(own.stop - own.start, spec.head_size, element_bytes, window, sinks, own_layout))
    return found


def prefix_step(layers: Sequence[LayerShare], block_size: int = PREFIX_STEP, state_bytes: int = 0) -> int:
    """Raise vLLM's block size to cover whole blocks of each cache, and all of a layer's sinks.

    No page is smaller than a recurrent state. So beside one, a block covers as many tokens as the teacher's would.
    """
    step = math.lcm(block_size, 8, *(layer.layout.block for layer in layers if layer.layout))
    in_a_state = state_bytes / max((layer.token_bytes for layer in layers), default=math.inf)
    return step * math.ceil(max(1, in_a_state, *(layer.sinks for layer in layers)) / step)


def pool_plan(
    mixers: Sequence[MixerSpec], element_bytes: int, ranks: int = 1, flag: CacheFlag | None = None
) -> PoolPlan:
    """Plan the pool of a teacher or a hybrid, as vLLM and the plugin do on a GPU with their default settings.

    A `flag` quantises the cache of the attention that vLLM serves itself.
    """
    members = [(spec, len(mixer.members) > 1) for mixer in mixers for spec in mixer.members]
    others = [spec for spec, in_group in members if not is_paged_by_us(spec, in_group)]
    ours = [shares(spec, ranks, element_bytes) for spec in paged_by_us(mixers)]

    def rank_bytes(spec: MixerSpec, length: int) -> int:
        parts = min(ranks, spec.head_groups) if isinstance(spec, AttentionSpec) else ranks
        whole = spec.flag_cache_bytes(flag, length, element_bytes) if flag else spec.cache_bytes(length, element_bytes)
        return whole // parts

    growth = [(spec, rank_bytes(spec, 2) - rank_bytes(spec, 1)) for spec in others]
    states = [size for spec, token_bytes in growth if not token_bytes and (size := rank_bytes(spec, 1))]
    attention = [(spec, token_bytes) for spec, token_bytes in growth if token_bytes]
    step = prefix_step([first for first, *_ in ours], PREFIX_STEP if ours else NATIVE_TOKENS, max(states, default=0))
    tokens = step if states else NATIVE_TOKENS
    if states and attention:  # vLLM lengthens its attention's blocks until their page can hold a state
        step = tokens = step * math.ceil(max(states) / (step * max(token_bytes for _, token_bytes in attention)))
    natives = [NativeLayer(Retention("state"), size, tokens) for size in states] + [
        NativeLayer(Retention("attention", int(spec.reach) - 1 if spec.bounded else None), size * tokens, tokens)
        for spec, size in attention
    ]
    return plan_pool(ours, natives, step)
