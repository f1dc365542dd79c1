import pytest
import torch

from regraft.mixers.attention.spec import NO_SINK, AttentionSpec
from regraft.mixers.span import Span
from regraft.training.sinks import fit_sinks

HIDDEN, WINDOW = 24, 8
SHAPE = {"heads": 4, "head_groups": 2, "head_size": 8, "rotary": {"type": "mistral_1d", "theta": 1e8}}


def texts(count, length):
    """Channel 0 marks a first token, and channel 1 is a constant."""
    hidden = torch.randn(count, length, HIDDEN)
    hidden[..., 0], hidden[..., 1] = 0, 1
    hidden[:, 0] = 6 * torch.eye(HIDDEN)[0]
    return hidden


@pytest.fixture
def teacher():
    """Every head attends to the first token through its slowest channel, by an amount that depends on the query."""
    torch.manual_seed(0)
    teacher = AttentionSpec(**SHAPE, add_linear_biases=True).build(HIDDEN).requires_grad_(False)
    teacher.k_proj.weight.view(2, 8, -1)[:, 3, 0] = 1.5
    teacher.q_proj.weight.view(4, 8, -1)[:, 3, 1] = 2
    return teacher


def window_of(teacher, **fields):
    window = AttentionSpec(**SHAPE, window_size=WINDOW, add_linear_biases=True, **fields).build(HIDDEN)
    window.load_state_dict(teacher.state_dict(), strict=False)
    return window.requires_grad_(False)


def test_unfitted_sink_logits_change_nothing(teacher):
    hidden, span, window = texts(2, 40), Span.plain(2, 40), window_of(teacher, sink_logit=True)
    assert (window.sink_logits == NO_SINK).all()
    torch.testing.assert_close(window(hidden, span), window_of(teacher)(hidden, span))


@torch.no_grad()
def test_fitted_sink_logits_stand_in_for_the_first_token_and_do_not_count_it_twice(teacher):
    window, inputs = window_of(teacher, sink_logit=True), [texts(16, 64), texts(64, 7), texts(4, 1)]
    fitted = fit_sinks(window, inputs, [Span.plain(*each.shape[:2]) for each in inputs])
    window.load_state_dict(fitted, strict=False)
    hidden, span = texts(8, 64), Span.plain(8, 64)
    plain, ours = ((each(hidden, span) - teacher(hidden, span)).square() for each in (window_of(teacher), window))
    missed = plain[:, WINDOW:].mean()
    assert ours[:, WINDOW:].mean() < 0.05 * missed and ours[:, :WINDOW].mean() < 0.05 * missed


@torch.no_grad()
def test_a_fit_that_does_worse_than_a_plain_window_is_dropped(teacher, monkeypatch):
    def go_astray(optimizer, closure):
        for unknown in optimizer.param_groups[0]["params"]:
            unknown += 50

    monkeypatch.setattr(torch.optim.LBFGS, "step", go_astray)
    window, inputs = window_of(teacher, sink_logit=True), [texts(4, 64)]
    fitted = fit_sinks(window, inputs, [Span.plain(4, 64)])
    assert (fitted.pop("sink_logits") == NO_SINK / 2).all()
    assert all(torch.equal(tensor, window.get_parameter(name)) for name, tensor in fitted.items())


@torch.no_grad()
def test_unusual_first_tokens_keep_their_output(teacher):
    def first_token_error(calibration):
        window = window_of(teacher, sink_logit=True)
        fitted = fit_sinks(window, calibration, [Span.plain(*each.shape[:2]) for each in calibration])
        window.load_state_dict(fitted, strict=False)
        return (window(fresh, Span.plain(256, 1)) - teacher(fresh, Span.plain(256, 1))).square().mean()

    usual, (seen, fresh) = [texts(4, 64)], texts(512, 1).add_(torch.randn(512, 1, HIDDEN)).chunk(2)
    assert first_token_error([*usual, seen]) < 0.5 * first_token_error(usual)
