"""Each family against stock transformers, and then as a hybrid with every mixer."""

import json
from copy import deepcopy

import pytest
import torch
from transformers import AutoModelForCausalLM

from regraft.errors import UserError
from regraft.execution.weights import load_model
from regraft.kernels.cpu.threads import Launch
from regraft.mixers.span import Span
from regraft.model import backbone
from regraft.model.decoding import complete
from regraft.surgery.blueprint import open_model
from regraft.surgery.convert import convert
from regraft.surgery.placement import per_layer
from tests.families import FAMILIES, save_tiny_family, stock_class

IDS = torch.randint(3, 259, (2, 40), generator=torch.Generator().manual_seed(0))
MIXERS = [None, {"window_size": 5, "sink_tokens": 2}, {"type": "gdn"}, {"type": "kda"}, {"type": "mamba"}]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=5e-4, rtol=1e-4)


@pytest.fixture(scope="module", params=FAMILIES)
def source(request, tmp_path_factory):
    return save_tiny_family(tmp_path_factory.mktemp(request.param), request.param, num_hidden_layers=len(MIXERS))


@pytest.fixture
def hybrid(source):
    return with_every_mixer(source)


@torch.no_grad()
def with_every_mixer(source):
    model = load_model(open_model(source).apply(per_layer(MIXERS)), dtype=torch.float32)
    torch.manual_seed(0)
    for weight in model.parameters():  # opens the gates that start shut
        weight += 0.1 * torch.randn(weight.shape)
    return model


@torch.no_grad()
def test_the_logits_are_those_of_stock_transformers(source, tmp_path):
    stock = stock_class(json.loads((source / "config.json").read_text())["model_type"]).from_pretrained(source)
    expected = stock(IDS, use_cache=False).logits
    convert(source, tmp_path / "out")
    model = load_model(tmp_path / "out", dtype=torch.float32)
    assert_same(model(IDS).logits, expected)
    assert_same(model(IDS[:, :24]).logits, stock(IDS[:, :24], use_cache=False).logits)
    assert_same(model(inputs_embeds=model.get_input_embeddings()(IDS)).logits, expected)


def test_every_parameter_has_a_gradient(hybrid):
    hybrid.train().requires_grad_(True)(IDS, labels=IDS).loss.backward()
    assert not [name for name, weight in hybrid.named_parameters() if not 0 < weight.grad.norm() < torch.inf]


@torch.no_grad()
def test_a_hybrid_is_saved_and_read_back(hybrid, tmp_path):
    hybrid.save_pretrained(tmp_path)
    for model in AutoModelForCausalLM.from_pretrained(tmp_path), load_model(tmp_path, dtype=torch.float32):
        assert torch.equal(model(IDS).logits, hybrid(IDS).logits)


@torch.no_grad()
def test_decoding_is_fused(hybrid):
    cache = hybrid(IDS[:, :7]).cache
    steps = [hybrid(IDS[:, column, None], cache=cache).logits for column in range(7, 40)]
    # LongRoPE rotates the first 24 tokens differently once there are more.
    assert_same(torch.cat(steps, dim=1), torch.cat([hybrid(IDS[:, :24]).logits[:, 7:], hybrid(IDS).logits[:, 24:]], 1))
    attention = hybrid.architecture.mixers[:2]
    by_position = {spec.rotary for spec in attention if spec.rotated} | {spec.query_scaling for spec in attention}
    experts = [block for block in hybrid.blocks if block.mlp.output is None]
    assert sum(not isinstance(call, Launch) for call in cache.step._step.calls) == len(by_position - {None}) + len(
        experts
    )


@torch.no_grad()
def test_the_model_can_be_run_part_by_part(hybrid):
    hidden = hybrid.model.embed(IDS)
    for block, spec in zip(hybrid.blocks, hybrid.architecture.decoder.layers, strict=True):
        assert {name for name, child in block.named_children() if list(child.parameters())} == spec.modules.keys()
        hidden = block.finish(hidden, block.mixer(block.mixer_input(hidden), Span.plain(*IDS.shape)))
    assert_same(hybrid.model.head_input(hidden) @ hybrid.lm_head.weight.T, hybrid(IDS).logits)
    assert not list(hybrid.buffers())

    block.mlp.register_forward_hook(lambda module, inputs, output: 0 * output)
    assert torch.equal(block.finish(hidden, 0 * hidden), hidden)


@torch.no_grad()
def test_bfloat16_decodes_as_it_reads(hybrid):
    narrow = hybrid.bfloat16()
    cache, expected = narrow(IDS[:, :7]).cache, narrow(IDS[:, :20]).logits[:, 7:]
    steps = torch.cat([narrow(IDS[:, column, None], cache=cache).logits for column in range(7, 20)], dim=1)
    assert steps.dtype == torch.bfloat16
    assert (steps - expected).abs().mean() < 0.1 * expected.std()


def test_norms_across_heads_cannot_be_split_among_ranks(tmp_path):
    spec = open_model(save_tiny_family(tmp_path, "olmo2")).architecture.mixers[0]
    assert spec.split(1) == spec
    with pytest.raises(UserError, match="span all heads"):
        spec.split(2)


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    """Its LongRoPE switches at 24 tokens."""
    return with_every_mixer(save_tiny_family(tmp_path_factory.mktemp("phi"), "phi3", num_hidden_layers=len(MIXERS)))


@torch.no_grad()
def test_longrope_goes_by_each_row_and_each_packed_document(phi):
    short, long = phi(IDS[:1, :10]).logits[0], phi(IDS[:1, 10:]).logits[0]
    assert (phi(IDS[:1]).logits[0, :10] - short).abs().max() > 1e-2
    padded = phi(IDS, attention_mask=torch.arange(40) < torch.tensor([[10], [40]])).logits
    assert_same(padded[0, :10], short)
    positions = torch.cat([torch.arange(10), torch.arange(30)])[None]
    assert_same(phi(IDS[:1], position_ids=positions).logits[0], torch.cat([short, long]))


@torch.no_grad()
def test_longrope_does_not_depend_on_how_a_prompt_is_cut(phi, monkeypatch):
    expected = phi(IDS, use_cache=False).logits
    monkeypatch.setattr(backbone, "CPU_TOKENS_AT_ONCE", 1)
    monkeypatch.setattr(backbone, "FEWEST_COLUMNS", 7)
    assert_same(phi(IDS).logits, expected)
    cache = phi(IDS[:, :15]).cache
    swapped = deepcopy(cache)
    swapped.reorder_cache(torch.tensor([1, 0]))
    assert_same(phi(IDS[:, 15:], cache=cache).logits, expected[:, 15:])
    assert_same(phi(IDS.flip(0)[:, 15:], cache=swapped).logits, expected.flip(0)[:, 15:])
    assert cache.inputs == [None, None]


@torch.no_grad()
def test_replies_pass_the_switch_of_longrope_each_in_its_own_time(phi):
    prompts = [IDS[0, :length].tolist() for length in (3, 30, 17, 22)]
    expected = [list(prompt) for prompt in prompts]
    for tokens in expected:
        for _ in range(12):
            tokens.append(int(phi(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    stop = expected[0][4]  # the first row leaves early, and the last takes its place
    replies = [tokens[-12:] for tokens in expected]
    replies = [reply[: reply.index(stop) + 1] if stop in reply else reply for reply in replies]
    assert len(replies[3]) > 4
    assert complete(phi, prompts, 12, stop=[stop]) == replies
