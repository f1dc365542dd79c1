"""A mixture of experts: its gradients, its shares among ranks, its cost and its surgery."""

import pytest
import torch

from regraft.execution.weights import load_model
from regraft.model.blocks import build_mlp
from regraft.perf.cost import Cost
from regraft.surgery.blocks import Moe
from regraft.surgery.blueprint import open_model
from tests.families import save_tiny_family, tiny_family

SPEC = Moe(intermediate_size=12, experts=8, experts_per_token=2)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return open_model(save_tiny_family(tmp_path_factory.mktemp("mixtral"), "mixtral"))


def test_gradients_are_those_of_stock_transformers(mixtral):
    ids = torch.tensor([[5, 9, 77]])  # too few to reach every expert
    stock, ours = tiny_family("mixtral"), load_model(mixtral, dtype=torch.float32).requires_grad_(True)
    for model in stock, ours:
        model(ids, labels=ids).loss.backward()
    for theirs, block in zip(stock.model.layers, ours.blocks, strict=True):
        expected, found = ({name: w.grad for name, w in each.mlp.named_parameters()} for each in (theirs, block))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_the_shares_of_ranks_sum_to_the_whole():
    torch.manual_seed(0)
    whole, hidden, cuts = build_mlp(SPEC, 16), torch.randn(2, 9, 16), SPEC.partition(16)
    shares = [build_mlp(SPEC.split(3), 16) for _ in range(3)]
    for rank, share in enumerate(shares):
        weights = whole.state_dict()
        weights |= {name: torch.cat(cut.shares(weights[name], rank, 3), cut.axis) for name, cut in cuts.items()}
        share.load_state_dict(weights)
    torch.testing.assert_close(sum(share(hidden) for share in shares), whole(hidden))


def test_experts_train_under_autocast():
    torch.manual_seed(0)
    layer, hidden = build_mlp(SPEC, 16), torch.randn(1, 3, 16)
    with torch.autocast("cpu"):
        narrow = layer(hidden)
    narrow.sum().backward()
    torch.testing.assert_close(narrow, layer(hidden), atol=0.05, rtol=0.05)
    assert layer.experts.down_proj.grad.any()


@pytest.mark.parametrize(("batch", "read"), [(1, 2), (2, 3), (1000, 4)])
def test_cost_counts_the_experts_that_a_batch_reads(mixtral, batch, read):
    """Of 4 experts, each token picks 2."""
    architecture, expert = mixtral.architecture, 3 * 20 * 32
    others = 259 * 32 + 4 * (2 * 32 + 4 * 32)  # the head, and each layer's norms and router
    assert Cost(architecture, 64, batch, 2, 1.5).of_rest(architecture) == 1.5 * 2 * (others + 4 * read * expert)


def test_a_surgery_may_change_the_routing_or_draw_new_experts(mixtral):
    fewer = mixtral.apply({"decoder": {"block": {"mlp": {"experts_per_token": 1}}}})
    assert fewer.plan == mixtral.plan and fewer.architecture.decoder.block.mlp.experts_per_token == 1
    drawn = mixtral.apply({"decoder": {"block": {"mlp": {"intermediate_size": 100, "init": "random"}}}})
    for name, fan_in in ("gate_up_proj", 32), ("down_proj", 100):
        largest = abs(drawn.read(f"model.decoder.blocks.0.mlp.experts.{name}")).max()
        assert largest == pytest.approx(fan_in**-0.5, rel=0.01)
