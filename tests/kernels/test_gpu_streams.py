"""The written-once cache's Triton path: on a GPU, or on a CPU under Triton's interpreter."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from regraft.kernels import blockwise, gpu, streams
from regraft.kernels.streams import cpu_decode
from tests.kernels.interpreter import adjust_interpreter
from tests.kernels.stream_cases import LAYOUTS, Case, assert_rows_close, layout_of, real_layout

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
pytestmark = pytest.mark.skipif(
    DEVICE == "cuda" and not torch.cuda.is_available(),
    reason="needs a GPU; `make test-gpu-paths` runs it under Triton's interpreter",
)
WHOLE_BLOCKS = layout_of(40, ((100, 40, 17), 6, 3), block=128, sinks=4, lifetimes=(128, 256, None)), 2


@pytest.fixture
def use_triton(monkeypatch):
    """Call it once the expected values are known. From then on, the other kernels fail."""

    def use():
        if DEVICE == "cpu":
            adjust_interpreter()
            monkeypatch.setattr(gpu, "suits", lambda x: True)
            monkeypatch.setattr("regraft.kernels.attention._suits_cpu_kernel", lambda *_: False)
            monkeypatch.setattr("regraft.kernels.streams.operation._FEW_TOKENS", 0)
            monkeypatch.setattr("regraft.kernels.streams.gpu_decode._MOST_SPLITS", 2)  # each program takes long here
        monkeypatch.delattr(blockwise, "forward")
        monkeypatch.delattr(cpu_decode, "attend")

    return use


def on_device(tensors):
    return tree_map_only(torch.Tensor, lambda x: x.to(DEVICE, copy=True), tensors)


def last_steps(case, steps):
    """Store all but each row's last `steps` tokens. Gives the cache, and the calls that bring the rest."""
    cache, (first, *rest) = case.empty_cache(), case.calls([r[0].shape[1] - steps for r in case.rows], *[1] * steps)
    streams.update(*first[0][1:], case.layout, case.transforms, cache, **first[1])
    return cache, rest


def decode(case, cache, calls):
    fixed, logits = (case.layout, on_device(case.transforms), cache), on_device(case.sink_logits)
    outputs = [
        streams.attend(*inputs, *fixed, sink_logits=logits, softcap=case.softcap, **options)
        for inputs, options in on_device(calls)
    ]
    return torch.cat(outputs, dim=2).cpu()


@pytest.mark.parametrize("name", LAYOUTS)
def test_steps_follow_the_reference_and_write_the_pages_that_prefill_does(name, use_triton):
    """One row completes a block that takes an old one's page and then reads it. The other completes its first."""
    block = LAYOUTS[name][0].block
    case = Case.random(
        *LAYOUTS[name],
        (5 * block + 1, block),
        torch.float32,
        sink_logits=name == "mixed heads",
        softcap=2 if name == "finite lifetimes" else None,
    )
    expected, (cache, calls) = [row[:, -2:] for row in case.expected()], last_steps(case, 2)
    found = on_device(cache)
    for inputs, options in calls:
        streams.update(*inputs[1:], case.layout, case.transforms, cache, **options)
    use_triton()
    assert_rows_close(decode(case, found, calls), expected, 1e-4)
    torch.testing.assert_close(found[:5], cache[:5], rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float16, 4e-3), *([(torch.bfloat16, 2e-2)] if DEVICE == "cuda" else [])]
)
def test_whole_blocks_in_16_bits_on_a_servers_rows(dtype, tolerance, use_triton):
    """Rows lie apart and out of order, tables are int32, and the second row of the batch is padding."""
    case = Case.random(*WHOLE_BLOCKS, (513, 3), dtype)
    whole = (x[None].double() for x in case.rows[0])
    expected, (cache, calls) = streams.attend(*whole, case.layout, case.transforms)[0, :, -2:], last_steps(case, 2)
    exact = [torch.stack([x.flip(0)] * 2, dim=1).to(DEVICE)[:, 0] for x in cache[:3]]
    tables = tuple(table.int() for table in cache.tables)
    served = streams.StreamCache(*exact, *on_device((cache.pools, tables, torch.tensor([1, 0]))))
    for _, options in calls:
        options["lengths"][1] = 0
    use_triton()
    assert_rows_close(decode(case, served, calls), [expected, torch.zeros_like(expected)], tolerance)
    torch.testing.assert_close([x[0] for x in exact], [x[1] for x in cache[:3]], rtol=0, atol=0, check_device=False)


def test_a_prompt_in_chunks_follows_the_reference(use_triton):
    case = Case.random(*LAYOUTS["mixed heads"], (37, 11), torch.float32, DEVICE, sink_logits=True, softcap=2)
    expected = case.expected()
    use_triton()
    assert_rows_close(case.run(case.empty_cache(), (19, 3), 18), expected, 1e-4)


class Launches(TorchDispatchMode):
    """Lists the work that a call gives the device, and fails at any copy to it from the host."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        assert not any(isinstance(x, torch.Tensor) and x.is_cpu and x.ndim for x in tree_leaves(arguments)), operator
        if not operator.is_view and "empty" not in operator.__name__:
            self.names.append(operator.__name__)
        return operator(*arguments, **options or {})


def launches_without_data(monkeypatch, heads, batch, tokens):
    """What a second call launches. Its tensors have no data, so any wait for a value raises an error."""
    from triton.runtime.jit import KernelInterface

    layout, launches = real_layout(heads), Launches()
    monkeypatch.setattr(gpu, "suits", lambda x: True)
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda *_: lambda *_, **__: launches.names.append("triton"))
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it knows only real devices
    with torch.device("meta"):
        q, k, v = (
            torch.empty(batch, tokens, 6 * heads, 128).bfloat16().transpose(1, 2).split([4 * heads, heads, heads], 1)
        )
        transforms = streams.Transforms(*torch.empty(4, heads, 128, 128), torch.empty(heads, 128))
        scores, (past, lengths) = torch.empty(batch, heads, tokens), torch.empty(2, batch, dtype=torch.int64)
    arguments = q, k, v, scores, layout, transforms, streams.empty_cache(layout, batch, 8000, q.dtype, "meta")
    streams.attend(*arguments, past=past, longest_past=7000, lengths=lengths)
    launches.names.clear()
    with launches:
        streams.attend(*arguments, past=past, longest_past=7000, lengths=lengths)
    return launches.names


@pytest.mark.parametrize(("heads", "batch"), [(1, 1), (8, 64)])
def test_a_step_is_four_launches_and_no_wait(monkeypatch, heads, batch):
    assert launches_without_data(monkeypatch, heads, batch, 1) == ["triton"] * 4


def test_prefill_does_not_wait_and_has_no_loop_over_heads_or_rows(monkeypatch):
    few, many = (launches_without_data(monkeypatch, *sizes, 300) for sizes in ((2, 2), (8, 5)))
    assert len(few) < 1000
    assert few == many and few.count("triton") == 1


@pytest.mark.skipif(DEVICE == "cpu", reason="CUDA graphs need a GPU")
def test_a_captured_step_goes_on_from_any_length():
    case = Case.random(real_layout(8), 4, (700, 300), torch.bfloat16, DEVICE)
    cache, calls = last_steps(case, 200)
    fixed, (inputs, options) = (case.layout, case.transforms), on_device(calls[0])
    expected, graph = decode(case, on_device(cache), calls), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = streams.attend(*inputs, *fixed, cache, **options)
    for step, call in enumerate(calls):
        for held, new in zip(tree_leaves((inputs, options)), tree_leaves(call), strict=True):
            held.copy_(new)
        graph.replay()
        assert torch.equal(out[:, :, 0].cpu(), expected[:, :, step])


def test_a_step_compiles_for_an_a100_a_consumer_card_and_an_h100(tmp_path):
    """The interpreter accepts code that the compiler refuses. The two cannot share a process."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.kernels.compile_streams"]
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True)
    assert len(list(tmp_path.rglob("*.cubin"))) == 3 * 4
