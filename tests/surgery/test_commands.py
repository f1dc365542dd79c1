import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import regraft.model  # noqa: F401
from regraft.checkpoint.reader import Stored
from regraft.mixers.registry import BUILT_IN
from regraft.surgery.blueprint import open_model
from regraft.surgery.convert import convert
from regraft.surgery.placement import per_layer

SUPERNET = Path(__file__).parents[2] / "examples/surgery/supernet.yaml"
EACH_MIXER = {name: per_layer([None, next(iter(spec.examples.values()))]) for name, spec in BUILT_IN.items()}


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_dry_run_and_inspect_read_no_weights(cli, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(Stored, "raw_rows", lambda *_: pytest.fail("weights were read"))
    status, out, _ = cli("convert", tiny_llama, tmp_path / "out", "-s", SUPERNET, "-n")
    assert status == 0
    assert "decoder/blocks/[0..3]/" in out
    assert "[attention, window]/[q,k,v,o]_proj/weight ← …self_attn.[q,k,v,o]_proj.weight" in out
    assert "in_proj_qkvz/weight = [Q; K×2; V×2; 𝟎(32×32)]" in out
    assert not list(tmp_path.iterdir())
    assert "attention    4 × [0..3]" in cli("inspect", tiny_llama)[1]


def test_inspect_counts_parameters_and_cache(cli, tiny_llama, tmp_path):
    placed = {"placements": {"fast": ["window", "gdn", "attention", "gdn"]}}
    convert(tiny_llama, tmp_path / "out", [SUPERNET, placed])
    report = json.loads(cli("inspect", tmp_path / "out", "--json")[1])
    assert report["parameters"] == sum(
        tensor.numel() for tensor in load_file(tmp_path / "out/model.safetensors").values()
    )
    token, gdn = 2 * 2 * 8 * 4, (4 * 8 * 8 + 3 * 96) * 4
    assert report["cache_bytes"] == {"512": 4 * 512 * token}
    assert report["placements"]["fast"]["cache_bytes"] == {"512": (260 + 512) * token + 2 * gdn}
    assert "Placement 'fast'" in cli("inspect", tmp_path / "out")[1]


def test_the_seed_decides_the_bytes(cli, tiny_llama, tmp_path):
    for name, seed in {"first": 3, "again": 3, "other": 4}.items():
        assert cli("convert", tiny_llama, tmp_path / name, "-s", SUPERNET, "--seed", seed)[0] == 0
    assert files(tmp_path / "first") == files(tmp_path / "again") != files(tmp_path / "other")


def test_an_overwrite_leaves_no_stale_shard(cli, tiny_llama, tmp_path):
    out = tmp_path / "out"
    cli("convert", tiny_llama, out, "--max-shard-size", "40kB")
    assert len(list(out.glob("model-*"))) > 2
    assert cli("convert", tiny_llama, out)[0] == 2
    assert cli("convert", tiny_llama, out, "--overwrite")[0] == 0
    assert [path.name for path in out.glob("model*.safetensors*")] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{tmp}/none", "{tmp}/out"], "there is no folder"),
        (["{tmp}/model/config.json", "{tmp}/out"], "Give the folder"),
        (["{tmp}/model", "{tmp}/model", "--overwrite"], "is an input"),
        (["{tmp}/model", "{tmp}/out", "-s", "{tmp}/none.yaml"], "cannot read"),
        (["{tmp}/model", "{tmp}/out", "-f", "lama"], "Did you mean 'llama'?"),
        (["{tmp}/model", "{tmp}/out", "--max-shard-size", "big"], "is not a size"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(cli, tiny_llama, tmp_path, arguments, message):
    shutil.copytree(tiny_llama, tmp_path / "model")
    status, out, err = cli("convert", *(argument.format(tmp=tmp_path) for argument in arguments))
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert list(tmp_path.iterdir()) == [tmp_path / "model"]
    assert files(tmp_path / "model") == files(tiny_llama)


def test_converting_imports_neither_torch_nor_transformers(tiny_llama, tmp_path):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "regraft",
        "convert",
        tiny_llama,
        tmp_path / "out",
        "-s",
        SUPERNET,
    ]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "transformers", "ml_dtypes"}


def test_the_fingerprint_follows_weights_surgery_and_seed(tiny_llama, tmp_path):
    source = open_model(folder := shutil.copytree(tiny_llama, tmp_path / "model"))
    variants = [source, source.apply(SUPERNET), source.apply(SUPERNET, seed=1)]
    prints = [variant.fingerprint() for variant in variants]
    assert open_model(folder).fingerprint() == prints[0]
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-1] + b"\0")
    assert len({*prints, open_model(folder).fingerprint()}) == 4


@pytest.mark.parametrize("mixer", EACH_MIXER)
def test_embeddings_stay_tied_through_training_and_saving(tiny_llama, tmp_path, mixer):
    convert(tiny_llama, tmp_path / "out", EACH_MIXER[mixer])
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out").train()
    before, tokens = model.lm_head.weight.clone(), torch.arange(8)[None]
    model(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path / "trained")
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "trained")
    assert reloaded.lm_head.weight is reloaded.get_input_embeddings().weight
    assert torch.equal(reloaded.lm_head.weight, model.lm_head.weight)
    assert not torch.equal(reloaded.lm_head.weight, before)
    assert open_model(tmp_path / "trained").architecture == open_model(tmp_path / "out").architecture


@pytest.mark.parametrize("mixer", EACH_MIXER)
def test_generation_stops_on_either_end_token(tiny_llama, tmp_path, mixer):
    convert(tiny_llama, tmp_path / "out", EACH_MIXER[mixer])
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    for token, length in {0: 1, 2: 1, 7: 3}.items():
        reply = model.generate(torch.tensor([[5, 6]]), max_new_tokens=3, sequence_bias={(token,): 100.0})[0, 2:]
        assert reply.tolist() == [token] * length


@pytest.mark.parametrize("in_its_own_file", [True, False])
def test_a_chat_tokenises_as_before(tiny_llama, tmp_path, in_its_own_file):
    source = shutil.copytree(tiny_llama, tmp_path / "source", ignore=shutil.ignore_patterns("*.jinja"))
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    tokenizer.save_pretrained(source, save_jinja_files=in_its_own_file)
    assert (source / "chat_template.jinja").exists() == in_its_own_file
    convert(source, tmp_path / "out", EACH_MIXER["gdn"])
    chat = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]
    assert AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(chat) == tokenizer.apply_chat_template(
        chat
    )
