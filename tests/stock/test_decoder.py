"""A stock model behind the interface that the search and the evaluation use."""

import pytest
import torch

import regraft
from regraft.execution.head import Logits
from regraft.execution.opening import in_own_class, open_any
from regraft.execution.weights import Loader
from regraft.stock import decoder
from tests.tiny_stock import VOCABULARY, save_tiny_stock, tiny_overlay, tiny_stock

# A capped head, a scaled one, one with a bias, a recurrence, sink logits, shared keys and values, a vision tower,
# and classes that take one token at a time, need to be told positions, and have a cache class of their own.
KINDS = {
    "gemma2": {"final_logit_softcapping": 2.0},
    "cohere": {"logit_scale": 0.5},
    "phi": {},
    "qwen3_5_text": {},
    "gpt_oss": {},
    "gemma4_text": {},
    "qwen3_vl": {},
    "jamba": {},
    "bamba": {},
    "minimax": {},
}
LLAMA3_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
IDS = torch.randint(3, 259, (2, 70), generator=torch.Generator().manual_seed(0))


def opened(folder, overlay=None):
    blueprint = open_any(folder, overlay)
    return Loader(blueprint, torch.float32).decoder(blueprint)


def logits_of(model, hidden):
    return Logits.of(model, hidden.flatten(0, 1), VOCABULARY)[:].unflatten(0, hidden.shape[:2])


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_it_gives_the_stock_logits_in_pieces_padded_packed_and_forked(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "CPU_TOKENS_AT_ONCE", 32)
    model, stock = opened(save_tiny_stock(tmp_path, kind, **KINDS[kind])), tiny_stock(kind, **KINDS[kind])
    stock.set_attn_implementation("eager")
    close = {"atol": 2e-3, "rtol": 1e-3}
    expected, short = stock(input_ids=IDS).logits, stock(input_ids=IDS[1:, 20:]).logits[0]
    torch.testing.assert_close(logits_of(model, model.head_inputs(IDS)), expected, **close)

    positions = torch.stack([torch.arange(70), torch.cat([torch.arange(20), torch.arange(50)])])
    packed = logits_of(model, model.head_inputs(IDS, position_ids=positions))
    torch.testing.assert_close(packed[1, 20:], short, **close)

    cache, mask = model.new_cache(), torch.stack([torch.ones(60), torch.arange(60) >= 20]).bool()
    model.last_logits(IDS[:, :60], mask, cache=cache)
    earlier = cache.fork()
    model.last_logits(IDS[:, :5], cache=cache)
    cache.restore(earlier)
    assert cache.drop([0]) == [1]
    torch.testing.assert_close(model.last_logits(IDS[1:, 60:], cache=cache, count=10)[0], short[-10:], **close)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 400},
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 256} | LLAMA3_BANDS,
        {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 512} | LLAMA3_BANDS,
    ],
)
def test_scaled_rope_extends_the_limit_as_in_our_class(rope, tmp_path):
    ours = open_any(save_tiny_stock(tmp_path, "llama", rope_parameters=rope | {"rope_theta": 1e4}))
    assert in_own_class(ours.location).architecture.context_limit == ours.architecture.context_limit


@torch.no_grad()
def test_a_teacher_and_its_hybrid_share_one_model_and_take_turns(tmp_path):
    folder, stock = save_tiny_stock(tmp_path / "teacher", "olmo3"), tiny_stock("olmo3")
    overlay = tiny_overlay(stock, kept=(2, 2, 2))
    overlay.write(tmp_path / "overlay")
    loader = Loader(open_any(folder), torch.float32)
    teacher, hybrid = loader.decoder(loader.base), loader.decoder(open_any(folder, tmp_path / "overlay"))
    assert teacher.model is hybrid.model
    plain, thinned = stock(IDS).logits, regraft.attach(stock, overlay)(IDS).logits
    assert (plain - thinned).abs().max() > 0.1
    for model, expected in [(teacher, plain), (hybrid, thinned)] * 2:
        torch.testing.assert_close(logits_of(model, model.head_inputs(IDS)), expected, atol=1e-3, rtol=0)


@torch.no_grad()
def test_a_rounded_cache_gives_what_it_does_in_our_class(tiny_llama):
    ours = open_any(tiny_llama)
    loader = Loader(ours, torch.float32)
    found = []
    for model in loader.decoder(ours), loader.decoder(in_own_class(ours.location)):
        with model.rounding_cache(lambda k, v: (k.sign(), v.sign())):
            found.append(model.last_logits(IDS, cache=model.new_cache()))
    torch.testing.assert_close(*found, atol=1e-3, rtol=0)
    assert (found[1] - model.last_logits(IDS, cache=model.new_cache())).abs().max() > 0.05
