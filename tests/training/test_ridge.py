import math

import pytest
import torch

from regraft.training.ridge import Regression


def regress(inputs, targets, prior, pieces=1):
    regression = Regression(inputs.shape[1], targets.shape[1], torch.device("cpu"))
    for number, rows in enumerate(torch.arange(len(inputs)).tensor_split(2 * pieces)):
        regression.add(number // pieces, inputs[rows], targets[rows])
    return regression.solve(prior)


@pytest.fixture
def truth():
    torch.manual_seed(0)
    return torch.randn(5, 20)


def test_a_large_sample_gives_least_squares_however_it_is_streamed(truth):
    inputs = torch.randn(4000, 20)
    targets = inputs @ truth.T + 0.5 * torch.randn(4000, 5)
    exact = torch.linalg.lstsq(inputs, targets).solution.T
    for pieces in (1, 7):
        weight, error = regress(inputs, targets, torch.zeros(5, 20), pieces)
        torch.testing.assert_close(weight, exact, atol=2e-3, rtol=0)
        assert error == pytest.approx(float((inputs @ weight.T - targets).norm() / targets.norm()) ** 2, rel=0.03)


@pytest.mark.parametrize("rows", [1, 10, 20, 30, 60])
def test_a_small_noisy_sample_does_not_spoil_good_weights(truth, rows):
    inputs = torch.randn(rows, 20)
    weight, _ = regress(inputs, inputs @ truth.T + torch.randn(rows, 5), truth)
    assert (weight - truth).norm() < 0.05 * truth.norm()


def test_what_holds_for_one_document_alone_is_not_learnt(truth):
    inputs, quirks = torch.randn(2, 500, 20), torch.randn(5, 20) * torch.tensor([1.0, -0.5])[:, None, None]
    weight, _ = regress(inputs.flatten(0, 1), (inputs @ (truth + quirks).mT).flatten(0, 1), truth)
    torch.testing.assert_close(weight, truth, atol=1e-3, rtol=0)


def test_directions_that_the_sample_lacks_keep_their_weights(truth):
    inputs = torch.randn(500, 20) * (torch.arange(20) < 15)
    weight, _ = regress(inputs, inputs @ truth.T, torch.ones(5, 20))
    torch.testing.assert_close(weight, torch.cat([truth[:, :15], torch.ones(5, 5)], 1), atol=1e-2, rtol=0)


@pytest.mark.parametrize("value", [0.0, math.nan, math.inf])
def test_useless_statistics_change_nothing(truth, value):
    weight, error = regress(torch.full((100, 20), value), torch.randn(100, 5), truth)
    assert torch.equal(weight, truth) and math.isnan(error)


def test_a_gpus_float32_eigenvectors_choose_as_good_a_penalty(monkeypatch):
    torch.manual_seed(0)
    mixing, truth = torch.randn(96, 96) * torch.logspace(0, -4, 96)[:, None], torch.randn(5, 96)
    inputs, fresh = torch.randn(2, 300, 96) @ mixing
    targets = inputs @ truth.T + 0.3 * torch.randn(300, 5)

    def miss():
        return float((fresh @ (regress(inputs, targets, torch.zeros(5, 96))[0] - truth).T).square().mean())

    wide, eigh = miss(), torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda gram: eigh(gram.float()))
    assert miss() < 1.05 * wide < 0.3**2
