"""Attention's compressed cache in a model. What it shares with other mixers is in the contract tests."""

import json
from copy import deepcopy

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import regraft
from regraft.errors import UserError
from regraft.evaluation.windows import mark_inside_windows
from regraft.execution.weights import load_model
from regraft.kernels.streams import reference
from regraft.mixers.attention.cache_spec import CACHE_SCORER, CACHE_TENSORS, KEY_DECODER, KEY_ENCODER
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.span import Span
from regraft.model import HybridCache, backbone
from regraft.model.rollback import fork
from regraft.perf.engines import STEPS, Regraft
from regraft.plan.cache_layout import TIE_BREAK
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import layer_map, per_layer
from tests.families import save_tiny_family

CACHE = AttentionSpec.examples["compressed"]["cache"]
FIRST, SECOND = CACHE["heads"]
IDS = torch.randint(3, 259, (2, 120), generator=torch.Generator().manual_seed(0))
HOME = "model.decoder.blocks.0.mixer."


def everywhere(mixer):
    return {"decoder": {"block": {"mixer": mixer}}}


def with_cache(source, **changes):
    return open_model(source).apply({"decoder": {"num_blocks": 2}}).apply(everywhere({"cache": CACHE | changes}))


def as_if_fitted(blueprint, dtype=torch.float32):
    model = load_model(blueprint, dtype=dtype)
    torch.manual_seed(0)
    for block in model.blocks:
        cache = block.mixer.cache
        cache.scorer, cache.value_mean = (
            torch.nn.Parameter(0.3 * torch.randn_like(each), False) for each in (cache.scorer, cache.value_mean)
        )
    return model


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def exact(tiny_llama):
    """In float64, so that no difference between two ways to a key changes how it is rounded."""
    return as_if_fitted(with_cache(tiny_llama)).double()


@pytest.fixture(scope="module")
def fitted(tiny_llama, tmp_path_factory):
    as_if_fitted(with_cache(tiny_llama)).save_pretrained(folder := tmp_path_factory.mktemp("fitted"))
    return folder


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


def test_a_layer_follows_the_reference_with_the_scores_of_its_features(exact):
    mixer, hidden, span = exact.blocks[0].mixer, torch.randn(1, 30, 32, dtype=torch.float64), Span.plain(1, 30)
    q, k, v = mixer.position(*mixer.project(hidden), span)
    norms = torch.stack([k.norm(dim=-1), v.norm(dim=-1)], dim=-1).log()
    features = torch.cat([hidden[:, None].expand(-1, k.shape[1], -1, -1), norms], dim=-1)
    scores = (features * mixer.cache.scorer[:, None]).sum(-1)
    scores += TIE_BREAK * (torch.arange(30) % 4)
    expected = reference.attend(q[0], k[0], v[0], scores[0], mixer.spec.cache_layout, mixer.cache.transforms)
    assert_same(mixer.features(hidden, span)[0], expected.transpose(0, 1).flatten(1))


def test_copies_of_a_token_rank_alike_in_prefill_and_in_the_fused_step(tiny_llama):
    blueprint = with_cache(tiny_llama, block=16, lifetimes=[16, 32, None]).apply({"decoder": {"num_blocks": 1}})
    model, ids, cache = as_if_fitted(blueprint), IDS[:, :70] % 2 + 3, HybridCache()
    logits = torch.cat([model(piece, cache=cache).logits for piece in ids.split([9] + [1] * 61, dim=1)], dim=1)
    assert cache.step is not None
    torch.testing.assert_close(logits, model(ids, use_cache=False).logits, atol=2e-3, rtol=0)


def test_the_fused_step_serves_padded_rows_through_growth_and_rollbacks(tiny_llama):
    """With one layer, every path rounds the same keys and values."""
    model = as_if_fitted(with_cache(tiny_llama).apply({"decoder": {"num_blocks": 1}}))
    mask = torch.arange(120) >= torch.tensor([[0], [3]])
    expected = model(IDS, attention_mask=mask, use_cache=False).logits
    cache = model(IDS[:, :5], attention_mask=mask[:, :5]).cache
    cache.activate_past_recording()
    for column in range(5, 70):
        drafted = column % 7
        for token in IDS.flip(0)[:, :drafted].unbind(1):
            model(token[:, None], cache=cache)
        cache.crop(-drafted)
        logits = model(IDS[:, column, None], cache=cache).logits
        torch.testing.assert_close(logits[:, 0], expected[:, column], atol=2e-3, rtol=0)
    assert cache.step is not None


def test_an_adapter_of_the_teacher_acts_on_it(tiny_llama, tmp_path):
    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    teacher = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_llama), config)
    teacher.save_pretrained(tmp_path / "adapter")
    regraft.convert(tiny_llama, tmp_path / "hybrid", everywhere({"cache": CACHE | {"sinks": 8}}))
    hybrid = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "hybrid"), tmp_path / "adapter")
    torch.testing.assert_close(hybrid(IDS[:, :12]).logits, teacher(IDS[:, :12]).logits, atol=2e-4, rtol=1e-4)


def test_within_its_exact_tokens_it_is_the_teacher_and_figures_are_marked_so(tiny_llama, exact):
    teacher = open_model(tiny_llama).apply({"decoder": {"num_blocks": 2}})
    ours, theirs = exact(IDS[:, :6]).logits, load_model(teacher, dtype=torch.float32).double()(IDS[:, :6]).logits
    assert_same(ours[:, :5], theirs[:, :5])
    assert (ours[:, 5] - theirs[:, 5]).abs().max() > 1e-3
    figures = {"short": {"length": 5}, "long": {"length": 6}}
    mark_inside_windows(figures, exact.architecture, teacher.architecture)
    assert figures == {"short": {"length": 5, "inside_windows": True}, "long": {"length": 6}, "smallest_window": 5}


@pytest.mark.parametrize("length", [7, 64, 119])
def test_a_prefill_in_chunks_holds_the_planned_bytes_and_so_does_its_copy(exact, monkeypatch, length):
    monkeypatch.setattr(backbone, "CPU_TOKENS_AT_ONCE", 64)
    cache = exact(IDS[:, :length]).cache
    assert cache.nbytes == deepcopy(cache).nbytes == 2 * exact.architecture.cache_bytes(length, 8)


@pytest.mark.parametrize("lifetimes", [[4, 12, None], [4, 8, 16], [None] * 3])
def test_bench_fills_the_planned_bytes_and_decodes_on_them(tiny_llama, lifetimes):
    engine = Regraft(load_model(with_cache(tiny_llama, lifetimes=lifetimes), dtype=torch.float32))
    engine.fill(batch=2, context=200)
    engine.decode()
    architecture = engine.model.architecture
    assert engine.cache_bytes == 2 * architecture.cache_bytes(200 + STEPS, 4)
    assert engine.model(IDS[:, :1], cache=engine.cache).logits.isfinite().all()
    assert architecture.mixers[0].bounded == (lifetimes[2] is not None)


@pytest.mark.parametrize("removed", [1, 6, 19])
def test_a_rollback_across_blocks_and_rings_does_not_copy_the_endless_stream(exact, removed):
    cache = exact(IDS[:, :41]).cache
    cache.activate_past_recording()
    exact(IDS[:, 100:], cache=cache)
    pages = cache.states[0].streams[2].pages
    cache.crop(-removed)
    assert cache.states[0].streams[2].pages is pages is cache.history.segments[0].start.states[0].streams[2].pages
    ids = torch.cat([IDS[:, :41], IDS[:, 100:-removed], IDS[:, 50:80]], dim=1)
    assert_same(exact(IDS[:, 50:80], cache=cache).logits, exact(ids, use_cache=False).logits[:, -30:])


def test_a_fork_keeps_its_place_while_another_goes_on(exact):
    start = exact(IDS[:, :10]).cache
    for ending in IDS[:, 10:50], IDS[:, 60:90]:
        expected = exact(torch.cat([IDS[:, :10], ending], dim=1), use_cache=False).logits[:, 10:]
        assert_same(exact(ending, cache=fork(start)).logits, expected)


def test_rows_may_be_dropped(exact):
    cache = exact(IDS[:, :30]).cache
    assert cache.drop([0]) == [1]
    assert_same(exact(IDS[1:, 30:50], cache=cache).logits, exact(IDS[1:, :50]).logits[:, 30:])


def test_longrope_recomputes_the_pages(tmp_path):
    """It switches at 24 tokens, and the second row has two pads."""
    model, mask = as_if_fitted(with_cache(save_tiny_family(tmp_path, "phi3"))).double(), torch.ones(2, 40)
    mask[1, :2] = 0
    cache = model(IDS[:, :22], attention_mask=mask[:, :22]).cache
    for stop in range(23, 30):
        expected = model(IDS[:, :stop], attention_mask=mask[:, :stop], use_cache=False).logits[:, -1:]
        assert_same(model(IDS[:, stop - 1 : stop], cache=cache).logits, expected)


def test_a_streamed_model_gives_the_same_logits(fitted, monkeypatch):
    def logits():
        model, cache = load_model(fitted, dtype=torch.float32), HybridCache()
        return torch.cat([model(piece, cache=cache).logits for piece in IDS[:, :24].split([20, 4], dim=1)], dim=1)

    expected = logits()
    monkeypatch.setenv("REGRAFT_MEMORY", "10KB")
    assert_same(logits(), expected)


@torch.enable_grad()
@pytest.mark.parametrize("lora", [False, True])
def test_fine_tuning_leaves_the_caches_tensors_alone(fitted, lora):
    model = AutoModelForCausalLM.from_pretrained(fitted).train()
    # Data parallelism waits for a gradient of every weight that asks for one.
    assert not [name for name, each in model.named_parameters() if name.endswith(CACHE_TENSORS) and each.requires_grad]
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")) if lora else model.requires_grad_()
    before = deepcopy(model.state_dict())
    model(IDS[:, :30], labels=IDS[:, :30]).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.1).step()
    changed = [name for name, weight in model.state_dict().items() if not weight.equal(before[name])]
    assert any("v_proj" in name for name in changed) and not any(name.endswith(CACHE_TENSORS) for name in changed)
    greedy = {"input_ids": IDS[:1, :9], "max_new_tokens": 8}
    assert model.eval().generate(**greedy).equal(model.generate(use_cache=False, **greedy))


def test_its_tensors_stay_float32_in_any_dtype(fitted, tmp_path):
    stored = open_model(fitted).read(HOME + CACHE_SCORER)
    for model in (
        load_model(fitted, dtype=torch.bfloat16),
        AutoModelForCausalLM.from_pretrained(fitted, dtype=torch.bfloat16),
        AutoModelForCausalLM.from_pretrained(fitted).half(),
    ):
        assert {each.dtype for each in model.blocks[0].mixer.cache.parameters()} == {torch.float32}
        assert np.array_equal(model.blocks[0].mixer.cache.scorer.numpy(), stored)
    model.save_pretrained(tmp_path)
    added = open_model(tmp_path).apply(everywhere({"cache": None})).apply(everywhere({"cache": CACHE}))
    assert added.dtype == "float16" and {added.plan[HOME + name].dtype for name in CACHE_TENSORS} == {"float32"}


@pytest.mark.parametrize("size", [2, 6, 80])
def test_unfitted_transforms_are_a_rotation_that_spreads_every_channel(tiny_llama, size):
    blueprint = open_model(tiny_llama).apply(everywhere({"head_size": size, "init": "random", "cache": CACHE}))
    encoder, decoder = (blueprint.read(HOME + name)[1] for name in (KEY_ENCODER, KEY_DECODER))
    assert np.allclose(encoder @ decoder, np.eye(size), atol=1e-6) and np.allclose(decoder, encoder.T)
    assert np.abs(encoder).max() <= (2 / size) ** 0.5


def test_only_a_model_with_a_cache_has_format_version_3(tiny_llama):
    plain = open_model(tiny_llama)
    cached = plain.apply(everywhere({"cache": {"heads": [FIRST]}}))
    config = json.loads(json.dumps(cached.architecture.to_config()))
    assert config["format_version"] == 3 and type(cached.architecture).from_config(config) == cached.architecture
    written = {"block": 128, "sinks": 4, "lifetimes": [512, 2048, None], "heads": [FIRST, FIRST]}
    assert config["decoder"]["block"]["mixer"]["cache"] == written
    assert cached.apply(everywhere({"cache": None})).fingerprint() == plain.fingerprint()
    assert "cache" not in plain.architecture.to_config()["decoder"]["block"]["mixer"]


def test_fitted_tensors_survive_other_sizes_groups_and_a_supernet(fitted):
    source = open_model(fitted)
    assert (
        source.apply(everywhere({"cache": {"heads": [SECOND], "block": 8, "lifetimes": [8, 8, 8]}})).plan == source.plan
    )

    halves = source.apply(everywhere({"kv_heads": {"0": {}, "1": {}}}))
    assert [member.cache.heads[0].key_bits for member in halves.architecture.mixers[0].members] == [6, 4]
    supernet = halves.apply(everywhere({"type": "stochastic", "mixers": {"small": {}, "full": {"cache": None}}}))
    whole, parts = (load_model(each, dtype=torch.float32).double() for each in (source, supernet))
    assert_same(parts(IDS[:, :30]).logits, whole(IDS[:, :30]).logits)
    assert supernet.unfitted_caches == []


def test_a_layer_is_split_among_ranks_only_if_their_shares_are_alike(tiny_llama):
    unlike, alike = (with_cache(tiny_llama, heads=heads).architecture.mixers[0] for heads in ([FIRST, SECOND], [FIRST]))
    assert unlike.split(2) == unlike and alike.split(4) == alike
    assert alike.split(2).shapes(32)[KEY_ENCODER] == (1, 8, 8) and KEY_ENCODER in alike.partition(32)


@pytest.mark.parametrize(
    ("mixer", "message"),
    [
        ({"cache": {}}, "cache.heads: this key is required"),
        ({"cache": {"heads": FIRST}}, "cache.heads: should be a list"),
        ({"cache": {"heads": [FIRST] * 3}}, "cache.heads: has 3 items for 2 KV heads"),
        ({"cache": {"heads": [FIRST | {"kept": [1, 2, 0]}]}}, "kept: should never rise"),
        ({"cache": {"heads": [FIRST | {"kept": 4}]}}, "kept: should be a list of 3"),
        ({"cache": {"heads": [FIRST | {"key_bits": 16}]}}, "key_bits: should be less than or equal to 8"),
        ({"cache": {"heads": [FIRST | {"keybits": 4}]}}, "Did you mean 'key_bits'"),
        ({"cache": CACHE | {"block": 2}}, "kept: cannot exceed the 2 tokens"),
        ({"cache": CACHE | {"block": 256}}, "block: should be less than or equal to 128"),
        ({"cache": CACHE | {"lifetimes": [4, 6, None]}}, "lifetimes: should be multiples of block"),
        ({"cache": CACHE | {"lifetimes": [4, None, 8]}}, "lifetimes: should never fall"),
        ({"cache": CACHE, "window_size": 8}, "cannot be combined with window_size"),
        ({"cache": CACHE, "sink_tokens": 2}, "cannot be combined with sink_tokens"),
    ],
)
def test_a_bad_config_is_refused_at_its_key(tiny_llama, mixer, message):
    with pytest.raises(UserError, match=message):
        open_model(tiny_llama).apply(everywhere(mixer))


def test_inspect_describes_it_and_only_the_plugin_takes_it(tiny_llama, fitted):
    unfitted = open_model(tiny_llama).apply(per_layer([None, {"cache": CACHE}]))
    found = regraft.inspect(unfitted).to_json()
    assert found["layers"][:2] == ["attention", "cache 4/2/0 K4–6 V3–8"]
    assert found["caches"] == [{"layer": 1, "kv_heads": [0, 1], "fitted": False, **CACHE}]
    assert found["obstacles"].pop("vllm") == []
    assert all(any("'mixer.cache'" in line for line in lines) for lines in found["obstacles"].values())
    for text in unfitted.layer_map(), str(regraft.inspect(unfitted)):
        assert "not fitted in layers [1]" in text
    assert "not fitted" not in str(regraft.inspect(fitted))


def test_the_layer_map_has_a_digit_for_each_head():
    def layer(*counts, bits=6):
        heads = [{"kept": [count] * 3, "key_bits": bits, "value_bits": 3} for count in counts]
        return AttentionSpec(heads=2, head_size=64, cache={"heads": heads} if heads else None)

    assert layer_map([layer(16)] * 3) == "cache 16/16/16 K6 V3    3 × [0..2]"
    # In 6 and 3 bits, keeping 0, 32 and 128 of a block takes 1.6%, 9.5% and 32.1%.
    assert layer_map([layer(0, 128), layer(), layer(32, 32), layer(1, 1, bits=4)]).splitlines() == [
        "A    attention                                       2 of 8 KV heads",
        "0-9  cache with keys of 4–6 bits and values of 3     6 of 8 KV heads",
        "A digit is a head's share of a 16-bit cache at 8,192 tokens: 0 is under 4%, 1 is under 8%, and so on.",
        "",
        "layer       0",
        "KV head 0   0A20",
        "KV head 1   8A20",
    ]
