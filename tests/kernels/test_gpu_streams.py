"""The written-once cache's Triton path: on a GPU, or on a CPU under Triton's interpreter."""

from importlib import import_module

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from regraft.kernels import streams
from regraft.kernels.streams import paged_reference
from regraft.kernels.streams.cpu import step as cpu_step
from tests.kernels.interpreter import DEVICE, needs_cuda, needs_triton, route_to_triton
from tests.kernels.page_server import Server, expected_rows, scored_case, windowed
from tests.kernels.stream_cases import LAYOUTS, Case, assert_rows_close, granite_layouts, layout_of

pytestmark = needs_triton
WHOLE_BLOCKS = layout_of(40, ((100, 40, 3), 6, 3), block=128, sinks=4, lifetimes=(128, 256, None)), 2
LONG_LIVES = layout_of(16, ((8, 8, 8), 4, 3), lifetimes=(8, 8, None)), 1  # so some tiles need no mask
# A GPU adds in its own order, so a scale may round to the next float16.
TOLERANCE = 2e-3 if DEVICE == "cuda" else 1e-4
SIXTEEN_BITS = [(torch.float16, 6e-3), *([(torch.bfloat16, 3e-2)] if DEVICE == "cuda" else [])]


@pytest.fixture
def use_triton(monkeypatch):
    """Call it once the expected values are known. From then on, the other kernels fail."""

    def use(splits=2):
        route_to_triton(monkeypatch)
        if DEVICE == "cpu":
            monkeypatch.setattr("regraft.kernels.streams.gpu.step.MOST_SPLITS", splits)  # each takes long here
        monkeypatch.delattr(paged_reference, "Step")
        monkeypatch.delattr(cpu_step, "Step")

    return use


def on_device(tensors):
    return tree_map_only(torch.Tensor, lambda x: x.to(DEVICE, copy=True), tensors)


@pytest.mark.parametrize("name", LAYOUTS)
def test_mixed_steps_follow_the_reference(name, use_triton):
    """Prompts, drafts and single tokens come together, on pages that are scattered, and freed once they expire."""
    options = {"sink_logits": name == "mixed heads", "softcap": 3 if name == "finite lifetimes" else None}
    case = scored_case(*LAYOUTS[name], (36, 5), torch.float32, DEVICE, **options)
    expected = expected_rows(case, torch.float32, 0.3)
    use_triton(splits=1 + (name == "sinks past a block"))
    server = Server(case)
    for counts in {0: 33, 1: 4}, {1: 1, 0: 3}:
        server.step(counts)
    assert_rows_close(server.rows(), expected, TOLERANCE)


@pytest.mark.parametrize("name", ["mixed heads", "finite lifetimes", "sinks past a block", "long lives"])
def test_long_prompts_meet_their_restored_entries(name, use_triton, monkeypatch):
    """Beside one or two of them, a shorter prompt reads its pages where they lie, and a request decodes."""
    layout, shared = (LAYOUTS | {"long lives": LONG_LIVES})[name]
    case = scored_case(layout, shared, (30 + 60 * (name == "long lives"), 14, 6), torch.float32, DEVICE, softcap=3)
    expected, restored = expected_rows(case, torch.float32, 0.3), []
    use_triton()
    step = import_module("regraft.kernels.streams.gpu.step")
    launch = step.Step._launch
    monkeypatch.setattr(step.Step, "_launch", lambda *a, **k: (restored.append(a[1]), launch(*a, **k)))
    for setting, value in {"MOST_SPLITS": 1, "FEWEST_RESTORED": 7, "RESTORED_BYTES": 10**4}.items():
        monkeypatch.setattr(step, setting, value)
    server = Server(case)
    for counts in {2: 5, 0: len(case.hidden[0]) - 11, 1: 4}, {0: 11, 2: 1, 1: 10}:
        server.step(counts)
    assert restored.count(step.attend_restored) == 2
    assert_rows_close(server.rows(), expected, TOLERANCE)


def test_a_long_plain_window_is_split(use_triton):
    case = scored_case(layout_of(8, ((0, 0, 0), 4, 4)), 1, [300], torch.float32, DEVICE, sink_logits=True)
    use_triton()
    server = Server(case, page_tokens=16, window=270)
    for count in 299, 1:
        server.step({0: count})
    assert_rows_close(server.rows(), [windowed(case.rows[0], 270, 2, 0.3, case.sink_logits)], TOLERANCE)


def test_our_own_cache_ends_with_the_bytes_that_torch_writes(use_triton):
    """One row completes a block that takes an old one's place, and then reads it. The other completes its first."""
    case = Case.random(layout_of(16, ((7, 4, 1), 6, 3), ((5, 5, 0), 2, 8)), 2, (41, 8), torch.float32)
    sizes, wanted = ((39, 6), 1, 1), case.empty_cache()
    found, expected = on_device(wanted), case.expected()
    ((q, *inputs), options), *_ = case.calls(41)
    streams.attend(q.requires_grad_(), *inputs, case.layout, case.transforms, wanted, **options)
    use_triton(splits=1)
    case.rows, case.transforms = on_device((case.rows, case.transforms))
    assert_rows_close([row.cpu() for row in case.run(found, *sizes)], expected, TOLERANCE)
    torch.testing.assert_close(found[:3], wanted[:3], rtol=0, atol=0, check_device=False)
    differing = sum(ours.cpu().ne(theirs).sum() for ours, theirs in zip(found.pools, wanted.pools, strict=True))
    assert differing <= (3 if DEVICE == "cuda" else 0)


@pytest.mark.parametrize("size", [24, 128])
def test_every_bit_width_is_unpacked(size, use_triton):
    """A thread's run of codes is 8 or 16 long, and begins anywhere in a word."""
    layout = layout_of(size, *(((5, 3, 3), bits, 10 - bits) for bits in range(2, 9)))
    case = Case.random(layout, 1, [18], torch.float32, DEVICE)
    whole, settings = [x[None] for x in case.rows[0]], (layout, case.transforms)
    expected, cache = streams.attend(*(x.double() for x in whole), *settings)[:, :, -1:], case.empty_cache()
    streams.update(*(x[:, :, :17].double() for x in whole[1:]), *settings, cache)
    use_triton(splits=1)
    _, (inputs, options) = case.calls(17, 1)
    assert_rows_close(streams.attend(*inputs, *settings, cache, past=options["past"]), expected, TOLERANCE)


@pytest.mark.parametrize(("dtype", "tolerance"), SIXTEEN_BITS)
def test_whole_blocks_in_16_bits_with_a_large_bias_in_the_keys(dtype, tolerance, use_triton):
    case = Case.random(*WHOLE_BLOCKS, [513], dtype, DEVICE)
    case.rows[0][1][..., :2] += 100
    whole, settings = [x[None] for x in case.rows[0]], (case.layout, case.transforms)
    expected, cache = streams.attend(*(x.double() for x in whole), *settings)[:, :, -2:], case.empty_cache()
    streams.update(*(x[:, :, :511].double() for x in whole[1:]), *settings, cache)
    use_triton()
    calls = list(case.calls(511, 1, 1))[1:]
    found = [streams.attend(*inputs, *settings, cache, past=options["past"]) for inputs, options in calls]
    assert_rows_close(torch.cat(found, dim=2), expected, tolerance)


@needs_cuda
@pytest.mark.parametrize(("size", "shared"), [(64, 4), (128, 7), (256, 2), (512, 8)])
def test_long_requests_on_a_real_layout_follow_the_plain_path(size, shared):
    def run(dtype):
        case = scored_case(granite_layouts(size)[0], shared, (4700, 300), torch.bfloat16, DEVICE)
        case.rows = [[x.to(dtype) for x in row] for row in case.rows]
        case.hidden = [x.to(dtype) for x in case.hidden]
        server = Server(case, page_tokens=16, scale=size**-0.5)
        for counts in {0: 2000}, {1: 254, 0: 2687}, {0: 1, 1: 1}, {0: 4, 1: 4}, {0: 7, 1: 8}, {0: 1, 1: 33}:
            server.step(counts)
        return server.rows()

    # A token that is ranked otherwise, or a code on the other side of an edge, moves a few outputs by more.
    for found, expected in zip(run(torch.bfloat16), run(torch.float64), strict=True):
        assert (found - expected).norm() < 0.01 * expected.norm()


@needs_cuda
@pytest.mark.parametrize("drafts", [0, 3])
def test_a_captured_step_goes_on_from_any_length_and_never_waits(drafts):
    case = scored_case(granite_layouts(128)[0], 4, (900, 500), torch.bfloat16, DEVICE)
    eager, captured, counts = Server(case), Server(case), {0: 1 + drafts, 1: 1 + drafts}
    for server in eager, captured:
        server.step({0: 600, 1: 200})
        server.step(counts)
    arguments, graph = captured.arguments(counts), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.layer.attend(*arguments)
    for _ in range(70):
        for held, new in zip(tree_leaves(arguments), tree_leaves(captured.arguments(counts)), strict=True):
            if isinstance(held, torch.Tensor):
                held.copy_(new)
        graph.replay()
        captured.pasts = [past + 1 + drafts for past in captured.pasts]
        eager.step(counts)
        assert torch.equal(arguments[-1][:-2], torch.cat([outputs[-1] for outputs in eager.outputs]))
