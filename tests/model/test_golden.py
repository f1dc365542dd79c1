"""The reference implementation's checkpoints, converted and loaded as a user would, give its logits."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import regraft.model  # noqa: F401
from regraft.errors import UserError
from regraft.execution.weights import load_model
from regraft.surgery.convert import convert

CASES = [
    "apriel_h1",
    "attention_gqa_bias",
    "gdn",
    "kda",
    "kda_sigmoid_gate",
    "llava_converted",
    "llava_source",
    "mamba_repeat_after_conv",
    "mamba_repeat_before_conv",
    "pattern_hybrid",
    "qwen2_source",
    "qwen2_surgery",
    "sliding_window",
    "stochastic_supernet",
]


def test_every_golden_checkpoint_is_a_case(shared):
    assert sorted(path.parent.name for path in shared.glob("golden/*/expected.safetensors")) == CASES


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_logits(case, shared, tmp_path):
    expected = load_file(shared / "golden" / case / "expected.safetensors")
    inputs = {name: expected[name] for name in ("input_ids", "pixel_values", "image_sizes") if name in expected}
    convert(shared / "golden" / case, tmp_path / "out")
    for name in [name for name in expected if name.startswith("logits")]:
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "out", placement=name.partition(".")[2] or None)
        torch.testing.assert_close(model(**inputs).logits, expected[name], atol=1e-4, rtol=0)


@pytest.fixture
def llava(shared):
    inputs = load_file(shared / "golden/llava_source/expected.safetensors")
    del inputs["logits"]
    return load_model(shared / "golden/llava_source", dtype=torch.float32), inputs


def test_images_reach_generation_through_the_cache(llava):
    model, inputs = llava
    settings = {"max_new_tokens": 3, "suppress_tokens": [10], "output_logits": True, "return_dict_in_generate": True}
    cached = model.generate(**inputs, **settings)
    whole = model(**inputs | {"input_ids": cached.sequences[:, :-1]}).logits[:, -3:]
    torch.testing.assert_close(torch.stack(cached.logits, dim=1), whole, atol=1e-4, rtol=0)


def test_image_tokens_must_match_the_patches(llava):
    model, inputs = llava
    with pytest.raises(UserError, match="has 0 image tokens"):
        model(**inputs | {"input_ids": torch.ones_like(inputs["input_ids"])})
