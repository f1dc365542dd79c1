"""Layers whose KV heads have mixers of their own, as they run and as they are described."""

import pytest
import torch

import regraft
from examples.mixers.moving_average import AverageSpec
from regraft.execution.weights import load_model
from regraft.kernels.cpu.threads import Launch
from regraft.model.decoding import complete
from regraft.perf.engines import Regraft
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer
from tests.families import FAMILIES, save_tiny_family

IDS = torch.randint(3, 259, (2, 40), generator=torch.Generator().manual_seed(0))
WINDOW, GDN = {"window_size": 4, "sink_tokens": 1}, {"type": "gdn"}


def divided(source, *layers):
    """With `layers` in turn as each layer's `kv_heads`. None keeps a layer whole."""
    source = open_model(source)
    groups = (layers[index % len(layers)] for index in range(source.architecture.decoder.num_blocks))
    return source.apply(per_layer([each and {"type": "per_head", "kv_heads": each} for each in groups]))


def decoded(model):
    """The logits of every token after the seventh, and how many of a step's calls are not kernels."""
    cache = model(IDS[:, :7]).cache
    logits = torch.cat([model(IDS[:, column, None], cache=cache).logits for column in range(7, 40)], dim=1)
    return logits, sum(not isinstance(call, Launch) for call in cache.step._step.calls)


@torch.no_grad()
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "olmo2"])
def test_any_family_that_is_cut_between_its_heads_decodes_as_it_did_and_as_fused(family, tmp_path):
    source = save_tiny_family(tmp_path, family)
    whole, cut = (load_model(each, dtype=torch.float32) for each in (source, divided(source, {1: {}})))
    assert all(len(block.mixer.members) == 2 for block in cut.blocks)
    (expected, calls_before), (actual, calls) = decoded(whole), decoded(cut)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)
    assert calls == calls_before


@torch.no_grad()
def test_a_group_from_outside_runs_in_torch_and_the_others_stay_fused(tiny_llama):
    model = load_model(divided(tiny_llama, {0: AverageSpec(width=16).model_dump()}, None), dtype=torch.float32)
    logits, calls = decoded(model)
    torch.testing.assert_close(logits, model(IDS).logits[:, 7:], atol=2e-4, rtol=1e-4)
    assert calls == 1 + 2  # the angles of rotation, and the two outside groups


@torch.no_grad()
def test_rows_leave_the_batch_and_pass_the_switch_of_longrope_each_in_its_own_time(tmp_path):
    model = load_model(
        divided(save_tiny_family(tmp_path, "phi3"), {0: WINDOW}, {1: {"type": "kda"}}), dtype=torch.float32
    )
    prompts = [IDS[0, :length].tolist() for length in (3, 30, 17, 22)]
    greedy = {"max_new_tokens": 12, "eos_token_id": None, "use_cache": False}
    replies = [model.generate(torch.tensor([prompt]), **greedy)[0, -12:].tolist() for prompt in prompts]
    stop = replies[0][1]
    replies = [reply[: reply.index(stop) + 1] if stop in reply else reply for reply in replies]
    assert len(replies[3]) > 4
    assert complete(model, prompts, 12, stop=[stop]) == replies


@torch.no_grad()
def test_a_benchmarks_cache_has_the_declared_size(tiny_llama):
    blueprint = divided(tiny_llama, {0: WINDOW}, {0: WINDOW, 1: GDN})
    engine = Regraft(load_model(blueprint, dtype=torch.float32))
    engine.fill(batch=2, context=300)
    engine.decode()
    assert engine.cache_bytes == 2 * blueprint.architecture.cache_bytes(300 + engine.steps, 4)


def test_inspect_draws_the_heads_and_counts_their_cache(tiny_llama):
    model = divided(tiny_llama, {0: WINDOW}, None, {0: GDN, 1: WINDOW}, {"0, 1": GDN})
    found = regraft.inspect(model.apply({"decoder": {"num_blocks": 12}}))
    drawn = """
A  attention      9 of 24 KV heads
B  window 4+1     6 of 24 KV heads
C  gdn            9 of 24 KV heads

layer       0          10
KV head 0   BACCBACCBA CC
KV head 1   AABCAABCAA BC
"""
    assert drawn in str(found)
    report, token, gdn = found.to_json(), 2 * 8 * 4, (2 * 8 * 8 + 3 * 48) * 4
    assert report["cache_bytes"] == {512: (9 * 512 + 6 * 5) * token + 9 * gdn}
    assert report["layers"][0] == "window 4+1 [0] + attention [1]"
    assert report["kv_head_groups"][2] == {"layer": 2, "kv_heads": [0], "mixer": "gdn"}


def test_every_export_refuses_it_by_name(tiny_llama):
    obstacles = regraft.inspect(divided(tiny_llama, {0: WINDOW}, None)).to_json()["obstacles"]
    assert obstacles.pop("vllm") == []
    for problems in obstacles.values():
        assert [problem for problem in problems if "per_head" in problem] == problems[:1]
        assert problems[0].startswith("layers [0, 2]")
