"""Quantised sources, through the libraries that own their formats."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import regraft
from experiments.quantise import quantise
from regraft.checkpoint.digest import file_digest
from regraft.checkpoint.reader import locate
from regraft.stock.cache import CompressedLayer
from regraft.stock.gradients import matrix_of, passing_gradients
from regraft.stock.loading import load_stock
from tests.stock.test_attach import LOSSY, TOKENS
from tests.stock.test_commands import RECIPE
from tests.tiny_stock import save_tiny_stock, tiny_overlay


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_tiny_stock(tmp_path_factory.mktemp("teacher"), "llama", intermediate_size=64)


def copy_of(teacher, folder, form):
    if form in ("gptq", "awq"):
        pytest.importorskip("gptqmodel")
    return quantise(teacher, folder / "copy", form)


def gradient(model):
    embeddings = model.get_input_embeddings()(TOKENS).requires_grad_()
    model(inputs_embeds=embeddings).logits.float().logsumexp(-1).sum().backward()
    return embeddings.grad.float().flatten()


@pytest.mark.parametrize("form", ["fp8", "W4A16", "FP8_DYNAMIC", "gptq", "awq"])
def test_a_copy_takes_its_teachers_overlay_and_passes_gradients(teacher, tmp_path, form):
    copy, plain = (
        load_stock(locate(each), torch.bfloat16, "cpu") for each in (copy_of(teacher, tmp_path, form), teacher)
    )
    for name, layer in plain.model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            matrix, _ = matrix_of(copy.model.get_submodule(name), layer.in_features, plain.dtype, plain.device)
            assert (matrix.T - layer.weight).std() < 0.15 * layer.weight.std()
            layer.weight.copy_(matrix.T)
    with passing_gradients(copy):
        assert torch.cosine_similarity(gradient(copy), gradient(plain), dim=0) > 0.8
    own = copy(TOKENS).logits
    kept, lossy = (regraft.attach(copy, tiny_overlay(plain, **each))(TOKENS).logits for each in ({}, LOSSY))
    assert (kept - own).std() < 0.2 * own.std() < (lossy - own).std() / 2


@pytest.mark.parametrize("form", ["W4A16", "fp8", "gptq", "awq"])
def test_a_retrofit_leaves_the_weights_as_they_were(teacher, tmp_path, form, cli, quick_timing):
    copy, out, recipe = copy_of(teacher, tmp_path, form), tmp_path / "out", tmp_path / "recipe.yaml"
    digest = file_digest(copy / "model.safetensors")
    recipe.write_text(json.dumps(RECIPE))
    status, _, err = cli("retrofit", copy, out, "--dry-run", "--cache", 0.5, "--context", 512)
    assert status == 0, err
    regraft.retrofit(copy, out, recipe=recipe, cache=0.5, context=512)
    assert file_digest(out / "model.safetensors") == file_digest(copy / "model.safetensors") == digest

    assert regraft.eval(out, copy, tasks=["likelihood"], context=256, tokens=256)["long_context"]["kl"]["value"] > 0
    hybrid = AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True, device_map="cpu")
    reply = hybrid.generate(TOKENS, max_new_tokens=2, return_dict_in_generate=True)
    assert any(isinstance(layer, CompressedLayer) for layer in reply.cache.layers)
