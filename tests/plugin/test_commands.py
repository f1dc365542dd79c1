"""The commands that cards give for vLLM. tests_serving runs each way that they name."""

import json
import shlex

import pytest

from regraft.exporters.runtimes import serve_with_overlay
from regraft.report.serving import serving
from regraft.stock.attach import attach
from tests.tiny import tiny_tokenizer
from tests.tiny_stock import tiny_overlay, tiny_stock


def saved_hybrid(folder, model_type):
    model = tiny_stock(model_type)
    attach(model, tiny_overlay(model)).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def test_an_overlays_path_and_a_teachers_revision_survive_the_shell():
    *command, option = shlex.split(serve_with_overlay("lab/model@v2", 'it\'s a "folder"'))
    assert command == ["vllm", "serve", "lab/model", "--revision", "v2", "--hf-overrides"]
    assert json.loads(option) == {"regraft_overlay": 'it\'s a "folder"'}


@pytest.mark.parametrize(("model_type", "flags"), [("gemma2", ""), ("gemma3", " --language-model-only")])
def test_a_hybrid_in_a_stock_class_is_served_as_it_is_or_on_another_checkpoint(tmp_path, model_type, flags):
    _, python, *others = serving(saved_hybrid(tmp_path, model_type)).routes
    served = [usage for usage in others if "vllm serve" in usage.code]
    assert "trust_remote_code=True" in python.code
    assert [usage.code.splitlines()[-1] for usage in served] == [
        f"vllm serve .{flags}",
        f"""vllm serve TEACHER --hf-overrides '{{"regraft_overlay": "."}}'{flags}""",
    ]
    assert "never on a GPU" in served[0].note


def test_a_shared_cache_is_refused_by_name(tmp_path):
    refusals = serving(saved_hybrid(tmp_path, "gemma4_text")).refusals
    assert "cannot share a compressed cache" in refusals["vLLM with regraft's plugin"][0]
