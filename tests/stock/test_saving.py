"""Saving a stock model with its overlay, and loading checkpoints: through the shim, and plain."""

import importlib.util
import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, pipeline

import regraft
from regraft import UserError
from regraft.checkpoint.reader import locate
from regraft.stock.loading import load_stock
from tests.stock.test_attach import TOKENS, assert_close, attached
from tests.tiny import tiny_tokenizer
from tests.tiny_stock import save_tiny_stock, tiny_stock

pytestmark = pytest.mark.usefixtures("without_gradients")


def load(folder):
    return load_stock(locate(folder), torch.float32, "cpu")


def edit_config(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.mark.parametrize(
    ("model_type", "auto"),
    [("olmo3", AutoModelForCausalLM), ("llama4", AutoModelForImageTextToText), ("llama4", AutoModelForCausalLM)],
)
def test_a_saved_model_loads_with_its_overlay_and_the_teacher_stays_plain(tmp_path, model_type, auto):
    teacher, model = save_tiny_stock(tmp_path / "teacher", model_type), attached(model_type)
    model.save_pretrained(out := tmp_path / "out")
    assert (out / "model.safetensors").read_bytes() == (teacher / "model.safetensors").read_bytes()
    assert "regraft|" not in (out / "config.json").read_text()
    loaded, plain = (auto.from_pretrained(each, trust_remote_code=True) for each in (out, teacher))
    assert type(loaded) is type(plain)
    assert_close(loaded(TOKENS).logits, model(TOKENS).logits)
    for each in (plain, load(out)):
        assert_close(each(TOKENS).logits, tiny_stock(model_type)(TOKENS).logits)

    loaded.save_pretrained(out)  # over the files that it came from
    assert_close(regraft.attach(plain, out)(TOKENS).logits, model(TOKENS).logits)
    regraft.detach(loaded).save_pretrained(tmp_path / "detached")
    assert not {"auto_map", "regraft_overlay"} & json.loads((tmp_path / "detached/config.json").read_text()).keys()


def test_the_shim_finds_the_overlay_of_a_model_on_the_hub_and_under_an_adapter(tmp_path):
    model, repository, commit = attached(), tmp_path / "models--someone--hybrid", "0" * 40
    model.save_pretrained(snapshot := repository / "snapshots" / commit)
    options = {"cache_dir": tmp_path, "revision": commit, "local_files_only": True, "trust_remote_code": True}
    loaded = AutoModelForCausalLM.from_pretrained("someone/hybrid", **options)
    assert_close(loaded(TOKENS).logits, model(TOKENS).logits)

    loaded = AutoModelForCausalLM.from_pretrained(snapshot, trust_remote_code=True)
    adapted = peft.get_peft_model(loaded, peft.LoraConfig(init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "adapter", trust_remote_code=True)
    assert_close(loaded(TOKENS).logits, adapted(TOKENS).logits)


def test_a_pipeline_runs_on_the_overlay_or_fails(tmp_path):
    model, tokenizer, text = attached(), tiny_tokenizer(), "A text of more than a few blocks."
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    options = {"max_new_tokens": 8, "do_sample": False}
    wanted = model.generate(**tokenizer(text, return_tensors="pt"), **options)[0].tolist()
    reply = pipeline("text-generation", str(tmp_path), trust_remote_code=True)(text, return_tensors=True, **options)
    assert reply[0]["generated_token_ids"] == wanted
    (tmp_path / "overlay/overlay.safetensors").unlink()
    with pytest.raises(UserError, match=r"overlay of .* cannot be read"):
        pipeline("text-generation", str(tmp_path), trust_remote_code=True)


def test_a_checkpoint_that_would_be_filled_at_random_is_refused(tmp_path):
    edit_config(save_tiny_stock(tmp_path, "llama"), intermediate_size=50)
    with pytest.raises(UserError, match=r"another shape .* model.layers.0.mlp.down_proj.weight and 11 more"):
        load(tmp_path)
    edit_config(tmp_path, intermediate_size=48)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(
        {name: x.clone() for name, x in tensors.items() if name != "lm_head.weight"}, tmp_path / "model.safetensors"
    )
    with pytest.raises(UserError, match=r"lacks lm_head\.weight"):
        load(tmp_path)


def test_no_code_is_taken_from_a_checkpoint(tmp_path):
    edit_config(save_tiny_stock(tmp_path, "llama"), attn_implementation="someone/kernel")
    assert load(tmp_path).config._attn_implementation == "sdpa"
    edit_config(tmp_path, model_type="novel", auto_map={"AutoConfig": "novel.Config"})
    with pytest.raises(UserError, match=r"'novel'.* remote code"):
        load(tmp_path)


@pytest.mark.skipif(importlib.util.find_spec("gptqmodel") is not None, reason="the library is installed")
def test_a_missing_library_is_named(tmp_path):
    edit_config(save_tiny_stock(tmp_path, "llama"), quantization_config={"quant_method": "awq", "bits": 4})
    with pytest.raises(UserError, match=r"awq weights, which need gptqmodel.* install 'regraft\[gptq\]'"):
        load(tmp_path)
