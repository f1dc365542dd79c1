"""A stock model with an overlay: the same results however it is called, and the same as our own class gives."""

import copy
import pickle
from itertools import pairwise

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache, StaticCache

import regraft
from regraft import UserError
from regraft.mixers.attention.cache_spec import CacheSpec
from regraft.model import RegraftForCausalLM
from regraft.stock.attach import compressors
from regraft.stock.cache import cache_bytes
from regraft.stock.hooks import compressed, intercept, new_cache, output_projection
from tests.tiny_stock import tiny_overlay, tiny_stock

LOSSY = {"block": 4, "kept": (3, 2, 1), "lifetimes": (8, 16, None)}
TOKENS = torch.randint(3, 259, (2, 40), generator=torch.Generator().manual_seed(0))
GREEDY = {"max_new_tokens": 8, "min_new_tokens": 8}

pytestmark = pytest.mark.usefixtures("without_gradients")


def attached(model_type="llama", **settings):
    model = tiny_stock(model_type, **settings)
    return regraft.attach(model, tiny_overlay(model, **LOSSY))


def assert_close(found, wanted):
    """A rounding that falls the other way moves a few tokens a little. A fault moves most of them a lot."""
    assert ((found - wanted).square().mean(-1).sqrt() / wanted.std()).max() < 0.02


@pytest.fixture
def model():
    return attached()


@pytest.mark.parametrize("window", [None, 20])
def test_it_gives_the_logits_and_the_cache_of_our_own_class(tmp_path, window):
    model = tiny_stock("mistral", sliding_window=window)
    model.save_pretrained(tmp_path / "teacher")
    overlay = tiny_overlay(model, layers=range(4), **LOSSY)
    cache = CacheSpec.model_dump(overlay.layers[0].cache, mode="json")
    surgery = {"decoder": {"block": {"mixer": {"window_size": None, "cache": cache}}}}
    regraft.convert(tmp_path / "teacher", tmp_path / "ours", [surgery])
    ours = RegraftForCausalLM.from_pretrained(tmp_path / "ours")
    for layer, compressor in compressors(overlay).items():
        ours.blocks[layer].mixer.cache.load_state_dict(compressor.state_dict())
    found, wanted = regraft.attach(model, overlay)(TOKENS), ours(TOKENS)
    assert_close(found.logits, wanted.logits)
    assert cache_bytes(found.cache) == wanted.cache.nbytes


@pytest.mark.parametrize("model_type", ["llama", "gemma4_text", "falcon_h1"])
def test_logits_do_not_depend_on_the_cache_or_on_how_a_text_is_split(model_type):
    model = attached(model_type)
    whole = model(TOKENS, use_cache=False).logits
    cache = DynamicCache(config=model.config) if model_type == "falcon_h1" else DynamicCache()
    assert_close(torch.cat([model(part, cache=cache).logits for part in TOKENS.split([13, 1, 25, 1], 1)], 1), whole)
    assert_close(model(TOKENS, logits_to_keep=3).logits, whole[:, -3:])
    assert (regraft.detach(model)(TOKENS).logits - whole).std() > 0.1 * whole.std()


def test_a_compressed_window_beside_a_stock_one():
    model = tiny_stock("gemma2")
    regraft.attach(model, tiny_overlay(model, layers=[0, 1], **LOSSY | {"lifetimes": (4, 8, 8), "sinks": 0}))
    mask, cache = torch.ones_like(TOKENS), DynamicCache(config=model.config)
    mask[0, :5] = 0
    parts = [model(TOKENS[:, a:b], mask[:, :b], cache=cache).logits for a, b in pairwise([0, 9, 25, 26, 27, 40])]
    assert_close(torch.cat(parts, dim=1)[:, 5:], model(TOKENS, mask, use_cache=False).logits[:, 5:])
    assert cache.is_initialized


@pytest.mark.parametrize("pads", [slice(0, 7), slice(33, 40), slice(15, 22)])
def test_pads_leave_no_trace(model, pads):
    mask = torch.ones_like(TOKENS)
    mask[0, pads] = 0
    positions, cache = (mask.cumsum(1) - 1).clamp(min=0), DynamicCache()
    first = model(TOKENS[:, :20], mask[:, :20], positions[:, :20], cache).logits
    found = torch.cat([first, model(TOKENS[:, 20:], mask, positions[:, 20:], cache).logits], dim=1)
    assert_close(found[0, mask[0] == 1], model(TOKENS[:1, mask[0] == 1]).logits[0])


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text", "gemma4_text"])
def test_every_way_to_generate_agrees(model_type):
    model = attached(model_type)
    prompt = TOKENS[:1, :9].repeat(1, 2)  # which gives prompt lookup something to draft
    wanted = model.generate(prompt, use_cache=False, **GREEDY)
    ways = [
        {},
        {"prefill_chunk_size": 5},
        {"prompt_lookup_num_tokens": 5},
        {"cache": DynamicCache(config=model.config)},
    ]
    if model_type == "llama":
        ways += [{"assistant_model": attached(seed=1)}, {"assistant_early_exit": 2}, {"do_sample": True, "top_k": 1}]
    for way in ways:
        assert model.generate(prompt, **way, **GREEDY).tolist() == wanted.tolist(), way


def test_beams_reorder_the_cache(model):
    mask = torch.ones_like(TOKENS[:, :14])
    mask[0, :3] = 0
    found, wanted = (
        model.generate(TOKENS[:, :14], attention_mask=mask, num_beams=3, use_cache=cached, **GREEDY)
        for cached in (True, False)
    )
    assert found.tolist() == wanted.tolist()


def test_a_cache_is_carried_between_turns_and_copied(model):
    first = model.generate(TOKENS[:1, :15], return_dict_in_generate=True, **GREEDY)
    prompt = torch.cat([first.sequences, TOKENS[1:, :6]], dim=1)
    wanted = model.generate(prompt, **GREEDY).tolist()
    for cache in (copy.deepcopy(first.cache), pickle.loads(pickle.dumps(first.cache)), first.cache):
        assert model.generate(prompt, cache=cache, **GREEDY).tolist() == wanted


def test_crop_goes_back_past_blocks_and_pads(model):
    mask, cache = torch.ones_like(TOKENS), new_cache(model)
    mask[0, 16:19] = 0
    wanted = model(TOKENS, mask).logits[:, 21:]
    model(TOKENS[:, :14], mask[:, :14], cache=cache)
    with pytest.raises(UserError, match="cannot be rolled back"):
        cache.crop(-1)
    cache.activate_past_recording()
    model(TOKENS[:, 14:21], mask[:, :21], cache=cache)
    model(TOKENS[:, :19], mask, cache=cache)
    cache.crop(-19)
    assert_close(model(TOKENS[:, 21:], mask, cache=cache).logits, wanted)


def test_what_cannot_work_is_refused(model):
    for name in ("static", "offloaded", "quantized"):
        with pytest.raises(UserError, match=f"{name}.* cannot hold"):
            model.generate(TOKENS, cache_implementation=name, **GREEDY)
    with pytest.raises(UserError, match="StaticCache cannot hold"):
        model(TOKENS, cache=StaticCache(model.config, 64))
    with pytest.raises(UserError, match="continuous batching"):
        model.generate_batch([[3, 4]])
    with pytest.raises(UserError, match="output_attentions"):
        model(TOKENS, output_attentions=True)


def test_a_cache_goes_on_only_under_the_overlay_that_filled_it(model):
    ours, plain = model(TOKENS).cache, regraft.detach(model)(TOKENS).cache
    with pytest.raises(UserError, match="no overlay for it now"):
        model(TOKENS, cache=ours)
    regraft.attach(model, tiny_overlay(model, **LOSSY, seed=1))
    with pytest.raises(UserError, match="another overlay"):
        model(TOKENS, cache=ours)
    with pytest.raises(UserError, match="without the overlay"):
        model(TOKENS, cache=plain)


@pytest.mark.parametrize(
    ("model_type", "settings", "difference"),
    [
        ("qwen2", {}, "model type is llama"),
        ("llama", {"num_hidden_layers": 3}, "number of layers is 4"),
        ("llama", {"num_key_value_heads": 4}, "KV heads in layer 0 is 2"),
    ],
)
def test_another_architecture_is_refused(model, model_type, settings, difference):
    with pytest.raises(UserError, match=difference):
        regraft.attach(tiny_stock(model_type, **settings), tiny_overlay(model))


def test_a_resized_copy_and_a_text_model_alone_are_accepted():
    whole = tiny_stock("qwen3_vl")
    overlay, text = tiny_overlay(whole, **LOSSY), copy.deepcopy(whole.model.language_model)
    text.resize_token_embeddings(300, mean_resizing=False)
    wanted = regraft.attach(whole, overlay).model(TOKENS).last_hidden_state
    assert_close(regraft.attach(text, overlay)(TOKENS).last_hidden_state, wanted)


def test_copies_casts_and_another_attention_keep_the_overlay(model):
    wanted, plain = model(TOKENS).logits, tiny_stock("llama")
    assert model.state_dict().keys() == plain.state_dict().keys()
    twin = copy.deepcopy(model)
    assert torch.equal(regraft.detach(model)(TOKENS).logits, plain(TOKENS).logits)
    assert (model.config._attn_implementation, vars(model).keys()) == ("sdpa", vars(plain).keys())
    twin.set_attn_implementation("eager")
    assert_close(pickle.loads(pickle.dumps(twin))(TOKENS).logits, wanted)
    for dtype in (torch.float16, torch.bfloat16):
        cache = twin.to(dtype)(TOKENS[:, :-1]).cache
        assert (twin(TOKENS[:, -1:], cache=cache).logits - wanted[:, -1:]).std() < 0.3 * wanted.std()


def test_a_model_that_is_partly_on_disk(tmp_path, model):
    tiny_stock("llama").save_pretrained(tmp_path)
    places = {"model.layers.1": "disk", "model.layers.2": "disk"}
    kept = ("model.embed_tokens", "model.layers.0", "model.layers.3", "model.norm", "model.rotary_emb", "lm_head")
    spread = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places | dict.fromkeys(kept, "cpu"), offload_folder=tmp_path / "offloaded"
    )
    regraft.attach(spread, tiny_overlay(spread, **LOSSY))
    assert spread.generate(TOKENS, **GREEDY).tolist() == model.generate(TOKENS, **GREEDY).tolist()


def test_adapters_run_and_train_whether_they_come_before_or_after():
    def adapted(model):
        torch.manual_seed(0)
        lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
        return peft.get_peft_model(model, lora)

    after, before = adapted(attached()), adapted(tiny_stock("llama"))
    regraft.attach(before, tiny_overlay(tiny_stock("llama"), **LOSSY))
    assert before.generate(TOKENS, **GREEDY).tolist() == after.generate(TOKENS, **GREEDY).tolist()
    before.gradient_checkpointing_enable()
    with torch.enable_grad():
        for model in (before, after):
            model.train()(TOKENS, labels=TOKENS).loss.backward()
    for one, other in zip(before.parameters(), after.parameters(), strict=True):
        if one.requires_grad:
            assert one.grad.abs().max() > 0
            torch.testing.assert_close(one.grad, other.grad, atol=1e-4, rtol=1e-3)
    assert_close(after.eval().merge_and_unload()(TOKENS).logits, before.eval()(TOKENS).logits)


def test_a_handler_sees_each_call_and_blocks_nest():
    model = tiny_stock("gemma4_text")
    plain, calls = model(TOKENS).logits, []

    def watch(call):
        calls.append(call)
        return call.stock(q=call.q)

    with compressed(model, compressors(tiny_overlay(model, **LOSSY))):
        lossy = model(TOKENS).logits
        with compressed(model, {}), intercept(model, [3, 5], watch):
            assert_close(model(TOKENS).logits, plain)
        assert torch.equal(model(TOKENS).logits, lossy)
    assert torch.equal(model(TOKENS).logits, plain)
    assert [(call.layer, call.donor, call.hidden.shape) for call in calls] == [
        (3, None, (2, 40, 64)),
        (5, 3, (2, 40, 64)),
    ]
    assert output_projection(model, 3) is model.model.layers[3].self_attn.o_proj
