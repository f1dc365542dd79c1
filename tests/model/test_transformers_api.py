import json
import subprocess
import sys
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

from regraft.errors import UserError
from regraft.execution.weights import load_model
from regraft.model import HybridCache
from regraft.model.tokenizer import load_tokenizer
from regraft.surgery.blueprint import open_model

IDS = torch.arange(10, 22)[None]
MIXERS = {"full": {"type": "attention"}, "near": {"type": "attention", "window_size": 2}, "gdn": {"type": "gdn"}}


@pytest.fixture(scope="module")
def supernet(tiny_llama, tmp_path_factory):
    mixer = {
        "type": "stochastic",
        "mixers": MIXERS,
        "sampling_strategy": "weighted",
        "sampling_weights": {"full": 1, "near": 3, "gdn": 0},
    }
    surgery = {"decoder": {"block": {"mixer": mixer}}, "placements": {"fast": ["near", "full", "gdn", "near"]}}
    out = tmp_path_factory.mktemp("supernet") / "out"
    open_model(tiny_llama).apply(surgery).write(out)
    return out


def test_the_shim_loads_without_importing_regraft_and_survives_saving(supernet, tmp_path):
    program = f"""
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained({str(supernet)!r}, trust_remote_code=True)
model.save_pretrained({str(tmp_path / "again")!r})
print(type(model).__module__)
"""
    environment = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    printed = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert printed.stdout.strip() == "regraft.model.causal_lm", printed.stderr
    code = [{path.name: path.read_text() for path in folder.glob("*.py")} for folder in (supernet, tmp_path / "again")]
    maps = [json.loads((folder / "config.json").read_text())["auto_map"] for folder in (supernet, tmp_path / "again")]
    assert code[0] == code[1] and maps[0] == maps[1]
    assert open_model(tmp_path / "again").architecture == open_model(supernet).architecture


def test_loss_and_hidden_states_are_the_stock_models(tiny_llama):
    mask = torch.tensor([[0, 0] + [1] * 10])
    inputs = {"attention_mask": mask, "labels": IDS.masked_fill(IDS < 14, -100), "output_hidden_states": True}
    ours = load_model(tiny_llama, dtype=torch.float32)(IDS, **inputs)
    stock = AutoModelForCausalLM.from_pretrained(tiny_llama)(IDS, **inputs)
    torch.testing.assert_close(ours.loss, stock.loss)
    for actual, expected in zip(ours.hidden_states, stock.hidden_states, strict=True):
        torch.testing.assert_close(actual[:, 2:], expected[:, 2:], atol=1e-4, rtol=1e-4)


def test_generation_continues_from_its_own_cache(supernet):
    model = load_model(supernet, dtype=torch.float32, placement="fast")
    first = model.generate(IDS, max_new_tokens=3, return_dict_in_generate=True)
    longer = torch.cat([first.sequences, IDS[:, :4]], dim=1)
    assert model.generate(longer, cache=first.cache, max_new_tokens=4).equal(model.generate(longer, max_new_tokens=4))


def test_a_placement_is_chosen_at_load_time(supernet):
    assert AutoModelForCausalLM.from_pretrained(supernet).model.placement == ("full",) * 4
    fast = AutoModelForCausalLM.from_pretrained(supernet, placement="fast")
    assert fast.model.placement == ("near", "full", "gdn", "near")
    with pytest.raises(UserError, match="fast"):
        fast.set_placement("fsat")


def test_training_samples_by_weight_and_evaluation_returns_to_the_main_mixer(supernet):
    model, drawn = load_model(supernet).train(), Counter()
    torch.manual_seed(0)
    for _ in range(50):
        model(IDS[:, :2])
        drawn.update(model.model.placement)
    assert drawn.keys() == {"full", "near"} and 130 < drawn["near"] < 170
    assert model.eval().model.placement == ("full",) * 4


def test_misuse_is_named(supernet):
    model = load_model(supernet)
    cache = model(IDS).cache
    mistakes = {
        "empty": {"input_ids": IDS[:, :0]},
        "HybridCache": {"cache": DynamicCache()},
        "holds 1 rows": {"input_ids": IDS.repeat(2, 1), "cache": cache},
        "attention_mask has shape": {"attention_mask": torch.ones(1, 1, 12, 12)},
        "Packed documents": {"position_ids": torch.arange(12)[None] % 6, "cache": HybridCache()},
        "vision encoder": {"pixel_values": torch.ones(1, 3, 4, 4)},
    }
    for message, inputs in mistakes.items():
        with pytest.raises(UserError, match=message):
            model(**{"input_ids": IDS} | inputs)
    model.set_placement("fast")
    with pytest.raises(UserError, match="another placement"):
        model(IDS, cache=cache)


def test_a_written_model_is_a_whole_checkpoint(supernet, tmp_path):
    model = load_model(supernet, dtype=torch.float32)
    open_model(supernet).write_into(tmp_path)
    again = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert again(IDS).logits.equal(model(IDS).logits)
    assert again.lm_head.weight is again.model.embed_tokens.weight
    assert again.generation_config.eos_token_id == [2, 0]
    assert load_tokenizer(tmp_path).chat_template == load_tokenizer(supernet).chat_template
