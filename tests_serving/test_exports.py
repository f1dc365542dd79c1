"""Small exports of each teacher family, in the runtimes that will serve them."""

import json
import subprocess
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

from regraft.checkpoint.chat_templates import with_defaults
from regraft.execution.weights import load_model
from regraft.exporters.export import export
from regraft.exporters.gguf_vocabulary import SPLITTERS
from tests.exporters.hybrids import GDN, LLAMA3, LOGITS, MAMBA2, WINDOW, our_logits, save_hybrid, tolerance
from tests_serving import servers
from tests_serving.scores import SIZES, assert_ours, errors, llama_replies, random_prompt, vllm_reply

PROMPTS = [random_prompt(length, seed=length) for length in (3, 90)]
WIDE = SIZES | {"hidden_size": 256}  # as its four heads are, which Granite's hybrid class needs
GROUPED = GDN | {"key_heads": 2}
TEXT = "It's 2026, and WE'LL pay $1,234.50 for   naïveCafé trees/shrubs/\n\n\tdef f(x):\n    return x**2  # 树 🌳"


def ours(folder):
    return load_model(folder, dtype=torch.float32)


def test_stock_exports_give_our_logits_without_regraft(tmp_path, gdn_hybrid):
    sources = [gdn_hybrid] + [
        save_hybrid(tmp_path / f"{family}-{name}", [mixer, None, mixer, mixer], family, torch.bfloat16)
        for family in ("llama", "mistral", "qwen2", "qwen3")
        for name, mixer in {"gdn": GROUPED, "window": WINDOW, "logits": LOGITS, "mamba2": MAMBA2}.items()
        if family != "qwen3" or name in ("gdn", "window")
    ]
    exports = [export(source, tmp_path / f"out{n}", "transformers").path for n, source in enumerate(sources)]
    tokens = torch.tensor([PROMPTS[1]])
    np.save(tmp_path / "tokens.npy", tokens.numpy())
    script = Path(__file__).with_name("stock_logits.py")
    subprocess.run(
        [servers.program("transformers", "python"), "-I", script, tmp_path / "tokens.npy", *exports], check=True
    )
    for source, folder in zip(sources, exports, strict=True):
        error = abs(np.load(f"{folder}/logits.npy") - our_logits(source, tokens).numpy()).max()
        print(f"{source.name}: largest logit error {error:.2g}")
        assert error < max(1e-3, tolerance(json.loads(Path(folder, "config.json").read_text())["model_type"]))


@pytest.mark.parametrize(
    ("family", "mixer", "dtype"),
    [
        ("qwen2", WINDOW, "float32"),
        ("qwen3", WINDOW, "float32"),
        ("qwen2", GROUPED, "bfloat16"),
        ("llama", LOGITS, "float32"),
        ("qwen2", MAMBA2, "float32"),
    ],
    ids=["smollm3", "mellum", "qwen3_5", "granite_swa", "granitemoehybrid"],
)
def test_vllm_reads_each_stock_class_correctly(tmp_path, family, mixer, dtype):
    source = save_hybrid(tmp_path / "hybrid", [mixer, None, None, mixer], family, rope_parameters=LLAMA3, **WIDE)
    with servers.vllm(export(source, tmp_path / "out", "transformers").path, "--dtype", dtype) as client:
        assert_ours(ours(source), [vllm_reply(client, prompt) for prompt in PROMPTS], dtype)


def byte_level_tokenizer(steps):
    named = {
        "ByteLevel": pre_tokenizers.ByteLevel(add_prefix_space=False),
        "Digits": pre_tokenizers.Digits(individual_digits=True),
    }
    parts = [named.get(step) or pre_tokenizers.Split(Regex(step), "isolated") for step in steps]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core = Tokenizer(models.BPE())
    # Trained on unsplit text, it has merges across every place where a wrong splitter would fail to cut.
    core.pre_tokenizer, core.decoder = as_bytes, decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=["<s>", "</s>"], initial_alphabet=as_bytes.alphabet())
    core.train_from_iterator([TEXT[start : start + 3] for start in range(len(TEXT))], trainer)
    core.pre_tokenizer = pre_tokenizers.Sequence(parts if "ByteLevel" in steps else [*parts, as_bytes])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


def sentencepiece_tokenizer():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    specials = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    core.train_from_iterator([TEXT[:60]], trainers.BpeTrainer(vocab_size=320, special_tokens=specials))
    learnt = json.loads(core.to_str())["model"]
    return LlamaTokenizer(learnt["vocab"], [tuple(merge) for merge in learnt["merges"]], add_bos_token=True)


@pytest.mark.parametrize("steps", [*SPLITTERS, None], ids=[*SPLITTERS.values(), "sentencepiece"])
def test_llama_cpp_tokenises_as_we_do(tmp_path, steps):
    tokenizer = byte_level_tokenizer(steps) if steps else sentencepiece_tokenizer()
    file = export(save_hybrid(tmp_path / "model", [None], tokenizer=tokenizer), tmp_path / "out", "gguf").path
    command = [servers.program("llama-cpp", "llama-tokenize"), "--model", file, "--stdin", "--ids", "--no-escape"]
    printed = subprocess.run(
        command, input=TEXT + "</s>", capture_output=True, text=True, errors="replace", check=True
    ).stdout
    assert json.loads(printed) == tokenizer.encode(TEXT + "</s>")


# A family, its mixers, its config, and whether build 9222 can hold that.
GGUF_CASES = {
    "llama": ("qwen2", [None, None], {"rope_parameters": LLAMA3}, True),
    "qwen3": ("qwen3", [None, None], {}, True),
    "regular gdn": ("llama", [GROUPED, None, GROUPED, None], {}, True),
    "gdn beside biases": ("qwen2", [GROUPED, None, GROUPED, None], {}, False),
    "gdn beside norms": ("qwen3", [GROUPED, GROUPED, None, None, GROUPED], {}, False),
    "mamba2": ("llama", [MAMBA2, None, None, MAMBA2], {}, True),
    "mamba2 beside biases": ("qwen2", [None, MAMBA2], {"rope_parameters": LLAMA3}, True),
    "windows": ("qwen2", [LOGITS, None, WINDOW, LOGITS], {"rope_parameters": LLAMA3}, False),
    "only windows": ("llama", [LOGITS, LOGITS], {}, False),
}


@pytest.mark.parametrize("build", ["llama-cpp", "old-llama-cpp"])
@pytest.mark.parametrize(("family", "mixers", "config", "is_old"), GGUF_CASES.values(), ids=GGUF_CASES)
def test_llama_cpp_gives_our_log_probabilities_or_does_not_load(tmp_path, family, mixers, config, is_old, build):
    tokenizer = byte_level_tokenizer(["ByteLevel"])
    source = save_hybrid(tmp_path / "hybrid", mixers, family, tokenizer=tokenizer, **WIDE | config)
    exact = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
    server = servers.llama_server(export(source, tmp_path / "out", "gguf").path, *exact, build=build)
    outcome = nullcontext() if is_old or build == "llama-cpp" else pytest.raises(RuntimeError, match="did not start")
    with outcome, server as client:
        replies = [reply for prompt in PROMPTS for reply in llama_replies(client, prompt)]
        assert_ours(ours(source), replies, "cancelled norms" if GROUPED in mixers else "float32")


@pytest.mark.parametrize(("quantisation", "limit"), [("Q8_0", 0.05), ("Q4_K_M", 0.4)])
def test_llama_quantize_does_not_ruin_a_gdn_export(tmp_path, quantisation, limit):
    tokenizer = byte_level_tokenizer(["ByteLevel"])
    source = save_hybrid(tmp_path / "hybrid", [GROUPED, None], tokenizer=tokenizer, **WIDE | {"intermediate_size": 256})
    whole, small = export(source, tmp_path / "out", "gguf").path, tmp_path / "small.gguf"
    subprocess.run([servers.program("old-llama-cpp", "llama-quantize"), whole, small, quantisation, "1"], check=True)
    with servers.llama_server(small, build="old-llama-cpp") as client:
        assert errors(ours(source), llama_replies(client, PROMPTS[1])).mean() < limit


def test_llama_server_takes_the_models_own_settings(tmp_path):
    tokenizer = byte_level_tokenizer(["ByteLevel"])
    template = "{% for m in messages %}{{ m.content }}{% endfor %}{{ '!' if enable_thinking else '.' }}"
    tokenizer.chat_template = with_defaults(template, {"enable_thinking": True})
    source = save_hybrid(tmp_path / "model", [None], tokenizer=tokenizer, **WIDE)
    settings = {"temperature": 0.5, "top_k": 7, "repetition_penalty": 1.25, "eos_token_id": [1, 5, 6, 7, 8, 9]}
    (source / "generation_config.json").write_text(json.dumps(settings))
    with servers.llama_server(export(source, tmp_path / "out", "gguf").path, build="old-llama-cpp") as client:
        root, chat = str(client.base_url).removesuffix("v1/"), {"messages": [{"role": "user", "content": "Hi"}]}
        assert client.post(f"{root}apply-template", body=chat, cast_to=object)["prompt"] == "Hi!"
        sampling = client.get(f"{root}props", cast_to=object)["default_generation_settings"]["params"]
        assert [sampling[key] for key in ("temperature", "top_k", "repeat_penalty")] == [0.5, 7, 1.25]
        for stop in settings["eos_token_id"]:
            request = {"prompt": "Hi", "n_predict": 4, "logit_bias": [[stop, 100]]}
            assert client.post(f"{root}completion", body=request, cast_to=object)["stop_type"] == "eos"
