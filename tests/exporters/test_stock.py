import json
import re
import shlex
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from regraft.errors import UserError
from regraft.execution.weights import load_model
from regraft.exporters.export import export
from regraft.plan.weight import scaled
from regraft.surgery.architecture import EMBEDDING
from regraft.surgery.blueprint import open_model
from tests.exporters.hybrids import GDN, MAMBA2, WINDOW, our_logits, save_hybrid, tolerance
from tests.families import LINEAR

TOKENS = torch.randint(259, (2, 70), generator=torch.Generator().manual_seed(1))
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 128.0, "beta_fast": 4.0}
SCALED = {"rope_theta": 500.0, "original_max_position_embeddings": 16}
GROUPED = GDN | {"key_heads": 2, "key_head_dim": 6, "convolution_layer": {"kernel_size": 3}}


def stock_error(source, out, placement=None):
    model, report = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32, output_loading_info=True)
    assert type(model).__module__.startswith("transformers.")
    assert not any(report.values())
    with torch.no_grad():
        return (model(TOKENS, use_cache=False).logits - our_logits(source, TOKENS, placement)).abs().max()


@pytest.mark.parametrize(
    ("family", "mixers", "settings", "model_type"),
    [
        ("llama", [GDN, GDN, None, GDN], {"tie_word_embeddings": True}, "qwen3_5_text"),
        ("llama", [None, GROUPED], {"rope_parameters": LLAMA3 | SCALED, "attention_bias": True}, "qwen3_5_text"),
        ("llama", [GDN, GDN], {}, "qwen3_5_text"),
        ("mistral", [None, GDN, None], {"dtype": torch.bfloat16}, "qwen3_5_text"),
        ("qwen2", [GDN, None], {"rope_parameters": YARN | SCALED}, "qwen3_5_text"),
        ("qwen3", [GDN, None], {"dtype": torch.float16}, "qwen3_5_text"),
        ("qwen3", [GDN | {"norm_eps": 1e-2}, None], {"tie_word_embeddings": True}, "qwen3_5_text"),
        ("qwen2", [GDN | {"norm_eps": 1e-2}, None], {"dtype": torch.bfloat16}, "qwen3_5_text"),
        ("llama", [MAMBA2, None, MAMBA2], {"tie_word_embeddings": True}, "granitemoehybrid"),
        (
            "qwen2",
            [None, MAMBA2 | {"groups": 2, "state_size": 6}],
            {"rope_parameters": LLAMA3 | SCALED},
            "granitemoehybrid",
        ),
        (
            "llama",
            [MAMBA2 | {"norm_eps": 1e-2, "heads": 5, "init": "random"}, None],
            {"dtype": torch.bfloat16},
            "granitemoehybrid",
        ),
        ("granite", [MAMBA2, None], {"residual_multiplier": 0.3, "attention_multiplier": 0.1}, "granitemoehybrid"),
        ("llama", [MAMBA2, {"rotary": {"type": "none"}}], {}, "granitemoehybrid"),
        ("llama", [MAMBA2, MAMBA2], {}, "granitemoehybrid"),
        ("llama", [WINDOW, None, WINDOW], {"rope_parameters": LLAMA3 | SCALED}, "smollm3"),
        ("mistral", [None, None], {"sliding_window": 7}, "smollm3"),
        ("qwen2", [None, WINDOW], {}, "smollm3"),
        ("qwen3", [WINDOW, None], {"rope_parameters": YARN | SCALED}, "mellum"),
        ("qwen2", [None], {"rope_parameters": YARN | SCALED}, "llama"),
        ("qwen3", [{"qk_norm": {"epsilon": 0.1}}], {}, "qwen3"),
    ],
)
def test_a_stock_class_gives_the_hybrids_logits(tmp_path, family, mixers, settings, model_type):
    source = save_hybrid(tmp_path / "hybrid", mixers, family, **settings)
    result = export(source, tmp_path / "out", "transformers")
    assert result.model_type == model_type
    assert result.largest_difference < tolerance(model_type) and result.kl < 1e-7
    assert stock_error(source, tmp_path / "out") < tolerance(model_type)
    assert not list((tmp_path / "out").glob("*.py"))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_hybrid(tmp_path_factory.mktemp("gdn") / "hybrid", [GDN, None])


def test_the_command_prints_the_error_and_how_to_serve(cli, hybrid, tmp_path):
    out = tmp_path / "it's $out"
    status, printed, _ = cli("export", hybrid, out, "--format", "transformers")
    assert status == 0
    assert "Largest difference in a float32 logit" in printed
    assert shlex.split(printed.splitlines()[-2]) == ["transformers", "serve", str(out)]

    assert cli("export", hybrid, out, "--format", "transformers")[0] == 2
    _, printed, _ = cli("export", hybrid, out, "--format", "Transformers", "--dtype=bfloat16", "--overwrite", "--json")
    assert 1e-4 < json.loads(printed)["largest_difference"] < 1
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"


def test_chats_and_stop_tokens_carry_over(tiny_llama, tmp_path):
    export(open_model(tiny_llama).apply({"decoder": {"block": {"mixer": WINDOW}}}), tmp_path / "out", "transformers")
    chat = [{"role": role, "content": "2 + 2?"} for role in ("user", "assistant", "user")]
    before, after = (AutoTokenizer.from_pretrained(f).apply_chat_template(chat) for f in (tiny_llama, tmp_path / "out"))
    assert before == after
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config.eos_token_id == [2, 0]


def test_a_supernet_exports_the_placement_that_is_asked_for(tmp_path):
    choices = {"type": "stochastic", "mixers": {"full": {}, "gdn": GDN, "kda": {"type": "kda"}}}
    source = save_hybrid(tmp_path / "net", [choices] * 2, surgery={"placements": {"fast": ["gdn", "full"]}})
    assert export(source, tmp_path / "main", "transformers").model_type == "llama"
    export(source, tmp_path / "fast", "transformers", placement="fast")
    assert stock_error(source, tmp_path / "fast", "fast") < tolerance("qwen3_5_text")
    with pytest.raises(UserError, match=r"layers \[0, 1\]: no stock class has kda"):
        export(source, tmp_path / "kda", "transformers", placement="kda")


@pytest.mark.parametrize("format", ["transformers", "gguf"])
@pytest.mark.parametrize(("factor", "message"), [(1e8, "too large for float16"), (1e-9, "logits differ")])
def test_an_export_that_float16_would_ruin_never_appears(tmp_path, format, factor, message):
    model = open_model(save_hybrid(tmp_path / "model", [None], rms_norm_eps=1e-30))
    extreme = replace(model, plan={**model.plan, EMBEDDING: scaled(model.plan[EMBEDDING], factor)})
    with pytest.raises(UserError, match=message):
        export(extreme, tmp_path / "out", format, dtype="float16")
    assert not list(tmp_path.glob("*out*"))


def small_norms(name, weight):
    """As in SmolLM2's and Llama 2's first layers."""
    if name.endswith("layernorm.weight"):
        return weight / 64
    return weight * 64 if re.search("(in_proj_\\w+|[qkv]_proj|gate_proj|up_proj).weight", name) else weight


def huge_biases(name, weight):
    """As in Qwen2's keys."""
    return weight.index_fill(0, torch.tensor([3, 7]), 40) if name.endswith("k_proj.bias") else weight


@pytest.mark.parametrize(
    ("family", "settings", "change"),
    [
        ("llama", {"dtype": torch.float16}, None),
        ("llama", {"rms_norm_eps": 1e-5}, small_norms),
        ("qwen2", {}, huge_biases),
        ("qwen3", {}, small_norms),
        ("granite", {"embedding_multiplier": 12.0, "logits_scaling": 8.0, "tie_word_embeddings": True}, None),
    ],
)
@torch.no_grad()
def test_a_gdn_export_loses_no_more_than_its_source_in_16_bits(tmp_path, family, settings, change):
    source = save_hybrid(tmp_path / "hybrid", [GDN, None, None], family, **settings)
    if change:
        weights = load_file(source / "model.safetensors")
        save_file({name: change(name, weight) for name, weight in weights.items()}, source / "model.safetensors")
    export(source, tmp_path / "out", "transformers")
    exact = our_logits(source, TOKENS)
    allowed = 2 * (load_model(source, dtype=torch.bfloat16)(TOKENS).logits - exact).std()
    for dtype in (torch.float16, torch.bfloat16):
        stock = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=dtype)
        assert (stock(TOKENS, use_cache=False).logits - exact).std() < allowed


@pytest.mark.parametrize("format", ["transformers", "gguf"])
def test_a_gdn_export_can_be_stored_in_float16(hybrid, tmp_path, format):
    assert export(hybrid, tmp_path / "out", format, dtype="float16").kl < 1e-4


@pytest.mark.parametrize(
    ("rope", "stated"), [(YARN | {"original_max_position_embeddings": 64}, 8192), (LINEAR, 64)], ids=["yarn", "linear"]
)
def test_an_extended_length_carries_over(tmp_path, rope, stated):
    source = save_hybrid(tmp_path / "long", [None], rope_parameters=dict(rope), max_position_embeddings=64)
    export(source, tmp_path / "out", "transformers")
    assert json.loads((tmp_path / "out/config.json").read_text())["max_position_embeddings"] == stated
    assert open_model(tmp_path / "out").architecture.context_limit == open_model(source).architecture.context_limit > 64
