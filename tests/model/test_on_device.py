"""Whole models on the device that REGRAFT_TEST_DEVICE names, against float64 references on the CPU."""

import os
from copy import deepcopy

import pytest
import torch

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


def median_error(found, wanted):
    """Over tokens. Rounding to bfloat16 changes which tokens are kept, and that moves a few outputs by a half."""
    return float(((found.cpu().double() - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median())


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
    assert found.device.type == DEVICE and found[:, 3:].isfinite().all()
    on_cpu = deepcopy(reference).to(dtype)(IDS, attention_mask=mask, use_cache=False).logits
    measure = error if dtype == torch.float32 else median_error
    tolerance = max(TOLERANCE, 2 * measure(on_cpu[:, 3:], wanted[:, 3:]))
    for part in slice(3, PROMPT), slice(PROMPT, None):
        assert measure(found[:, part], wanted[:, part]) <= tolerance
    said = capsys.readouterr().err
    assert "without CUDA graphs" not in said and "one token at a time" not in said


def test_gradients_through_packed_documents(reference):
    def gradients(model):
        ids, positions = IDS.to(model.device), (torch.arange(IDS.shape[1], device=model.device) % 67).expand(2, -1)
        model.requires_grad_()(ids, position_ids=positions, labels=ids, use_cache=False).loss.backward()
        mixers = (each for name, each in model.named_parameters() if ".mixer." in name and each.grad is not None)
        return torch.cat([each.grad.flatten() for each in mixers])

    found = gradients(deepcopy(reference).to(DEVICE, torch.float32))
    assert found.device.type == DEVICE and error(found, gradients(deepcopy(reference))) <= TOLERANCE
