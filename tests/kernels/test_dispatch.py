"""What the kernels refuse, and which code they choose."""

import pytest
import torch

from regraft import kernels
from regraft.kernels import dispatch, reference
from tests.kernels.cases import CASES, as_tuple, delta_inputs, is_float, norm_inputs, with_floats


@pytest.mark.parametrize("case", CASES)
def test_a_wrong_shape_or_device_is_refused(case):
    name, make = CASES[case]
    inputs = make(length=5)
    for key in filter(lambda key: is_float(inputs[key]), inputs):
        for wrong in inputs[key][:1], inputs[key].to("meta"):
            with pytest.raises(ValueError, match=r" on \w+, not "):
                getattr(kernels, name)(**inputs | {key: wrong})


def test_heads_that_do_not_divide_are_refused():
    with pytest.raises(ValueError, match="3 key heads do not divide 4 value heads"):
        kernels.delta_rule(**delta_inputs(key_heads=3))


def test_an_unknown_activation_is_refused():
    with pytest.raises(ValueError, match="'gelu', not silu or sigmoid"):
        kernels.gated_rms_norm(**norm_inputs(), activation="gelu")


@pytest.mark.parametrize("case", CASES)
def test_float64_keeps_its_precision(case):
    name, make = CASES[case]
    inputs = with_floats(make(length=3), torch.Tensor.double)
    found, wanted = (as_tuple(getattr(backend, name)(**inputs)) for backend in (kernels, reference))
    torch.testing.assert_close(found, wanted, rtol=1e-14, atol=0)


@pytest.mark.parametrize(("device", "message"), [("mps", "no kernels for mps"), ("cuda", "pip install")])
def test_a_fall_back_to_the_reference_is_reported_once(device, message, monkeypatch, capsys):
    monkeypatch.setattr(dispatch, "find_spec", lambda name: None)
    dispatch._accelerator_backend.cache_clear()
    assert [dispatch._accelerator_backend(device) for _ in range(2)] == [reference] * 2
    dispatch._accelerator_backend.cache_clear()
    assert capsys.readouterr().err.count(message) == 1
