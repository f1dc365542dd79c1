"""The operation on a written-once cache, against its reference. float64 takes the torch path in every call."""

import copy
import math

import pytest
import torch

from regraft.kernels import streams
from regraft.kernels.step import Program
from regraft.kernels.streams import reference
from tests.kernels.page_server import HIDDEN, scored_case
from tests.kernels.stream_cases import LAYOUTS, Case, assert_rows_close, layout_of

each_layout = pytest.mark.parametrize("name", LAYOUTS)
LENGTHS = 45, 28, 5
UNEVEN_CALLS = (19, 3, 0), (1, 13, 2), 8, (7, 0, 1), 1, 1, 45
STEP_TOLERANCE = 2e-4  # decode steps round queries and weights to 16 bits


@each_layout
def test_any_splitting_into_calls_follows_the_reference(name):
    case = Case.random(*LAYOUTS[name], LENGTHS, sink_logits=name == "mixed heads")
    expected = case.expected()
    for sizes in [45], [*[1] * 18, 45], UNEVEN_CALLS:
        assert_rows_close(case.run(case.empty_cache(), *sizes), expected, 1e-7)


@each_layout
def test_packed_documents_and_their_gradients_follow_the_reference(name):
    case = Case.random(*LAYOUTS[name], (19, 1, 8, 27))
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
def test_decode_steps_follow_the_reference(name):
    case = Case.random(*LAYOUTS[name], LENGTHS, torch.float32, sink_logits=name == "mixed heads")
    assert_rows_close(case.run(case.empty_cache(), *UNEVEN_CALLS), case.expected(torch.float32), STEP_TOLERANCE)


@each_layout
def test_the_kernels_leave_the_cache_that_one_pass_in_torch_does(name):
    case = Case.random(*LAYOUTS[name], LENGTHS, torch.float32)
    whole, stepped, updated = (case.empty_cache() for _ in range(3))
    (((q, *inputs), options),) = case.calls(45)
    streams.attend(q.requires_grad_(), *inputs, case.layout, case.transforms, whole, **options)
    case.run(stepped, *UNEVEN_CALLS)
    for inputs, options in case.calls(*UNEVEN_CALLS):
        streams.update(*inputs[1:], case.layout, case.transforms, updated, **options)
    torch.testing.assert_close([stepped[:4], updated[:4]], [whole[:4]] * 2, rtol=0, atol=0)


@pytest.mark.parametrize(("size", "shared", "softcap"), [(16, 2, 1.5), (256, 17, None), (512, 8, 2)])
def test_soft_caps_wide_heads_and_many_queries_to_a_head(size, shared, softcap):
    case = Case.random(
        layout_of(size, ((7, 4, 1), 6, 3)), shared, [30], torch.float32, sink_logits=True, softcap=softcap
    )
    assert_rows_close(case.run(case.empty_cache(), 19, 11), case.expected(torch.float32), 3 * STEP_TOLERANCE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_images_tokens_see_each_other_under_a_soft_cap(dtype):
    case = Case.random(*LAYOUTS["mixed heads"], [75], dtype)
    leaves, last_seen = [x.requires_grad_() for x in case.rows[0][:3]], torch.arange(75)
    last_seen[3:6], last_seen[55:70], last_seen[73:] = 5, 69, 74
    expected = reference.attend(*case.rows[0], case.layout, case.transforms, softcap=2, last_seen=last_seen)
    padded = [torch.cat([x, x[:, :5]], dim=1)[None] for x in case.rows[0]]
    into_pads = torch.cat([last_seen[:73], torch.full([7], 79)])[None]
    options = {"softcap": 2, "last_seen": into_pads, "lengths": torch.tensor([75])}
    out = streams.attend(*padded, case.layout, case.transforms, **options)[0, :, :75]
    direction = torch.randn_like(out)
    both = [(each, *torch.autograd.grad(each, leaves, direction)) for each in (out, expected)]
    torch.testing.assert_close(*both, rtol=0, atol=1e-4)


def test_a_call_that_does_not_store_attends_alike_and_leaves_the_cache():
    case = Case.random(*LAYOUTS["mixed heads"], LENGTHS, torch.float32)
    cache = case.empty_cache()
    for inputs, options in case.calls(7, 1, 15, 1, 1):
        arguments, before = (*inputs, case.layout, case.transforms, cache), copy.deepcopy(cache)
        read = streams.attend(*arguments, **options, longest_past=45, store=False)
        torch.testing.assert_close(cache, before, rtol=0, atol=0)
        stored = streams.attend(*arguments, **options, longest_past=45)
        torch.testing.assert_close(read[:2], stored[:2], rtol=0, atol=STEP_TOLERANCE)


def test_a_program_decodes_rows_that_complete_their_blocks_at_different_steps():
    case = scored_case(*LAYOUTS["mixed heads"], (45, 42), torch.float32)
    cache, prompts = case.empty_cache(), (5, 2)
    case.run(cache, prompts)
    program, past = Program(), torch.tensor(prompts)
    token, hidden = [torch.empty(2, x[:, 0].numel()) for x in case.rows[0][:3]], torch.empty(2, HIDDEN)
    out = streams.record(
        program, *token, streams.Scorer(hidden, case.scorer), case.layout, case.transforms, cache, past, longest=100_000
    )
    outputs = []
    for inputs, _ in list(case.calls(prompts, *[1] * 40))[1:]:
        for buffer, x in zip(token, inputs[:3], strict=True):
            buffer.copy_(x.flatten(1))
        hidden.copy_(torch.stack([row[index] for row, index in zip(case.hidden, past, strict=True)]))
        program.run()
        outputs.append(out.unflatten(1, (-1, 16)).clone())
        past += 1
    expected = [row[:, -40:] for row in case.expected(torch.float32)]
    assert_rows_close(torch.stack(outputs, dim=2), expected, STEP_TOLERANCE)


@pytest.mark.parametrize("sizes", [[60], [20, 40]], ids=["prefill", "steps"])
def test_bfloat16_keys_with_large_biases_lose_only_the_outputs_rounding(sizes):
    case = Case.random(layout_of(16, ((8, 6, 4), 8, 8)), 2, [60], torch.bfloat16)
    case.rows[0][1][..., :4] += 300
    (out,), (expected,) = case.run(case.empty_cache(), *sizes), case.expected(torch.float32)
    torch.testing.assert_close(out.float(), expected, rtol=2**-8, atol=2e-3)


@pytest.mark.parametrize("start", [0, 1_000_000])
def test_a_bias_that_rotates_costs_nothing_at_any_position(start):
    def error(bias):
        case = Case.random(layout_of(16, ((8, 8, 8), 5, 8)), 2, [80])
        q, k, v, _ = case.rows[0]
        angles = 1e-5 * (start + torch.arange(80))
        k[..., :2] += bias * torch.stack([angles.cos(), angles.sin()], dim=1)
        exact = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return (case.run(case.empty_cache(), 50, 30)[0] - exact).square().mean().sqrt()

    assert error(bias=200) < 1.2 * error(bias=0) < 0.02


@pytest.mark.parametrize("scale", [0, 1e-6, 1e6])
def test_steps_are_safe_on_zero_tiny_and_huge_vectors(scale):
    case = Case.random(*LAYOUTS["mixed heads"], [30], torch.float32)
    q, k, v, scores = case.rows[0]
    case.rows[0] = [q / max(scale, 1), k * scale, v * scale, scores.fill_(-math.inf)]
    case.transforms.value_mean.zero_()
    assert_rows_close(case.run(case.empty_cache(), 1, 29), case.expected(torch.float32), 1e-3 * scale)


def test_the_torch_path_uses_no_operator_that_would_wait_for_a_gpu():
    case = Case.random(*LAYOUTS["mixed heads"], (160, 30), torch.float32)
    cache, (_, (inputs, options)) = case.empty_cache(), case.calls(20, 140)
    case.run(cache, 20)
    with torch.profiler.profile() as profile:
        inputs[0].requires_grad_()
        streams.attend(*inputs, case.layout, case.transforms, cache, longest_past=20, **options)
    operators = {event.name for event in profile.events()}
    assert "aten::gather" in operators and not operators & {"aten::nonzero", "aten::item"}


def test_tensors_that_do_not_suit_the_layout_are_refused():
    case = Case.random(*LAYOUTS["mixed heads"], [9], torch.float32)
    q, k, v, scores = (x[None] for x in case.rows[0])
    cache, settings = case.empty_cache(), (case.layout, case.transforms)
    with pytest.raises(ValueError, match="pool 0 should have the shape"):
        streams.attend(q, k, v, scores, *settings, cache._replace(pools=cache.pools[::-1]))
    with pytest.raises(ValueError, match="k should have the shape"):
        streams.update(k[:, :2], v, scores, *settings, cache)
    with pytest.raises(ValueError, match="cannot be cached"):
        streams.attend(q, k, v, scores, *settings, cache, starts=scores[:, 0] > 0)
    with pytest.raises(ValueError, match="need a cache"):
        streams.attend(q, k, v, scores, *settings, past=torch.tensor([3]))
