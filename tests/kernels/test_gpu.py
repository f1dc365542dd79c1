"""The GPU kernels against their references: on a GPU, or on a CPU under Triton's interpreter."""

import pytest
import torch

from regraft import kernels
from regraft.kernels import dispatch, reference
from tests.kernels.cases import (
    CASES,
    as_tuple,
    assert_matches_reference,
    delta_inputs,
    scan_inputs,
    slice_of_wider,
    starts_at,
    with_floats,
)
from tests.kernels.interpreter import DEVICE, import_interpreted_kernels, needs_triton

pytestmark = needs_triton
# A GPU multiplies float32 matrices with ten bits of precision.
TOLERANCE = 5e-3 if DEVICE == "cuda" else 1e-5
SIZES = {"delta_rule": {"key_heads": 1, "heads": 2, "key_size": 16, "value_size": 32}, "selective_scan": {"groups": 2}}
SIZES["linear_attention"] = SIZES["delta_rule"]


@pytest.fixture(scope="module", autouse=True)
def gpu_backend():
    with pytest.MonkeyPatch.context() as patch:
        if DEVICE == "cpu":
            interpreted = import_interpreted_kernels()
            patch.setattr(dispatch, "_backend", lambda x: interpreted)
        else:
            import fla  # noqa: F401  without it, the references would be tested against themselves
        yield


def on_device(inputs):
    return {key: value.to(DEVICE) if torch.is_tensor(value) else value for key, value in inputs.items()}


def small(case, **sizes):
    name, make = CASES[case]
    return name, make(**SIZES.get(name, {}), **sizes)


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_over_a_chunk_boundary(case):
    name, inputs = small(case, batch=1, length=66)
    assert_matches_reference(kernels, name, on_device(inputs), TOLERANCE)


@pytest.mark.parametrize("case", ["gdn", "kda", "mamba2", "scan", "conv"])
@pytest.mark.parametrize("continued", [False, True])
def test_packed_documents(case, continued):
    name, inputs = small(case, batch=2, length=7)
    inputs = {key: value for key, value in inputs.items() if continued or key not in ("state", "history", "bias")}
    assert_matches_reference(kernels, name, on_device(inputs | {"starts": starts_at(7, [0], [2])}), TOLERANCE)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("length", [1, 3])
def test_decoding(case, length):
    name, inputs = small(case, length=length)
    inputs = on_device(inputs)
    with torch.inference_mode():
        found = as_tuple(getattr(kernels, name)(**inputs))
    torch.testing.assert_close(found, as_tuple(getattr(reference, name)(**inputs)), rtol=TOLERANCE, atol=TOLERANCE)


@pytest.mark.parametrize("case", ["gdn", "kda", "mamba2", "scan"])
def test_strong_decay(case):
    name, inputs = small(case, batch=1, length=20)
    key, value = ("step", 27.6) if case == "scan" else ("log_decay", -27.6)
    inputs[key][:, :12] = value
    assert_matches_reference(kernels, name, on_device(inputs), max(TOLERANCE, 1e-4))


@pytest.mark.parametrize("case", ["gdn", "mamba2", "scan", "conv", "norm"])
def test_half_activations_with_float32_parameters(case):
    name, inputs = small(case, batch=1, length=5)
    halves = {key: inputs[key].half() for key in inputs.keys() & {"q", "k", "v", "x", "b", "c", "gate", "history"}}
    found = assert_matches_reference(kernels, name, on_device(inputs | halves), 5e-3)
    assert found["output"].dtype == torch.float16
    assert "state" not in found or found["state"].dtype == torch.float32


@pytest.mark.parametrize("case", ["gdn", "mamba2", "scan", "conv", "norm"])
def test_slices_of_a_fused_projection(case):
    name, inputs = small(case, length=3)
    inputs.pop("history", None)
    assert_matches_reference(kernels, name, with_floats(on_device(inputs), slice_of_wider), TOLERANCE)


def test_mamba_2_trains_where_fla_refuses_one_decay_a_head(monkeypatch):
    monkeypatch.setattr("regraft.kernels.gpu.library.IS_NVIDIA_HOPPER", True)
    monkeypatch.setattr("regraft.kernels.gpu.library.TRITON_ABOVE_3_7_1", False)
    monkeypatch.setattr("fla.ops.common.chunk_o.IS_NVIDIA_HOPPER", True)
    monkeypatch.setattr("fla.ops.common.chunk_o.TRITON_ABOVE_3_7_1", False)
    name, inputs = small("mamba2", batch=1, length=66)
    assert_matches_reference(kernels, name, on_device(inputs | {"starts": starts_at(66, [2])}), TOLERANCE)


def test_a_sigmoid_gate():
    name, inputs = small("norm", length=3)
    assert_matches_reference(kernels, name, on_device(inputs | {"activation": "sigmoid"}), TOLERANCE)


@pytest.mark.parametrize("size", [6, 16, 64])
def test_scan_state_sizes(size):
    assert_matches_reference(kernels, "selective_scan", on_device(scan_inputs(1, 3, 2, 4, size)), TOLERANCE)


def test_keys_too_wide_for_fla_take_the_reference_and_say_so_once(capsys):
    for _ in range(2):
        assert_matches_reference(kernels, "delta_rule", on_device(delta_inputs(1, 2, key_size=257)), TOLERANCE)
    assert capsys.readouterr().err.count("one token at a time") == 1
