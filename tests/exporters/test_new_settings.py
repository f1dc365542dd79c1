"""Every target carries a family's settings, or refuses them by name."""

import pytest
import torch

from regraft.errors import UserError
from regraft.execution.weights import load_model
from regraft.exporters.export import export
from regraft.exporters.folding import folded_factors
from regraft.exporters.runtimes import TARGETS, require, survey
from regraft.surgery.blocks import Block
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer
from tests.exporters.hybrids import GDN, SINKS, WINDOW, save_hybrid, tolerance
from tests.exporters.test_stock import TOKENS, stock_error
from tests.families import GRANITE, LINEAR, save_tiny_family

TIED = {"tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("family", "mixers", "settings", "model_type"),
    [
        ("granite", [None, None], GRANITE | {"attention_bias": True}, "llama"),
        ("granite", [GDN | {"norm_eps": 1e-2}, None], GRANITE | TIED, "qwen3_5_text"),
        ("granite", [WINDOW, None], GRANITE | TIED | {"dtype": torch.bfloat16}, "smollm3"),
        ("granite", [{"qk_norm": {}}], GRANITE, "qwen3"),
        ("smollm3", [None, None], {"no_rope_layers": [0, 1], "pad_token_id": 2}, "smollm3"),
        ("smollm3", [WINDOW, None, WINDOW], {"no_rope_layers": [1, 0, 0], "pad_token_id": 2}, "smollm3"),
        ("phi3", [GDN, None], {"pad_token_id": 2}, "qwen3_5_text"),
        ("llama", [GDN, None], {"rope_parameters": dict(LINEAR)}, "qwen3_5_text"),
    ],
)
def test_a_stock_class_carries_them(tmp_path, family, mixers, settings, model_type):
    source = save_hybrid(tmp_path / "hybrid", mixers, family, **settings)
    assert export(source, tmp_path / "out", "transformers").model_type == model_type
    assert stock_error(source, tmp_path / "out") < tolerance(model_type)


def test_gguf_carries_granite(tmp_path):
    source = save_hybrid(tmp_path / "hybrid", [GDN, None], "granite", **GRANITE | TIED)
    assert export(source, tmp_path / "out.gguf", "gguf").largest_difference < tolerance("qwen35")


@torch.no_grad()
@pytest.mark.parametrize("choice", ["sinks", "gdn", "kda", "mamba"])
def test_the_plugins_factors_replace_the_multipliers_of_any_mixer(tmp_path, choice):
    mixers = {"sinks": SINKS, "gdn": GDN, "kda": {"type": "kda"}, "mamba": {"type": "mamba", "add_linear_biases": True}}
    layers = [{"type": "stochastic", "mixers": mixers}, None]
    source = open_model(save_hybrid(tmp_path / "net", layers, "granite", **GRANITE | TIED))
    plain = open_model(save_hybrid(tmp_path / "plain", layers, "llama", **TIED))
    require(source.architecture, "vllm")
    granite, llama = (load_model(each, dtype=torch.float32, placement=choice) for each in (source, plain))
    factors = folded_factors(source.architecture)
    for name, weight in llama.named_parameters():
        weight.copy_(granite.get_parameter(name) * factors.get(name, 1))
    torch.testing.assert_close(llama(TOKENS).logits, granite(TOKENS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma3_text", ["norm_position"]),
        ("olmo2", ["norm_position", "mixer.qk_norm.across_heads"]),
        ("phi3", ["mixer.rotary.type: longrope", "mixer.rotary_size"]),
        ("mixtral", ["mlp.type: moe"]),
        ("qwen3_moe", ["mlp.type: moe"]),
        ("ministral3", ["mixer.query_scaling"]),
    ],
)
def test_every_target_refuses_the_rest_by_name(tmp_path, family, settings):
    teacher = open_model(save_tiny_family(tmp_path, family))
    found = survey(teacher.architecture)
    assert found["vllm"] == [], "vLLM's own class serves it"
    found["vllm"] = survey(teacher.apply(per_layer([{"window_size": 4, "sink_tokens": 1}] * 4)).architecture)["vllm"]
    for problems in found.values():
        assert all(f"cannot carry '{setting}'" in "\n".join(problems) for setting in settings)


def test_where_layers_without_rope_can_go(tmp_path):
    teacher = open_model(save_tiny_family(tmp_path, "smollm3"))
    assert [name for name, target in TARGETS.items() if target.holds(teacher.architecture)] == ["transformers", "vllm"]
    with pytest.raises(UserError, match=r"(?s)layers \[1, 3\]: no stock class has attention without RoPE.*vllm serve"):
        require(teacher.apply(per_layer([GDN, None, GDN, None])).architecture, "transformers")


def test_a_field_that_is_added_later_is_refused_until_it_is_listed(tiny_llama):
    later = type("Block", (Block,), {"__annotations__": {"parallel": bool}, "parallel": False, "__module__": __name__})
    known = open_model(tiny_llama).architecture
    for parallel in False, True:
        decoder = known.decoder.model_copy(update={"block": later(**dict(known.decoder.block), parallel=parallel)})
        architecture = known.model_copy(update={"decoder": decoder})
        assert architecture.format_version == 1 + parallel
        assert all(("'parallel'" in str(problems)) == parallel for problems in survey(architecture).values())
