"""Whole models on the device that REGRAFT_TEST_DEVICE names, against float64 references on the CPU."""

import os
from copy import deepcopy

import pytest
import torch

import regraft
from regraft.execution.weights import load_model
from regraft.mixers.registry import BUILT_IN
from regraft.model import HybridCache
from tests.exporters.hybrids import save_hybrid

DEVICE = os.environ.get("REGRAFT_TEST_DEVICE")
pytestmark = pytest.mark.skipif(not DEVICE, reason="`make test-gpu` runs these")

# Each new shape compiles GPU kernels, so this is one example of each kind.
KINDS = ["attention", "window_with_kept_tokens", "window_with_sink_logits", "per_head_bounded"]
KINDS += ["compressed", "gdn", "kda", "mamba", "mamba2"]
EXAMPLES = {name: example for spec in BUILT_IN.values() for name, example in spec.examples.items()}
IDS = torch.randint(3, 259, (2, 80), generator=torch.Generator().manual_seed(0))
PROMPT = 70
# Of the error's norm over the reference's. A GPU multiplies float32 matrices with ten bits of precision.
TOLERANCE = 1e-2


@pytest.fixture(scope="module", params=KINDS)
def reference(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("device") / "hybrid"
    save_hybrid(folder, [EXAMPLES[request.param]] * 2, hidden_size=128, head_dim=32)
    return load_model(folder, dtype=torch.float32).to("cpu", torch.float64)


def error(found, wanted):
    return float((found.cpu().double() - wanted).norm() / wanted.norm())


def assert_near(found, wanted, tolerance=TOLERANCE):
    assert found.device.type == DEVICE
    assert error(found, wanted) <= tolerance


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_a_padded_prompt_in_two_chunks_and_then_decoding(reference, dtype, capsys):
    model, cache = deepcopy(reference).to(DEVICE, dtype), HybridCache()
    mask = torch.arange(IDS.shape[1]) >= torch.tensor([[0], [3]])
    ids, on_device, found = IDS.to(DEVICE), mask.to(DEVICE), []
    for start, stop in (0, 5), (5, PROMPT):
        found.append(model(ids[:, start:stop], attention_mask=on_device[:, :stop], cache=cache).logits)
    found += [model(token, cache=cache).logits for token in ids[:, PROMPT:].split(1, dim=1)]
    found, wanted = torch.cat(found, dim=1), reference(IDS, attention_mask=mask, use_cache=False).logits
    # Rounding to bfloat16 changes which tokens are kept and their codes, so the CPU's own error sets the scale.
    on_cpu = deepcopy(reference).to(dtype)(IDS, attention_mask=mask, use_cache=False).logits
    tolerance = max(TOLERANCE, 2 * error(on_cpu[:, 3:], wanted[:, 3:]))
    assert_near(found[:, 3:PROMPT], wanted[:, 3:PROMPT], tolerance)
    assert_near(found[:, PROMPT:], wanted[:, PROMPT:], tolerance)
    said = capsys.readouterr().err
    assert "without CUDA graphs" not in said and "one token at a time" not in said


def test_gradients_through_packed_documents(reference):
    def gradients(model):
        ids, positions = IDS.to(model.device), (torch.arange(IDS.shape[1], device=model.device) % 67).expand(2, -1)
        model.requires_grad_()(ids, position_ids=positions, labels=ids, use_cache=False).loss.backward()
        mixers = (each for name, each in model.named_parameters() if ".mixer." in name and each.grad is not None)
        return torch.cat([each.grad.flatten() for each in mixers])

    assert_near(gradients(deepcopy(reference).to(DEVICE, torch.float32)), gradients(deepcopy(reference)))


@pytest.mark.parametrize("flags", [{}, {"mixer": "gdn"}], ids=["default", "gdn"])
def test_a_tiny_retrofit(tmp_path, chats, flags):
    teacher = save_hybrid(tmp_path / "teacher", [None] * 4, hidden_size=128, head_dim=32)
    report = regraft.retrofit(teacher, tmp_path / "out", cache=0.6, context=512, tokens=3000, data=[chats], **flags)
    assert report.cache_ratio <= 0.6 and report.trained_tokens > 0
    with torch.no_grad():
        logits = load_model(tmp_path / "out")(IDS.to(DEVICE)).logits
    assert logits.device.type == DEVICE and logits.isfinite().all()
