"""A mixer that regraft does not know goes the whole way, with no edit to the package."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pytest
import torch
from transformers import AutoModelForCausalLM

import regraft
import regraft.model
from examples.mixers.moving_average import AverageSpec
from regraft.mixers import register_mixer

SURGERY = {"decoder": {"layers": {"1, 2": {"mixer": {"type": "average"}}}}}
ROWS = {"length": 64, "batch_tokens": 128}


@pytest.fixture(scope="module")
def student(tiny_llama, tmp_path_factory):
    regraft.convert(tiny_llama, out := tmp_path_factory.mktemp("average") / "student", SURGERY)
    return out


def test_it_is_converted_trained_saved_reloaded_and_generated_with(tiny_llama, student, chats, tmp_path):
    stages = [{"type": kind, "tokens": 1024, **ROWS} for kind in ("fit", "align", "distill")]
    config = {"stages": stages, "generated": {"share": 0}, "held_out": {"tokens": 256}, "dtype": "float32"}
    summary = regraft.distill(student, tmp_path / "out", teacher=tiny_llama, data=chats, config=config)
    assert summary.stages[-1].held_out.kl < 0.8 * summary.before.kl

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert [type(block.mixer).__name__ for block in model.blocks] == ["Attention", "Average", "Average", "Attention"]
    assert (model.blocks[1].mixer.rate != 1).all()
    prompt, greedy = torch.tensor([[5, 6, 7]]), {"max_new_tokens": 8, "eos_token_id": None}
    assert model.generate(prompt, **greedy).equal(model.generate(prompt, use_cache=False, **greedy))
    assert "".join(regraft.generate(tmp_path / "out", "Are cats", raw=True, max_new_tokens=8))


def test_a_search_can_offer_it(tiny_llama, chats, tmp_path, monkeypatch):
    monkeypatch.setattr("regraft.perf.bench._DECODE_SECONDS", 0)
    rows = {"length": 128, "texts": 1, "probes": 0}
    config = {"sample": rows, "check": rows, "fit_tokens": 256, "align_tokens": 256}
    found = regraft.search(
        tiny_llama, tmp_path / "found", method="swap", mixer="average", layers=2, data=chats, config=config
    )
    assert found.chosen.layers.count("average") == 2


def test_no_other_runtime_claims_it(student):
    obstacles = regraft.inspect(student).to_json()["obstacles"]
    assert all("average layers" in " ".join(found) for found in obstacles.values()), obstacles


def test_a_fresh_process_finds_it_by_its_entry_point(student, tmp_path):
    def inspect():
        path = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2] / "examples/mixers")])
        command = [sys.executable, "-m", "regraft", "inspect", student, "--json"]
        return subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)

    refused = inspect()
    assert refused.returncode == 2 and "unknown mixer 'average'" in refused.stderr and "install" in refused.stderr

    (installed := tmp_path / "average-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: average\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[regraft.mixers]\naverage = moving_average:AverageSpec\n")
    assert json.loads(inspect().stdout)["layers"] == ["attention", "average", "average", "attention"]


@pytest.mark.parametrize(
    ("name", "message"), [("gdn", "own names"), ("Mine", "lower case"), ("average", "both define")]
)
def test_a_name_that_cannot_work_is_refused(name, message):
    class Spec(AverageSpec):
        type: Literal[name] = name

    with pytest.raises(regraft.UserError, match=message):
        register_mixer(Spec)


def test_a_tensor_that_the_spec_does_not_list_is_named():
    class Forgetful(AverageSpec):
        def shapes(self, hidden):
            return {name: shape for name, shape in super().shapes(hidden).items() if name != "rate"}

    with pytest.raises(regraft.UserError, match="differ in: rate"):
        Forgetful(width=8).build(8)
