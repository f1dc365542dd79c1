"""A dry run refuses the sources that a run refuses, and no command reads weights that are not finite."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import regraft
from regraft.plan.weight import RAW_DTYPES, encode, is_finite
from regraft.surgery.blueprint import open_model
from regraft.surgery.outline import outline
from tests.surgery.test_adapters import save_adapter

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def model(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def change_up_proj(model, change):
    tensors = load_file(model / "model.safetensors")
    changed = change(tensors.pop(UP))
    save_file(tensors | changed, model / "model.safetensors")


def pickle_weights(model):
    (model / "model.safetensors").rename(model / "pytorch_model.bin")


def add_foreign_adapter(model):
    (model / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    save_file({"layers.9.lora_A.weight": torch.ones(2, 2)}, model / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: change_up_proj(model, lambda up: {UP: up.to(torch.float8_e4m3fn)}), "quantised"),
        (lambda model: change_up_proj(model, lambda up: {UP.replace("weight", "qweight"): up.int()}), "quantised"),
        (lambda model: change_up_proj(model, lambda up: {}), "lacks tensor"),
        (lambda model: change_up_proj(model, lambda up: {UP: up[:4]}), "has shape"),
        (lambda model: (model / "model.safetensors").write_text("version https://git-lfs"), "LFS"),
        (pickle_weights, "only safetensors"),
        (add_foreign_adapter, "cannot merge"),
    ],
)
def test_an_outline_is_refused_as_the_model_is(model, spoil, message):
    spoil(model)
    for read in (open_model, outline):
        with pytest.raises(regraft.UserError, match=message):
            read(model)


@pytest.mark.parametrize(
    ("name", "settings", "refused"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}, True),
        ("quantize_config.json", {"bits": 4}, True),
        ("hf_quant_config.json", {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}, False),
        ("training_args.bin", {}, False),
    ],
)
def test_a_config_alone_is_enough_unless_its_weights_are_quantised(model, tiny_llama, name, settings, refused):
    (model / "model.safetensors").unlink()
    (model / name).write_text(json.dumps(settings))
    if refused:
        with pytest.raises(regraft.UserError, match=name):
            outline(model)
    else:
        assert outline(model).architecture == open_model(tiny_llama).architecture


@pytest.mark.parametrize("dtype", RAW_DTYPES)
def test_only_infinities_and_nans_are_not_finite(dtype):
    largest = torch.finfo(getattr(torch, dtype)).max
    assert is_finite(encode(np.array([largest, -largest, 0.0, -0.0]), dtype), dtype)
    for value in (np.inf, -np.inf, np.nan, -np.nan):
        assert not is_finite(encode(np.array([1.0, value, -1.0]), dtype), dtype)


@pytest.mark.parametrize("command", ["convert {} out", "export {} out --format transformers", "generate {} Hi"])
def test_weights_that_are_not_finite_are_refused_by_name(model, tmp_path, monkeypatch, cli, command):
    change_up_proj(model, lambda up: {UP: up.index_fill(0, torch.tensor(47), torch.inf)})
    monkeypatch.chdir(tmp_path)
    status, _, err = cli(*command.format(model.name).split())
    assert status == 2 and UP in err and "not finite" in err
    assert not (tmp_path / "out").exists()


def test_an_adapter_that_is_not_finite_is_refused(model, tmp_path):
    save_adapter(model, tmp_path / "adapter")
    tensors = load_file(path := tmp_path / "adapter/adapter_model.safetensors")
    save_file({name: tensor * torch.nan for name, tensor in tensors.items()}, path)
    with pytest.raises(regraft.UserError, match=r"lora_.*not finite"):
        regraft.convert(tmp_path / "adapter", tmp_path / "out")
