"""Adapters that peft has saved give the logits that they gave in peft."""

import json
import os
import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from regraft.errors import UserError
from regraft.execution.weights import load_model
from regraft.exporters.export import export
from regraft.model.tokenizer import load_tokenizer
from regraft.surgery.blueprint import open_model
from regraft.surgery.convert import convert
from tests import families
from tests.tiny import save_tiny_llama, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TABLES = ["embed_tokens", "lm_head"]
TOKENS = torch.arange(259).view(7, 37)
SETTINGS = {
    "plain": {},
    "every linear": {"target_modules": "all-linear"},
    "rslora": {"use_rslora": True},
    "patterns": {"rank_pattern": {"v_proj": 2, r"1\.self_attn\.q_proj": 5}, "alpha_pattern": {"^model.*0.*q_proj": 1}},
    "one layer": {"layers_to_transform": [1]},
    "dora": {"use_dora": True, "target_modules": ["o_proj", "down_proj", *TABLES]},
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "tied factors": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "saved tables": {"modules_to_save": TABLES},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "saved norms and mlp": {"modules_to_save": ["input_layernorm", "mlp"]},
    "tokens": {"trainable_token_indices": [200, 3, 4]},
    "tokens of the embedding": {"trainable_token_indices": {"embed_tokens": [9, 3]}},
    "tokens of the head": {"trainable_token_indices": {"lm_head": [9, 3]}},
    "tokens of each": {"trainable_token_indices": {"embed_tokens": [9, 3], "lm_head": [7]}},
    "all biases": {"bias": "all"},
    "biases of targets": {"bias": "lora_only", "use_dora": True},
    "bias of B": {"lora_bias": True},
}


@torch.no_grad()
def save_adapter(base, folder, vocabulary=None, loader=AutoModelForCausalLM, **settings):
    """The model with a random adapter attached."""
    torch.manual_seed(1)
    model = loader.from_pretrained(base, dtype=torch.float32)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | settings)
    model = peft.get_peft_model(model, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def assert_same_logits(expected, source, tokens=TOKENS):
    logits = load_model(source, dtype=torch.float32)(tokens).logits
    torch.testing.assert_close(logits, expected(input_ids=tokens).logits, atol=1e-4, rtol=0)


@pytest.fixture(scope="module", params=[True, False], ids=["tied", "untied"])
def base(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return save_tiny_llama(folder, num_hidden_layers=2, tie_word_embeddings=request.param, attention_bias=True)


@pytest.fixture
def adapter(tiny_llama, tmp_path):
    save_adapter(shutil.copytree(tiny_llama, tmp_path / "base"), tmp_path / "adapter")
    return tmp_path / "adapter"


def edit_config(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("vocabulary", [None, 300], ids=["same vocabulary", "grown"])
@pytest.mark.parametrize("case", SETTINGS)
def test_an_adapter_alone(base, tmp_path, case, vocabulary):
    expected = save_adapter(base, tmp_path / "adapter", vocabulary, **json.loads(json.dumps(SETTINGS[case])))
    if vocabulary and case in ("embedding", "head", "tied factors") and not expected.config.tie_word_embeddings:
        with pytest.raises(UserError, match="both tables must be saved"):  # peft saves only the one that it adapts
            open_model(tmp_path / "adapter")
    else:
        convert(tmp_path / "adapter", tmp_path / "out")
        assert_same_logits(expected, tmp_path / "out")


@pytest.mark.parametrize("model_type", families.FAMILIES)
def test_every_family_takes_an_adapter(model_type, tmp_path):
    """Phi's and Granite's projections are fused, Gemma's norms are offset, and towers are left out."""
    stock = families.tiny_family(model_type)
    stock.save_pretrained(tmp_path / "base")
    experts = hasattr(stock.config, "num_experts_per_tok") and model_type != "granitemoehybrid"
    targets = ["q_proj", "o_proj"] if experts else "all-linear"
    settings = {"target_modules": targets, "use_dora": True, "modules_to_save": ["post_attention_layernorm"]}
    expected = save_adapter(tmp_path / "base", tmp_path / "adapter", loader=type(stock), **settings)
    assert_same_logits(expected, tmp_path / "adapter", TOKENS[:, :20] % 20 + 12)


@pytest.mark.parametrize(("case", "tied"), [("plain", True), ("tokens", True), ("head", False)])
def test_tables_stay_tied_if_they_can(tiny_llama, tmp_path, case, tied):
    save_adapter(tiny_llama, tmp_path, 300, **SETTINGS[case])
    assert open_model(tmp_path).architecture.tie_word_embeddings == tied


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("included", [False, True])
@pytest.mark.parametrize("case", ["plain", "dora"])
def test_an_adapter_beside_weights_is_merged_once(tiny_llama, tmp_path, cli, case, included, dtype):
    both = tmp_path / "both"
    adapted = save_adapter(tiny_llama, both, use_dora=case == "dora")
    merged = adapted.merge_and_unload().to(dtype)
    (merged if included else AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=dtype)).save_pretrained(both)
    status, _, err = cli("convert", both, tmp_path / "out")
    assert status == 0 and ("already include" if included else "Merging the LoRA adapter") in err
    written = open_model(tmp_path / "out").read("model.decoder.blocks.0.mixer.q_proj.weight").astype(np.float32)
    expected = merged.model.layers[0].self_attn.q_proj.weight.detach().float()
    np.testing.assert_allclose(written, expected, atol=1e-6 if dtype == torch.float32 else 0.01)
    assert not list((tmp_path / "out").glob("adapter*"))


@pytest.mark.parametrize("named", ["gone", "both", "other"])
def test_the_user_is_asked_if_the_named_base_cannot_tell(tiny_llama, tmp_path, named):
    both = shutil.copytree(tiny_llama, tmp_path / "both")
    save_adapter(tiny_llama, both)
    save_tiny_llama(tmp_path / "other", seed=5)
    edit_config(both, base_model_name_or_path=str(tmp_path / named))
    with pytest.raises(UserError, match="whether the weights already include it"):
        open_model(both)


def test_an_adapter_on_a_hybrid(tiny_llama, tmp_path):
    convert(tiny_llama, tmp_path / "hybrid", {"decoder": {"layers": {"1": {"mixer": {"type": "gdn"}}}}})
    expected = save_adapter(tmp_path / "hybrid", tmp_path / "adapter", target_modules=["out_proj", "q_proj"])
    assert_same_logits(expected, tmp_path / "adapter")


def test_surgery_and_export_start_from_the_merged_weights(adapter, tmp_path):
    surgery = {"decoder": {"block": {"mixer": {"type": "gdn"}}}}
    convert(adapter, tmp_path / "merged")
    direct, stepwise = (open_model(source).apply(surgery) for source in (adapter, tmp_path / "merged"))
    assert all(np.array_equal(direct.read(name), stepwise.read(name)) for name in direct.names)
    export(adapter, tmp_path / "stock", "transformers")
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "stock"), adapter)


def test_a_half_precision_base_is_rounded_once(tiny_llama, tmp_path):
    AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.bfloat16).save_pretrained(tmp_path / "base")
    model = save_adapter(tmp_path / "base", tmp_path / "adapter", modules_to_save=TABLES).merge_and_unload()
    blueprint = open_model(tmp_path / "adapter")
    assert {weight.dtype for weight in blueprint.plan.values()} == {"bfloat16"}
    found = blueprint.read("model.decoder.blocks.0.mixer.q_proj.weight").astype(np.float32)
    assert np.array_equal(found, model.model.layers[0].self_attn.q_proj.weight.bfloat16().float().numpy())


def test_side_files_come_from_the_adapter_and_else_from_its_base(adapter, tmp_path):
    assert load_tokenizer(adapter).chat_template == tiny_tokenizer().chat_template
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "its own"
    tokenizer.save_pretrained(adapter, save_jinja_files=False)  # which the base's chat_template.jinja would override
    convert(adapter, tmp_path / "out")
    assert load_tokenizer(tmp_path / "out").chat_template == "its own"
    assert (tmp_path / "out/generation_config.json").is_file()


def test_the_fingerprint_follows_the_adapter_and_its_base(adapter, tmp_path):
    seen = [open_model(adapter).fingerprint()]
    assert open_model(adapter).fingerprint() in seen
    for file in (adapter / "adapter_model.safetensors", tmp_path / "base/model.safetensors"):
        os.utime(file, (1, 1))
        assert open_model(adapter).fingerprint() == seen[-1]
        content = bytearray(file.read_bytes())
        content[-4] ^= 1
        file.write_bytes(content)
        seen.append(open_model(adapter).fingerprint())
    edit_config(adapter, lora_alpha=7)
    assert len({*seen, open_model(adapter).fingerprint()}) == 4


@pytest.mark.parametrize("out", ["adapter", "base", "base/inside"])
def test_neither_the_adapter_nor_its_base_may_be_the_output(adapter, tmp_path, out):
    for write in (
        lambda: convert(adapter, tmp_path / out, dry_run=True),
        lambda: open_model(adapter).write(tmp_path / out, overwrite=True),
        lambda: export(adapter, tmp_path / out, "transformers", overwrite=True),
    ):
        with pytest.raises(UserError, match=r"which is an input|that regraft did not write"):
            write()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "only LORA adapters, not IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "'pissa_niter_4' changes the base weights"),
        ({"layer_replication": [[0, 2], [1, 4]]}, "layer_replication: regraft cannot merge"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens: regraft cannot merge"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters: regraft cannot merge"),
        ({"a_later_variant": True}, "a_later_variant: regraft cannot merge"),
        ({"r": 5}, r"lora_A.weight has shape \[4, 32\], but .* \[5, 32\]"),
        ({"rank_pattern": {"(": 4}}, "bad rank_pattern"),
        ({"base_model_name_or_path": None}, "Name its base"),
        ({"base_model_name_or_path": "/gone"}, "Name its base.*there is no folder /gone"),
    ],
)
def test_settings_that_cannot_be_merged_are_refused_by_name(adapter, changes, message):
    edit_config(adapter, **changes)
    with pytest.raises(UserError, match=message):
        open_model(adapter)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.layers.9.self_attn.q_proj.lora_A.weight", "layers.9.* for any module of its base"),
        ("model.layers.0.self_attn.q_proj.lora_E", "lora_E is not"),
        ("model.layers.0.self_attn.k_proj.lora_A.weight", "not one of a pair"),
        ("model.layers.0.self_attn.q_proj.lora_B.bias", "a layer that has none"),
        ("v_head.summary.weight", None),
    ],
)
def test_a_tensor_with_no_place_is_named(adapter, tmp_path, cli, name, message):
    file = adapter / "adapter_model.safetensors"
    save_file(load_file(file) | {f"base_model.model.{name}": torch.ones(4, 32)}, file)
    if message:
        with pytest.raises(UserError, match=message):
            open_model(adapter)
    else:
        status, _, err = cli("inspect", adapter)
        assert status == 0 and "Left out the adapter's tensor base_model.model.v_head" in err


def test_a_pickled_adapter_and_an_adapted_base_are_refused(adapter, tmp_path):
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(UserError, match=r"neither adapter_model\.safetensors"):
        open_model(adapter)
    shutil.copy(adapter / "adapter_config.json", tmp_path / "base")
    with pytest.raises(UserError, match="an adapter of its own"):
        open_model(adapter)
