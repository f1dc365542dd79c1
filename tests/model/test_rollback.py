"""Rollback in a whole hybrid. Each mixer's own is in the contract tests."""

from copy import deepcopy

import pytest
import torch
from transformers import AutoModelForCausalLM

from regraft.errors import UserError
from regraft.execution.weights import load_model
from regraft.model import HybridCache
from regraft.model.blocks import Mlp
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer
from tests.families import save_tiny_family

IDS = torch.randint(3, 259, (2, 300), generator=torch.Generator().manual_seed(0))
KEPT = {"window_size": 3, "sink_tokens": 1, "kept_tokens": 3}
MIXERS = [None, {"type": "per_head", "kv_heads": {"1": KEPT}}, {"type": "gdn"}, {"window_size": 6}]
GREEDY = {"max_new_tokens": 40, "eos_token_id": None}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=3e-4, rtol=1e-4)


def with_mixers(source):
    return load_model(open_model(source).apply(per_layer(MIXERS)), dtype=torch.float32)


def drafting(model, tokens, schedule="constant"):
    settings = {"num_assistant_tokens_schedule": schedule, "assistant_confidence_threshold": 0}
    model.generation_config.update(num_assistant_tokens=tokens, **settings)
    return model


def recording(model, ids):
    cache = model(ids).cache
    cache.activate_past_recording()
    return cache


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def hybrid(tiny_llama):
    return with_mixers(tiny_llama)


@pytest.fixture
def phi(tmp_path):
    """Its LongRoPE switches at 24 tokens."""
    return with_mixers(save_tiny_family(tmp_path, "phi3"))


@pytest.mark.parametrize("tokens", [1, 5, 38])
def test_a_hybrid_and_its_teacher_draft_for_each_other(hybrid, tiny_llama, tokens):
    teacher = AutoModelForCausalLM.from_pretrained(tiny_llama)
    for target, draft in ((hybrid, teacher), (teacher, hybrid)):
        assisted = target.generate(IDS[:1, :50], assistant_model=drafting(draft, tokens), **GREEDY)
        assert assisted.equal(target.generate(IDS[:1, :50], **GREEDY))


def test_a_draft_that_is_rolled_back_still_drafts_what_it_should(hybrid):
    """A wrong draft would only be slow, so it is compared with one that reads every round's text afresh."""
    draft, rounds = drafting(deepcopy(hybrid), 6), []
    draft.model.norm.weight += 0.3 * torch.randn(32, generator=torch.Generator().manual_seed(0))
    plain = draft.generate

    def spied(input_ids, **options):
        output = plain(input_ids=input_ids, **options)
        rounds.append((input_ids.shape[1], output))
        return output

    draft.generate = spied
    hybrid.generate(IDS[:1, :20], assistant_model=draft, **GREEDY)
    assert 6 < len(rounds) < 35
    for start, output in rounds:
        assert_same(torch.stack(output.scores, dim=1), draft(output.sequences).logits[:, start - 1 : -1])


def test_drafts_may_outgrow_what_was_announced(hybrid):
    cache = recording(hybrid, IDS[:, :5])
    hybrid(IDS[:, 5:105], cache=cache, logits_to_keep=100)
    cache.crop(-99)
    assert_same(hybrid(IDS[:, 6:9], cache=cache).logits, hybrid(IDS[:, :9]).logits[:, 6:])


@pytest.mark.parametrize("prompt", [10, 23, 24, 25, 70])
def test_speculation_passes_the_switch_of_longrope_where_decoding_does(phi, prompt):
    ids, options = IDS[:1, :prompt], GREEDY | {"return_dict_in_generate": True, "output_logits": True}
    draft, expected = drafting(deepcopy(phi), 7), phi.generate(ids, **options)
    for _ in ("a perfect draft", "a poor one"):
        assert_same(phi.generate(ids, assistant_model=draft, **options).logits, expected.logits)
        draft.model.norm.weight.copy_(torch.randn(32, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("width", [1, 10])
@pytest.mark.parametrize("kept", range(21, 30))
def test_a_rollback_undoes_the_switch_of_longrope(phi, width, kept):
    """The second row has two pads, so it switches two columns later."""
    mask = torch.arange(40) >= torch.tensor([[0], [2]])
    cache = phi(IDS[:, :20], attention_mask=mask[:, :20]).cache
    cache.activate_past_recording()
    for piece in IDS[:, 20:30].split(width, dim=1):
        phi(piece, cache=cache)
    cache.crop(kept - 30)
    ids = torch.cat([IDS[:, :kept], IDS[:, 100:106]], dim=1)
    for stop in range(kept + 1, kept + 7):
        expected = phi(ids[:, :stop], attention_mask=mask[:, :stop], use_cache=False).logits[:, -1:]
        assert_same(phi(ids[:, stop - 1 : stop], cache=cache).logits, expected)


def test_a_rollback_copies_no_full_attention_and_runs_no_mlp(hybrid, monkeypatch):
    cache = recording(hybrid, IDS[:, :200])
    hybrid(IDS[:, 200:208], cache=cache)
    full = [cache.states[0], cache.states[1].groups[0]]
    keys = [state.keys.data_ptr() for state in full]
    monkeypatch.setattr(Mlp, "forward", None)
    cache.crop(-3)
    for each in (cache, cache.history.segments[0].start):
        assert [each.states[0].keys.data_ptr(), each.states[1].groups[0].keys.data_ptr()] == keys


def test_the_fast_step_outlives_rounds_of_speculation(hybrid):
    cache = recording(hybrid, IDS[:, :10])
    hybrid(IDS[:, 10:11], cache=cache)
    step = cache.step
    hybrid(IDS[:, 11:16], cache=cache)
    cache.crop(-2)
    assert_same(hybrid(IDS[:, 14:15], cache=cache).logits, hybrid(IDS[:, :15]).logits[:, 14:])
    assert cache.step is step


def test_what_is_recorded_stays_bounded(hybrid):
    cache = HybridCache()
    cache.activate_past_recording()
    for piece in IDS.split([100, *[1] * 200], dim=1):
        hybrid(piece, cache=cache)
        segments = cache.history.segments
        assert len(segments) <= 3 and 32 <= cache.columns - segments[0].start.columns <= 3 * 32


def test_generation_leaves_its_cache_ready_for_ordinary_decoding(hybrid):
    ids = IDS[:1, :5].repeat(1, 4)
    assert hybrid.generate(ids, return_dict_in_generate=True, **GREEDY).cache.history is None
    first = hybrid.generate(ids, prompt_lookup_num_tokens=3, return_dict_in_generate=True, **GREEDY)
    assert first.cache.history is None
    assert hybrid.generate(first.sequences, cache=first.cache, **GREEDY).equal(
        hybrid.generate(first.sequences, **GREEDY)
    )


def test_a_cache_that_was_filled_in_inference_mode_is_cropped_outside_it(hybrid):
    with torch.inference_mode():
        cache = recording(hybrid, IDS[:, :10])
        hybrid(IDS[:, 10:16], cache=cache)
    cache.crop(-2)
    with torch.inference_mode():
        assert_same(hybrid(IDS[:, 14:17], cache=cache).logits, hybrid(IDS[:, :17]).logits[:, 14:])


def test_a_rollback_that_cannot_be_made_is_refused_and_changes_nothing(hybrid):
    cache = hybrid(IDS[:, :10]).cache
    with pytest.raises(UserError, match="Call activate_past_recording"):
        cache.crop(-1)
    cache.activate_past_recording()
    hybrid(IDS[:, 10:14], cache=cache)
    for tokens, message in {-5: "rolled back to 9", 3: "0 to -14", -15: "0 to -14"}.items():
        with pytest.raises(UserError, match=message):
            cache.crop(tokens)
    cache.reorder_cache(torch.tensor([1, 0]))
    with pytest.raises(UserError, match="rolled back to 13"):
        cache.crop(-1)
    assert_same(hybrid(IDS.flip(0)[:, 14:16], cache=cache).logits, hybrid(IDS.flip(0)[:, :16]).logits[:, 14:])
