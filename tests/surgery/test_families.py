"""Random stock models, saved by transformers, give the same logits here."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from regraft.errors import UserError
from regraft.execution.weights import load_model
from regraft.surgery.blueprint import open_model
from regraft.surgery.convert import convert
from regraft.surgery.families import FAMILIES
from regraft.terminal import say_once
from tests import families
from tests.families import LINEAR, LONG, randomised, save_tiny_family, tiny_family

SIZES = {
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
SCALED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SCALED | {"rope_type": "yarn"}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
MODELS = {
    "llama": ("llama", {}),
    "llama_tied_with_biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama_wide_heads": (
        "llama",
        {"head_dim": 12, "num_key_value_heads": 1, "hidden_act": "gelu", "rms_norm_eps": 0.1},
    ),
    "llama_theta": ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}}),
    "llama3": ("llama", {"rope_parameters": LLAMA3}),
    "linear": ("llama", {"rope_parameters": LINEAR}),
    "yarn": ("llama", {"rope_parameters": YARN}),
    "yarn_tuned": ("llama", {"rope_parameters": YARN | {"beta_fast": 2.0, "beta_slow": 0.5, "truncate": False}}),
    "yarn_mscale": ("qwen2", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral_window": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {}),
    "qwen2_window": ("qwen2", QWEN_WINDOW),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "qwen3_window_with_biases": ("qwen3", {"head_dim": 8, "attention_bias": True, **QWEN_WINDOW}),
}
TOKENS = torch.randint(11, 40, (2, 64), generator=torch.Generator().manual_seed(0))


def stock_model(case):
    model_type, settings = MODELS[case]
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(SIZES | settings)))
    return randomised(transformers.AutoModelForCausalLM.from_config(config))


@torch.no_grad()
def assert_same_logits(stock, folder, **inputs):
    convert(folder, out := folder.with_name("converted"))
    inputs = {"input_ids": TOKENS} | inputs
    logits = load_model(out, dtype=torch.float32)(**inputs).logits
    torch.testing.assert_close(logits, stock(**inputs).logits, atol=1e-4, rtol=0)


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize("case", MODELS)
def test_stock_model(case, tmp_path):
    stock = stock_model(case)
    stock.save_pretrained(tmp_path / "source", max_shard_size="20kB")
    assert_same_logits(stock, tmp_path / "source")


@pytest.mark.parametrize("case", ["llama_theta", "linear", "llama3", "yarn"])
def test_rope_in_its_older_spelling(case, tmp_path):
    stock = stock_model(case)
    stock.save_pretrained(folder := tmp_path / "source")
    scaling = dict(stock.config.rope_parameters)
    theta, scaling["type"] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    edit_config(folder, rope_parameters=None, rope_theta=theta, rope_scaling=None if case == "llama_theta" else scaling)
    assert_same_logits(stock, folder)


@pytest.mark.parametrize(
    "model_type",
    [
        "llama",
        "mistral",
        "qwen2",
        "qwen3",
        *sorted(families.FAMILIES.keys() - {"granitemoehybrid", "gemma3", "mistral3"}),
    ],
)
def test_keys_left_out_have_the_defaults_of_transformers(model_type):
    read = FAMILIES[model_type].architecture
    assert read({}, {}) == read(transformers.AutoConfig.for_model(model_type).to_dict(), {})


SLIDING = {"use_sliding_window": True, "sliding_window": 5}
PLAIN = {"rope_type": "default"}


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("granitemoehybrid", {"position_embedding_type": "nope", "attention_bias": True}),
        ("gemma3_text", {"attention_bias": True, "layer_types": ["full_attention"] + ["sliding_attention"] * 3}),
        ("gemma3", {}),
        ("phi3", {"rope_parameters": PLAIN, "partial_rotary_factor": 0.5, "sliding_window": 7}),
        ("phi3", {"rope_parameters": LONG | {"attention_factor": 1.5}, "sliding_window": 1024}),
        ("olmo2", {"attention_bias": True, "tie_word_embeddings": True}),
        ("smollm3", SLIDING | {"no_rope_layers": [0, 1, 1, 0], "mlp_bias": True}),
        ("qwen3_moe", SLIDING | {"norm_topk_prob": True, "decoder_sparse_step": 2, "mlp_only_layers": []}),
        ("mixtral", {"sliding_window": 5, "num_local_experts": 12, "num_experts_per_tok": 3}),
        ("mistral3", {}),
    ],
)
def test_other_settings_and_layouts(model_type, settings, original_names, tmp_path):
    stock = tiny_family(model_type, **settings)
    stock.save_pretrained(tmp_path / "source", save_original_format=original_names)
    assert_same_logits(stock, tmp_path / "source")


def test_ministral3_inside_mistral3_says_what_is_left_out(tmp_path, capsys):
    say_once.cache_clear()
    config = families.family_config("mistral3").to_dict() | {"tie_word_embeddings": True}
    config["text_config"] = families.family_config("ministral3").to_dict()
    stock = randomised(transformers.Mistral3ForConditionalGeneration(transformers.Mistral3Config(**config)))
    stock.save_pretrained(tmp_path / "source")
    assert_same_logits(stock, tmp_path / "source")
    assert "vision tower and projector are left out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 30.0}),
        ("gemma3_text", {"rope_theta": 200.0, "layer_types": None, "sliding_window_pattern": 3}),
        ("phi3", {"rope_theta": 200.0, "rope_scaling": LONG | {"rope_type": "su"}, "partial_rotary_factor": 0.75}),
        ("qwen3_moe", {"rope_theta": 200.0, "num_local_experts": None, "num_experts": 6}),
        ("mistral3", {"tie_word_embeddings": None}),
    ],
)
def test_configs_as_their_publishers_wrote_them(model_type, changes, tmp_path):
    file = save_tiny_family(tmp_path / "source", model_type) / "config.json"
    config = json.loads(file.read_text()) | {"rope_parameters": None} | changes
    file.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    assert_same_logits(families.stock_class(model_type).from_pretrained(file.parent), file.parent)


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("granitemoehybrid", {"layer_types": ["attention", "mamba"] * 2}, "layer_types: .* Mamba-2 layers"),
        ("granitemoehybrid", {"num_local_experts": 4}, "num_local_experts: .* routed experts"),
        ("granitemoehybrid", {"shared_intermediate_size": 8}, r"input_linear.weight has shape \[80, 32\]"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "soft-capped logits"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "text_config.model_type: .* mistral4"),
        ("phi3", {"rope_parameters": LONG | {"long_factor": [1.0]}}, "long_factor: .* each of 3 rotated pairs"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers: should have one entry"),
        ("mixtral", {"num_local_experts": 5}, r"lacks gate_proj \(w1\) of expert 4 in layer 0"),
        ("mixtral", {"num_experts_per_tok": 5}, "at most the number of experts"),
        ("qwen3_moe", {"moe_intermediate_size": 8}, r"experts.0.gate_proj.weight has shape \[12, 32\]"),
    ],
)
def test_what_a_family_cannot_hold_is_refused_by_name(model_type, changes, message, tmp_path):
    edit_config(save_tiny_family(tmp_path, model_type), **changes)
    with pytest.raises(UserError, match=message):
        open_model(tmp_path)


def test_a_pattern_that_would_lose_a_layers_own_rope_says_so(tmp_path, capsys):
    say_once.cache_clear()
    source = open_model(save_tiny_family(tmp_path, "smollm3"))
    windowed = source.apply({"decoder": {"block": {"mixer": {"window_size": 4}}}})
    assert [mixer.rotated for mixer in windowed.architecture.mixers] == [8, 0, 8, 0]
    assert "layer 0" not in capsys.readouterr().err
    source.apply({"decoder": {"pattern": ["new"], "blocks": {"new": {}}}})
    assert "starts from the config of layer 0" in capsys.readouterr().err


@pytest.mark.parametrize("model_type", families.FAMILIES)
def test_only_a_model_with_new_fields_is_of_version_2(model_type, tmp_path):
    config = open_model(save_tiny_family(tmp_path, model_type)).architecture.to_config()
    assert config["format_version"] == (1 if model_type == "mistral3" else 2)


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("text", ["mistral", "qwen3"])
def test_llava_sees_images(text, original_names, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config={"model_type": text, "head_dim": 8, "tie_word_embeddings": text == "qwen3", **SIZES},
        vision_config={"model_type": "pixtral", "patch_size": 4, "image_size": 16, **vision},
        image_token_index=10,
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
        multimodal_projector_bias=text == "mistral",
    )
    stock = randomised(transformers.LlavaForConditionalGeneration(config))
    stock.save_pretrained(tmp_path / "source", save_original_format=original_names)
    tokens = TOKENS[:1].clone()
    tokens[0, 3:9] = tokens[0, 20:22] = 10
    images = {"pixel_values": torch.randn(2, 3, 8, 12), "image_sizes": torch.tensor([[8, 12], [4, 8]])}
    assert_same_logits(stock, tmp_path / "source", input_ids=tokens, **images)


@pytest.fixture
def llama(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "llama")


@pytest.fixture
def golden(shared, tmp_path):
    def copy(case):
        return shutil.copytree(shared / "golden" / case, tmp_path / case, copy_function=shutil.copyfile)

    return copy


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma2"}, "model_type 'gemma2'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling: regraft cannot represent 'dynamic'"),
        ({"rope_parameters": {"mrope_section": [1, 1, 2]}}, "rope_parameters.mrope_section: regraft cannot"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "part of a head"),
        ({"partial_rotary_factor": 0.5}, "part of a head"),
        ({"quantization_config": {"bits": 4}}, "quantised weights"),
        ({"hidden_act": "xielu"}, "hidden_act: unknown value 'xielu'"),
        ({"num_key_value_heads": 3}, "num_key_value_heads: does not divide"),
        ({"num_hidden_layers": 5}, "lacks tensor model.layers.4.input_layernorm.weight and 8 more"),
        ({"tie_word_embeddings": False}, "lacks tensor lm_head.weight"),
        ({"intermediate_size": 50}, r"layers.0.mlp.gate_proj.weight has shape \[48, 32\], but .* \[50, 32\]"),
    ],
)
def test_what_cannot_be_represented_is_refused_by_name(llama, changes, message):
    edit_config(llama, **changes)
    with pytest.raises(UserError, match=message):
        open_model(llama)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("llava_source", {"vision_feature_layer": -2}, "vision_feature_layer"),
        ("llava_source", {"vision_feature_select_strategy": "default"}, "vision_feature_select_strategy"),
        ("llava_source", {"vision_config": {"model_type": "siglip_vision_model"}}, "siglip_vision_model tower"),
        ("apriel_h1", {"hybrid_block_layout": ["t", "m2d", "m2", "t"]}, "cannot represent 'm2d'"),
        ("gdn", {"decoder": {"num_blocks": 2, "block": {"mixer": {"type": "rwkv"}}}}, "unknown mixer 'rwkv'"),
    ],
)
def test_other_families_refuse_by_name_too(golden, case, changes, message):
    edit_config(folder := golden(case), **changes)
    with pytest.raises(UserError, match=message):
        open_model(folder)


def test_integer_weights_are_refused(llama):
    edit_tensors(llama, lambda tensors: tensors | {"model.norm.weight": torch.ones(32, dtype=torch.int8)})
    with pytest.raises(UserError, match=r"model\.norm\.weight is I8"):
        open_model(llama)


def test_a_tied_head_that_is_stored_is_kept_once(llama, tmp_path):
    edit_tensors(llama, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    assert "lm_head.weight" not in convert(llama, tmp_path / "same").names


def test_where_apriel2_is_unclear_its_tensors_decide(golden):
    folder = golden("mamba_repeat_before_conv")
    expected = open_model(folder).architecture
    decoder = json.loads((folder / "config.json").read_text())["decoder"]
    del decoder["block"]["mlp"]["gated"]
    decoder["block"]["mixer"] |= {"state_size": 16, "add_linear_biases": True}
    edit_config(folder, decoder=decoder)
    assert open_model(folder).architecture == expected


def test_a_format_can_be_forced(llama, tiny_llama):
    edit_config(llama, model_type="alpaca")
    assert open_model(llama, "llama").architecture == open_model(tiny_llama).architecture


def test_a_newer_format_asks_for_an_upgrade(tiny_llama, tmp_path):
    convert(tiny_llama, tmp_path / "out")
    edit_config(tmp_path / "out", format_version=4)
    with pytest.raises(UserError, match="Upgrade regraft"):
        open_model(tmp_path / "out")
