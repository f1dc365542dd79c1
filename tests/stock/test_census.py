"""A fixed sample of the census, and what a survey finds in models of full size."""

import pytest
from transformers import CONFIG_MAPPING, LlamaConfig

from experiments.census import examine
from regraft import UserError
from regraft.stock.survey import survey
from tests.tiny_stock import tiny_config, tiny_stock

NAMED = ["qwen3_5", "qwen3_vl", "gpt_oss", "gemma2", "gemma4", "glm4", "llama4", "olmo3"]
REFUSED = {
    "bart": "encoder-decoder",
    "bloom": "attention interface",
    "deepseek_v3": "latent attention",
    "deepseek_v32": "sparse indexer",
    "diffllama": "changes its keys or values",
    "inkling_text": "position bias",
    "mllama": "cross-attention",
}


@pytest.mark.parametrize("model_type", [*NAMED, "falcon_h1", "gpt2", "jamba", "mistral"])
def test_an_overlay_that_keeps_everything_gives_the_stock_logits(model_type):
    result = examine(model_type)
    assert result["outcome"] == "passed", result


@pytest.mark.parametrize(("model_type", "reason"), REFUSED.items())
def test_other_attention_is_refused_by_name(model_type, reason):
    with pytest.raises(UserError, match=f"{model_type} model .*{reason}"):
        survey(tiny_config(model_type))


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [("falcon", {"alibi": True}, "ALiBi|bias"), ("bert", {"is_decoder": False}, "encoder")],
)
def test_a_setting_can_make_a_family_unsupported(model_type, settings, reason):
    with pytest.raises(UserError, match=reason):
        survey(tiny_config(model_type, **settings))


def test_an_attention_formula_of_a_familys_own_is_refused(monkeypatch):
    from transformers.models.llama import modeling_llama

    def halved(*args, **kwargs):
        return modeling_llama.eager_attention_forward(*args, **kwargs)[0] / 2, None

    class Attention(modeling_llama.LlamaAttention):
        def forward(self, *args, **kwargs):
            assert eager_attention_forward  # noqa: F821
            return super().forward(*args, **kwargs)

    monkeypatch.setitem(globals(), "eager_attention_forward", halved)
    monkeypatch.setattr(modeling_llama, "LlamaAttention", Attention)
    with pytest.raises(UserError, match="more than a softmax"):
        survey(tiny_config("llama", rms_norm_eps=0.5))


def test_a_quantised_config_is_surveyed_without_weights_or_its_library():
    config = CONFIG_MAPPING["gpt_oss"](num_hidden_layers=2, quantization_config={"quant_method": "awq", "bits": 4})
    found = survey(config)
    window, full = found.layers
    assert (window.kind, window.window, full.kind, full.sinks) == ("window", 128, "full", True)
    assert (full.heads, full.kv_heads, full.head_size, full.scale) == (64, 8, 64, 0.125)
    assert (full.cache_bytes(1000, 2), window.cache_bytes(1000, 2)) == (1000 * 2048, 128 * 2048)
    assert (found.experts, found.experts_per_token) == (128, 4)
    assert found.expert_parameters == 2 * 128 * 3 * (2880 * 2880 + 2880)
    assert full.output == "model.layers.1.self_attn.o_proj"


def test_a_survey_finds_caps_chunks_states_and_shared_layers():
    assert survey(tiny_config("gemma2")).layers[1].softcap == 1.5
    assert [layer.window for layer in survey(tiny_config("llama4")).layers if layer.kind == "chunked"] == [16, 16]
    shared = survey(tiny_config("gemma4"))
    assert [layer.donor for layer in shared.layers] == [None] * 4 + [2, 3]
    assert (shared.layers[5].cache_bytes(100, 2), shared.auto_class) == (0, "AutoModelForImageTextToText")
    # A convolution over 4 tokens of q, k and v in the model's dtype, and 4 heads of 16 × 16 in float32.
    assert survey(tiny_config("qwen3_5")).layers[0].cache_bytes(100, 2) == 2 * 4 * (32 + 32 + 64) + 4 * 4 * 16 * 16


def test_a_survey_counts_the_parameters_of_the_loaded_model():
    assert survey(tiny_config("qwen3_vl")).parameters == tiny_stock("qwen3_vl").num_parameters()
    assert survey(LlamaConfig(num_hidden_layers=1)).text_parameters == 464_531_456
