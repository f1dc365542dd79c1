"""A model whose RoPE is scaled runs at the length that the scaling is made for."""

import json

import pytest
from transformers import AutoConfig

import regraft
import regraft.model
from regraft.surgery.blueprint import open_model
from tests.tiny import save_tiny_llama

YARN = {"factor": 4.0, "original_max_position_embeddings": 512}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4, **YARN}


def scaled(folder, **changes):
    path = save_tiny_llama(folder, num_hidden_layers=2) / "config.json"
    config = json.loads(path.read_text())
    del config["rope_parameters"]
    path.write_text(json.dumps(config | changes))
    return folder


def limit(model):
    return regraft.inspect(model).to_json()["max_position_embeddings"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 512),
        ({"rope_scaling": {"type": "yarn", **YARN}}, 2048),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, **YARN}}, 2048),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2}}, 1024),
        ({"rope_scaling": {"type": "yarn", **YARN}, "max_position_embeddings": 640}, 2048),
        ({"rope_scaling": {"type": "yarn", **YARN}, "max_position_embeddings": 4096}, 4096),
        ({"rope_scaling": {"type": "linear", "factor": 4}}, 2048),
        ({"rope_scaling": LLAMA3}, 2048),
        ({"rope_scaling": LLAMA3, "max_position_embeddings": 1024}, 1024),
    ],
)
def test_the_limit_follows_the_scaling_and_the_stored_config_does_not_change(tmp_path, changes, expected):
    hybrid = tmp_path / "hybrid"
    regraft.convert(
        scaled(tmp_path / "source", **changes), hybrid, {"decoder": {"block": {"mixer": {"window_size": 8}}}}
    )
    assert limit(tmp_path / "source") == limit(hybrid) == expected
    config = AutoConfig.from_pretrained(hybrid)
    assert config.max_position_embeddings == expected
    assert config.embeddings["max_position_embeddings"] == changes.get("max_position_embeddings", 512)


def test_a_model_that_scales_only_its_global_layers_keeps_its_stated_length(tiny_llama):
    as_in_gemma = {"decoder": {"layers": {"3": {"mixer": {"rotary": {"type": "linear", "scale_factor": 8}}}}}}
    assert limit(open_model(tiny_llama).apply(as_in_gemma)) == 512


def test_the_limit_outlives_the_last_attention_layer(tmp_path):
    teacher = open_model(scaled(tmp_path / "source", rope_scaling={"type": "yarn", **YARN}))
    supernet = {"type": "stochastic", "mixers": {"attention": {}, "gdn": {"type": "gdn"}}}
    assert limit(teacher.apply({"decoder": {"block": {"mixer": {"type": "gdn"}}}})) == 2048
    assert limit(teacher.apply({"decoder": {"block": {"mixer": supernet}}}).apply({"extract": "gdn"})) == 2048


def test_generate_reads_a_prompt_past_the_original_length(tmp_path):
    source = scaled(tmp_path / "source", rope_scaling={"type": "yarn", **YARN})
    assert list(regraft.generate(source, chat=["word " * 150], max_new_tokens=2))[-1].ends_reply
    with pytest.raises(regraft.UserError, match="2,048"):
        regraft.generate(source, "word " * 500)
