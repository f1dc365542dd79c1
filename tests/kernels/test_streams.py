"""The operation on a written-once cache, against its reference."""

import pytest
import torch

from regraft.kernels import streams
from tests.kernels.stream_cases import LAYOUTS, Case, assert_rows_close

each_layout = pytest.mark.parametrize("name", LAYOUTS)
LENGTHS = 61, 40, 5
SPLITS = [61], [1] * 61, [(19, 3, 0), (1, 22, 2), 8, (7, 0, 1), 2, 61]


@each_layout
def test_any_splitting_into_calls_follows_the_reference(name):
    case = Case.random(*LAYOUTS[name], LENGTHS, sink_logits=name == "mixed heads")
    expected = case.expected()
    for sizes in SPLITS:
        assert_rows_close(case.run(case.empty_cache(), *sizes), expected, 1e-7)


@each_layout
def test_packed_documents_and_their_gradients_follow_the_reference(name):
    case = Case.random(*LAYOUTS[name], (27, 1, 8, 35))
    leaves = [x.requires_grad_() for row in case.rows for x in row[:3]]
    orders = [0, 1, 2, 3], [3, 2, 0, 1]
    inputs = [torch.stack([torch.cat([case.rows[i][n] for i in order], 1) for order in orders]) for n in range(4)]
    starts = torch.stack([torch.cat([torch.arange(case.rows[i][0].shape[1]) == 0 for i in order]) for order in orders])
    out = streams.attend(*inputs, case.layout, case.transforms, starts=starts)
    documents = case.expected()
    expected = torch.stack([torch.cat([documents[i] for i in order], 1) for order in orders])
    torch.testing.assert_close(out, expected)
    direction = torch.randn_like(out)
    torch.testing.assert_close(*(torch.autograd.grad(each, leaves, direction) for each in (out, expected)))


@each_layout
def test_decode_steps_agree_with_prefill_and_write_the_same_pages(name):
    case = Case.random(*LAYOUTS[name], LENGTHS, torch.float32, sink_logits=name == "mixed heads")
    whole, stepped = case.empty_cache(), case.empty_cache()
    assert_rows_close(case.run(stepped, *SPLITS[2]), case.run(whole, 61), 2e-4)
    torch.testing.assert_close(stepped[:3], whole[:3], rtol=0, atol=0)
    assert torch.equal(stepped.pools[2], whole.pools[2]) or case.layout.lifetimes[2]
