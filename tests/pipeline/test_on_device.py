"""The commands on the device that REGRAFT_TEST_DEVICE names, in the precision that they choose there."""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM

import regraft
from regraft.execution.weights import load_model
from regraft.surgery.placement import per_layer
from tests.events import stopped_at, update
from tests.exporters.hybrids import GDN, MAMBA2, WINDOW, save_hybrid
from tests.tiny_stock import save_tiny_stock
from tests.training.cases import assert_same_training, config, convert, stage, write_chats

DEVICE = os.environ.get("REGRAFT_TEST_DEVICE")
pytestmark = pytest.mark.skipif(not DEVICE, reason="`make test-gpu` runs these")

IDS = torch.randint(3, 259, (2, 300), generator=torch.Generator().manual_seed(0))
SHAPE = {"hidden_size": 128, "head_dim": 32}
RETROFITS = {"default": {}, "gdn": {"mixer": "gdn"}, "recurrent heads": {"recurrent": 0.25}}


def use(cli, out, teacher):
    """Run the commands that follow a retrofit."""
    status, reply, said = cli("generate", out, "Hello there. " * 20, "--max-new-tokens", 12)
    assert status == 0 and reply.removesuffix("\n") and "without CUDA graphs" not in said
    kl = regraft.eval(out, teacher, tasks=["likelihood"], context=512, tokens=512)["long_context"]["kl"]["value"]
    assert 0 < kl < 2
    assert regraft.bench(out, teacher, batches=[2], contexts=[500])["cache_ratio"] < 0.8


@pytest.mark.parametrize("name", RETROFITS)
def test_a_retrofit_and_its_use(name, tmp_path, chats, cli):
    teacher, out = save_hybrid(tmp_path / "teacher", [None] * 4, **SHAPE), tmp_path / "out"
    report = regraft.retrofit(teacher, out, cache=0.6, context=512, tokens=3000, data=[chats], **RETROFITS[name])
    assert report.cache_ratio <= 0.6 and report.trained_tokens > 0
    with torch.no_grad():
        logits = load_model(out)(IDS.to(DEVICE)).logits
    assert logits.device.type == DEVICE and logits.isfinite().all()
    use(cli, out, teacher)


def test_a_retrofit_of_a_model_that_runs_in_its_own_class(tmp_path, cli):
    teacher, out = save_tiny_stock(tmp_path / "teacher", "gemma2"), tmp_path / "out"
    regraft.retrofit(teacher, out, cache=0.7, context=512)
    assert regraft.inspect(out).architecture.stock_class
    with torch.no_grad():
        model = regraft.attach(AutoModelForCausalLM.from_pretrained(teacher), out)
        wanted, found = model(IDS).logits, model.to(DEVICE)(IDS.to(DEVICE)).logits
    assert (found.cpu() - wanted).norm() < 0.01 * wanted.norm()
    use(cli, out, teacher)


def test_a_stopped_distillation_ends_as_an_unbroken_one(tiny_llama, tmp_path):
    student = convert(tiny_llama, per_layer([WINDOW, {"type": "mamba"}, None, None]), tmp_path / "student")
    stages = stage("fit", 2), stage("align", 3), stage("distill", 4), stage("on_policy", 2, length=48, batch_tokens=192)
    settings = config(write_chats(tmp_path / "chats.jsonl"), *stages, hardware={"save_minutes": 0})
    run = {"student": student, "teacher": tiny_llama, "config": settings}
    with stopped_at(update, 8):
        regraft.distill(**run, out=tmp_path / "resumed")
    for name in "resumed", "unbroken":
        regraft.distill(**run, out=tmp_path / name)
    assert_same_training(tmp_path / "resumed", tmp_path / "unbroken", student)


@pytest.mark.parametrize("mixer", [GDN, MAMBA2, WINDOW], ids=["gdn", "mamba2", "window"])
def test_an_export_passes_its_own_check(mixer, tmp_path):
    hybrid = save_hybrid(tmp_path / "hybrid", [mixer, None], **SHAPE)
    regraft.export(hybrid, tmp_path / "out", format="transformers")
    with torch.no_grad():
        wanted = load_model(hybrid, dtype=torch.float32).cpu()(IDS).logits
        found = AutoModelForCausalLM.from_pretrained(tmp_path / "out").to(DEVICE)(IDS.to(DEVICE)).logits
    assert (found.cpu() - wanted).norm() < 0.01 * wanted.norm()
