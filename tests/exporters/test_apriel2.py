import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from regraft.exporters.export import export
from regraft.surgery.blueprint import open_model

CASES = [
    "attention_gqa_bias",
    "sliding_window",
    "gdn",
    "kda",
    "kda_sigmoid_gate",
    "mamba_repeat_before_conv",
    "mamba_repeat_after_conv",
    "stochastic_supernet",
    "pattern_hybrid",
    "llava_converted",
    "qwen2_surgery",
]


def assert_contains(found, expected, path="config"):
    if not isinstance(expected, dict):
        assert found == expected, path
        return
    for key, value in expected.items():
        assert_contains(found.get(key), value, f"{path}.{key}")


@pytest.mark.parametrize("case", CASES)
def test_a_golden_checkpoint_round_trips(shared, tmp_path, case):
    golden = shared / "golden" / case
    open_model(golden).write(tmp_path / "ours")
    assert export(tmp_path / "ours", tmp_path / "back", "apriel2").largest_difference == 0

    before, after = (load_file(folder / "model.safetensors") for folder in (golden, tmp_path / "back"))
    assert before.keys() == after.keys()
    assert all(np.array_equal(before[name], after[name]) for name in before)

    original, written = ((folder / "config.json").read_text() for folder in (golden, tmp_path / "back"))
    assert_contains({"use_cache": True} | json.loads(written), json.loads(original))
    assert not any(word in written for word in ("regraft", "sink_tokens", "placements", "format_version"))


def test_absent_token_ids_do_not_become_apriel2s_defaults(tiny_llama, tmp_path):
    export(open_model(tiny_llama).apply({"bos_token_id": None}), tmp_path / "out", "apriel2")
    assert open_model(tmp_path / "out").architecture.bos_token_id is None


def test_rounding_is_reported(tiny_llama, tmp_path):
    assert 0 < export(tiny_llama, tmp_path / "out", "apriel2", dtype="bfloat16").largest_difference < 2**-8
    assert {weight.dtype for weight in open_model(tmp_path / "out").plan.values()} == {"bfloat16"}
