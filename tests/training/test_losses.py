import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from regraft.execution.head import CHUNK_LOGITS, Logits
from regraft.training.losses import logit_losses

NAMES = ["reverse_kl", "forward_kl", "jensen_shannon", "cross_entropy"]
VOCABULARY, WIDTH = 11, 6


def by_definition(logits, reference, targets, temperature):
    p, q = ((each.double() / temperature).softmax(-1) for each in (logits, reference))

    def kl(a, b):
        return (a * (a / b).log()).sum() * temperature**2

    return {
        "reverse_kl": kl(p, q),
        "forward_kl": kl(q, p),
        "jensen_shannon": (kl(p, (p + q) / 2) + kl(q, (p + q) / 2)) / 2,
        "cross_entropy": torch.nn.functional.cross_entropy(logits.double(), targets, reduction="sum"),
    }


def example(tokens, scale=1.0):
    torch.manual_seed(tokens)
    student = Logits(
        (scale * torch.randn(tokens, WIDTH)).requires_grad_(), torch.randn(VOCABULARY, WIDTH).requires_grad_()
    )
    teacher = Logits(scale * torch.randn(tokens, 4), torch.randn(VOCABULARY, 4))
    return student, teacher, torch.randint(VOCABULARY, (tokens,))


@pytest.fixture(autouse=True, scope="module")
def chunks_of_four_rows():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(CHUNK_LOGITS, "cpu", 4 * VOCABULARY)
        yield


@given(
    tokens=st.integers(1, 13),
    weights=st.dictionaries(st.sampled_from(NAMES), st.sampled_from([0.3, 1.0, 2.0]), min_size=1),
    temperature=st.sampled_from([1.0, 0.7, 2.0]),
)
def test_values_and_gradients_are_those_of_the_definitions(tokens, weights, temperature):
    student, teacher, targets = example(tokens)
    total, each = logit_losses(student, teacher, targets, weights, temperature)
    expected = by_definition(student.hidden @ student.head.T, teacher.hidden @ teacher.head.T, targets, temperature)
    expected_total = sum(weight * expected[name] for name, weight in weights.items())

    for name in weights:
        assert each[name].item() == pytest.approx(expected[name].item(), rel=1e-4)
    assert total.item() == pytest.approx(expected_total.item(), rel=1e-4)
    inputs = [student.hidden, student.head]
    ours, theirs = (torch.autograd.grad(0.5 * loss, inputs) for loss in (total, expected_total))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_extreme_logits_stay_finite():
    student, teacher, targets = example(9, scale=1e3)
    total, _ = logit_losses(student, teacher, targets, dict.fromkeys(NAMES, 1.0))
    total.backward()
    assert total.isfinite() and student.hidden.grad.isfinite().all()


def test_logits_are_never_held_whole_nor_made_twice():
    class Largest(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[1:] == (VOCABULARY,) and not result._is_view():
                self.rows = max(self.rows, len(result))
            return result

    student, teacher, targets = example(40)
    student.head.requires_grad_(False)
    with FlopCounterMode(display=False) as flops, Largest() as largest:
        logit_losses(student, teacher, targets, dict.fromkeys(NAMES, 1.0))[0].backward()
    assert largest.rows < 10
    assert flops.get_total_flops() == 2 * 40 * VOCABULARY * (2 * WIDTH + 4)  # both models forward, the student back
