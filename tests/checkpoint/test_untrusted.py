"""Nothing in a model's folder runs as code, and its copied files name no path of the machine that saved them."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import regraft
import regraft.model
from regraft.model.tokenizer import load_tokenizer


@pytest.fixture
def model(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def update(path, **settings):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_source_s_code_is_neither_run_nor_named_in_what_is_written(model, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()"
    (model / "custom_generate").mkdir()
    for name in ("tokenization.py", "modeling.py", "custom_generate/generate.py"):
        (model / name).write_text(code)
    update(model / "config.json", auto_map={"AutoConfig": "modeling.Config", "AutoModelForCausalLM": "modeling.Model"})
    update(model / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "tokenization.Tokenizer"]})

    list(regraft.generate(model, "Hi", max_new_tokens=2))
    regraft.convert(model, tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert tokenizer.encode("Hi there") == load_tokenizer(model).encode("Hi there")
    assert [path.name for path in (tmp_path / "out").rglob("*.py")] == ["modeling_regraft.py"]
    assert not (tmp_path / "ran").exists()


def test_a_chat_template_stays_in_its_sandbox(model, tmp_path):
    escape = f"{{{{ cycler.__init__.__globals__.os.mkdir({str(tmp_path / 'ran')!r}) }}}}"
    (model / "chat_template.jinja").write_text(escape)
    with pytest.raises(regraft.UserError, match="unsafe"):
        regraft.generate(model, "Hi")
    assert not (tmp_path / "ran").exists()


def test_a_pickled_adapter_runs_no_code(model, tmp_path):
    regraft.convert(model, tmp_path / "hybrid")
    peft.LoraConfig(base_model_name_or_path=str(model)).save_pretrained(tmp_path / "adapter")
    torch.save({"weight": Touch(tmp_path / "ran")}, tmp_path / "adapter/adapter_model.bin")
    with pytest.raises(Exception, match="Weights only load failed"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "hybrid").load_adapter(str(tmp_path / "adapter"))
    with pytest.raises(regraft.UserError, match="only safetensors"):
        regraft.convert(tmp_path / "adapter", tmp_path / "out")
    assert not (tmp_path / "ran").exists()


def test_copied_settings_name_no_local_path(model, tmp_path):
    private = "/home/someone/private"
    paths = dict.fromkeys(["name_or_path", "tokenizer_file", "special_tokens_map_file", "cache_dir"], private)
    update(
        model / "tokenizer_config.json", **paths, use_auth_token=private, extra_special_tokens={"new_file": "<|stop|>"}
    )
    update(model / "processor_config.json", image_processor={"_name_or_path": private, "size": 16})
    update(model / "generation_config.json", _name_or_path=private)
    update(model / "config.json", _name_or_path=private)

    regraft.convert(model, out := tmp_path / "out", {"eos_token_id": 0})
    assert [path.name for path in out.iterdir() if private.encode() in path.read_bytes()] == []
    assert json.loads((out / "processor_config.json").read_text()) == {"image_processor": {"size": 16}}
    assert json.loads((out / "tokenizer_config.json").read_text())["extra_special_tokens"] == {"new_file": "<|stop|>"}
