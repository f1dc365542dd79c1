"""Hybrids in vLLM's own classes, each beside transformers with the same overlay."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.families import tiny_family
from tests.tiny_stock import tiny_stock
from tests_serving import servers
from tests_serving.engines import engine, plain_replies, replies, tokens_of
from tests_serving.hybrids import SIZES, Hybrid
from tests_serving.scores import random_prompt, vllm_reply

PROMPTS = [random_prompt(length, seed=length) for length in (3, 40, 300)]
LONGROPE = {"rope_type": "longrope", "short_factor": [1.1] * 12, "long_factor": [3.0] * 12}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return Hybrid.of(tmp_path_factory.mktemp("llama"), tiny_stock("llama", **SIZES))


@pytest.fixture(scope="module")
def plain(llama):
    with engine(llama.teacher, dtype="float32", **llama.option) as llm:
        return plain_replies(llm, PROMPTS)


def test_an_overlay_goes_on_its_teacher_by_one_option(llama, plain):
    llama.assert_gave(plain)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {}),
        ("granitemoehybrid", {"head_dim": None}),
        ("gemma3_text", {}),
        ("olmo2", {}),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 2048}),
        ("mixtral", {"intermediate_size": 64}),
    ],
)
def test_our_checkpoint_of_a_family_runs_as_its_teacher(tmp_path, family, settings):
    sizes = {key: value for key, value in (SIZES | settings).items() if value is not None}
    hybrid = Hybrid.of(tmp_path, tiny_family(family, **sizes))
    with engine(hybrid.in_our_class(), dtype="float32") as llm:
        assert llm.llm_engine.model_config.hf_config.model_type == family
        hybrid.assert_gave(replies(llm, PROMPTS))


@pytest.mark.parametrize(
    ("model_type", "dtype", "options"),
    [
        ("gemma2", "float32", {}),
        ("granite_swa", "float32", {}),
        ("qwen3_5", "bfloat16", {}),
    ],
    ids=["soft caps and windows", "sink logits", "states, in a model for images"],
)
def test_a_hybrid_in_a_stock_class(tmp_path, model_type, dtype, options):
    states = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    sizes = {"text_config": SIZES | states | {"head_dim": 128}} if model_type == "qwen3_5" else SIZES
    hybrid = Hybrid.of(tmp_path, tiny_stock(model_type, **sizes))
    with engine(hybrid.in_stock_class(), dtype=dtype, language_model_only=True, **options) as llm:
        found = [*replies(llm, PROMPTS, salt="shared"), *replies(llm, PROMPTS[-1:], salt="shared")]
    hybrid.assert_gave(found, dtype)
    assert found[-1].cached == 256


def test_lora_gives_the_tokens_of_its_merged_model(tmp_path):
    from vllm.lora.request import LoRARequest

    hybrid = Hybrid.of(tmp_path, tiny_stock("llama", **SIZES))
    with_adapter = tmp_path / "adapter"
    out = hybrid.in_our_class()
    adapted = get_peft_model(hybrid.model, LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(with_adapter)
    with engine(out, dtype="bfloat16", enable_lora=True) as llm:
        base = replies(llm, PROMPTS, salt="shared")
        tuned = replies(llm, PROMPTS, salt="shared", lora_request=LoRARequest("tuned", 1, str(with_adapter)))
    assert tuned[-1].cached == 0
    hybrid.assert_gave(tuned, "bfloat16")
    with adapted.disable_adapter():
        hybrid.assert_gave(base, "bfloat16")
        with pytest.raises(AssertionError):
            hybrid.assert_gave(tuned, "bfloat16")


def test_a_quantised_checkpoint_takes_its_teachers_overlay(tmp_path):
    """Its weights are whole multiples of their rows' scales, so 8 bits hold them exactly."""
    from safetensors.torch import load_file, save_file

    model = tiny_stock("llama", **SIZES)
    matrices = {name: weight for name, weight in model.named_parameters() if name.endswith("_proj.weight")}
    with torch.no_grad():
        for weight in matrices.values():
            weight.mul_(128).round_().clamp_(-127, 127).div_(128)
    hybrid = Hybrid.of(tmp_path, model)
    stored = load_file(hybrid.teacher / "model.safetensors")
    for name, weight in matrices.items():
        stored |= {name: (weight * 128).to(torch.int8), f"{name}_scale": torch.full((len(weight), 1), 1 / 128)}
    save_file(stored, hybrid.teacher / "model.safetensors")
    eight_bits = {"num_bits": 8, "type": "int", "symmetric": True}
    scheme = {"targets": ["Linear"], "weights": eight_bits | {"strategy": "channel"}}
    scheme["input_activations"] = eight_bits | {"strategy": "token", "dynamic": True}
    quantisation = {"quant_method": "compressed-tensors", "format": "int-quantized", "ignore": ["lm_head"]}
    config = json.loads((path := hybrid.teacher / "config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": quantisation | {"config_groups": {"all": scheme}}}))
    with engine(hybrid.teacher, dtype="float32", **hybrid.option) as llm:
        hybrid.assert_gave(replies(llm, PROMPTS), "bfloat16")  # its activations have 8 bits


def test_ngram_speculation_gives_the_plain_tokens(llama, plain):
    """In the GPU's model runner. The replies cross several blocks, with drafts that are accepted and rejected."""
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}  # so vLLM asks for no driver
    environment["PYTHONPATH"] = os.pathsep.join([str(servers.RUNTIMES / ".venv-vllm-kernels"), *sys.path])
    command = [sys.executable, "-m", "tests_serving.speculate", llama.teacher, llama.folder / "overlay"]
    prompts = [[1, 2, 3, 4] * 3, list(range(3, 259, 2))[:125]]
    printed = subprocess.run(
        command, input=json.dumps(prompts), env=environment, stdout=subprocess.PIPE, text=True, check=True
    )
    found = json.loads(printed.stdout.splitlines()[-1])
    with engine(llama.teacher, dtype="float32", **llama.option) as llm:
        assert found["tokens"] == tokens_of(plain_replies(llm, prompts, len(found["tokens"][0])))
    assert 0 < found["accepted"] < found["drafted"]


def test_vllm_serve_compiles_on_two_ranks_and_gives_the_plain_tokens(llama, plain):
    flags = "--dtype", "float32", "--tensor-parallel-size", 2
    with servers.vllm(llama.in_stock_class(), *flags, compiled=True) as client, ThreadPoolExecutor(3) as pool:
        served = list(pool.map(lambda prompt: vllm_reply(client, prompt), PROMPTS))
    assert tokens_of(served) == tokens_of(plain)
    llama.assert_gave(served)
