import itertools
import random

import pytest

from regraft.errors import UserError
from regraft.plan.cache_layout import CacheLayout, HeadLayout
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer
from regraft.vllm.layout import HeadAllocation, is_served_by_head, lay_out
from regraft.vllm.slabs import EXACT, plan_slabs
from regraft.vllm.versions import OVERRIDE, require_known

SINKS = {"window_size": 1000, "sink_tokens": 4}
MIXERS = [{"type": "per_head", "kv_heads": {"0": SINKS}}, {"window_size": 50}, {"type": "gdn"}, SINKS]


@pytest.fixture(scope="module")
def build(tiny_llama):
    return lambda mixers: open_model(tiny_llama).apply(per_layer(mixers)).architecture


def test_only_what_vllm_cannot_hold_is_served_by_head(build):
    assert is_served_by_head(build(MIXERS))
    assert not is_served_by_head(build([None, {"window_size": 5, "sink_logit": True}, {"type": "gdn"}, None]))


@pytest.mark.parametrize(("ranks", "slots"), [(1, 3 * 1004 + 100), (2, 2 * 1004 + 50), (4, 1004 + 50)])
def test_every_head_has_one_rank_and_slots_of_its_own(build, ranks, slots):
    (layout,) = lay_out(build(MIXERS), ranks, longest=4096).values()
    dealt = sorted(head[:3] for heads in layout.by_rank for head in heads)
    assert dealt == [(0, 0, 0), (0, 1, 0), (1, 0, 0), (1, 0, 1), (3, 0, 0), (3, 0, 1)]
    assert (layout.full_heads, layout.slots) == (1, slots)
    for heads in layout.by_rank:
        taken = [head.place + slot for head in heads if head.spec.bounded for slot in range(head.spec.slots)]
        assert taken == list(range(len(taken))) and len(taken) <= layout.pages * layout.page_size


def test_no_head_has_more_slots_than_a_request_has_tokens(build):
    assert lay_out(build(MIXERS), 1, longest=200)[8].slots == 3 * 200 + 100


@pytest.mark.parametrize(("full", "slots", "pages"), [(5, 133_000, 80), (5, 6000, 10), (5, 900, 2), (0, 9000, 19)])
def test_pages_make_few_and_whole_groups_beside_the_full_heads(full, slots, pages):
    assert HeadAllocation([], full, slots).pages == pages


def uneven_layouts(layers, heads, size, ranks=1):
    """About an eighth of the cache, with other counts and bits in every head."""
    draw = random.Random(0).randint

    def share():
        kept = [(draw(60, 128), draw(30, 60), draw(0, 30)) for _ in range(heads // ranks)]
        return CacheLayout(size, tuple(HeadLayout(each, draw(4, 8), draw(2, 4)) for each in kept))

    return {layer: [share() for _ in range(ranks)] for layer in range(layers)}


def test_every_rank_has_room_for_each_piece_in_blocks_that_suit_the_other_layers():
    layouts = uneven_layouts(12, 4, 64, ranks=2)
    plan = plan_slabs(layouts, 2, tokens=256, longest=8192, least=300_000, unit=3 * 2**14)
    assert plan.size >= 300_000 and plan.size % (3 * 2**14) == 0
    placed = sorted(piece for slab in plan.slabs for piece in slab.starts)
    assert placed == list(itertools.product(range(12), range(4)))
    for slab in plan.slabs:
        ends = [*slab.starts.values(), plan.size][1:]
        for ((layer, stream), start), end in zip(slab.starts.items(), ends, strict=True):
            for share in layouts[layer]:
                assert start + (share.exact_bytes(2) if stream == EXACT else 2 * share.page_bytes(stream)) <= end


@pytest.mark.parametrize("shape", [(30, 3, 64), (28, 4, 64), (32, 8, 128)])
def test_slabs_waste_little_of_a_real_models_cache(shape):
    layouts = uneven_layouts(*shape)
    plan = plan_slabs(layouts, 2, tokens=256, longest=32768, least=0, unit=1)
    for length, most in (1024, 1.3), (8000, 1.25), (32768, 1.1):
        needed = sum(layout.row_bytes(length, 2) for (layout,) in layouts.values())
        assert needed <= plan.request_bytes(length) <= most * needed


def test_an_unknown_release_gets_one_message_that_names_the_ways_out(monkeypatch):
    for version in ("0.32.0", "0.36.1rc1.dev4+g1234"):
        require_known(version)
    for version in ("0.31.2", "0.37.0", "1.0.0", "dev"):
        with pytest.raises(UserError, match=f"0.32 to 0.36, and this is {version}.*{OVERRIDE}=1.*--target"):
            require_known(version)
    monkeypatch.setenv(OVERRIDE, "1")
    require_known("0.37.0")
