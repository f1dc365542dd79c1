import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from regraft.exporters.teacher_config import teacher_config
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer
from tests.families import FAMILIES, MULTIMODAL, save_tiny_family

CACHE = {"cache": {"heads": [{"kept": [96, 40, 16], "key_bits": 6, "value_bits": 3}]}}
TOKENS = torch.arange(3, 43)[None]


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3", *sorted(FAMILIES.keys() - {*MULTIMODAL})])
def test_a_cached_model_is_described_as_its_teacher(tmp_path, model_type):
    folder = save_tiny_family(tmp_path, model_type, **{"sliding_window": None} if model_type == "mistral" else {})
    hybrid = open_model(folder).apply(per_layer([None, CACHE, None, CACHE]))
    config = teacher_config(hybrid.architecture, model_type)
    assert config["model_type"] == model_type
    described = AutoModelForCausalLM.from_pretrained(folder, config=AutoConfig.for_model(**config))
    assert config["architectures"] == [type(described).__name__]
    torch.testing.assert_close(described(TOKENS).logits, AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits)


@pytest.mark.parametrize("mixer", [{"type": "gdn"}, {"window_size": 4, "sink_tokens": 1}, {"softmax_scale": 0.3}])
def test_no_stock_class_stands_for_a_model_that_it_would_change(tmp_path, mixer):
    hybrid = open_model(save_tiny_family(tmp_path, "llama")).apply(per_layer([None, CACHE, None, mixer]))
    assert teacher_config(hybrid.architecture, "llama") is None
