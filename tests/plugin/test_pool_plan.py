"""The plan of vLLM's pool. tests_serving/test_official_wheel.py compares it with vLLM's own scheduler."""

import itertools
import random

import pytest

from regraft.errors import UserError
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.gdn.spec import GdnSpec
from regraft.vllm.pool_plan import pool_plan, shares
from regraft.vllm.versions import OVERRIDE, require_known

FULL = AttentionSpec(heads=32, head_groups=8, head_size=128)


def cached_layers(count, seed=0):
    """Heads that differ as a search's do."""
    draw = random.Random(seed)

    def head():
        kept = sorted((draw.choice([0, 8, 32, 64, 96, 128]) for _ in range(3)), reverse=True)
        return {"kept": kept, "key_bits": draw.randint(3, 6), "value_bits": draw.randint(2, 4)}

    sizes = FULL.model_dump(include={"heads", "head_groups", "head_size"})
    return [AttentionSpec(**sizes, cache={"heads": [head() for _ in range(8)]}) for _ in range(count)]


@pytest.mark.parametrize("ranks", [1, 4, 16])
def test_every_piece_of_every_rank_has_bytes_of_its_own(ranks):
    layers = [*cached_layers(5), FULL.model_copy(update={"window_size": 300, "sink_tokens": 200})]
    plan, taken = pool_plan(layers, 2, ranks), {}
    for number, shelf in enumerate(plan.shelves):
        for (rank, layer, part), (slab, start) in shelf.places.items():
            share = shares(layers[layer], ranks, 2)[rank]
            assert (share.retentions()[part], start % 16) == (shelf.retention, 0)
            assert slab < shelf.layers
            taken.setdefault((rank, number, slab), []).append((start, start + share.part_bytes(part, shelf.tokens)))
    wanted = sum(len(share.retentions()) for layer in layers for share in shares(layer, ranks, 2))
    assert sum(map(len, taken.values())) == wanted
    for spans in taken.values():
        edges = [*itertools.chain(*sorted(spans)), plan.page_bytes]
        assert edges == sorted(edges)


@pytest.mark.parametrize(("length", "most"), [(1000, 1.35), (8000, 1.25), (32000, 1.2)])
def test_pages_waste_little_of_a_cache(length, most):
    layers = cached_layers(32)
    plan = pool_plan(layers, 2)
    assert plan.request_bytes(length) < most * sum(layer.cache_bytes(length, 2) for layer in layers)
    assert sum(map(plan.groups, plan.shelves)) <= 12


def test_a_teachers_request_takes_whole_blocks_of_16_tokens():
    plan = pool_plan([FULL] * 32, 2)
    assert plan.request_bytes(1000) == 32 * FULL.cache_bytes(1008, 2)
    assert plan.admitted(10 * plan.request_bytes(1000), 1000, 2048) == 9  # one block is kept back


@pytest.mark.parametrize(
    ("native", "step", "most_groups", "most_bytes"),
    [
        (FULL.model_copy(update={"window_size": 1024}), 128, 32, 1.25),
        (GdnSpec(key_heads=16, value_heads=32, key_head_dim=128, value_head_dim=128), 640, 48, 1.7),
    ],
    ids=["windows", "states"],
)
def test_beside_vllms_own_layers_groups_and_waste_are_bounded(native, step, most_groups, most_bytes):
    layers = [*cached_layers(10), *[native] * 40]
    plan = pool_plan(layers, 2)
    assert sum(map(plan.groups, plan.shelves)) <= most_groups
    assert plan.prefix_step == step
    assert plan.request_bytes(8000) < most_bytes * sum(layer.cache_bytes(8000, 2) for layer in layers)


def test_an_unknown_release_gets_one_message_that_names_the_ways_out(monkeypatch):
    for version in ("0.36.0", "0.36.1rc1.dev4+g1234"):
        require_known(version)
    for version in ("0.35.2", "0.37.0", "0.360.0", "dev"):
        with pytest.raises(UserError, match=f"for vLLM 0.36, and this is {version}.*{OVERRIDE}=1.*--target"):
            require_known(version)
    monkeypatch.setenv(OVERRIDE, "1")
    require_known("0.37.0")
