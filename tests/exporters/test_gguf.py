import json
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Storage
from jinja2 import Template
from transformers import AutoModelForCausalLM

from regraft.checkpoint.chat_templates import with_defaults
from regraft.errors import UserError
from regraft.exporters.export import export
from regraft.exporters.gguf_vocabulary import read_vocabulary
from regraft.surgery.blueprint import open_model
from tests.exporters.hybrids import GDN, LLAMA3, LOGITS, MAMBA2, WINDOW, our_logits, save_hybrid, tolerance
from tests.tiny import CHAT_TEMPLATE

GROUPED = GDN | {"key_heads": 2}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_hybrid(tmp_path_factory.mktemp("gguf") / "hybrid", [GROUPED, None] * 2, dtype=torch.bfloat16)


def test_another_reader_gets_the_hybrids_logits_from_the_file(hybrid, tmp_path):
    result = export(hybrid, tmp_path / "out", "gguf")
    assert result.path == str(tmp_path / "out" / "model.gguf")
    assert result.largest_difference < tolerance("qwen35")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out", gguf_file="model.gguf", dtype=torch.float32)
    tokens = torch.arange(200, 0, -3)[None]
    with torch.no_grad():
        torch.testing.assert_close(model(tokens).logits, our_logits(hybrid, tokens), atol=tolerance("qwen35"), rtol=0)


def contents(path):
    reader = gguf.GGUFReader(path)
    return {name: field.contents() for name, field in reader.fields.items()}, {t.name: t.data for t in reader.tensors}


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_windows_in_any_order_go_with_their_sink_logits_biases_and_rope_scaling(tmp_path, family):
    source = save_hybrid(tmp_path / "hybrid", [LOGITS, None, WINDOW, LOGITS], family, rope_parameters=LLAMA3)
    for format in ("transformers", "gguf"):
        result = export(source, tmp_path / format, format)
        assert result.model_type == "granite_swa" and result.largest_difference < 1e-4
    fields, tensors = contents(result.path)
    assert fields["granite_swa.attention.sliding_window_pattern"] == [True, False, True, True]
    assert tensors["blk.1.attn_sinks.weight"].max() < -1000 < tensors["blk.3.attn_sinks.weight"].min()
    assert tensors["rope_freqs.weight"][[0, -1]].tolist() == [1, 4]
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "transformers", dtype=torch.float32)
    tokens = torch.arange(200, 0, -3)[None]
    with torch.no_grad():
        torch.testing.assert_close(stock(tokens).logits, our_logits(source, tokens), atol=1e-4, rtol=0)


def test_recurrent_layers_go_in_any_order_and_beside_biases(tmp_path):
    source = save_hybrid(tmp_path / "hybrid", [None, GROUPED, GROUPED, None], "qwen2")
    fields, tensors = contents(export(source, tmp_path / "out", "gguf").path)
    assert fields["qwen35.attention.recurrent_layers"] == [False, True, True, False]
    assert "blk.3.attn_k.bias" in tensors and "blk.3.attn_output.bias" not in tensors


def test_mamba2_is_widened_to_what_llama_cpp_takes(tmp_path):
    result = export(save_hybrid(tmp_path / "hybrid", [MAMBA2, None, MAMBA2]), tmp_path / "out", "gguf")
    fields = gguf.GGUFReader(result.path).fields
    assert result.model_type == "granitehybrid" and result.largest_difference < 1e-4
    assert fields["granitehybrid.attention.head_count_kv"].contents() == [0, 2, 0]
    assert fields["granitehybrid.ssm.inner_size"].contents() == 64


def test_quantisation_spares_the_sensitive_tensors(hybrid, tmp_path):
    result = export(hybrid, tmp_path / "small.gguf", "gguf", dtype="Q8_0")
    assert 1e-7 < result.kl < 1e-2
    storage = {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(tmp_path / "small.gguf").tensors}
    assert storage["blk.0.attn_qkv.weight"] == storage["blk.1.attn_q.weight"] == Storage.Q8_0
    assert storage["blk.0.ssm_alpha.weight"] == storage["blk.0.ssm_conv1d.weight"] == Storage.F32


@pytest.mark.parametrize("storage", [Storage.F16, Storage.Q8_0, Storage.Q4_0])
def test_a_quantiser_harms_queries_and_keys_no_more_than_other_weights(hybrid, tmp_path, storage):
    def error(weight):
        rounded = gguf.dequantize(gguf.quantize(weight, storage), storage)
        return np.linalg.norm(rounded - weight) / np.linalg.norm(weight)

    usual = error(np.random.default_rng(0).standard_normal((32, 32), np.float32))
    _, tensors = contents(export(hybrid, tmp_path / "out", "gguf", dtype="float32").path)
    for name in ("attn_q", "attn_k", "attn_v"):
        assert error(tensors[f"blk.1.{name}.weight"]) < 1.5 * usual
    assert error(tensors["blk.1.attn_norm.weight"]) < 3 * usual  # llama.cpp quantises the projections' input too


def exported_fields(source, tmp_path):
    return contents(export(source, tmp_path / "model.gguf", "gguf", overwrite=True).path)[0]


def test_the_generation_config_carries_over(tiny_llama, tmp_path):
    source = shutil.copytree(tiny_llama, tmp_path / "private-name")
    file = source / "generation_config.json"
    sampling = {"top_k": 20, "top_p": 0.5, "min_p": 0, "mirostat": 2, "sequence": "top_k;temperature"}
    others = {"temperature": 1, "repetition_penalty": 1.25, "mirostat_tau": None, "eos_token_id": [2, 0, 7, 8, 9]}
    file.write_text(json.dumps(sampling | others))
    fields = exported_fields(source, tmp_path)
    found = {name.rpartition(".")[2]: value for name, value in fields.items() if name.startswith("general.sampling.")}
    assert found == sampling | {"temp": 1, "penalty_repeat": 1.25}
    roles = ("eos", "eot", "eom", "fim_pad", "fim_rep")
    assert [fields[f"tokenizer.ggml.{role}_token_id"] for role in roles] == others["eos_token_id"]
    assert "private-name" not in str(fields)

    for settings, message in [({"mirostat": "on"}, "mirostat in the"), ({"eos_token_id": [*range(7)]}, "room for 6")]:
        file.write_text(json.dumps(settings))
        with pytest.raises(UserError, match=message):
            exported_fields(source, tmp_path)


def test_a_saved_thinking_mode_holds_though_llama_cpp_passes_its_own(tiny_llama, tmp_path):
    template = with_defaults("{{ enable_thinking }} {{ effort }}", {"enable_thinking": False, "effort": "low"})
    fields = exported_fields(replace(open_model(tiny_llama), chat_templates={"default": template}), tmp_path)
    assert Template(fields["tokenizer.chat_template"]).render(enable_thinking=True) == "False low"


def test_a_scaled_rope_gives_its_length(tmp_path):
    source = save_hybrid(tmp_path / "long", [None], rope_parameters=dict(LLAMA3), max_position_embeddings=32)
    assert exported_fields(source, tmp_path)["llama.context_length"] == 128


def test_the_file_holds_the_tokenizer_template_and_stop_tokens(tiny_llama, tmp_path):
    assert export(tiny_llama, tmp_path / "a.gguf", "gguf").largest_difference < 1e-4
    fields = {name: field.contents() for name, field in gguf.GGUFReader(tmp_path / "a.gguf").fields.items()}
    assert fields["general.architecture"] == "llama"
    assert fields["tokenizer.chat_template"] == CHAT_TEMPLATE
    assert fields["tokenizer.ggml.tokens"][:4] == ["<|stop|>", "<|start|>", "<|end|>", "!"]
    assert fields["tokenizer.ggml.token_type"][2:4] == [gguf.TokenType.CONTROL, gguf.TokenType.NORMAL]
    assert (fields["tokenizer.ggml.eos_token_id"], fields["tokenizer.ggml.eot_token_id"]) == (2, 0)


def test_a_tokenizer_that_llama_cpp_would_misread_is_refused(hybrid, tmp_path):
    source = shutil.copytree(hybrid, tmp_path / "source")
    assert read_vocabulary(source, 264).kinds[-6:] == ["NORMAL"] + ["UNUSED"] * 5
    file = source / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    for content, message in [
        (json.dumps(tokenizer | {"pre_tokenizer": {"type": "Whitespace"}}), "split text differently"),
        ("{}", "not a tokenizer"),
        ("\ufeff" + json.dumps(tokenizer), "BOM"),
    ]:
        file.write_text(content)
        with pytest.raises(UserError, match=message):
            export(source, tmp_path / "out", "gguf")
    with pytest.raises(UserError, match="BOM"):
        export(source, tmp_path / "out", "transformers")
    file.unlink()
    with pytest.raises(UserError, match=r"no tokenizer\.json"):
        export(source, tmp_path / "out", "gguf")
    assert not (tmp_path / "out").exists()
