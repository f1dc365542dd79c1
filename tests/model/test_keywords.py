"""What scripts pass to the teacher's `from_pretrained`, or read from its config, works on the hybrid."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import regraft
import regraft.model

IDS = torch.arange(4, 44)[None]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 10000.0}


@pytest.fixture(scope="module")
def hybrid(tiny_llama, tmp_path_factory):
    """Its windows are longer than the input, so it computes what the teacher does."""
    mixer = {"kv_heads": {"1": {"window_size": 64}}}
    regraft.convert(
        tiny_llama, out := tmp_path_factory.mktemp("hybrid") / "out", {"decoder": {"block": {"mixer": mixer}}}
    )
    return out


@pytest.mark.parametrize(
    "keywords",
    [
        {"use_cache": False},
        {"use_cache": True, "low_cpu_mem_usage": True, "device_map": "cpu", "torch_dtype": "auto"},
        {"attn_implementation": "eager", "output_attentions": False, "output_hidden_states": True},
        {"pad_token_id": 0, "eos_token_id": 0, "attention_dropout": 0.0, "pretraining_tp": 1},
        {"max_position_embeddings": 4096},
        {"num_hidden_layers": 2},
        {"rope_scaling": YARN},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    ],
    ids=lambda keywords: ",".join(keywords),
)
def test_a_keyword_does_what_it_does_to_the_teacher_and_is_saved(tiny_llama, hybrid, tmp_path, keywords):
    stock, ours = (AutoModelForCausalLM.from_pretrained(folder, **keywords) for folder in (tiny_llama, hybrid))
    ours.save_pretrained(tmp_path)
    expected = stock(IDS, labels=IDS)
    for model in (ours, AutoModelForCausalLM.from_pretrained(tmp_path)):
        found = model(IDS, labels=IDS)
        assert found.loss.item() == pytest.approx(expected.loss.item(), abs=1e-4)
        assert (found.past_key_values is None) == (expected.past_key_values is None)
        assert len(found.hidden_states or ()) == len(expected.hidden_states or ())
    assert torch.equal(ours.generate(IDS, max_new_tokens=4), stock.generate(IDS, max_new_tokens=4))


@pytest.mark.parametrize("name", ["sdpa", "flash_attention_2", "flex_attention"])
def test_any_attention_implementation_is_accepted(hybrid, name):
    expected = AutoModelForCausalLM.from_pretrained(hybrid)(IDS).logits
    assert torch.equal(AutoModelForCausalLM.from_pretrained(hybrid, attn_implementation=name)(IDS).logits, expected)


def test_the_config_has_the_teacher_s_flat_attributes(tiny_llama, hybrid):
    stock, ours = map(AutoConfig.from_pretrained, (tiny_llama, hybrid))
    sizes = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size"
    )
    others = "max_position_embeddings hidden_act rms_norm_eps use_cache bos_token_id eos_token_id pad_token_id"
    for name in f"{sizes} {others}".split():
        assert getattr(ours, name) == getattr(stock, name), name


def test_a_model_with_no_pad_token_says_so_and_takes_one(tiny_llama, tmp_path):
    regraft.convert(tiny_llama, tmp_path / "out", {"pad_token_id": None})
    assert AutoConfig.from_pretrained(tmp_path / "out").pad_token_id is None
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out", pad_token_id=0).config.pad_token_id == 0


def test_dropout_is_not_ignored_in_silence(hybrid):
    with pytest.warns(UserWarning, match="attention_dropout"):
        AutoConfig.from_pretrained(hybrid, attention_dropout=0.1)


def test_a_resized_vocabulary_trains_and_is_saved(hybrid, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(hybrid)
    model.resize_token_embeddings(300, mean_resizing=False)
    model.enable_input_require_grads()
    model.train()(IDS + 250, labels=IDS + 250).loss.backward()
    assert model.get_input_embeddings().weight.grad[280].any()
    assert model.get_decoder()(IDS).last_hidden_state.shape == (1, 40, 32)
    model.save_pretrained(tmp_path)
    assert regraft.inspect(tmp_path).to_json()["vocab_size"] == 300
