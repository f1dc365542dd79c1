"""What every mixer owes its users. Registering a mixer brings it here, through its spec's examples."""

from copy import deepcopy
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from examples.mixers.moving_average import AverageSpec
from regraft.execution.weights import load_model
from regraft.mixers.attention.cache_spec import CACHE_TENSORS
from regraft.mixers.attention.spec import SCORER
from regraft.mixers.registry import BUILT_IN
from regraft.mixers.span import Span
from regraft.model import HybridCache
from regraft.model.decoding import complete
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer

EXAMPLES = {name: example for spec in BUILT_IN.values() for name, example in spec.examples.items()}
EXAMPLES["outside"] = AverageSpec(width=32).model_dump()


@pytest.fixture(scope="module", params=EXAMPLES)
def model(request, tiny_llama):
    """Two layers of the mixer, with every weight disturbed so that none is at a value that hides a fault."""
    blueprint = open_model(tiny_llama).apply({"decoder": {"num_blocks": 2}})
    model = load_model(blueprint.apply(per_layer([EXAMPLES[request.param]] * 2)), dtype=torch.float32)
    model.to("cpu")
    torch.manual_seed(0)
    for name, weight in model.requires_grad_(False).named_parameters():
        weight.copy_(torch.randn_like(weight) if "sink_logits" in name else weight + 0.1 * torch.randn_like(weight))
    # A compressed cache rounds, so in float32 a difference in the last bit could grow to a whole level.
    return model.double() if "cache" in EXAMPLES[request.param] else model


@pytest.fixture(autouse=True)
def without_gradients():
    """As in generation, so that single tokens take the fast path."""
    with torch.no_grad():
        yield


def tokens(*shape, seed=0):
    return torch.randint(3, 259, shape, generator=torch.Generator().manual_seed(seed))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def test_a_token_moves_the_next_one_and_none_before_it(model):
    ids = tokens(1, 12)
    edited = ids.clone()
    edited[0, 7] = 0
    before, after = model(ids).logits, model(edited).logits
    assert_same(after[:, :7], before[:, :7])
    assert (after[:, 8] - before[:, 8]).abs().max() > 1e-2


@pytest.mark.parametrize("pieces", [[5, 4, 3], [1, 11], [1] * 12, [11, 1]])
def test_any_split_through_the_cache_is_one_pass(model, pieces):
    ids, cache = tokens(2, 12), HybridCache()
    logits = [model(piece, cache=cache).logits for piece in ids.split(pieces, dim=1)]
    assert_same(torch.cat(logits, dim=1), model(ids, use_cache=False).logits)


@pytest.mark.parametrize("batch", [1, 2])
def test_left_pads_change_nothing(model, batch):
    ids = tokens(batch, 8)
    mask = (torch.arange(8) >= 3).expand(batch, -1)
    assert_same(model(ids, attention_mask=mask).logits[:, 3:], model(ids[:, 3:]).logits)


@pytest.mark.parametrize("pad", [0, 77])
def test_pads_between_tokens_leave_no_trace_in_the_state(model, pad):
    ids, mask = tokens(1, 6), torch.tensor([[1, 1, 0, 0, 1, 1]]).bool()
    padded, plain = model(ids.masked_fill(~mask, pad), attention_mask=mask), model(ids[mask][None])
    assert_same(padded.logits[mask], plain.logits[0])
    for state, expected in zip(padded.cache.states, plain.cache.states, strict=True):
        assert_same(state.tensors(), expected.tensors())


@settings(max_examples=12)
@given(mask=st.lists(st.lists(st.booleans(), min_size=20, max_size=20), min_size=1, max_size=3), data=st.data())
def test_any_padding_with_any_split(model, mask, data):
    mask, cache = torch.tensor(mask), HybridCache()
    ids = tokens(*mask.shape)
    cuts = [0, *sorted(data.draw(st.sets(st.integers(1, 19), max_size=5))), 20]
    pieces = [model(ids[:, a:b], attention_mask=mask[:, :b], cache=cache).logits for a, b in pairwise(cuts)]
    for row, real, logits in zip(ids, mask, torch.cat(pieces, dim=1), strict=True):
        assert logits.isfinite().all()
        if real.any():
            assert_same(logits[real], model(row[real][None]).logits[0])


@pytest.mark.parametrize("lengths", [(3, 5), (1, 14, 2, 9)])
def test_packed_documents_do_not_see_each_other(model, lengths):
    ids = tokens(1, sum(lengths))
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    packed = model(ids, attention_mask=torch.ones_like(ids), position_ids=positions).logits
    assert_same(packed, torch.cat([model(document).logits for document in ids.split(lengths, dim=1)], dim=1))


def test_generation_from_left_padded_prompts_is_uncached_generation(model):
    ids = tokens(2, 7)
    mask = torch.arange(7) >= torch.tensor([[4], [0]])
    greedy = {"max_new_tokens": 8, "eos_token_id": None}
    prompts = [row[real].tolist() for row, real in zip(ids, mask, strict=True)]
    alone = [model.generate(torch.tensor([prompt]), use_cache=False, **greedy)[0, -8:].tolist() for prompt in prompts]
    assert model.generate(ids, attention_mask=mask, **greedy)[:, 7:].tolist() == alone
    assert complete(model, prompts, 8, stop=()) == alone


def test_beam_search_reorders_the_cache(model):
    beams = {"max_new_tokens": 5, "num_beams": 3}
    assert model.generate(tokens(2, 6), **beams).equal(model.generate(tokens(2, 6), use_cache=False, **beams))


@settings(max_examples=12)
@given(data=st.data())
def test_a_rollback_leaves_no_trace(model, data):
    """Rounds of a few passes, with pads anywhere, each followed by a crop of some of what it fed."""
    cache, ids, mask = HybridCache(), tokens(2, 0), torch.ones(2, 0, dtype=torch.bool)
    cache.activate_past_recording()
    for turn in range(3):
        widths = data.draw(st.lists(st.sampled_from([1, 1, 2, 7, 40]), min_size=1, max_size=4))
        for width in widths:
            new = tokens(2, width, seed=100 * turn + ids.shape[1])
            real = new % 3 > 0 if data.draw(st.booleans()) else new > 0
            ids, mask = torch.cat([ids, new], dim=1), torch.cat([mask, real], dim=1)
            logits = model(new, attention_mask=mask, cache=cache).logits
            assert_same(logits[real], model(ids, attention_mask=mask, use_cache=False).logits[:, -width:][real])
        kept = ids.shape[1] - data.draw(st.integers(0, min(sum(widths), 32)))
        cache.crop(kept - ids.shape[1])
        ids, mask = ids[:, :kept], mask[:, :kept]
        assert cache.get_seq_length() == kept


def test_speculative_decoding_is_greedy_decoding(model):
    ids, greedy = tokens(1, 6).repeat(1, 7), {"max_new_tokens": 24, "eos_token_id": None}
    draft = deepcopy(model)
    draft.model.norm.weight += 0.3 * torch.randn(32, generator=torch.Generator().manual_seed(0))  # often right
    draft.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    greedy |= {"return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(ids, **greedy)
    for speculation in ({"assistant_model": draft}, {"prompt_lookup_num_tokens": 4}):
        actual = model.generate(ids, **greedy, **speculation)
        assert actual.sequences.equal(expected.sequences)
        assert_same(actual.logits, expected.logits)


def test_chunked_prefill_is_one_prefill(model):
    inputs = {"attention_mask": torch.arange(11) >= torch.tensor([[6], [0]]), "max_new_tokens": 4}
    assert model.generate(tokens(2, 11), prefill_chunk_size=5, **inputs).equal(model.generate(tokens(2, 11), **inputs))


def test_the_cache_holds_the_declared_bytes(model):
    cache, declared = model(tokens(3, 200)).cache, 3 * model.architecture.cache_bytes(200, model.dtype.itemsize)
    assert cache.nbytes == declared
    model(tokens(3, 100), cache=cache)
    assert (cache.nbytes == declared) == model.blocks[0].mixer.spec.bounded


@torch.enable_grad()
def test_every_weight_in_use_gets_a_gradient(model):
    mixer = deepcopy(model.blocks[0].mixer).requires_grad_(True)
    mixer = getattr(mixer, "chosen", mixer)
    mixer(torch.randn(2, 9, 32, dtype=model.dtype), Span.plain(2, 9)).square().sum().backward()
    for name, weight in mixer.named_parameters():
        if name in (SCORER, *CACHE_TENSORS):  # these are fitted
            assert weight.grad is None
        else:
            assert weight.grad.isfinite().all() and weight.grad.any(), name
    assert all(rate > 0 for rate in mixer.step_sizes().values())


def test_bf16_stays_close_and_keeps_recurrent_state_in_fp32(model, tmp_path):
    model.save_pretrained(tmp_path)
    ids = tokens(2, 16)
    assert AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits.equal(model(ids).logits)
    narrow = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    first = narrow(ids[:, :-1])
    logits = torch.cat([first.logits, narrow(ids[:, -1:], cache=first.cache).logits], dim=1)
    assert (logits - model(ids).logits).abs().mean() < 0.05 * logits.std()
    assert all(state.memory.dtype == torch.float32 for state in first.cache.states if hasattr(state, "memory"))


def test_a_pass_after_a_cache_has_a_backward_pass(model):
    cache = model(tokens(1, 9)).cache
    with torch.enable_grad():
        embeddings = model.get_input_embeddings()(tokens(1, 3)).requires_grad_()
        model(inputs_embeds=embeddings, cache=cache).logits[:, -1].sum().backward()
    assert embeddings.grad.isfinite().all() and embeddings.grad[:, -2].any()
